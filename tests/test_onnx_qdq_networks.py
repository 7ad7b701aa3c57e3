"""Whole networks in QDQ form, against the float graph in torch."""

from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
from random_graphs import random_inputs, random_network
from scipy.linalg import hadamard

from hcompile.compiler import ir
from hcompile.compiler.ir import floatgraph
from hcompile.compiler.ir.expression import GELU, RELU, Expression, X
from hcompile.compiler.ir.floatgraph import Activation, FloatBuilder, FloatInput, FloatOutput, Normalize, Softmax
from hcompile.compiler.ir.ranges import prove
from hcompile.targets.onnx_int8.model import build_model as exact_model
from hcompile.targets.onnx_qdq.model import build_model


def relative_error(found, wanted):
    return max(np.linalg.norm(a - b) / (np.linalg.norm(b) + 1e-9) for a, b in zip(found, wanted, strict=True))


def in_onnx_runtime(model, inputs, folder):
    """The outputs, and the ops that it runs."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "optimized.onnx"), 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    outputs = session.run(None, {each.name: x for each, x in zip(model.graph.input, inputs, strict=True)})
    return outputs, [node.op_type for node in onnx.load(folder / "optimized.onnx").graph.node]


def in_float(graph):
    """A threshold graph's ops in a float graph, with the float graph's own in place of its thresholds."""
    new = FloatBuilder(FloatInput((), "unused", (1, 1), 1))
    new.ops, new.shapes, new.labels, ranges = [], [], [], prove(graph)
    for value, (op, known) in enumerate(zip(graph.ops, ranges, strict=True)):
        if isinstance(op, ir.Input):
            op = FloatInput((), op.name, op.grid, known.channels)
        elif isinstance(op, ir.Requantize | ir.Threshold):
            shrunk = ir.Sum(op.inputs, np.full((1, known.channels), -0.01), np.linspace(0, 1, known.channels))
            op = [shrunk, Activation(op.inputs, RELU), shrunk, Normalize(op.inputs, 1e4, centred=False)][value % 4]
        new.add(op)
    outputs = {name: FloatOutput(tuple(part.value for part in parts)) for name, parts in graph.outputs.items()}
    return replace(new.finish(outputs), specs=graph.specs)


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(x, marks=pytest.mark.slow) for x in range(4, 40))])
def test_random_networks_follow_torch_with_the_exact_models_interface(seed, tmp_path):
    graph = random_network(seed, inputs=1 + seed % 2)
    floats, inputs = in_float(graph), random_inputs(graph, seed)
    model, exact = build_model(floats), exact_model(graph).graph
    assert (model.graph.input, model.graph.output) == (exact.input, exact.output)
    wanted = graph.as_specified(floats(graph.as_maps(inputs)))
    assert relative_error(in_onnx_runtime(model, inputs, tmp_path)[0], wanted) < 1e-3


SHIFTED = Expression("add", (Expression("mul", (X, 0.9), "Tensor"), 0.25), "Tensor")
UNUSUAL = [
    Expression("relu", (SHIFTED,)),
    Expression("selu", (SHIFTED,)),
    Expression("softplus", (X, 3, 20)),
    Expression("where", (Expression("gt", (X, 0), "Scalar"), X, Expression("expm1", (X,))), "self"),
]


@pytest.mark.parametrize("function", UNUSUAL, ids=lambda function: function.op)
def test_any_function_is_taken(function, tmp_path):
    net, x = FloatBuilder(FloatInput((), "x", (1, 99), 1)), np.sinh(np.linspace(-9, 9, 99, dtype=np.float32))
    graph, x = net.finish({"y": FloatOutput((net.add(Activation((0,), function)),))}), x.reshape(1, 1, 1, 99)
    assert np.allclose(in_onnx_runtime(build_model(graph), [x], tmp_path)[0], graph(x), rtol=1e-3, atol=1e-3)


class Fake(FloatBuilder):
    """Layers as the quantizers leave them."""

    def __init__(self, grid, channels):
        super().__init__(FloatInput((), "x", grid, channels))
        self.random = np.random.default_rng(0)

    def matrix(self, x, outputs, side=1, groups=1, steps=1):
        columns = side * side * self.shapes[x].channels // groups
        integers, bias = self.random.integers(-63, 64, (outputs, columns)), self.random.normal(0, 0.1, outputs)
        window = ir.Window((side, side), before=(side // 2,) * 2, after=(side // 2,) * 2)
        read = ir.Conv((), integers, bias, window, groups).read_channels.repeat(outputs // groups, axis=0)
        steps = np.broadcast_to(steps / np.mean(steps), self.shapes[x].channels)[read]
        weight = integers * self.random.uniform(0.5, 1, (outputs, 1)) / 36 / columns**0.5 / steps
        if side == groups == 1:
            return self.add(floatgraph.TrainedDense((x,), weight, bias, integers))
        return self.add(floatgraph.TrainedConv((x,), weight, bias, window, groups, integers))

    def rounded(self, x, low):
        steps = self.random.uniform(0.02, 0.04, self.shapes[x].channels)
        x = self.add(Activation((x,), RELU)) if not np.any(low) else x
        return self.add(floatgraph.Quantize((x,), steps, low, low + 255)), steps

    def tokens(self, x):
        groups = self.shapes[x].channels // 64
        x = self.sum([(self.random.uniform(0.5, 1.5, 64 * groups), x)], 0.1)
        rotation = ir.Conv((x,), np.tile(hadamard(64) / 8, (groups, 1)), np.zeros(64 * groups), ir.POINTWISE, groups)
        return self.add(floatgraph.QuantizeTokens((self.add(rotation),)))

    def finished(self, x):
        return self.finish({"y": FloatOutput((x,))})


def cnn():
    net, by_channel = Fake((9, 8), 4), -np.arange(112, 128)
    x, steps = net.rounded(0, -128)
    x, steps = net.rounded(net.matrix(x, 32, 3, steps=steps), 0)
    x = net.add(ir.MaxPool((x,), ir.Window((3, 3), (2, 2), (1, 1), (1, 1), (1, 1))))
    y, own = net.rounded(net.matrix(net.select(x, np.arange(1, 32, 2)), 16, steps=steps[1::2]), by_channel)
    y, own = net.rounded(net.matrix(y, 16, 3, 16, own), -100)
    x, steps = net.concat([net.select(x, np.arange(16)), y]), np.r_[steps[:16], own]
    y, _ = net.rounded(net.matrix(x, 32, 3, steps=steps), -128)
    x, steps = net.rounded(net.sum([(1, x), (1, y)]), 0)
    return net.finished(net.rounded(net.matrix(x, 8, steps=steps), -128)[0])


def transformer(width=128, grid=(3, 4), blocks=1):
    net, heads, count = Fake(grid, width), width // 64, grid[0] * grid[1]
    x = net.add(ir.Gather((0,), np.arange(-1, count)[None]))
    x = net.sum([(1, x), (1, net.add(ir.Constant((), net.random.normal(size=(1, count + 1, width)))))])
    for _ in range(blocks):
        y = net.tokens(net.add(Normalize((x,), 1e-6)))
        queries, keys, values = (net.matrix(y, width) for _ in range(3))
        scores = net.sum([(1 / 8, net.add(ir.MatMul((queries, keys), heads, "channels")))])
        y = net.add(ir.MatMul((net.add(Softmax((scores,), heads)), values), heads, "locations"))
        x = net.sum([(1, x), (0.5, net.matrix(net.tokens(y), width))])
        y = net.add(Activation((net.matrix(net.tokens(net.add(Normalize((x,), 1e-6))), 4 * width),), GELU))
        x = net.sum([(1, x), (0.5, net.matrix(net.tokens(y), width))])
    return net.finished(net.add(Softmax((net.add(floatgraph.GroupNormalize((x,), 1e-5, 4)),), 2)))


def images(graph):
    return np.random.default_rng(1).standard_normal((2, graph.input.channels, *graph.input.grid), np.float32)


@pytest.mark.parametrize(
    ("make", "kernel", "count"), [(cnn, "QLinearConv", 5), (transformer, "MatMulIntegerToFloat", 6)]
)
def test_onnx_runtime_runs_every_matrix_in_integers(make, kernel, count, tmp_path):
    graph = make()
    found, kinds = in_onnx_runtime(build_model(graph), [images(graph)], tmp_path)
    assert relative_error(found, graph(images(graph))) < 0.01
    assert kinds.count(kernel) == count


@pytest.mark.slow
@pytest.mark.parametrize(("make", "count"), [(cnn, 5), (transformer, 4)])
def test_openvino_does_too(make, count, tmp_path):
    openvino, graph = pytest.importorskip("openvino"), make()
    onnx.save(build_model(graph), tmp_path / "model.onnx")
    compiled = openvino.Core().compile_model(tmp_path / "model.onnx", "CPU")
    assert relative_error(compiled(images(graph)).to_tuple(), graph(images(graph))) < 0.04
    layers = [
        {key: value.astype(str) for key, value in op.get_rt_info().items()}
        for op in compiled.get_runtime_model().get_ops()
    ]
    matrices = [each for each in layers if each["layerType"] in ("Convolution", "FullyConnected")]
    assert sum(each["runtimePrecision"] in ("u8", "i8") for each in matrices) >= count
