import modules
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from reference import GRID, KINDS, errors, features_like_a_backbone, forward, make_state
from torch import nn

import hcompile

CALIBRATION, FEATURES = features_like_a_backbone(12, seed=1), features_like_a_backbone(3, seed=2)
# Of those that onnx-tensorrt's docs/operators.md marks as supported.
TENSORRT_OPS = {
    *("Add", "AveragePool", "Clip", "Concat", "Conv", "DequantizeLinear", "Div", "Elu", "Erf", "Exp", "Gather"),
    *("HardSigmoid", "LeakyRelu", "MatMul", "Max", "MaxPool", "Min", "Mul", "Pow", "QuantizeLinear", "ReduceMean"),
    *("Relu", "Reshape", "Resize", "Round", "Sigmoid", "Slice", "Softplus", "Sqrt", "Sub", "Tanh", "Transpose"),
}


def emitted(kind, folder, target="onnx-qdq", **options):
    torch.save(make_state(kind), folder / "model.pt")
    options = {"calib": CALIBRATION, "grid": GRID, "activation": "gelu"} | options
    return hcompile.compile_head(folder / "model.pt", target, folder / target, **options).folder / "model.onnx"


def in_onnx_runtime(path, features=FEATURES):
    return onnxruntime.InferenceSession(path).run(None, {"features": features})


def assert_within_tensorrts_rules(path):
    graph = onnx.load(path).graph
    constants = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    makers = {node.output[0]: node.op_type for node in graph.node}
    assert {node.op_type for node in graph.node} <= TENSORRT_OPS
    assert {each.dtype.name for each in constants.values()} <= {"float32", "int8", "int64"}
    for node in graph.node:
        if node.op_type.endswith("uantizeLinear"):
            scale, zero = (constants[name] for name in node.input[1:])
            assert zero.dtype == np.int8 and not zero.any() and (scale > 0).all()
            assert scale.ndim == 0 or node.input[0] in constants
        if node.op_type == "Conv" and makers.get(node.input[1]) != "DequantizeLinear":
            # Only a depthwise one stays in float, and then its input does too.
            assert constants[node.input[1]].shape[1] == 1 and makers.get(node.input[0]) != "DequantizeLinear"
    return [makers.get(node.input[0]) == "DequantizeLinear" for node in graph.node if node.op_type == "Conv"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("calibrated", [True, False])
def test_it_follows_the_float_head_within_tensorrts_rules(kind, calibrated, tmp_path):
    path = emitted(kind, tmp_path, calib=CALIBRATION if calibrated else None)
    assert max(errors(in_onnx_runtime(path), forward(make_state(kind), FEATURES))) < 0.06
    assert set(assert_within_tensorrts_rules(path)) == {calibrated}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("calibrated", [True, False])
def test_openvino_runs_it_with_default_settings(kind, calibrated, tmp_path):
    openvino = pytest.importorskip("openvino")
    path = emitted(kind, tmp_path, calib=CALIBRATION if calibrated else None)
    found = openvino.Core().compile_model(path, "CPU")(FEATURES).to_tuple()
    assert max(errors(found, forward(make_state(kind), FEATURES))) < 0.06


def test_it_has_the_interface_and_the_weights_of_the_exact_model(tmp_path):
    close, exact = (onnx.load(emitted("prototype", tmp_path, name)).graph for name in ("onnx-qdq", "onnx-int8"))
    assert (close.input, close.output) == (exact.input, exact.output)
    weights = [max(map(onnx.numpy_helper.to_array, each.initializer), key=np.size) for each in (close, exact)]
    assert np.array_equal(weights[0].squeeze(), weights[1].T)


FUNCTIONS = [nn.ReLU6(), nn.SiLU(), nn.Mish(), nn.ELU(), nn.Hardswish(), nn.GELU("tanh"), nn.LeakyReLU(0.2)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "make", [modules.SlimFcos, modules.CenterNet, modules.Haar, modules.Cosine, *FUNCTIONS], ids=str
)
def test_other_heads_follow_torch(make, tmp_path):
    head = modules.ready(make) if isinstance(make, type) else with_activation(make)
    calibration, features = (features_like_a_backbone(n, modules.CHANNELS, (8, 8), n) for n in (12, 2))
    path = hcompile.compile_head(head, "onnx-qdq", tmp_path / "head", calib=calibration).folder / "model.onnx"
    assert max(errors(in_onnx_runtime(path, features), modules.expected(head, features))) < 0.06
    assert_within_tensorrts_rules(path)


def with_activation(function):
    torch.manual_seed(0)
    tower = nn.Sequential(nn.Conv2d(modules.CHANNELS, 12, 1), function)
    return modules.Step(lambda x, tower, predict: predict([tower(x)]), tower, modules.ready(modules.Predict, 12))


def test_the_command_says_that_it_is_not_exact_and_verify_compares_it(tiny, command):
    arguments = (tiny / "model.pt", "--target", "onnx-qdq", "--activation", "gelu", "--grid", "8x12")
    status, output, _ = command(*arguments, "-o", "head")
    assert status == 0 and "not bit-exact" in output and "only --calib" in output
    report = hcompile.verify_head("head", features=tiny / "features.npy")
    assert not report.problems() and report.sets[0].heads["qdq"].agreement.class_logit_error > 0
    status, _, complaint = command(tiny / "onnx", "--target", "onnx-qdq")
    assert status == 2 and f"name its checkpoint, {tiny / 'model.pt'}" in complaint
    assert "does not support --decisions" in command(*arguments, "--decisions", "logit")[2]
