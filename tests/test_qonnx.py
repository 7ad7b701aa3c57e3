import json
import runpy
import sys

import numpy as np
import onnx
import pytest
from faults import contents
from finn_builds import PYTHON, build_with_finn
from hardware_cases import (
    PROBES,
    as_class_logits,
    assert_exact,
    assert_readme_is_exact,
    convolutional_head,
    decision_circuit,
    renamed,
    run,
    small_head,
    trained_head,
    verified_mismatches,
)
from marks import missing, mostly_slow
from pages import examples
from random_graphs import random_graph
from reference import KINDS, emit, extreme_features, integer_input

from hcompile.compiler import ir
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


@pytest.mark.parametrize("seed", mostly_slow(range(10)))
def test_random_graphs_are_exact(seed, tmp_path):
    graph = random_graph(seed, ops=14)
    features = extreme_features(graph, seed)[[0, 5]]
    assert_exact(run(target, graph, features, tmp_path), graph, features)


@pytest.mark.parametrize("calibrated", [True, False])
@pytest.mark.parametrize("kind", mostly_slow(KINDS))
def test_heads_are_exact(kind, calibrated, tmp_path):
    graph, features = small_head(kind, calibrated)
    assert_exact(run(target, graph, features[[0, 2]], tmp_path), graph, features[[0, 2]])


@pytest.mark.parametrize("seed", mostly_slow(range(30), quick=2))
def test_the_datatype_that_qonnx_infers_for_a_concat_holds_all_its_parts(seed):
    ours = ModelWrapper(build_model(random_graph(seed)))
    inferred = ours.transform(InferDataTypes())
    for node in ours.get_nodes_by_op_type("Concat"):
        declared, found = (model.get_tensor_datatype(node.output[0]) for model in (ours, inferred))
        assert found.min() <= declared.min() and declared.max() <= found.max(), node.name


@pytest.mark.slow
def test_a_trained_head_is_exact_on_a_real_image(command, shared):
    assert verified_mismatches(command, shared, "prototype", "qonnx") == {"qonnx": 0}


@pytest.mark.slow
@pytest.mark.parametrize("decisions", ["logit", "score"])
@pytest.mark.parametrize(("kind", "calibrated"), [("prototype", False), ("cofiber_linear", True), ("box32", True)])
def test_decision_circuits_are_exact(kind, calibrated, decisions, tmp_path):
    graph, features = decision_circuit(kind, decisions, calibrated)
    assert_exact(run(target, graph, features, tmp_path), graph, features)


@pytest.mark.slow
def test_a_convolutional_head_is_exact(tmp_path):
    graph, features = convolutional_head()
    assert_exact(run(target, graph, features, tmp_path), graph, features)


@pytest.mark.parametrize("probe", PROBES)
def test_probes(probe, tmp_path):
    graph, features, wanted = probe()
    assert np.array_equal(run(target, graph, features[None], tmp_path)[0][0], wanted)


@pytest.mark.parametrize("steps", [1, 255, 256, 511, 512, 513, 4095, 4096, 32767, 65534, 100_001])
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
    moves = {"Transpose", "Split", "Concat", "Reshape"}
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
        assert model.get_tensor_datatype(node.output[0]).bitwidth() <= 8
        for row in model.get_initializer(node.input[1]):  # which may end in copies of one that is never reached
            assert (np.diff(row[: np.argmax(row == row[-1]) + 1]) > 0).all()
    constants = [name for node in model.graph.node for name in node.input if model.get_initializer(name) is not None]
    assert len(constants) == len(set(constants))


@pytest.mark.slow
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
    scales[2] = [each.squeeze() for each in scales[2]]
    assert_exact([host["dequantize"](outputs[k::3], scales[k]) for k in range(3)], graph, features[:1])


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


@pytest.mark.slow
@pytest.mark.parametrize("calibrated", [True, False])
def test_the_readme_runs_the_model(calibrated, tmp_path):
    assert_readme_is_exact(target, *small_head("prototype", calibrated), tmp_path, ("python", 0))


@pytest.mark.parametrize(("bits", "builds"), [(31, False), (24, True)])
def test_the_readme_offers_no_finn_build_that_would_round_and_its_advice_works(bits, builds, tmp_path):
    emit(target, small_head("prototype", True, activation_bits=16, accumulator_bits=bits)[0], tmp_path)
    assert len(examples(tmp_path / "README.md", "python")) == 1 + builds
    assert ("--accumulator-bits 24" in (tmp_path / "README.md").read_text()) != builds


def test_ports_may_have_the_names_of_inner_tensors_but_not_of_each_other(tmp_path):
    graph, features = small_head("prototype", True)
    named = renamed(graph, "v0_Reshape_0", "v1_MatMul", "v2_Split", "v0_constant")
    assert_exact(run(target, named, features[:1], tmp_path), graph, features[:1])
    for name in ("exponent", "a_0"):
        with pytest.raises(InputError, match=f"an input named {name}"):
            emit(target, renamed(graph, name, "a", "b", "c"), tmp_path)


def finn_traps():
    """What FINN's steps get wrong, or cannot take, if it is written the plain way."""
    graph = integer_input(-127, 127, 3, (6, 7))
    scaled = graph.sum([([3, 0, -7], 0)])
    steps = np.array([-300, -1, 0, 100, 101]), np.array([5, -2, 1, 1, 64])
    parts = [
        graph.sum([(1, 0)], 250),  # INT8 + UINT8
        graph.requantize(graph.sum([(3, 0)]), 0, -200, 150),  # nine bits, clipped short of their ends
        graph.requantize(graph.sum([([3, 5, -7], 0)], 2), 2, -100, 100),
        graph.add(ir.Threshold((scaled,), 9, *steps)),
        graph.product(0, 0),
        graph.requantize(graph.sum([([1, 2], graph.select(0, [1]))]), 1, 0, 100),
    ]
    features = np.random.default_rng(0).integers(-127, 128, (2, 3, 6, 7)).astype(np.float32)
    return as_class_logits(graph, graph.concat(parts)), features


def assert_finn_builds(cases, work):
    if not PYTHON.exists():
        missing("FINN")
    for (graph, features), (found, layers, reports) in zip(cases, build_with_finn(cases, work), strict=True):
        assert layers["host"] == ["StreamingDataflowPartition"]
        assert_exact(found, graph, features)
        assert len(json.loads((reports / "estimate_layer_cycles.json").read_text())) == len(layers["hardware"])
        assert json.loads((reports / "estimate_layer_resources.json").read_text())["total"]["DSP"] > 0


@pytest.mark.slow
def test_finn_makes_exact_hardware_layers_of_awkward_ops_and_of_a_layer_norm(tmp_path):
    assert_finn_builds([finn_traps(), small_head("linear", True, bands=1)], tmp_path)


@pytest.mark.slow
def test_finn_makes_exact_hardware_layers_of_the_trained_heads(shared, tmp_path):
    assert_finn_builds([trained_head(shared, kind) for kind in ("prototype", "cofiber_linear")], tmp_path)
