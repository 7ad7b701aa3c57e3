"""A fake-quantized float graph as one ONNX model."""

import math
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import onnx

from hcompile.compiler import ir
from hcompile.compiler.ir import floatgraph
from hcompile.compiler.ir.dataflow import users
from hcompile.compiler.ir.floatgraph import FloatGraph, Shape
from hcompile.targets.onnx_builder import OnnxBuilder, ints
from hcompile.targets.onnx_interface import Interface
from hcompile.targets.onnx_qdq import attention, layers
from hcompile.targets.onnx_qdq.activations import activation
from hcompile.targets.onnx_qdq.tensors import Tensor, arranged, moved, real, settled

ON_ROWS = (ir.Gather, ir.MatMul, ir.ReduceMax, floatgraph.Softmax, floatgraph.QuantizeTokens)
ON_MAPS = (ir.MaxPool, ir.Resample, floatgraph.GroupNormalize)


def build_model(graph: FloatGraph) -> onnx.ModelProto:
    inputs, outputs = {op.name: (op.channels, *op.grid) for op in graph.inputs.values()}, {}
    for name, (values, squeezed) in graph.outputs.items():
        locations = sum(math.prod(graph.shapes[x].grid) for x in values)
        outputs[name] = (locations,) if squeezed else (locations, graph.shapes[values[0]].channels)
    interface, readers = Interface(inputs, outputs, graph.specs), users(graph.ops, graph.output_values)
    nodes, tensors = OnnxBuilder(interface.names), list[Tensor]()
    for value, (op, shape) in enumerate(zip(graph.ops, graph.shapes, strict=True)):
        nodes.scope, given = f"v{value}", [tensors[x] for x in op.inputs]
        if isinstance(op, floatgraph.FloatInput):
            y = Tensor(interface.read(nodes, op.name), shape)
        elif isinstance(op, ir.Constant):
            rows = op.values.reshape(-1, shape.channels).astype(np.float32)
            y = Tensor(interface.for_each_image(nodes, rows), shape, is_rows=True)
        else:
            as_rows = isinstance(op, ON_ROWS) or (not isinstance(op, ON_MAPS) and any(x.is_rows for x in given))
            y = _emit(nodes, op, [arranged(nodes, x, as_rows) for x in given], shape)
        tensors.append(settled(nodes, y) if y.remade and len(readers[value]) > 1 else y)
    for nodes.scope, (values, _) in graph.outputs.items():
        parts = [real(nodes, arranged(nodes, tensors[x], as_rows=True)) for x in values]
        rows = ints(0, -1, *outputs[nodes.scope][1:])
        interface.write(nodes, nodes.scope, [nodes("Reshape", part, rows) for part in parts])
    return interface.model(nodes)


def _emit(nodes: OnnxBuilder, op: ir.Op, given: list[Tensor], shape: Shape) -> Tensor:
    x = given[0]
    match op:
        case ir.Dense() | ir.Conv():
            return layers.matrix(nodes, op, x, shape)
        case floatgraph.Quantize():
            return layers.quantize(nodes, op, x)
        case floatgraph.QuantizeTokens():
            return layers.quantize_tokens(nodes, x)
        case ir.MatMul():
            return attention.matmul(nodes, op, x, given[1], shape)
        case floatgraph.Softmax() if len(x.heads) == op.groups:
            return attention.softmax(nodes, x)
        case ir.Sum() if len(given) == 1 and x.shape == shape:
            return x.times(op.gains[0], op.bias)
        case ir.Sum():
            return _sum(nodes, op, given, shape)
        case floatgraph.Activation() if op.is_relu and x.remade:
            return _relu(nodes, x)
        case ir.Select() | ir.Concat() | ir.MaxPool():
            return _moving(nodes, op, given, shape)
    return Tensor(_in_float(nodes, op, [real(nodes, each) for each in given], x), shape, x.is_rows)


def _in_float(nodes: OnnxBuilder, op: ir.Op, inputs: list[str], first: Tensor) -> str:
    x, (grid, channels), axes = inputs[0], first.shape, [-1 if first.is_rows else 1]
    match op:
        case ir.Resample():
            return _resample(nodes, op, x, grid)
        case ir.Gather():  # -1 is the row of zeros
            index = op.index.ravel() % (math.prod(grid) + 1)
            return nodes("Gather", nodes("Pad", x, ints(0, 0, 0, 0, 1, 0)), index, axis=1)
        case ir.ReduceMax():
            return nodes("ReduceMax", nodes("Reshape", x, ints(0, 0, op.groups, -1)), axes=[3], keepdims=0)
        case floatgraph.Softmax():
            shares = nodes("Softmax", nodes("Reshape", x, ints(0, 0, op.groups, -1)), axis=3)
            return nodes("Reshape", shares, ints(0, 0, channels))
        case floatgraph.Normalize():
            x = nodes("Sub", x, nodes("ReduceMean", x, axes=axes)) if op.centred else x
            variance = nodes("ReduceMean", nodes("Pow", x, np.float32(2)), axes=axes)
            return nodes("Div", x, nodes("Sqrt", nodes("Add", variance, np.float32(op.eps))))
        case floatgraph.GroupNormalize():
            runs, ones = nodes("Reshape", x, ints(0, op.groups, -1)), np.ones(op.groups, np.float32)
            runs = nodes("InstanceNormalization", runs, ones, 0 * ones, epsilon=float(op.eps))
            return nodes("Reshape", runs, ints(0, channels, *grid))
        case floatgraph.Activation():
            return activation(nodes, op.function, x)
        case floatgraph.Maximum():
            return nodes("Max", *inputs)
        case ir.Product():
            return nodes("Mul", *inputs)
    raise TypeError(f"there is no ONNX rule for {type(op).__name__}")


def _sum(nodes: OnnxBuilder, op: ir.Sum, terms: list[Tensor], shape: Shape) -> Tensor:
    def made(gain: Any, bias: Any) -> str:
        first, *others = (x.times(own * gain) for x, own in zip(terms, op.gains, strict=True))
        first = first.times(1, op.bias * gain + bias + sum(x.bias for x in others))
        return reduce(lambda total, x: nodes("Add", total, real(nodes, replace(x, bias=0))), others, real(nodes, first))

    if ir.is_difference(op):
        return Tensor(nodes("Sub", *(real(nodes, x) for x in terms)), shape, terms[0].is_rows)
    return Tensor(made(1, 0), shape, terms[0].is_rows, remade=made)


def _relu(nodes: OnnxBuilder, x: Tensor) -> Tensor:
    def made(gain: Any, bias: Any) -> str:
        positive = nodes("Relu", real(nodes, x.times(np.abs(gain))))
        return real(nodes, Tensor(positive, x.shape, x.is_rows).times(np.sign(gain), bias))

    return Tensor(made(1, 0), x.shape, x.is_rows, remade=made)


def _moving(nodes: OnnxBuilder, op: ir.Select | ir.Concat | ir.MaxPool, given: list[Tensor], shape: Shape) -> Tensor:
    """Bytes stay bytes, and each channel takes its gain and bias along."""
    if any(x.zero is None or x.factor or np.min(x.gain) < 0 for x in given):
        given = [settled(nodes, x) for x in given]
    elif len({x.zero for x in given}) > 1:
        given = [_without_zero_point(nodes, x) for x in given]
    x, axis = given[0], 2 if given[0].is_rows else 1
    gain, bias = np.hstack([[np.broadcast_to(each, x.shape.channels) for each in (x.gain, x.bias)] for x in given])
    if isinstance(op, ir.Select):
        gain, bias = gain[op.channels], bias[op.channels]
    match op:
        case ir.Concat():
            name = nodes("Concat", *(each.name for each in given), axis=axis)
        case ir.Select() if op.is_slice:
            name = nodes("Slice", x.name, op.channels[:1], op.channels[-1:] + 1, ints(axis))
        case ir.Select():
            name = nodes("Gather", x.name, op.channels, axis=axis)
        case ir.MaxPool():
            name = nodes.max_pool(op.window, x.name, x.shape.grid)
    return moved(nodes, replace(x, shape=shape, gain=gain, bias=bias), name)


def _without_zero_point(nodes: OnnxBuilder, x: Tensor) -> Tensor:
    raised = replace(x, zero=0, bias=x.bias - x.gain * x.zero)
    return moved(nodes, raised, nodes("Add", x.name, np.float32(x.zero))) if x.zero else x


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
