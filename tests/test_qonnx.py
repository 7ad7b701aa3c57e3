import runpy
import sys

import numpy as np
import onnx
import pytest
from faults import contents
from hardware_cases import (
    PROBES,
    assert_exact,
    convolutional_head,
    decision_circuit,
    run,
    small_head,
    verified_mismatches,
)
from random_graphs import random_graph
from reference import KINDS, emit, extreme_features

from hcompile.errors import InputError
from hcompile.targets.base import RunOptions
from hcompile.targets.qonnx import backend as target
from hcompile.targets.qonnx.model import MOST_STEPS, build_model, digits

pytest.importorskip("qonnx", reason="the qonnx extra is not installed")
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.core.onnx_exec import execute_onnx
from qonnx.transformation.infer_datatypes import InferDataTypes
from qonnx.util.cleanup import cleanup_model

# qonnx checks each tensor against its annotation, but only warns.
pytestmark = pytest.mark.filterwarnings("error:The values of tensor", "error:Output shapes disagree")


@pytest.mark.parametrize("seed", range(10))
def test_random_graphs_are_exact(seed, tmp_path):
    graph = random_graph(seed, ops=14)
    features = extreme_features(graph, seed)[[0, 5]]
    assert_exact(run(target, graph, features, tmp_path), graph, features)


@pytest.mark.parametrize("calibrated", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_heads_are_exact(kind, calibrated, tmp_path):
    graph, features = small_head(kind, calibrated)
    assert_exact(run(target, graph, features[[0, 2]], tmp_path), graph, features[[0, 2]])


@pytest.mark.parametrize("seed", range(30))
def test_the_datatype_that_qonnx_infers_for_a_concat_holds_all_its_parts(seed):
    ours = ModelWrapper(build_model(random_graph(seed)))
    inferred = ours.transform(InferDataTypes())
    for node in ours.get_nodes_by_op_type("Concat"):
        declared, found = (model.get_tensor_datatype(node.output[0]) for model in (ours, inferred))
        assert found.min() <= declared.min() and declared.max() <= found.max(), node.name


def test_a_trained_head_is_exact_on_a_real_image(command, shared):
    assert verified_mismatches(command, shared, "prototype", "qonnx") == {"qonnx": 0}


@pytest.mark.parametrize("decisions", ["logit", "score"])
@pytest.mark.parametrize(("kind", "calibrated"), [("prototype", False), ("cofiber_linear", True), ("box32", True)])
def test_decision_circuits_are_exact(kind, calibrated, decisions, tmp_path):
    graph, features = decision_circuit(kind, decisions, calibrated)
    assert_exact(run(target, graph, features, tmp_path), graph, features)


def test_a_convolutional_head_is_exact(tmp_path):
    graph, features = convolutional_head()
    assert_exact(run(target, graph, features, tmp_path), graph, features)


@pytest.mark.parametrize("probe", PROBES)
def test_probes(probe, tmp_path):
    graph, features, wanted = probe()
    assert np.array_equal(run(target, graph, features[None], tmp_path)[0][0], wanted)


@pytest.mark.parametrize("steps", [1, 511, 512, 513, 4095, 4096, 32767, 65534, 100_001])
def test_digits_clip_and_reach_every_level(steps):
    x = np.arange(-3, steps + 4)
    left = x.copy()
    for place, largest in digits(steps):
        assert 0 < largest <= MOST_STEPS
        left -= place * np.clip(left // place, 0, largest)
    assert np.array_equal(x - left, np.clip(x, 0, steps))


def test_a_calibrated_head_has_the_form_that_finn_reads():
    model = ModelWrapper(build_model(small_head("box32", True)[0]))
    onnx.checker.check_model(model.model)
    moves = {"Transpose", "Slice", "Gather", "Cast", "Identity"}
    assert {node.op_type for node in model.graph.node} - moves == {"MatMul", "Add", "Mul", "MultiThreshold"}
    assert all(model.get_tensor_datatype(name).is_integer() for name in model.get_all_tensor_names())
    assert onnx.TensorProto.DOUBLE not in {each.type.tensor_type.elem_type for each in model.graph.value_info}
    for node in model.get_nodes_by_op_type("MatMul"):
        assert model.get_initializer(node.input[1]) is not None
    for node in model.get_nodes_by_op_type("MultiThreshold"):
        op = model.get_customop_wrapper(node)
        assert op.get_nodeattr("out_scale") == 1
        assert model.get_tensor_datatype(node.output[0]).signed() == (op.get_nodeattr("out_bias") < 0)
        assert model.get_tensor_layout(node.input[0]) == ["N", "H", "W", "C"]
        assert (np.diff(model.get_initializer(node.input[1])) > 0).all()


def test_the_folder_runs_without_hcompile_after_qonnx_has_cleaned_it_up(tmp_path):
    graph, features = small_head("linear", True)
    emit(target, graph, tmp_path)
    host, constants = runpy.run_path(str(tmp_path / "host.py")), np.load(tmp_path / "host.npz")
    integers, _ = host["InputFormat"](*(constants[name] for name in host["InputFormat"]._fields)).quantize(features[:1])
    model = cleanup_model(ModelWrapper(str(tmp_path / "model.onnx")))
    outputs = list(execute_onnx(model, {model.graph.input[0].name: integers.astype(np.float32)}).values())
    scales = [
        [constants[f"{name}_{band}"] for band in (0, 1)] for name in ("class_logits", "box_logs", "centerness_logits")
    ]
    assert_exact(host["dequantize"]([outputs[role::3] for role in range(3)], scales), graph, features[:1])


def test_emitting_twice_gives_the_same_bytes_and_needs_no_qonnx(tiny, command, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "qonnx", None)
    for name in "ab":
        assert command(tiny / "onnx", "--target", "qonnx", "-o", name)[0] == 0
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    status, _, error = command("verify", "a", "--features", tiny / "features.npy", "--limit", 1)
    assert (status, "pip install qonnx" in error) == (2, True)


@pytest.mark.parametrize("name", ["model.onnx", "host.npz"])
def test_a_damaged_file_is_named(name, tmp_path):
    graph, _ = small_head("prototype", True)
    emit(target, graph, tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:100])
    with pytest.raises(InputError, match=name):
        target.start(tmp_path, graph, RunOptions())
