"""Graphs that the NIR, QONNX and Verilog targets are all tried on."""

import json
import os
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import modules
import numpy as np
from pages import examples
from reference import (
    emit,
    extreme_features,
    features_like_a_backbone,
    finish_bands,
    integer_head,
    integer_input,
    make_state,
    mismatches,
)

from hcompile.compiler import ir
from hcompile.compiler.ir import interpreter
from hcompile.compiler.passes.decompose import decompose
from hcompile.outputs import files_in
from hcompile.pipeline import compile_model
from hcompile.targets.base import RunOptions


def follow_readme(folder, features, *steps):
    """Runs examples from the folder's README, each given as its language and number. Returns what the last printed."""
    np.save(folder.parent / "features.npy", features)
    before, path = files_in(folder), f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for language, number in steps:
        program = {"python": [sys.executable, "-c"], "sh": ["bash", "-ec"]}[language]
        command = [*program, examples(folder / "README.md", language)[number]]
        done = subprocess.run(command, cwd=folder, env=os.environ | {"PATH": path}, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    assert files_in(folder) == before
    return done.stdout


def assert_readme_is_exact(target, graph, features, work, *steps):
    (folder := work / "my head").mkdir(exist_ok=True)
    emit(target, graph, folder)
    follow_readme(folder, features[:1], *steps)
    found, values = np.load(work / "outputs.npz"), interpreter.evaluate(graph, features[:1])
    for name, output in graph.outputs.items():
        for k, part in enumerate(output):
            assert np.array_equal(found[f"{name}_{k}"], values[part.value].astype(np.float32) * part.scale)


def renamed(graph, input_name, *output_names):
    ops = (replace(graph.ops[0], name=input_name), *graph.ops[1:])
    return replace(graph, ops=ops, outputs=dict(zip(output_names, graph.outputs.values(), strict=True)))


def trained_head(shared, kind, **settings):
    """A graph calibrated on one real image, and that image with one at the ends of its range."""
    features = np.load(shared / "heads/expected/small/features.npy").astype(np.float32)
    graph = compile_model(shared / f"heads/small/{kind}.pt", settings, calib=features).program.graph
    return graph, np.concatenate([features, extreme_features(graph)[:1]])


def run(target, graph, features, folder):
    emit(target, graph, folder)
    with closing(target.start(folder, graph, RunOptions())) as runner:
        return runner(features)


def assert_exact(found, graph, features):
    assert mismatches(found, interpreter.run(graph, features)) == 0


def small_head(kind, calibrated, grid=(5, 4), channels=8, bands=2, **settings):
    """A graph, and features for it: an ordinary image, then extreme ones."""
    features = features_like_a_backbone(6, channels, grid)
    state = make_state(kind, channels, classes=3, bands=bands)
    graph = integer_head(state, features if calibrated else None, grid, **settings)
    return graph, np.concatenate([features[:1], extreme_features(graph)])


def decision_circuit(kind, decisions, calibrated):
    """A graph, and an image on which some of its gates fire."""
    graph, features = small_head(kind, calibrated, decisions=decisions, decision_threshold=0.1)
    assert set(interpreter.run(graph, features[:1])[0].ravel()) == {0, 1}
    return graph, features[:1]


def convolutional_head():
    """A traced head with 3 x 3 convolutions, whose padding makes taps of weight 0."""
    features = features_like_a_backbone(4, modules.CHANNELS, (5, 4))
    program, _ = compile_model(modules.ready(modules.CenterNet, 4), {}, calib=features)
    return decompose(program.graph), features[:1]


def verified_mismatches(command, shared, head, column):
    """What `hcompile verify` reports for a trained head, compiled without calibration, on a real image."""
    model, features = shared / f"heads/small/{head}.pt", shared / "heads/expected/small/features.npy"
    status, _, error = command("verify", model, "--features", features, "--heads", column, "-o", "report")
    assert status == 0, error
    return json.loads(Path("report/report.json").read_text())["mismatches"]


def as_class_logits(graph, value):
    values = [value, graph.select(value, [0] * 4), graph.select(value, [0])]
    outputs = (ir.Part(each, np.ones(graph.ranges[each].channels, np.float32)) for each in values)
    return finish_bands(graph, [tuple(outputs)])


# Each probe gives a graph, its features, and the class logits [locations, classes] worked out without the interpreter.


def one_hot_weights():
    weight = np.random.default_rng(0).integers(-128, 128, (5, 6))
    weight[0, 1], weight[3, 2] = -128, 127
    bias = np.array([0, 32767, 32768, 131040, -131040])
    graph = integer_input(-1, 1, 6, (2, 3))
    return as_class_logits(graph, graph.add(ir.Dense((0,), weight, bias))), np.eye(6).reshape(6, 2, 3), weight.T + bias


def one_hot_kernel():
    """Channel c is 1 at location c alone, so the outputs spell out the whole stencil."""
    rows, columns = np.array([[2, 0, -3], [0, 5, 0]]), np.array([[1, -7], [0, 4], [6, 0]])
    taps = [part for each in (rows, columns) for part in (np.indices(each.shape)[1], each)]
    graph = integer_input(-1, 1, 6, (3, 2))
    return (
        as_class_logits(graph, graph.add(ir.Resample((0,), *taps))),
        np.eye(6).reshape(6, 3, 2),
        np.kron(rows, columns),
    )


def saturating_bytes():
    graph = integer_input(-255, 255, 64, (1, 1))
    return as_class_logits(graph, graph.dense(0, np.full((2, 64), 127))), np.full((64, 1, 1), 255), [[2_072_640] * 2]


def _accumulators(centres):
    """One location for each of t - 1, t and t + 1, as 8192 * x0 + x1."""
    sums = np.add.outer(centres, [-1, 0, 1]).ravel()
    graph = integer_input(-65535, 65535, 2, (1, len(sums)))
    return graph, graph.dense(0, [8192, 1]), np.stack(np.divmod(sums, 8192))[:, None], sums.tolist()


def around_thresholds():
    thresholds, steps = [-(2**28) - 1, -5, 0, 1, 2**24 + 1, 2**28 + 3], [3, -1, 7, 1, -20, 1000]
    graph, total, features, sums = _accumulators(thresholds)
    value = graph.add(ir.Threshold((total,), -2, np.array(thresholds), np.array(steps)))
    wanted = [[sum(step for at, step in zip(thresholds, steps, strict=True) if x >= at) - 2] for x in sums]
    return as_class_logits(graph, value), features, wanted


def around_ties_and_limits():
    forms = [(8, -3, 4), (8, -(2**20), 2**20 + 5), (0, -(2**22), 2**22 - 3), (20, -100, 700)]
    ties = [128, -128, 384, -384, 2**24 + 128, 2**28 - 128, 2**19, -(2**19) * 5]
    graph, total, features, sums = _accumulators([*ties, 2**22 - 3, -(2**22), -(2**28) - 128, 2**28 + 1408])
    value = graph.concat([graph.requantize(total, *form) for form in forms])
    wanted = [[min(max((2 * x + 2**shift) // 2 ** (shift + 1), low), high) for shift, low, high in forms] for x in sums]
    return as_class_logits(graph, value), features, wanted


PROBES = (one_hot_weights, one_hot_kernel, saturating_bytes, around_thresholds, around_ties_and_limits)
