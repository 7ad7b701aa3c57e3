"""A fake-quantized float graph as one ONNX model. Its tensors are [N, C, H, W], and TensorRT lists all its ops."""

from functools import reduce

import numpy as np
import onnx

from hcompile.compiler import ir
from hcompile.compiler.ir.floatgraph import Activation, FloatGraph, Maximum, Normalize, Quantize, TrainedDense
from hcompile.errors import prefixed
from hcompile.targets.onnx_builder import OnnxBuilder, ints
from hcompile.targets.onnx_interface import Interface
from hcompile.targets.onnx_qdq.activations import activation

ZERO = np.int8(0)


def build_model(graph: FloatGraph) -> onnx.ModelProto:
    inputs = {op.name: (op.channels, *op.grid) for op in graph.inputs.values()}
    outputs = {
        name: (
            sum(int(np.prod(graph.shapes[x].grid)) for x in values),
            *[graph.shapes[values[0]].channels] * (not squeezed),
        )
        for name, (values, squeezed) in graph.outputs.items()
    }
    interface = Interface(inputs, outputs, graph.specs)
    nodes = OnnxBuilder(interface.names)
    names = [interface.read(nodes, graph.input.name)]
    for value, op in enumerate(graph.ops[1:], start=1):
        nodes.scope = f"v{value}"
        with prefixed(graph.labels[value]):
            names.append(_emit(nodes, op, [names[x] for x in op.inputs], graph.shapes[op.inputs[0]].grid))
    for name, (values, _) in graph.outputs.items():
        nodes.scope, tail = name, outputs[name][1:]
        parts = [nodes("Reshape", nodes("Transpose", names[x], perm=[0, 2, 3, 1]), ints(0, -1, *tail)) for x in values]
        interface.write(nodes, name, parts)
    return interface.model(nodes)


def _emit(nodes: OnnxBuilder, op: ir.Op, inputs: list[str], grid: ir.Grid) -> str:
    x = inputs[0]
    match op:
        case TrainedDense():
            integers = (op.integers * np.sign(op.scales)[:, None]).astype(np.int8)[..., None, None]
            scales = np.abs(op.scales).astype(np.float32)
            weight = nodes("DequantizeLinear", integers, scales, np.zeros(len(scales), np.int8), axis=0)
            return nodes("Add", nodes("Conv", x, weight, kernel_shape=[1, 1]), _by_channel(op.bias))
        case Quantize():
            step = np.float32(op.step)
            x = x if (op.low, op.high) == (-128, 127) else nodes("Clip", x, step * op.low, step * op.high)
            if op.low < -128 or op.high > 127:
                return nodes("Mul", nodes("Round", nodes("Div", x, step)), step)
            return nodes("DequantizeLinear", nodes("QuantizeLinear", x, step, ZERO), step, ZERO)
        case ir.Resample():
            return _resample(nodes, op, x, grid)
        case ir.Sum() if ir.is_difference(op):
            return nodes("Sub", *inputs)
        case ir.Sum():
            pairs = zip(inputs, op.gains, strict=True)
            terms = [x if (gain == 1).all() else nodes("Mul", x, _by_channel(gain)) for x, gain in pairs]
            total = reduce(lambda a, b: nodes("Add", a, b), terms)
            return nodes("Add", total, _by_channel(op.bias)) if op.bias.any() or len(terms) > 1 else total
        case Normalize():
            x = nodes("Sub", x, nodes("ReduceMean", x, axes=[1])) if op.centred else x
            variance = nodes("ReduceMean", nodes("Pow", x, np.float32(2)), axes=[1])
            return nodes("Div", x, nodes("Sqrt", nodes("Add", variance, np.float32(op.eps))))
        case Activation():
            return activation(nodes, op.function, x)
        case Maximum():
            return nodes("Max", *inputs)
        case ir.Product():
            return nodes("Mul", *inputs)
        case ir.Concat():
            return nodes("Concat", *inputs, axis=1)
        case ir.Select() if op.is_slice:
            return nodes("Slice", x, op.channels[:1], op.channels[-1:] + 1, ints(1))
        case ir.Select():
            return nodes("Gather", x, op.channels, axis=1)
    raise TypeError(f"there is no ONNX rule for {type(op).__name__}")


def _by_channel(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32).reshape(1, -1, 1, 1)


def _resample(nodes: OnnxBuilder, op: ir.Resample, x: str, grid: ir.Grid) -> str:
    """By the op that runtimes have a kernel for, if there is one; else by a matrix along each axis."""
    taps = (op.row_index, op.row_weight), (op.column_index, op.column_weight)
    matrices = [ir.tap_matrix(*each, side) for each, side in zip(taps, grid, strict=True)]

    def is_made_of(*wanted: tuple[np.ndarray, np.ndarray]) -> bool:
        others = [ir.tap_matrix(*each, side) for each, side in zip(wanted, grid, strict=True)]
        return all(a.shape == b.shape and np.allclose(a, b) for a, b in zip(matrices, others, strict=True))

    if is_made_of(*map(ir.pooling_taps, grid)):
        return nodes("AveragePool", x, kernel_shape=[2, 2], strides=[2, 2])
    if is_made_of(*(ir.bilinear_taps(side, 2 * side) for side in grid)):
        return nodes("Resize", x, "", np.array([1, 1, 2, 2], np.float32), mode="linear")
    rows, columns = (each.astype(np.float32) for each in matrices)
    return nodes("MatMul", rows, nodes("MatMul", x, columns.T))
