"""A Conv op whose sums stay wide, and the maxima."""

from dataclasses import replace
from functools import reduce

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.fixed_point import by_weight
from hcompile.compiler.ir.ranges import Range, exact_type
from hcompile.targets.onnx_builder import ints, window_attributes
from hcompile.targets.onnx_int8 import arithmetic, channels, runs, spatial
from hcompile.targets.onnx_int8.encoding import Encoded, Wanted, as_bytes, with_offset
from hcompile.targets.onnx_int8.nodes import F32, F64, U8, Nodes

MOST_SHARES, MOST_GROUPED_SHARES = 2, 8  # more convolutions in float32 take longer than one matrix on the taps


def convolve(nodes: Nodes, op: ir.Conv, x: Encoded, result: Range, wanted: Wanted) -> Encoded:
    outputs, groups, is_pointwise = len(op.bias), op.groups, op.window == ir.POINTWISE
    by_group = op.weight.reshape(groups, outputs // groups, -1)
    if is_pointwise and (by_group == by_group[0]).all():
        return runs.convolve(nodes, op, x, result, wanted)
    in_bytes = x.range.span < 256 and x.range.channels >= channels.LANES
    most = MOST_GROUPED_SHARES if groups > 1 else 0 if in_bytes else MOST_SHARES
    if shares := _exact_shares(op, x.range, most):
        return _in_float32(nodes, op, shares, with_offset(nodes, x, F32), result, wanted)
    if groups == 1:
        x = (in_bytes and as_bytes(nodes, x)) or x
        matrix = ir.Dense((), op.weight, op.bias)
        return arithmetic.dense(nodes, matrix, spatial.windows(nodes, op.window, x), result, wanted)
    taps = with_offset(nodes, spatial.windows(nodes, op.window, x), F64)
    if groups == outputs == x.range.channels:  # the transposes below would take ten times as long
        rows = nodes("Reshape", taps.name, ints(-1, op.window.size, groups))
        sums = nodes("ReduceSum", nodes("Mul", rows, op.weight.T.astype(F64)), ints(1), keepdims=0)
    else:
        rows = nodes("Reshape", taps.name, ints(-1, op.window.size, groups, x.range.channels // groups))
        rows = nodes("Reshape", nodes("Transpose", rows, perm=[2, 0, 1, 3]), ints(groups, -1, by_group.shape[2]))
        sums = nodes("Transpose", nodes("MatMul", rows, by_group.swapaxes(1, 2).astype(F64)), perm=[1, 0, 2])
    return Encoded.of(nodes("Reshape", sums, ints(-1, *taps.grid, outputs)), F64, result, op.bias, taps.step)


def max_pool(nodes: Nodes, op: ir.MaxPool, x: Encoded, result: Range) -> Encoded:
    def pooled(name: str) -> str:
        return nodes.channels_first(name, lambda maps: nodes.max_pool(op.window, maps, x.grid))

    if x.dtype != U8:
        return replace(x, name=pooled(x.name), range=result)
    source = channels.packed(nodes, channels.origin(nodes, x))
    return replace(x, name=channels.alone(nodes, source._replace(name=pooled(source.name))), range=result)


def reduce_max(nodes: Nodes, op: ir.ReduceMax, x: Encoded, result: Range) -> Encoded:
    if np.ptp(x.offset.reshape(op.groups, -1), axis=1).any():
        x = with_offset(nodes, x, exact_type(x.range.magnitude))
    run = x.range.channels // op.groups
    cut = nodes("Reshape", x.name, ints(-1, *x.grid, op.groups, run))
    return replace(x, name=nodes("ReduceMax", cut, axes=[4], keepdims=0), range=result, offset=x.offset[::run])


def _exact_shares(op: ir.Conv, x: Range, most: int) -> list[np.ndarray] | None:
    """A few weights that add up to the op's, each of whose sums stay within float32."""
    sizes = by_weight(op, x.magnitudes)
    for count in range(1, most + 1):
        shares = [(op.weight + number) // count for number in range(count)]
        if max(x.magnitude, (np.abs(shares) * sizes).sum(axis=2).max()) <= ir.FLOAT32_LIMIT:
            return shares
    return None


def _in_float32(
    nodes: Nodes, op: ir.Conv, shares: list[np.ndarray], x: Encoded, result: Range, wanted: Wanted
) -> Encoded:
    attributes = window_attributes(op.window)

    def sums(weight: np.ndarray) -> str:
        kernels = (replace(op, weight=weight).kernels.transpose(0, 3, 1, 2) * (x.step / wanted.step)).astype(F32)
        y = nodes.channels_first(x.name, lambda maps: nodes("Conv", maps, kernels, group=op.groups, **attributes))
        # The optimiser would move a gain into the weights, where the sums need not be exact. It stops at a Reshape.
        return nodes("Reshape", y, ints(-1, *op.window.output_grid(x.grid), len(op.bias)))

    if len(shares) == 1:
        return Encoded.of(sums(op.weight), F32, result, op.bias, wanted.step)
    total = reduce(lambda a, b: nodes("Add", a, b), (nodes.cast(sums(each), F64) for each in shares))
    return Encoded.of(total, F64, result, op.bias, wanted.step)
