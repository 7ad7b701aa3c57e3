"""Group and instance norms. Means, variances and 1/sigma are worked out on a grid of one location, and spread again."""

from collections.abc import Callable

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.builder import Builder
from hcompile.compiler.ir.fixed_point import Fixed, geometric_edges, shift, shift_to_fit
from hcompile.compiler.ir.floatgraph import GroupNormalize, Normalize
from hcompile.quantize.lowering.arithmetic import resample
from hcompile.quantize.lowering.softmax import group_sums, spread_groups

WIDEST, SQUARED_LIMIT = 2**20, 2**13 + 2**8  # of the input, and of what is squared
SHIFT_SPACING, GUARD_BITS = 3, 3
LEAST_GAIN = 16  # in steps: the 1/sigma of a sigma at the top of the range
LEVEL_SPACING = 1.005  # of the variance, between thresholds


def normalized(graph: Builder, x: Fixed, op: GroupNormalize | Normalize) -> Fixed:
    """`x` has one scale and no offset. A Normalize is one group at each location."""
    groups, widest = _Groups(graph, x.value, op), min(int((0.45 * graph.value_limit) ** 0.5), SQUARED_LIMIT)
    x = shift(graph, x, int(shift_to_fit(graph.ranges[x.value].magnitude, WIDEST)))
    if isinstance(op, GroupNormalize) or op.centred:
        # Rounded to x's steps, a mean would be far off in a group whose values differ by few of them.
        proven, (mean, unit) = graph.ranges[x.value], groups.mean(x.value)
        span = int(proven.high.max() - proven.low.min()) + 2
        finer = int(np.clip(np.log2((widest if span <= widest else WIDEST) / span), 0, SHIFT_SPACING))
        centred = graph.sum([(2**finer, x.value), (-1, groups.spread(groups.times(mean, unit * 2**finer)))])
        x = Fixed.plain(centred, x.scale / 2**finer)
    body, with_eps = _narrowed(groups, x.value, op.eps / x.scale[0] ** 2, widest)
    peak = graph.ranges[body].magnitude + 1
    squares, unit = groups.mean(graph.product(body, body))
    variance = with_eps(groups.times(squares, unit / 2))
    tallest = min(0.97 * graph.value_limit / peak, 2**16)
    least, most = max((peak * LEAST_GAIN / tallest) ** 2 / 2, 1), graph.ranges[variance].magnitude + 2
    edges = geometric_edges(least, most, LEVEL_SPACING)
    gains = (edges[:-1] + edges[1:] - 1) ** -0.5
    factor = tallest / gains[0]
    inverse = groups.spread(graph.staircase(variance, edges[:-1], gains * factor))
    return Fixed.plain(graph.product(body, inverse), np.full_like(x.scale, 1 / factor))


class _Groups:
    def __init__(self, graph: Builder, x: ir.Value, op: GroupNormalize | Normalize) -> None:
        self.graph, self.count = graph, op.groups if isinstance(op, GroupNormalize) else 1
        self.grid = graph.ranges[x].grid if isinstance(op, GroupNormalize) else None  # that a group spans
        self.width = graph.ranges[x].channels // self.count

    def mean(self, x: ir.Value) -> tuple[ir.Value, float]:
        """And the worth of its step, in x's."""
        sums, dropped = group_sums(self.graph, x, self.count) if self.width > 1 else (x, 0)
        if not self.grid:
            return sums, 2**dropped / self.width
        taps = [each for side in self.grid for each in (np.arange(side)[None], np.full((1, side), 1 / side))]
        spare = int(np.log2(self.graph.sum_limit / (self.graph.ranges[sums].magnitude + 1)))
        mean = resample(self.graph, ir.Resample((), *taps), Fixed.plain(sums, np.ones(1)), False, max(spare - 2, 0))
        return mean.value, mean.scale[0] * 2**dropped / self.width

    def times(self, x: ir.Value, factor: float) -> ir.Value:
        """Right to the last bit of a wide result, so the factor goes a binary digit at a time."""
        graph, magnitude, terms = self.graph, self.graph.ranges[x].magnitude + 1, []
        guard = int(np.clip(np.log2(0.9 * graph.sum_limit / (magnitude * factor)), 0, GUARD_BITS))
        left = factor * 2**guard
        while left * magnitude > 0.5:
            power = int(np.floor(np.log2(left)))
            terms.append((2 ** max(power, 0), graph.requantize(x, min(max(-power, 0), 29))))
            left -= 2.0**power
        return graph.requantize(graph.sum(terms or [(0, x)]), guard)

    def largest(self, x: ir.Value) -> ir.Value:
        by_channel = self.graph.add(ir.MaxPool((x,), ir.Window(self.grid))) if self.grid else x
        return self.graph.add(ir.ReduceMax((by_channel,), self.count))

    def spread(self, x: ir.Value) -> ir.Value:
        if not self.grid:
            return x
        taps = [each for side in self.grid for each in ir.copying_taps(np.zeros(side, np.int64), 1)]
        return self.graph.add(ir.Resample((spread_groups(self.graph, x, self.width),), *taps))


def _narrowed(groups: _Groups, x: ir.Value, eps: float, peak: int) -> tuple[ir.Value, Callable[[ir.Value], ir.Value]]:
    """Narrow enough to square, and what adds eps to half its variance. Each group takes a shift of its own."""
    graph = groups.graph
    least, most = (int(shift_to_fit(size, peak)) for size in (eps**0.5, max(graph.ranges[x].magnitude, eps**0.5)))
    if least == most:
        return graph.requantize(x, most), lambda variance: graph.sum([(1, variance)], eps / 2 / 4**most)
    shifts = np.append(np.arange(least, most, SHIFT_SPACING), most)
    top = graph.maximum(groups.largest(x), groups.largest(graph.sum([(-1, x)])))
    starts = np.append(0, peak << shifts[:-1])
    terms = [
        graph.product(
            graph.requantize(x, bits, -peak, peak), groups.spread(graph.staircase(top, starts, shifts == bits))
        )
        for bits in shifts
    ]
    body = graph.requantize(graph.sum([(1, term) for term in terms]), 0, -peak, peak)  # the clip is for the proof
    return body, lambda variance: graph.sum([(1, variance), (1, graph.staircase(top, starts, eps / 2 / 4.0**shifts))])
