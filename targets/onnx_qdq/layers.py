"""Roundings, and the matrices that read them, in the forms that runtimes turn into their int8 kernels."""

from dataclasses import replace
from typing import Any

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.fixed_point import by_weight
from hcompile.compiler.ir.floatgraph import Quantize, Shape, Trained
from hcompile.targets.onnx_builder import OnnxBuilder, ints, window_attributes
from hcompile.targets.onnx_qdq.tensors import Tensor, arranged, moved, real, rounded, settled

# On either side of 0. With more, the products that saturate on x86 without VNNI add more error than rounding does.
TOKEN_STEPS = 104


def quantize(nodes: OnnxBuilder, op: Quantize, x: Tensor) -> Tensor:
    if not any(map(np.ndim, (op.step, op.low, op.high))) and op.low >= -128 and op.high <= 127:
        name, step, zero = real(nodes, x), np.float32(op.step), np.int8(0)  # the only form that TensorRT takes
        name = name if (op.low, op.high) == (-128, 127) else nodes("Clip", name, step * op.low, step * op.high)
        name = nodes("DequantizeLinear", nodes("QuantizeLinear", name, step, zero), step, zero)
        return Tensor(name, x.shape, x.is_rows)
    span = op.high - op.low
    zero_point = -int(np.min(op.low)) if not np.ptp(op.low) and -255 <= np.min(op.low) <= 0 else 0
    x = x.times(1 / op.step, -op.low - zero_point)
    is_whole = x.zero is not None and not x.factor and np.allclose(x.gain, 1)  # as pixels are
    name = real(nodes, replace(x, gain=1, bias=np.rint(x.bias)) if is_whole else x)
    if np.any(span != 255):
        name = nodes("Min", nodes("Max", name, np.float32(-zero_point)), x.by_channel(span - zero_point))
    steps = Tensor(nodes("Round", name), x.shape, x.is_rows)
    if np.max(span) <= 255:
        steps = replace(steps, name=rounded(nodes, name, zero_point), zero=zero_point)
    return steps.times(op.step, (op.low + zero_point) * op.step)


def quantize_tokens(nodes: OnnxBuilder, x: Tensor) -> Tensor:
    name = real(nodes, arranged(nodes, x, as_rows=True))
    least, most = (nodes(kind, name, axes=[2]) for kind in ("ReduceMin", "ReduceMax"))
    peak = nodes("Max", most, nodes("Neg", least), np.float32(1e-30))
    steps = rounded(nodes, nodes("Mul", name, nodes("Div", np.float32(TOKEN_STEPS), peak)), TOKEN_STEPS)
    return Tensor(steps, x.shape, True, gain=1 / TOKEN_STEPS, factor=peak, zero=TOKEN_STEPS)


def matrix(nodes: OnnxBuilder, op: ir.Dense | ir.Conv, x: Tensor, shape: Shape) -> Tensor:
    conv = op if isinstance(op, ir.Conv) else ir.Conv((), op.weight, op.bias, ir.POINTWISE, 1)
    by_group = conv.weight.reshape(conv.groups, -1, conv.weight.shape[1])
    if x.is_rows and conv.window == ir.POINTWISE and conv.groups > 1 and (by_group == by_group[0]).all():
        runs = nodes("Reshape", real(nodes, x), ints(0, -1, by_group.shape[2]))
        sums = nodes("MatMul", runs, by_group[0].T.astype(np.float32))
        return Tensor(nodes("Reshape", sums, ints(0, -1, shape.channels)), shape, True, bias=op.bias)
    x = arranged(nodes, x, as_rows=x.is_rows and isinstance(op, ir.Dense))
    integers = op.integers if isinstance(op, Trained) else None
    if x.remade or (x.factor and np.any(x.bias)) or _row_scales(_folded(conv, x).weight, integers) is None:
        x = settled(nodes, x)
    if conv.window.is_padded and x.is_biased:
        if x.zero is None or not np.all(x.gain):
            x = settled(nodes, x)
        else:
            x, conv = _padded(nodes, conv.window, x), replace(conv, window=ir.Window(*conv.window[:3]))
    conv = _folded(conv, x)

    def made(gain: Any, bias: Any) -> str:
        weight, added = conv.weight * np.reshape(gain, (-1, 1)), conv.bias * gain + bias
        return _product(nodes, replace(conv, weight=weight, bias=added), integers, x, shape)

    return Tensor(made(1, 0), shape, x.is_rows, remade=made)


def _folded(op: ir.Conv, x: Tensor) -> ir.Conv:
    """The same function of x's tensor, away from the padding."""
    gain, bias = (by_weight(op, np.broadcast_to(each, x.shape.channels)) for each in (x.gain, x.bias))
    return replace(op, weight=op.weight * gain, bias=op.bias + (op.weight * bias).sum(axis=1))


def _row_scales(weight: np.ndarray, integers: np.ndarray | None) -> np.ndarray | None:
    """What each row of the integers is multiplied by, if that gives the weights."""
    if integers is None:
        return np.ones(len(weight))
    scales = (weight * integers).sum(axis=1) / np.maximum(np.square(integers, dtype=float).sum(axis=1), 1)
    return scales if (np.abs(weight - scales[:, None] * integers) <= np.abs(scales[:, None]) / 100).all() else None


def _padded(nodes: OnnxBuilder, window: ir.Window, x: Tensor) -> Tensor:
    """Bytes with the padding that stands for 0, which differs by channel."""
    pads = ints(0, 0, *window.before, 0, 0, *window.after)
    border = nodes("Pad", nodes("Expand", np.float32(0), ints(1, 1, *x.shape.grid)), pads, np.float32(1))
    name = nodes("Add", nodes("Pad", x.name, pads), nodes("Mul", border, x.by_channel(-x.bias / x.gain)))
    return moved(nodes, x, name)


def _product(nodes: OnnxBuilder, op: ir.Conv, integers: np.ndarray | None, x: Tensor, shape: Shape) -> str:
    def laid_out(weight: np.ndarray) -> np.ndarray:
        return weight.T if x.is_rows else replace(op, weight=weight).kernels.transpose(0, 3, 1, 2)

    weight: Any = laid_out(op.weight.astype(np.float32))
    inner, bias = [], op.bias
    scales = None if integers is None or np.abs(integers).max() > 127 else _row_scales(op.weight, integers)
    if scales is not None:
        is_whole = x.zero is not None and not x.is_rows  # then the bias is added in int32, and has to fit
        scales = np.maximum(np.abs(scales), is_whole * np.abs(bias) / ir.SUM_LIMIT).astype(np.float32)
        scales[scales == 0] = scales.max() or 1
        stored = laid_out(np.rint(op.weight / scales[:, None])).astype(np.int8)
        weight = nodes("DequantizeLinear", stored, scales, np.zeros(len(scales), np.int8), axis=int(x.is_rows))
        if is_whole:
            whole, bias = np.rint(bias / scales).astype(np.int32), 0 * bias
            inner = [nodes("DequantizeLinear", whole, scales, 0 * whole, axis=0)]
    if x.is_rows:
        sums = nodes("MatMul", x.name, weight)
    else:
        sums = nodes("Conv", x.name, weight, *inner, group=op.groups, **window_attributes(op.window))
    return real(nodes, Tensor(sums, shape, x.is_rows, bias=bias, factor=x.factor))
