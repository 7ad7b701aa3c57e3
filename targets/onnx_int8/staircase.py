"""A Threshold op as table look-ups, together with what only depends on the same value."""

from dataclasses import replace
from typing import cast

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir import interpreter
from hcompile.compiler.ir.ranges import Range, exact_type
from hcompile.compiler.passes.patterns import Matcher
from hcompile.targets.onnx_builder import ints
from hcompile.targets.onnx_int8 import channels
from hcompile.targets.onnx_int8.encoding import Encoded, real, with_offset, with_step
from hcompile.targets.onnx_int8.nodes import F32, I32, U8, Nodes, Selection
from hcompile.targets.onnx_int8.rounding import FEWEST_BYTE_CHANNELS

LARGEST_TABLE = 2**14
LONGEST_TABLE = 2**16  # for a value that has as many elements
ELEMENTWISE = (ir.Sum, ir.Product, ir.Requantize, ir.Threshold)
BUCKETS = 2**11


def look_up(nodes: Nodes, op: ir.Threshold, x: Encoded, result: Range) -> Encoded:
    low, high = x.range.bounds
    if high - low < LARGEST_TABLE:
        return tabulated(nodes, op.levels[op.reached(np.arange(low, high + 1))], x, result)
    dtype = exact_type(x.range.magnitude + LARGEST_TABLE * (x.range.span < LARGEST_TABLE))
    low, high = (int(np.clip(end, low, high)) for end in (op.thresholds[0] - 1, op.thresholds[-1]))
    clipped = nodes("Clip", real(nodes, x, dtype), dtype.type(low), dtype.type(high))
    if high - low < LARGEST_TABLE:
        known = replace(x.range, low=x.range.low.clip(low, high), high=x.range.high.clip(low, high))
        return look_up(nodes, op, Encoded.of(clipped, dtype, known), result)
    levels = op.levels.clip(*result.bounds).astype(exact_type(result.magnitude))
    count = _count_reached(nodes, op.thresholds, nodes("Reshape", clipped, ints(1, -1)), dtype, low, high)
    found = nodes("Reshape", _take(nodes, levels, count), ints(-1, *x.grid, result.channels))
    return Encoded.of(found, levels.dtype, result)


def tabulated(nodes: Nodes, table: np.ndarray, x: Encoded, result: Range) -> Encoded:
    """`table` has an entry for each integer from the least of x's range to the greatest."""
    low, table = int(x.range.low.min()), table.clip(*result.bounds)
    offset, dtype = int(min(table.min(), 0)), U8
    if table.max() - offset > 255 or result.channels < FEWEST_BYTE_CHANNELS:
        offset, dtype = 0, exact_type(result.magnitude)
    if x.dtype == U8 and not np.ptp(x.offset):
        table = table.take(np.arange(256) + x.offset[0] - low, mode="clip")
        source = channels.origin(nodes, x)
        source = channels.packed(nodes, source) if dtype == U8 else Selection.of(x.name, result.channels)
    else:
        start = 0 if low <= 0 < low + len(table) else low  # a negative index counts from the end: no subtraction
        index = with_step(nodes, with_offset(nodes, x, F32, start))
        table, source = np.roll(table, low - start), Selection.of(index.name, result.channels)
    found = _take(nodes, (table - offset).astype(dtype), nodes.cast(nodes("Reshape", source.name, ints(1, -1)), I32))
    found = channels.alone(nodes, source._replace(name=nodes("Reshape", found, ints(-1, *x.grid, source.width))))
    return Encoded.of(found, dtype, result, offset)


class Tables:
    """Finds the values that are one function of one narrow value in all channels, such as the parts of a GELU."""

    def __init__(self, matcher: Matcher) -> None:
        self.ops, self.ranges, self.readers = matcher.ops, matcher.ranges, matcher.readers
        self.arguments: list[set[ir.Value]] = []  # all that each value is such a function of, itself included
        self.sources: dict[ir.Value, ir.Value | None] = {}
        for value, op in enumerate(self.ops):
            shared = set.intersection(*(self.arguments[x] for x in op.inputs)) if self._is_uniform(value) else set()
            # A look-up takes as long as five other passes, so it has to take the place of another.
            if shared and any(x in self.sources and len(self.readers[x]) == 1 for x in op.inputs):
                self.sources[value] = min(shared)
            elif isinstance(op, ir.Threshold):
                self.sources[value] = min(shared, default=None)
            is_biased = isinstance(op, ir.Sum) and np.ptp(op.bias)
            self.arguments.append((set() if is_biased else shared) | ({value} if self._is_narrow(value) else set()))

    def emit(self, nodes: Nodes, value: ir.Value, argument: Encoded, result: Range) -> Encoded:
        op, source = self.ops[value], cast(ir.Value, self.sources[value])
        tables = {source: np.arange(argument.range.low.min(), argument.range.high.max() + 1)}
        for x in (x for x in range(source + 1, value + 1) if x == value or source in self.arguments[x]):
            each = self.ops[x]
            if isinstance(each, ir.Sum):
                each = replace(each, gains=each.gains[:, :1], bias=each.bias[:1])
            tables[x] = interpreter.apply(each, [tables[given] for given in each.inputs])
        rest = op.bias - op.bias[0] if isinstance(op, ir.Sum) else 0
        y = tabulated(nodes, tables[value], argument, replace(result, low=result.low - rest, high=result.high - rest))
        return replace(y, range=result, offset=y.offset + rest)

    def _is_uniform(self, value: ir.Value) -> bool:
        op, channels = self.ops[value], self.ranges[value].channels
        if isinstance(op, ir.Sum) and np.ptp(op.gains, axis=1).any():
            return False
        return isinstance(op, ELEMENTWISE) and all(self.ranges[x].channels == channels for x in op.inputs)

    def _is_narrow(self, value: ir.Value) -> bool:
        """What only a rounding reads is left out: that makes the table shorter, and it may not be held exactly."""
        known, (first, *others) = self.ranges[value], self.readers[value] or [None]
        entries = known.high.max() - known.low.min()
        is_small = entries < max(LARGEST_TABLE, min(known.locations * known.channels, LONGEST_TABLE))
        return bool(is_small and (others or not isinstance(first, ir.Requantize)))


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
