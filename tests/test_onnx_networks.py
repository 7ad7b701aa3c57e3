"""Whole networks in the exact ONNX target."""

from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
from marks import mostly_slow
from random_cnns import Cnn, random_cnn, shuffle_net
from random_graphs import random_inputs, random_network
from reference import mismatches

from hcompile.compiler import ir
from hcompile.compiler.ir import interpreter
from hcompile.compiler.ir.ranges import prove
from hcompile.targets import support
from hcompile.targets.base import RunOptions
from hcompile.targets.onnx_int8 import attention, backend, saturation
from hcompile.targets.onnx_int8.model import build_model

LEVELS = onnxruntime.GraphOptimizationLevel
ALL_LEVELS = (LEVELS.ORT_DISABLE_ALL, LEVELS.ORT_ENABLE_BASIC, LEVELS.ORT_ENABLE_EXTENDED, LEVELS.ORT_ENABLE_ALL)


def assert_exact(graph, inputs):
    model, wanted = build_model(graph), interpreter.run(graph, *inputs)
    feed = {graph.specs[op.name].name: x for op, x in zip(graph.inputs.values(), inputs, strict=True)}
    for level in ALL_LEVELS:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level, options.log_severity_level, options.intra_op_num_threads = level, 3, 1
        found = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)
        assert [(y.shape, y.dtype) for y in found] == [(y.shape, y.dtype) for y in wanted]
        assert mismatches(found, wanted) == 0, level
    onnx.checker.check_model(model, full_check=True)
    return [node.op_type for node in saturation.without_branches(model).graph.node]


@pytest.mark.parametrize("seed", mostly_slow(range(66), quick=6))
def test_random_networks_are_exact(seed):
    graph = random_network(seed, inputs=1 + seed % 2)
    assert_exact(graph, random_inputs(graph, seed))


@pytest.mark.parametrize("seed", mostly_slow(range(13), quick=1))
def test_attention_is_exact_a_few_queries_at_a_time(seed, monkeypatch):
    graph = random_network(seed, (ir.MatMul, ir.MatMul, ir.ReduceMax), ops=16)
    whole = len(saturation.without_branches(build_model(graph)).graph.node)
    sizes = [
        x.locations * x.channels for op, x in zip(graph.ops, prove(graph), strict=True) if isinstance(op, ir.MatMul)
    ]
    monkeypatch.setattr(attention, "MOST_SCORES", max(sizes) // 4)
    assert len(assert_exact(graph, random_inputs(graph, seed))) > whole


@pytest.mark.parametrize("seed", mostly_slow(range(68), quick=8))
def test_random_cnns_are_exact(seed, monkeypatch):
    monkeypatch.setattr(saturation, "FEWEST_WEIGHTS", seed % 2 * 2**30 + 1)
    graph = random_cnn(seed)
    assert_exact(graph, random_inputs(graph, seed))


def test_a_shufflenet_stays_in_bytes():
    graph = shuffle_net()
    kinds = assert_exact(graph, random_inputs(graph, 0))
    assert (kinds.count("QLinearConv"), kinds.count("Mul")) == (8, 0)  # one for each layer
    assert not {"QuantizeLinear", "MatMulInteger", "Gather"} & set(kinds)


@pytest.mark.parametrize(("shift", "added", "is_fused"), [(14, 0, True), (9, 0, True), (20, 0, False), (14, 1, False)])
def test_every_sum_of_a_layer_rounds_as_the_graph_does(shift, added, is_fused):
    """Each sum from 0 to 32,640 or so, so that every tie is met."""
    net = Cnn(shift, (256, 128))
    gain = net.random.integers(2 ** (shift - 7), 2 ** (shift - 5), 32) | 1
    sums = net.dense(0, np.tile([127, 1, 0], (32, 1)))
    graph = net.finished(net.requantize(net.sum([(gain, sums)], added * (gain // 2)), shift, 0, 255))
    pixels = np.stack([*np.mgrid[:256, :128], np.zeros((256, 128))], axis=2).astype(np.uint8)
    assert ("QLinearConv" in assert_exact(graph, [pixels[None]])) == is_fused


@pytest.mark.slow
@pytest.mark.parametrize("fewest", [1, 2**30])
def test_openvino_refuses_it_and_says_what_to_do(fewest, monkeypatch, tmp_path):
    monkeypatch.setattr(saturation, "FEWEST_WEIGHTS", fewest)
    onnx.save(build_model(shuffle_net()), tmp_path / "model.onnx")
    with pytest.raises(RuntimeError, match="compile with --target onnx-qdq"):
        pytest.importorskip("openvino").Core().compile_model(tmp_path / "model.onnx", "CPU")


@pytest.mark.parametrize("batch", [1, 3, "any name"])
@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_it_keeps_the_names_shapes_and_types_of_the_specs(batch, dtype, tmp_path):
    graph = random_network(5, inputs=2)
    inner = build_model(graph).graph
    names = [inner.initializer[0].name, *(node.output[0] for node in inner.node)]
    specs = {
        key: spec._replace(name=name, batch=batch, dtype=dtype, shape=(1, int(np.prod(spec.shape))))
        for (key, spec), name in zip(graph.specs.items(), names, strict=False)
    }
    graph = replace(graph, specs=specs)
    backend.emit(graph, None, None, tmp_path)
    model = onnx.load(tmp_path / "model.onnx").graph
    declared = [
        f"%{x.name}[{'DOUBLE' if dtype == 'float64' else 'FLOAT16'}, {batch}x{x.shape[1]}]" for x in specs.values()
    ]
    assert [onnx.helper.printable_value_info(x) for x in (*model.input, *model.output)] == declared
    inputs = [x.reshape(4, -1) for x in random_inputs(graph, 0)]
    runner = support.start("onnx-int8", tmp_path, graph, RunOptions(threads=1))
    assert mismatches(runner(*inputs), interpreter.run(graph, *inputs)) == 0
    values, traced = interpreter.evaluate(graph, *inputs), backend.trace(tmp_path, graph, *inputs)
    assert traced and [value for value, found in traced.items() if (found != values[value]).any()] == []
