"""Group and instance norms. Means, variances and 1/sigma are worked out on a grid of one location, and spread again."""

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.builder import Builder
from hcompile.compiler.ir.fixed_point import Fixed, shift, shift_to_fit
from hcompile.compiler.ir.floatgraph import GroupNormalize
from hcompile.quantize.lowering.arithmetic import resample
from hcompile.quantize.lowering.softmax import group_sums, spread_groups

WIDEST = 2**20  # of the input
SHIFT_SPACING, GUARD_BITS = 3, 3
LEAST_GAIN = 16  # in steps: the 1/sigma of a sigma at the top of the range
LEVEL_SPACING = 1.005  # of the variance, between thresholds


def group_normalized(graph: Builder, x: Fixed, op: GroupNormalize) -> Fixed:
    """`x` has one scale and no offset."""
    x = shift(graph, x, int(shift_to_fit(graph.ranges[x.value].magnitude, WIDEST)))
    groups = _Groups(graph, x.value, op.groups)
    mean, unit = groups.mean(x.value)
    # Rounded to x's steps, a mean would be far off in a group whose values differ by few of them.
    finer = int(np.clip(np.log2(WIDEST / (graph.ranges[x.value].magnitude + 1)), 0, SHIFT_SPACING))
    mean = groups.spread(groups.times(mean, unit * 2**finer))
    centred = graph.sum([(2**finer, x.value), (-1, mean)])
    body, eps = _narrowed(groups, centred, op.eps / (x.scale[0] / 2**finer) ** 2)
    peak = graph.ranges[body].magnitude + 1
    squares, unit = groups.mean(graph.product(body, body))
    variance = graph.sum([(1, groups.times(squares, unit / 2)), (1, graph.requantize(eps, 1))])
    tallest = min(0.97 * graph.value_limit / peak, 2**16)
    least, most = max((peak * LEAST_GAIN / tallest) ** 2 / 2, 1), graph.ranges[variance].magnitude + 2
    edges = np.unique(np.ceil(np.geomspace(least, most, int(np.log(most / least) / np.log(LEVEL_SPACING)) + 2)))
    gains = (edges[:-1] + edges[1:] - 1) ** -0.5
    factor = tallest / gains[0]
    inverse = groups.spread(graph.staircase(variance, edges[:-1], gains * factor))
    return Fixed.plain(graph.product(body, inverse), np.full_like(x.scale, 1 / factor))


class _Groups:
    def __init__(self, graph: Builder, x: ir.Value, count: int) -> None:
        self.graph, self.count = graph, count
        self.grid, self.width = graph.ranges[x].grid or (1, 1), graph.ranges[x].channels // count

    def mean(self, x: ir.Value) -> tuple[ir.Value, float]:
        """And the worth of its step, in x's."""
        taps = [each for side in self.grid for each in (np.arange(side)[None], np.full((1, side), 1 / side))]
        sums, dropped = group_sums(self.graph, x, self.count) if self.width > 1 else (x, 0)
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
        by_channel = self.graph.add(ir.MaxPool((x,), ir.Window(self.grid)))
        return self.graph.add(ir.ReduceMax((by_channel,), self.count))

    def spread(self, x: ir.Value) -> ir.Value:
        taps = [each for side in self.grid for each in ir.copying_taps(np.zeros(side, np.int64), 1)]
        return self.graph.add(ir.Resample((spread_groups(self.graph, x, self.width),), *taps))


def _narrowed(groups: _Groups, x: ir.Value, eps: float) -> tuple[ir.Value, ir.Value]:
    """Narrow enough to square, and eps in the squares' steps. A norm undoes any gain, so each group takes its own."""
    graph = groups.graph
    peak = min(int((0.45 * graph.value_limit) ** 0.5), 2**13)
    least, most = (int(shift_to_fit(size, peak)) for size in (eps**0.5, max(graph.ranges[x].magnitude, eps**0.5)))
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
    return body, graph.staircase(top, starts, eps / 4.0**shifts)
