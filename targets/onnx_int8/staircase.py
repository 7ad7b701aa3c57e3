"""A Threshold op as table look-ups."""

from dataclasses import replace

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir import interpreter
from hcompile.compiler.ir.ranges import Range, exact_type
from hcompile.targets.onnx_builder import ints
from hcompile.targets.onnx_int8 import channels
from hcompile.targets.onnx_int8.encoding import Encoded, byte_offset, real
from hcompile.targets.onnx_int8.nodes import F32, I32, U8, Nodes

LARGEST_TABLE = 2**14
BUCKETS = 2**11


def look_up(nodes: Nodes, op: ir.Threshold, x: Encoded, result: Range) -> Encoded:
    source = x.range
    low, high = int(source.low.min()), int(source.high.max())
    dtype = exact_type(source.magnitude + LARGEST_TABLE * (source.span < LARGEST_TABLE))
    flat = nodes("Reshape", real(nodes, x, dtype), ints(1, -1))
    if high - low >= LARGEST_TABLE:
        low, high = (int(np.clip(end, low, high)) for end in (op.thresholds[0] - 1, op.thresholds[-1]))
        flat = nodes("Clip", flat, dtype.type(low), dtype.type(high))
    levels = op.levels.clip(result.low.min(), result.high.max()).astype(exact_type(result.magnitude))
    if high - low < LARGEST_TABLE:
        table = levels[op.reached(np.arange(low, high + 1))]
        start = 0 if low <= 0 <= high else low  # a negative index counts from the end, which saves a subtraction
        found = _take(nodes, np.roll(table, low - start), nodes.cast(nodes.affine(flat, dtype, bias=-start), I32))
    else:
        found = _take(nodes, levels, _count_reached(nodes, op.thresholds, flat, dtype, low, high))
    return Encoded.of(nodes("Reshape", found, ints(-1, *x.grid, source.channels)), levels.dtype, result)


def look_up_bytes(nodes: Nodes, op: ir.Threshold, x: Encoded, result: Range) -> Encoded | None:
    """From bytes to bytes."""
    offset = byte_offset(result)
    if x.dtype != U8 or np.ptp(x.offset) or offset is None or np.ptp(offset):
        return None
    table = op.levels[op.reached(np.arange(256) + x.offset[0])] - offset.min()
    source = channels.packed(nodes, channels.origin(nodes, x))
    found = _take(nodes, table.clip(0, 255).astype(U8), nodes.cast(nodes("Reshape", source.name, ints(1, -1)), I32))
    name = channels.alone(nodes, source._replace(name=nodes("Reshape", found, ints(-1, *x.grid, source.width))))
    return Encoded.of(name, U8, result, offset)


def sum_of_staircases(
    nodes: Nodes, op: ir.Sum, terms: list[ir.Op], sources: list[Encoded], result: Range
) -> Encoded | None:
    """Steps and clips of one value, such as the two parts of GELU, as one table."""
    x, kinds = sources[0], {type(term) for term in terms}
    low, high = int(x.range.low.min()), int(x.range.high.max())
    is_uniform = not np.ptp(op.gains, axis=1).any() and x.range.channels == result.channels
    if kinds != {ir.Threshold, ir.Requantize} or not is_uniform or not 0 < high - low < LARGEST_TABLE:
        return None
    points = np.arange(low, high + 1)
    levels = op.gains[:, 0] @ np.stack([interpreter.apply(term, [points]) for term in terms])
    unbiased = replace(result, low=result.low - op.bias, high=result.high - op.bias)
    table = look_up(nodes, ir.Threshold((), int(levels[0]), points[1:], np.diff(levels)), x, unbiased)
    return replace(table, range=result, offset=op.bias)


def _take(nodes: Nodes, table: np.ndarray, index: str) -> str:
    """Five times as fast as Gather."""
    return nodes("GatherElements", table[None], index, axis=1)


def _count_reached(nodes: Nodes, thresholds: np.ndarray, x: str, dtype: np.dtype, low: int, high: int) -> str:
    """A logarithm picks a bucket, and exact comparisons finish. Buckets overlap, so the logarithm may be inexact."""
    lift = 0 if low > 0 and high > 4 * low else 1 - low
    first, density = np.log(low + lift), BUCKETS / np.log((high + lift) / (low + lift))
    buckets = np.arange(BUCKETS + 2)
    at_least, at_most = (
        np.searchsorted(thresholds, np.exp(first + (buckets + edge) / density) - lift, side="right")
        for edge in (-0.75, 0.75)
    )
    lifted = nodes.affine(x, dtype, bias=lift)
    logarithm = nodes("Log", lifted if dtype == F32 else nodes.cast(lifted, F32))
    bucket = nodes.cast(nodes.affine(logarithm, F32, density, 0.5 - first * density), I32)
    count = _take(nodes, at_least.astype(I32), bucket)
    rounds = int((at_most - at_least).max()).bit_length()
    padded = np.concatenate([thresholds.clip(low, None), np.full(2**rounds, np.inf)])
    padded[padded > high] = np.inf
    for stride in 2 ** np.arange(rounds)[::-1]:
        reached = nodes("GreaterOrEqual", x, _take(nodes, padded[stride - 1 :].astype(dtype), count))
        count = nodes("Add", count, nodes.affine(nodes.cast(reached, I32), I32, stride))
    return count
