import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from random_graphs import random_graph
from reference import KINDS, extreme_features, features_like_a_backbone, integer_head, make_state, mismatches

from hcompile.compiler import interpreter, ir
from hcompile.compiler.builder import Builder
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


@pytest.mark.parametrize("seed", range(80))
def test_random_graphs_are_exact(seed):
    graph = random_graph(seed)
    assert_exact(graph, extreme_features(graph, seed))


@pytest.mark.parametrize("grid", [(8, 12), (9, 7)])
@pytest.mark.parametrize("calibrated", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_heads_are_exact(kind, calibrated, grid):
    features = features_like_a_backbone(6, grid=grid)
    graph = integer_head(make_state(kind), features if calibrated else None, grid)
    assert_exact(graph, np.concatenate([features, extreme_features(graph)]))


@pytest.mark.parametrize(
    ("weight_bits", "activation_bits"), [(2, 2), (3, 5), (4, 8), (8, 9), (8, 11), (5, 12), (8, 16)]
)
@pytest.mark.parametrize("calibrated", [True, False])
def test_every_width_is_exact(weight_bits, activation_bits, calibrated):
    features = features_like_a_backbone(4)
    widths = {"weight_bits": weight_bits, "activation_bits": activation_bits}
    graph = integer_head(make_state("dim20"), features if calibrated else None, **widths)
    assert_exact(graph, np.concatenate([features, extreme_features(graph)]))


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


def test_a_row_of_a_batch_equals_its_single_run():
    model = build_model(integer_head(make_state("box32")))
    features = features_like_a_backbone(3) * np.float32([1, 100, 0.01])[:, None, None, None]
    together = run(model, features)
    for row in range(3):
        assert mismatches(run(model, features[row : row + 1]), [each[row : row + 1] for each in together]) == 0


def saturating_graph():
    """64 inputs of 255 against weights of 127."""
    graph, ones = Builder(), np.ones(64, np.float32)
    graph.add(ir.Features((), (2, 2), ones, np.zeros(64, int), np.full(64, 255), 0 * ones, 255 * ones))
    outputs = [ir.Output(graph.dense(0, np.full((rows, 64), 127)), np.ones(rows, np.float32)) for rows in (16, 4, 1)]
    return graph.finish([ir.Band(1, tuple(outputs))])


def test_large_weights_do_not_saturate():
    outputs = run(build_model(saturating_graph()), np.full((1, 64, 2, 2), 255, np.float32))
    assert {int(value) for each in outputs for value in each.ravel()} == {2_072_640}


@pytest.mark.skipif(not shutil.which("valgrind"), reason="valgrind, which hides VNNI, is not installed")
def test_the_same_integers_on_a_cpu_without_vnni(tmp_path):
    graph = integer_head(make_state("box32"), features_like_a_backbone(4))
    features = extreme_features(graph)
    onnx.save(build_model(graph), tmp_path / "model.onnx")
    np.save(tmp_path / "features.npy", features)
    script = (
        "import numpy, onnxruntime;"
        "numpy.savez('out', *onnxruntime.InferenceSession('model.onnx').run(None, {'features': numpy.load('features.npy')}))"
    )
    subprocess.run(
        ["valgrind", "-q", "--tool=none", sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=600
    )
    assert mismatches(list(np.load(tmp_path / "out.npz").values()), interpreter.run(graph, features)) == 0
