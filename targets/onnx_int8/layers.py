"""A layer from bytes to bytes as one QLinearConv, where its float rounding provably equals the integer one."""

import math
from dataclasses import replace
from functools import reduce
from typing import cast

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir import interpreter
from hcompile.compiler.ir.fixed_point import by_weight
from hcompile.compiler.ir.ranges import Range
from hcompile.targets.onnx_builder import ints, window_attributes
from hcompile.targets.onnx_int8 import channels, spatial
from hcompile.targets.onnx_int8.encoding import Encoded, as_bytes
from hcompile.targets.onnx_int8.nodes import F32, U8, Nodes, Selection


def layer(nodes: Nodes, chain: list[ir.Op], x: Encoded, sums: Range, result: Range) -> Encoded | None:
    """A weighted sum of x and the ops after it: perhaps a clip and a gain, then a rounding."""
    op = _as_convolution(chain[0], x.range)
    base = 0 if result.low.min() >= 0 and result.high.max() <= 255 else int(result.low.min())
    if not op or result.high.max() - base > 255 or op.weight.min() < -128 or op.weight.max() > 127:
        return None
    if not (rounding := _float_rounding(chain[1:], sums, base)) or not (given := as_bytes(nodes, x)):
        return None
    if op.window.is_padded and (given.offset.min() < -255 or given.offset.max() > 0):
        return None
    bias, scale, limits = rounding
    op = replace(op, bias=op.bias + bias)
    y = _in_blocks(nodes, op, given, scale) or _convolved(nodes, op, given, scale)
    if limits:
        y = y._replace(name=nodes("Clip", y.name, *map(np.uint8, limits)))
    return Encoded.of(channels.alone(nodes, y), U8, result, base)


def _float_rounding(chain: list[ir.Op], sums: Range, base: int) -> tuple[np.ndarray, np.ndarray, list[int]] | None:
    """The bias and scale at which the runtime gives the chain's values less `base`, and the clip that it then needs.

    Both are monotonic. So if they agree on either side of each of the chain's steps, they agree everywhere.
    """
    *before, rounding = chain
    assert isinstance(rounding, ir.Requantize)
    gain, added = np.ones(sums.channels, np.int64), np.zeros(sums.channels, np.int64)
    if before and isinstance(total := before[-1], ir.Sum):
        gain, added = total.gains[0], total.bias
    divisor, added = np.maximum(gain, 1), added - (base << rounding.shift)
    bias = added // divisor
    if gain.min() < 0 or len(gain) != sums.channels or np.abs(bias).max() >= ir.SUM_LIMIT:
        return None
    steps = -((added + rounding.half - (np.arange(1, 256)[:, None] << rounding.shift)) // divisor)
    points = np.vstack([sums.low, sums.high, steps - 1, steps]).clip(sums.low, sums.high)
    wanted = reduce(lambda x, op: interpreter.apply(op, [x]), chain, points) - base
    scale = (gain / 2**rounding.shift * (1 + 2.0**-23)).astype(F32)  # a hair too large, so that ties go up
    if not gain.all():  # such a channel is a constant: a bias so large that the sums do not count
        bias, scale = np.where(gain, bias, wanted[0] << 22), np.where(gain, scale, np.float32(2.0**-22))
    found = np.rint(np.float32(points + bias) * scale).clip(0, 255)
    limits = [int(wanted.min()), int(wanted.max())]
    return (bias, scale, limits * bool((found != wanted).any())) if (found.clip(*limits) == wanted).all() else None


def _convolved(nodes: Nodes, op: ir.Conv, x: Encoded, scale: np.ndarray) -> Selection:
    window, outputs, is_depthwise = op.window, len(op.bias), op.groups > 1 and op.kernels.shape[3] == 1
    source, offset, zero = channels.origin(nodes, x), x.offset, 0
    if op.groups == 1:
        source = channels.for_matrix(nodes, source, outputs * window.size // math.prod(window.stride))
    elif is_depthwise:
        read = np.arange(op.groups).repeat(outputs // op.groups)
        source, offset = channels.packed(nodes, source._replace(channels=source.channels[read])), offset[read]
    else:
        source = Selection.of(x.name, x.range.channels)
    if window.is_padded:
        zero = -int(offset[0])
        if np.ptp(offset):  # the runtime pads all channels with one byte
            source = spatial.padded(nodes, source, x.grid, window, -offset)
            window = window._replace(before=(0, 0), after=(0, 0))
    bias = op.bias + (op.weight * by_weight(op, x.offset + zero)).sum(axis=1)
    rows = source.scattered(np.arange(outputs)) if is_depthwise else np.arange(outputs)  # spare ones repeat the first
    kernels = source.scattered(op.kernels) if op.groups == 1 else op.kernels[rows]
    attributes = window_attributes(window) | {"group": source.width if is_depthwise else op.groups}
    y = channels.linear_convolution(nodes, source.name, kernels, bias[rows], scale[rows], zero, **attributes)
    return source._replace(name=y.name) if is_depthwise else y


def _in_blocks(nodes: Nodes, op: ir.Conv, x: Encoded, scale: np.ndarray) -> Selection | None:
    """For the three channels of an image: neighbouring columns are read as the channels of one, and written so too."""
    window, (rows, columns), outputs = op.window, op.window.output_grid(x.grid), len(op.bias)
    block = math.lcm(channels.QUAD, window.stride[1])
    blocks, made = x.columns // block, block // window.stride[1]
    if x.range.channels >= channels.QUAD or op.groups > 1 or x.columns % block or columns != blocks * made:
        return None
    taps = window.taps(x.grid)[1][:, :made]
    before, after = max(-int(taps.min() // block), 0), max(int(taps.max() // block), 0)
    kernels = np.zeros((made, outputs, window.kernel[0], (before + 1 + after) * block, x.range.channels), np.int64)
    for place in range(made):
        kernels[place][:, :, taps[:, place] + before * block] = op.kernels
    own = (before + 1 + after, 1, 1, before, after)
    wider = ir.Window(*((by_rows, by_columns) for (by_rows, _), by_columns in zip(window, own, strict=True)))
    offset = np.tile(x.offset, block)
    name = nodes("Reshape", x.name, ints(-1, x.grid[0], blocks, len(offset)))
    joined = Encoded.of(name, U8, Range((x.grid[0], blocks), offset, offset + 255, x.range.reach), offset)
    whole = ir.Conv((), kernels.reshape(made * outputs, -1), np.tile(op.bias, made), wider, 1)
    y = channels.alone(nodes, _convolved(nodes, whole, joined, np.tile(scale, made)))
    return Selection.of(nodes("Reshape", y, ints(-1, rows, columns, outputs)), outputs)


def _as_convolution(op: ir.Op, x: Range) -> ir.Conv | None:
    if isinstance(op, ir.Dense):
        return ir.Conv(op.inputs, op.weight, op.bias, ir.POINTWISE, 1)
    if not isinstance(op, ir.Resample) or not x.grid:
        return cast(ir.Conv, op)
    indices, grid = (op.row_index, op.column_index), x.grid
    rows, columns = (max(int(index[:2, 0].max()), 1) for index in indices)
    window = ir.Window((op.row_index.shape[1], op.column_index.shape[1]), (rows, columns))
    is_sliding = all(np.array_equal(index.T, taps) for index, taps in zip(indices, window.taps(grid), strict=True))
    if not is_sliding or np.ptp(op.row_weight, axis=0).any() or np.ptp(op.column_weight, axis=0).any():
        return None
    kernel = np.outer(op.row_weight[0], op.column_weight[0]).ravel()
    return ir.Conv(op.inputs, np.tile(kernel, (x.channels, 1)), np.zeros(x.channels, np.int64), window, x.channels)
