"""Ops that treat every run of channels alike. Each run is taken as a location, which only changes the shape."""

from dataclasses import replace

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.ranges import Range, exact_type
from hcompile.targets.onnx_builder import ints
from hcompile.targets.onnx_int8 import arithmetic
from hcompile.targets.onnx_int8.encoding import Encoded, Wanted, with_offset
from hcompile.targets.onnx_int8.nodes import Nodes


def convolve(nodes: Nodes, op: ir.Conv, x: Encoded, result: Range, wanted: Wanted) -> Encoded:
    """A pointwise Conv whose groups share one matrix."""
    outputs = len(op.bias) // op.groups
    matrix = ir.Dense((), op.weight[:outputs], np.zeros(outputs, np.int64))
    unbiased = _cut_range(replace(result, low=result.low - op.bias, high=result.high - op.bias), op.groups)
    wanted = wanted._replace(window=wanted.window + np.abs(op.bias).max())
    y = _rejoined(nodes, arithmetic.dense(nodes, matrix, _cut(nodes, x, op.groups), unbiased, wanted), x, result)
    return replace(y, offset=y.offset + op.bias)


def broadcast(
    nodes: Nodes, op: ir.Product | ir.Sum, x: Encoded, spread: ir.Select, few: Encoded, result: Range, wanted: Wanted
) -> Encoded | None:
    """`op` on x and on `spread` of a few channels, if that repeats each over a run."""
    groups, length = few.range.channels, result.channels // few.range.channels
    if not np.array_equal(spread.channels, np.arange(groups).repeat(length)) or x.range.channels != result.channels:
        return None
    if (isinstance(op, ir.Sum) and (np.ptp(op.gains, axis=1).any() or np.ptp(op.bias))) or x.grid != few.grid:
        return None
    given, known = [_cut(nodes, each, groups) for each in (x, few)], _cut_range(result, groups)
    if isinstance(op, ir.Product):
        return _rejoined(nodes, arithmetic.product(nodes, given, known, wanted), x, result)
    total = replace(op, gains=op.gains[:, :length], bias=op.bias[:length])
    return _rejoined(nodes, arithmetic.weighted_sum(nodes, total, given, known, wanted), x, result)


def _cut_range(known: Range, groups: int) -> Range:
    rows, columns = known.grid or (1, 1)
    low, high = known.low.reshape(groups, -1).min(axis=0), known.high.reshape(groups, -1).max(axis=0)
    return Range((rows, columns * groups), low, high, known.reach)


def _cut(nodes: Nodes, x: Encoded, groups: int) -> Encoded:
    if np.ptp(x.offset.reshape(groups, -1), axis=0).any():
        x = with_offset(nodes, x, exact_type(x.range.magnitude))
    y = replace(x, range=_cut_range(x.range, groups), offset=x.offset[: x.range.channels // groups])
    return replace(y, name=nodes("Reshape", x.name, ints(-1, *y.grid, y.range.channels)))


def _rejoined(nodes: Nodes, y: Encoded, x: Encoded, result: Range) -> Encoded:
    name = nodes("Reshape", y.name, ints(-1, *x.grid, result.channels))
    return replace(y, name=name, range=result, offset=np.resize(y.offset, result.channels))
