import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from marks import need
from pages import examples
from random_cnns import random_cnn, shuffle_net
from random_graphs import random_graph, random_inputs, random_network
from reference import (
    KINDS,
    extreme_features,
    features_like_a_backbone,
    finish_bands,
    integer_head,
    integer_input,
    make_state,
    mismatches,
)

import hcompile
from hcompile.compiler import ir
from hcompile.compiler.ir import interpreter
from hcompile.compiler.passes.patterns import joined
from hcompile.targets.onnx_int8 import arithmetic, rounding, saturation
from hcompile.targets.onnx_int8 import backend as onnx_int8
from hcompile.targets.onnx_int8.model import build_model

LEVELS = onnxruntime.GraphOptimizationLevel


def run(model, features, level=LEVELS.ORT_ENABLE_ALL):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = level, 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {"features": features})


def assert_exact(graph, features):
    model, wanted = build_model(graph), interpreter.run(graph, features)
    for level in (LEVELS.ORT_DISABLE_ALL, LEVELS.ORT_ENABLE_BASIC, LEVELS.ORT_ENABLE_EXTENDED, LEVELS.ORT_ENABLE_ALL):
        assert mismatches(run(model, features, level), wanted) == 0, level


def assert_traced(graph, features, folder):
    onnx.save(build_model(graph), folder / "model.onnx")
    values, traced = interpreter.evaluate(graph, features), onnx_int8.trace(folder, graph, features)
    assert traced and [value for value, found in traced.items() if (found != values[value]).any()] == []


@pytest.mark.parametrize("seed", [*range(20), *(pytest.param(x, marks=pytest.mark.slow) for x in range(20, 80))])
def test_random_graphs_are_exact(seed):
    graph = random_graph(seed)
    assert_exact(graph, extreme_features(graph, seed))


@pytest.fixture
def eager(monkeypatch):
    """Small graphs take the forms that otherwise pay only on large ones."""
    monkeypatch.setattr(arithmetic, "CHUNK", 200)
    monkeypatch.setattr(arithmetic, "PLANE_ROWS", dict.fromkeys(arithmetic.PLANE_ROWS, 1))
    monkeypatch.setattr(arithmetic, "PLANE_CHANNELS", dict.fromkeys(arithmetic.PLANE_CHANNELS, 1))
    monkeypatch.setattr(rounding, "FEWEST_BYTE_CHANNELS", 1)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 160))
def test_random_graphs_are_exact_in_the_forms_for_large_ones(seed, eager, tmp_path):
    graph = random_graph(seed)
    features = extreme_features(graph, seed)
    assert_exact(graph, features)
    assert_traced(graph, features, tmp_path)


def graph_of(channels, grid, low, high, body):
    """`body` turns the features into the 3 classes, 4 boxes and centerness of 8 or more channels."""
    graph = integer_input(low, high, channels, grid)
    value = body(graph)
    rows = graph.ranges[value].channels
    parts = np.split(np.arange(rows), [rows - 5, rows - 1])
    return finish_bands(graph, [tuple(ir.Part(graph.select(value, p), np.float32(p + 0.3)) for p in parts)])


def op_types(graph):
    return [node.op_type for node in build_model(graph).graph.node]


@pytest.mark.parametrize("bits", [9, 11, 14, 15, 16])
def test_wide_values_meet_a_matrix_as_bytes(bits, eager):
    weight = np.random.default_rng(bits).choice([-128, -1, 127], (64, 64))
    graph = graph_of(
        64, (3, 2), -(2 ** (bits - 1)), 2 ** (bits - 1) - 1, lambda g: g.requantize(g.dense(0, weight), bits - 7)
    )
    assert op_types(graph).count("MatMulInteger") == 2
    assert_exact(graph, extreme_features(graph))


@pytest.mark.parametrize(
    ("low", "high"), [(-128, 127), (-np.arange(512) % 200 - 255, -np.arange(512) % 200), (-99, 999)]
)
def test_a_large_sum_of_squares_is_taken_in_pieces(low, high):
    def body(graph):
        energy = graph.dense(graph.product(0, 0), 1 + np.arange(512) % 2)
        return graph.sum([(np.ones(8), graph.requantize(graph.requantize(energy, 0, 0, 2**24), 2))])

    graph = graph_of(512, (18, 20), low, high, body)
    assert ("Scan" in op_types(graph)) == (np.max(high - low) < 256)
    assert_exact(graph, np.concatenate([extreme_features(graph), extreme_features(graph) / 8]))


@pytest.mark.parametrize(("low", "high"), [(-np.arange(5), 255 - np.arange(5)), (-999, 999)])
@pytest.mark.parametrize("stride", [1, 2])
def test_the_taps_of_a_convolution_are_one_gather(low, high, stride):
    def taps(side, shift):
        index = np.arange(0, side, stride)[:, None] + shift
        return index.clip(0, side - 1), ((index >= 0) & (index < side)).astype(int)

    def body(graph):
        shifts = [(row, column) for row in (-1, 0, 1) for column in (-1, 0, 1)]
        shifted = [graph.add(ir.Resample((0,), *taps(4, row), *taps(7, column))) for row, column in shifts]
        return graph.dense(graph.concat(shifted), np.random.default_rng(0).integers(-63, 64, (8, 45)))

    graph = graph_of(5, (4, 7), low, high, body)
    kinds = op_types(graph)
    assert (kinds.count("Gather"), kinds.count("MatMul") + kinds.count("MatMulInteger")) == (1, 1)
    assert_exact(graph, extreme_features(graph))


@pytest.mark.slow
@pytest.mark.parametrize("bits", [1, 7, 8])
def test_ties_in_an_uneven_average_of_bytes_round_up(bits):
    """Every pair of neighbouring bytes for the ties, and enough others to fall just short of one."""
    index, near_half = np.tile([0, 1], (3, 1)), 2 ** (bits - 1) + np.arange(-1, 2)
    rows, columns = (np.stack([share, 2**bits - share], axis=1) for share in (near_half, np.array([0, 1, 2**bits])))

    def body(graph):
        return graph.requantize(graph.add(ir.Resample((0,), index, rows, index, columns)), 2 * bits)

    graph = graph_of(16, (2, 2), -np.arange(16), 255 - np.arange(16), body)
    patterns = (np.arange(16)[:, None] >> np.arange(4) & 1).reshape(16, 2, 2)
    corners = np.arange(255)[:, None, None, None] + patterns - np.arange(16)[:, None, None]
    scattered = np.random.default_rng(bits).integers(128, 240, (20_000, 16, 2, 2))
    assert_exact(graph, np.concatenate([corners, scattered]).astype(np.float32))


def test_a_plain_sum_of_many_wide_channels():
    def body(graph):
        total = graph.dense(0, np.ones(768))
        return graph.sum([(np.ones(8), graph.requantize(graph.sum([(1, total)], -768 * 65000), 0, -(2**22), 2**22))])

    graph = graph_of(768, (2, 3), -(2**16), 2**16, body)
    assert_exact(graph, np.random.default_rng(0).integers(64000, 2**16, (3, 768, 2, 3)).astype(np.float32))


@pytest.mark.slow
@pytest.mark.parametrize("calibrated", [True, False])
def test_the_published_shape_is_exact_on_real_features(shared, calibrated):
    features = np.load(shared / "heads/expected/base/features.npy").astype(np.float32)
    state = torch.load(shared / "heads/base/box32.pt")
    graph = integer_head(state, features if calibrated else None, (40, 40), activation_bits=8 if calibrated else None)
    assert_exact(graph, np.concatenate([features, extreme_features(graph)[:1]]))


@pytest.mark.parametrize("shift", [1, 2, 7])
@pytest.mark.parametrize("centre", [0, 2**22, -(2**23), 2**23, 2**24, -(2**24), 2**29])
def test_halves_round_up_on_both_sides_of_each_limit_of_float32(centre, shift):
    def body(graph):
        rounded = graph.requantize(graph.sum([(1, 0)], centre), shift)
        return graph.sum([(1, rounded)], -(centre >> shift))

    graph = graph_of(8, (8, 16), -512, 511, body)
    assert_exact(graph, np.arange(-512, 512, dtype=np.float32).reshape(1, 8, 8, 16))


@pytest.mark.slow
@pytest.mark.parametrize("grid", [(8, 12), (9, 7)])
@pytest.mark.parametrize("calibrated", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_heads_are_exact(kind, calibrated, grid):
    features = features_like_a_backbone(6, grid=grid)
    graph = integer_head(make_state(kind), features if calibrated else None, grid)
    assert_exact(graph, np.concatenate([features, extreme_features(graph)]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("weight_bits", "activation_bits"), [(2, 2), (3, 5), (4, 8), (8, 9), (8, 11), (5, 12), (8, 16)]
)
@pytest.mark.parametrize("calibrated", [True, False])
def test_every_width_is_exact(weight_bits, activation_bits, calibrated, monkeypatch):
    monkeypatch.setattr("hcompile.quantize.check.BROKEN_ERROR", np.inf)  # exact, even where too coarse to ship
    features = features_like_a_backbone(4)
    widths = {"weight_bits": weight_bits, "activation_bits": activation_bits}
    graph = integer_head(make_state("dim20"), features if calibrated else None, **widths)
    assert_exact(graph, np.concatenate([features, extreme_features(graph)]))


@pytest.mark.parametrize(
    ("kind", "calibrated", "nodes"),
    [
        ("box32", True, {"Gemm": 3}),
        ("box32", False, {"ReduceMin": 4, "Resize": 2}),
        ("prototype", False, {"QuantizeLinear": 2, "Transpose": 2}),
    ],
)
def test_what_was_split_to_fit_24_bits_is_joined_again(kind, calibrated, nodes, tmp_path):
    features = features_like_a_backbone(2, channels=800, grid=(4, 8))
    graph = integer_head(make_state(kind, channels=800), features if calibrated else None, (4, 8))
    kinds = op_types(graph)
    assert {name: kinds.count(name) for name in nodes} == nodes
    wide, features = joined(graph)[0], np.concatenate([features, np.sign(features), extreme_features(graph)])
    assert (len(wide.ops) < len(graph.ops)) == (kind == "box32")
    assert mismatches(interpreter.run(wide, features), interpreter.run(graph, features)) == 0
    assert_exact(graph, features)
    assert_traced(graph, features, tmp_path)


@pytest.mark.parametrize("kind", ["prototype", "cofiber_linear"])
def test_every_tie_of_an_uncalibrated_input_rounds_as_on_the_host(kind):
    graph = integer_head(make_state(kind), grid=(32, 32))
    halves = np.random.default_rng(0).permutation(np.arange(-49_152, 49_152) // 3 * 2 % 65_533 - 32_766) / 2
    steps = np.stack([halves, halves + 0.5]).clip(-16_383, 16_383).reshape(4, 48, 32, 32)
    assert_exact(graph, np.float32(steps * graph.input.scale[0] * np.array([1, 8, 1, 1e9])[:, None, None, None]))


@pytest.mark.slow
@pytest.mark.parametrize("precision", [{}, {"INFERENCE_PRECISION_HINT": "f32"}])
@pytest.mark.parametrize(("kind", "calibrated"), [("prototype", True), ("box32", True), ("box32", False)])
def test_openvino_refuses_it_and_says_what_to_do(kind, calibrated, precision, tmp_path):
    openvino, features = pytest.importorskip("openvino"), features_like_a_backbone(2)
    onnx.save(build_model(integer_head(make_state(kind), features if calibrated else None)), tmp_path / "model.onnx")
    with pytest.raises(RuntimeError, match="compile with --target onnx-qdq"):
        openvino.Core().compile_model(tmp_path / "model.onnx", "CPU", precision)(features)


def test_the_readmes_example_runs(tiny, monkeypatch, tmp_path):
    for path in (tiny / "onnx" / "model.onnx", tiny / "features.npy"):
        shutil.copy(path, tmp_path)
    monkeypatch.chdir(tmp_path)
    exec(examples(tiny / "onnx/README.md", "python")[0], names := {})
    assert mismatches(names["outputs"], hcompile.load(tiny / "onnx")(np.load("features.npy"))) == 0


def test_the_model_is_standard_and_has_the_documented_interface(tiny):
    model = onnx.load(tiny / "onnx" / "model.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    assert (model.ir_version, [(each.domain, each.version) for each in model.opset_import]) == (7, [("", 13)])
    session = onnxruntime.InferenceSession(model.SerializeToString())
    assert [(each.name, each.shape) for each in (*session.get_inputs(), *session.get_outputs())] == [
        ("features", ["N", 48, 8, 12]),
        ("class_logits", ["N", 126, 6]),
        ("box_logs", ["N", 126, 4]),
        ("centerness_logits", ["N", 126]),
    ]


@pytest.mark.slow
def test_a_row_of_a_batch_equals_its_single_run():
    model = build_model(integer_head(make_state("box32")))
    features = features_like_a_backbone(3) * np.float32([1, 100, 0.01])[:, None, None, None]
    together = run(model, features)
    for row in range(3):
        assert mismatches(run(model, features[row : row + 1]), [each[row : row + 1] for each in together]) == 0


def saturating_graph():
    """64 inputs of 255 against weights of 127."""
    graph = integer_input(0, 255, 64, (2, 2))
    outputs = [ir.Part(graph.dense(0, np.full((rows, 64), 127)), np.ones(rows, np.float32)) for rows in (16, 4, 1)]
    return finish_bands(graph, [tuple(outputs)])


def test_large_weights_do_not_saturate():
    outputs = run(build_model(saturating_graph()), np.full((1, 64, 2, 2), 255, np.float32))
    assert {int(value) for each in outputs for value in each.ravel()} == {2_072_640}


@pytest.mark.slow
def test_the_same_integers_on_a_cpu_without_vnni(tmp_path, eager, monkeypatch):
    need("valgrind")  # which hides VNNI
    state, calibration = make_state("box32"), features_like_a_backbone(4)
    heads = [integer_head(state, calibration), integer_head(state), integer_head(make_state("prototype"))]
    graphs = [*heads, saturating_graph()]
    graphs += [shuffle_net(), *map(random_cnn, range(4)), *map(random_network, range(2))]
    inputs = [random_inputs(graph, 0)[0] if graph.specs else extreme_features(graph) for graph in graphs]
    for number, graph in enumerate(graphs):
        monkeypatch.setattr(saturation, "FEWEST_WEIGHTS", number % 2 * 2**30 + 1)  # every other one has branches
        onnx.save(build_model(graph), tmp_path / f"{number}.onnx")
        np.save(tmp_path / f"{number}.npy", inputs[number])
    script = (
        "import numpy, onnxruntime\n"
        f"for n in range({len(graphs)}):\n"
        "    session = onnxruntime.InferenceSession(f'{n}.onnx')\n"
        "    numpy.savez(f'{n}.npz', *session.run(None, {session.get_inputs()[0].name: numpy.load(f'{n}.npy')}))"
    )
    subprocess.run(
        ["valgrind", "-q", "--tool=none", sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=900
    )
    for number, graph in enumerate(graphs):
        found = list(np.load(tmp_path / f"{number}.npz").values())
        assert mismatches(found, interpreter.run(graph, inputs[number])) == 0
