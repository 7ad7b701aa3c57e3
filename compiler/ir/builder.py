"""Builds a threshold graph op by op, proving each value's range as it goes."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from hcompile.compiler import ir
from hcompile.compiler.ir.dataflow import live_graph
from hcompile.compiler.ir.ranges import InvalidGraph, Range, infer, prove

UNBOUNDED = ir.SUM_LIMIT - 1


class TooWide(InvalidGraph):
    """For the accumulator width that was asked for."""


def integers(values: ArrayLike) -> np.ndarray:
    # Clipped, so that an absurd constant fails the range proof instead of wrapping.
    return np.rint(np.clip(values, -(2**40), 2**40)).astype(np.int64)


def distinct_steps(starts: np.ndarray, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of the levels of a staircase that start at one place, the last is kept."""
    is_last = np.append(np.diff(starts) > 0, True)
    return starts[is_last], levels[is_last]


class Builder:
    def __init__(self, accumulator_bits: int | None = None) -> None:
        """Weighted sums stay below `sum_limit`, and all else below `value_limit`."""
        self.sum_limit = 2 ** (accumulator_bits - 1) if accumulator_bits else ir.SUM_LIMIT
        self.value_limit = max(self.sum_limit, ir.OUTPUT_LIMIT)
        self.ops: list[ir.Op] = []
        self.ranges: list[Range] = []
        self.labels: list[str] = []
        self.label = "input"

    def add(self, op: ir.Op) -> ir.Value:
        try:
            self.ranges.append(infer(op, [self.ranges[source] for source in op.inputs]))
        except InvalidGraph as error:
            raise InvalidGraph(f"cannot compile {self.label} ({type(op).__name__}): {error}") from None
        self.ops.append(op)
        self.labels.append(self.label)
        return len(self.ops) - 1

    def dense(self, x: ir.Value, weight: ArrayLike) -> ir.Value:
        matrix = np.atleast_2d(integers(weight))
        return self.add(ir.Dense((x,), matrix, np.zeros(len(matrix), np.int64)))

    def sum(self, terms: Sequence[tuple[ArrayLike, ir.Value]], bias: ArrayLike = 0) -> ir.Value:
        constants = [integers(each) for each in (bias, *(gain for gain, _ in terms))]
        channels = max(*(each.size for each in constants), *(self.ranges[x].channels for _, x in terms))
        offsets, *gains = (np.broadcast_to(each, channels) for each in constants)
        first = terms[0][1]
        if len(terms) == 1 and (gains[0] == 1).all() and not offsets.any() and channels == self.ranges[first].channels:
            return first
        return self.add(ir.Sum(tuple(x for _, x in terms), np.stack(gains), offsets.copy()))

    def requantize(self, x: ir.Value, shift: int = 0, low: int = -UNBOUNDED, high: int = UNBOUNDED) -> ir.Value:
        known = self.ranges[x]
        if shift == 0 and low <= known.low.min() and known.high.max() <= high:
            return x
        if shift == 0 and isinstance(first := self.ops[x], ir.Requantize) and low <= first.high and first.low <= high:
            return self.requantize(first.inputs[0], first.shift, max(low, first.low), min(high, first.high))
        reached = infer(ir.Requantize((x,), int(shift), int(low), int(high)), [known])
        return self.add(ir.Requantize((x,), int(shift), *reached.bounds))

    def staircase(self, x: ir.Value, starts: np.ndarray, levels: ArrayLike) -> ir.Value:
        """levels[k] from starts[k] on; levels[0] below that too."""
        heights = integers(levels)
        rises = np.flatnonzero(np.diff(heights)) + 1
        if not rises.size:
            return self.sum([(0, x)], heights[0])
        return self.add(ir.Threshold((x,), int(heights[0]), integers(starts)[rises], np.diff(heights)[rises - 1]))

    def product(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.add(ir.Product((a, b)))

    def maximum(self, *values: ir.Value) -> ir.Value:
        """Pair by pair, as max(a, b) = b + relu(a - b)."""
        if len(values) == 1:
            return values[0]
        a, b, *others = values
        low = max(int(self.ranges[x].low.min()) for x in (a, b))
        high = max(int(self.ranges[x].high.max()) for x in (a, b))
        excess = self.requantize(self.sum([(1, a), (-1, b)]), 0, 0)
        larger = self.requantize(self.sum([(1, b), (1, excess)]), 0, low, high)  # tightens only the proof
        return self.maximum(*others, larger)

    def largest_channels(self, x: ir.Value, groups: int = 1) -> ir.Value:
        """ReduceMax in basic ops: half against half, until one is left of each group."""
        while (width := self.ranges[x].channels // groups) > 1:
            half = (np.arange(groups)[:, None] * width + np.arange((width + 1) // 2)).ravel()
            x = self.maximum(self.select(x, half), self.select(x, half + width // 2))
        return x

    def select(self, x: ir.Value, channels: ArrayLike) -> ir.Value:
        index = integers(channels)
        if np.array_equal(index, np.arange(self.ranges[x].channels)):
            return x
        source = self.ops[x]
        if isinstance(source, ir.Select):
            return self.select(source.inputs[0], source.channels[index])
        return self.add(ir.Select((x,), index))

    def concat(self, parts: Sequence[ir.Value]) -> ir.Value:
        return parts[0] if len(parts) == 1 else self.add(ir.Concat(tuple(parts)))

    def finish(self, outputs: Mapping[str, Sequence[ir.Part]]) -> ir.Graph:
        graph, _ = live_graph(self.ops, self.labels, outputs)
        for op, label, proven in zip(graph.ops, graph.labels, prove(graph), strict=True):
            limit = self.sum_limit if isinstance(op, ir.WEIGHTED_SUMS) else self.value_limit
            if proven.reach >= limit:
                raise TooWide(
                    f"{label} ({type(op).__name__}) needs {proven.reach.bit_length() + 1} bits, "
                    f"not {limit.bit_length()}; `hcompile budget --calib DATA` looks for widths that fit"
                )
        return graph
