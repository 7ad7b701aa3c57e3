import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from faults import contents
from hardware_cases import (
    PROBES,
    as_class_logits,
    assert_exact,
    decision_circuit,
    integer_input,
    run,
    small_head,
    verified_mismatches,
)
from random_graphs import random_graph
from reference import emit, extreme_features, features_like_a_backbone, make_state

from hcompile.compiler import ir
from hcompile.compiler.ir import interpreter
from hcompile.compiler.ir.builder import Builder
from hcompile.errors import InputError
from hcompile.targets.base import RunOptions
from hcompile.targets.nir import backend as target

nir = pytest.importorskip("nir", reason="the nir extra is not installed")
nirtorch = pytest.importorskip("nirtorch", reason="the nir extra is not installed")


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_without_products_are_exact(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(Builder, "product", lambda self, a, b: a)
    graph = random_graph(seed, ops=14)
    features = extreme_features(graph, seed)
    assert_exact(run(target, graph, features, tmp_path), graph, features)


@pytest.mark.parametrize("calibrated", [True, False])
@pytest.mark.parametrize(
    ("kind", "grid"), [("prototype", (5, 4)), ("cofiber_linear", (8, 12)), ("cofiber_linear", (9, 7))]
)
def test_heads_without_a_norm_are_exact(kind, grid, calibrated, tmp_path):
    graph, features = small_head(kind, calibrated, grid, channels=11, bands=3)
    assert_exact(run(target, graph, features, tmp_path), graph, features)


def test_a_trained_head_is_exact_on_a_real_image(command, shared):
    assert verified_mismatches(command, shared, "cofiber_linear", "nir") == {"nir": 0}


@pytest.mark.parametrize("decisions", ["logit", "score"])
@pytest.mark.parametrize(("kind", "calibrated"), [("prototype", False), ("cofiber_linear", True)])
def test_decision_circuits_are_exact(kind, calibrated, decisions, tmp_path):
    graph, features = decision_circuit(kind, decisions, calibrated)
    assert_exact(run(target, graph, features, tmp_path), graph, features)


@pytest.mark.parametrize("probe", PROBES)
def test_probes(probe, tmp_path):
    graph, features, wanted = probe()
    assert np.array_equal(run(target, graph, features[None], tmp_path)[0][0], wanted)


def test_a_calibrated_prototype_is_one_convolution_that_needs_nothing_of_ours(tmp_path):
    graph, features = small_head("prototype", True)
    emit(target, graph, tmp_path)
    read = nir.read(tmp_path / "head.nir")
    assert [type(node) for node in read.nodes.values()] == [nir.Input, nir.Conv2d, nir.Output]
    values = interpreter.evaluate(graph, features)
    found, _ = nirtorch.nir_to_torch(read, {})(torch.tensor(values[0]).permute(0, 3, 1, 2).float())
    wanted = np.concatenate([values[value] for value in graph.output_values], axis=3)
    assert np.array_equal(found.detach().permute(0, 2, 3, 1), wanted)


@pytest.mark.parametrize("calibration", [[], ["--calib", "calib.npy"]])
def test_a_layer_norm_is_refused_by_op_and_place(calibration, command, tmp_path):
    torch.save(make_state("linear"), "model.pt")
    np.save("calib.npy", features_like_a_backbone(4))
    status, _, error = command("--target", "nir", "--grid", "8x12", "-o", "out", *calibration)
    assert status == 2
    assert "NIR cannot express %" in error and "(Product, band0" in error
    assert sorted(path.name for path in tmp_path.iterdir()) == ["calib.npy", "model.pt"]


def test_a_graph_too_large_to_hold_is_refused_by_op(tmp_path):
    graph = integer_input(4, (512, 512), 1000)
    value = graph.add(ir.Threshold((0,), 0, np.arange(900), np.ones(900, np.int64)))
    with pytest.raises(InputError, match=r"%1 \(Threshold, input\).*2\^28"):
        emit(target, as_class_logits(graph, value), tmp_path)


def test_emitting_twice_gives_the_same_bytes(tmp_path):
    graph, _ = small_head("cofiber_linear", True)
    for name in "ab":
        (tmp_path / name).mkdir()
        emit(target, graph, tmp_path / name)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


@pytest.mark.parametrize(("kind", "calibrated"), [("prototype", False), ("cofiber_linear", True)])
def test_the_manuals_example_gives_the_interpreters_integers(kind, calibrated, tmp_path, monkeypatch):
    graph, features = small_head(kind, calibrated)
    emit(target, graph, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    page = (Path(__file__).parents[1] / "docs/nir.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names := {"features": features[:1]})
    wanted = interpreter.evaluate(graph, features[:1])[graph.output_values[0]].reshape(-1, graph.class_count)
    assert np.array_equal(names["outputs"][0].detach().flatten(1).T[: len(wanted), : graph.class_count], wanted)


def test_a_missing_library_is_named(tiny, command, monkeypatch):
    monkeypatch.setitem(sys.modules, "nir", None)
    status, _, error = command(tiny / "onnx", "--target", "nir")
    assert (status, "pip install nir" in error) == (2, True)


def test_a_damaged_file_is_named(tmp_path):
    graph, _ = small_head("prototype", True)
    emit(target, graph, tmp_path)
    (tmp_path / "head.nir").write_text("not HDF5")
    with pytest.raises(InputError, match=r"head\.nir"):
        target.start(tmp_path, graph, RunOptions())
