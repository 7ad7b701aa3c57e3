"""Shapes in a threshold graph that several targets look for."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.dataflow import live_graph, users
from hcompile.compiler.ir.ranges import output_grids, prove
from hcompile.errors import InputError

LAYERS = (ir.Dense, ir.Conv, ir.Resample)


def squared_operand(ops: Sequence[ir.Op], op: ir.Op) -> ir.Value | None:
    """x, where `op` is a weighted sum of the squares of x."""
    if isinstance(op, ir.Dense) and isinstance(source := ops[op.inputs[0]], ir.Product):
        return source.inputs[0] if source.inputs[0] == source.inputs[1] else None
    return None


def aligned_parts(graph: ir.Graph) -> list[dict[str, ir.Part]]:
    """The first part of every output, then the second, and so on. For a target that gives them location by location."""
    (first, grids), *others = output_grids(graph).items()
    if other := next((name for name, own in others if own != grids), None):
        raise InputError(f"outputs on different grids, as {first} and {other} are, are not supported by this target")
    return [{name: output[k] for name, output in graph.outputs.items()} for k in range(len(grids))]


class Matcher:
    """Finds what several ops compute together. Each method gives None where the value is something else."""

    def __init__(self, graph: ir.Graph) -> None:
        self.ops, self.ranges = graph.ops, prove(graph)
        self.readers = users(graph.ops, graph.output_values)

    def terms(self, value: ir.Value, *gains: int) -> tuple[ir.Value, ...] | None:
        """The inputs of a Sum with these gains in every channel, and no bias."""
        if isinstance(op := self.ops[value], ir.Sum) and len(op.gains) == len(gains) and not op.bias.any():
            return op.inputs if np.equal(op.gains.T, gains).all() else None
        return None

    def excess(self, value: ir.Value) -> tuple[ir.Value, ...] | None:
        """a and b, for relu(a - b)."""
        op = self.ops[value]
        if (
            isinstance(op, ir.Requantize)
            and op.shift == op.low == 0
            and op.high >= self.ranges[op.inputs[0]].high.max()
        ):
            return self.terms(op.inputs[0], 1, -1)
        return self.terms(value, 1, -1) if self.ranges[value].low.min() >= 0 else None

    def larger(self, value: ir.Value) -> tuple[ir.Value, ...] | None:
        """a and b, for b + relu(a - b) under a clip that cannot act."""
        clip = self.ops[value]
        if not isinstance(clip, ir.Requantize) or clip.shift or not (terms := self.terms(clip.inputs[0], 1, 1)):
            return None
        if not (pair := self.excess(terms[1])) or pair[1] != terms[0]:
            return None
        a, b = (self.ranges[x] for x in pair)
        return pair if clip.low <= np.maximum(a.low, b.low).min() and clip.high >= max(*a.high, *b.high) else None

    def peak_of(self, value: ir.Value) -> ir.Value | None:
        """x, where the largest of the value's channels is the largest magnitude of x's."""
        if not (pair := self.larger(value)):
            return None
        if self.terms(pair[1], -1) == pair[:1]:
            return pair[0]
        a, b = (self.ops[x] for x in pair)
        if isinstance(a, ir.Select) and isinstance(b, ir.Select) and a.inputs == b.inputs:
            is_whole = len(np.union1d(a.channels, b.channels)) == self.ranges[a.inputs[0]].channels
            return self.peak_of(a.inputs[0]) if is_whole else None
        return None

    def low_digit(self, value: ir.Value) -> tuple[ir.Value, ir.Value, int] | None:
        """x, floor(x / base) and the base, for the remainder of that division."""
        clip = self.ops[value]
        if not isinstance(clip, ir.Requantize) or clip.shift or clip.low or (base := clip.high + 1) < 2:
            return None
        terms = self.terms(clip.inputs[0], 1, -base)
        if not terms or not isinstance(high := self.ops[terms[1]], ir.Requantize):
            return None
        lowered, before = self.ops[high.inputs[0]], self.ranges[high.inputs[0]]
        if not isinstance(lowered, ir.Sum) or lowered.inputs != terms[:1] or (lowered.gains != 1).any():
            return None
        is_floor = 2 * high.half == base and (lowered.bias == -high.half).all()
        return (terms[0], terms[1], base) if is_floor and high.never_clips(before.low, before.high) else None

    def product_by_digits(self, value: ir.Value) -> tuple[ir.Value, np.ndarray, int] | None:
        """x, W and the base, for W high + round(W low / base). Any two digits of x would give the same."""
        if not (terms := self.terms(value, 1, 1)) or not isinstance(rounding := self.ops[terms[1]], ir.Requantize):
            return None
        upper, lower, sums = self.ops[terms[0]], self.ops[rounding.inputs[0]], self.ranges[rounding.inputs[0]]
        if not (isinstance(upper, ir.Dense) and isinstance(lower, ir.Dense)) or upper.bias.any() or lower.bias.any():
            return None
        if not rounding.never_clips(sums.low, sums.high):
            return None
        digits = self.low_digit(lower.inputs[0])
        if not digits or digits[1:] != (*upper.inputs, 2**rounding.shift):
            return None
        return (digits[0], upper.weight, digits[2]) if np.array_equal(upper.weight, lower.weight) else None

    def layer(self, value: ir.Value) -> list[ir.Value] | None:
        """The values from a Dense, Conv or Resample to this rounding of it, perhaps by way of a clip and a gain."""
        chain = [value] if isinstance(self.ops[value], ir.Requantize) else []
        for kind in (ir.Sum, ir.Requantize, LAYERS) if chain else ():
            op = self.ops[source := self.ops[chain[0]].inputs[0]]
            if isinstance(op, kind) and len(op.inputs) == 1 and not getattr(op, "shift", 0):
                chain.insert(0, source)
        return chain if chain and isinstance(self.ops[chain[0]], LAYERS) else None

    def saturating_sum(self, value: ir.Value) -> dict[ir.Value, ir.Op] | None:
        """c - relu(relu(c - A x) - B x) = min((A + B) x, c), where nothing is negative"""
        if not (terms := self.terms(value, 1, -1)):
            return None
        (whole, left), runs = terms, list[ir.Value]()
        while left != whole and (step := self.excess(left)):
            left, runs = step[0], [*runs, step[1]]
        parts = [op for run in runs if isinstance(op := self.ops[run], ir.Dense)]
        ceiling = self.ranges[whole]
        if left != whole or len(parts) != len(runs) or len({part.inputs for part in parts}) != 1:
            return None
        if any(part.weight.min() < 0 or part.bias.any() or len(part.bias) != ceiling.channels for part in parts):
            return None
        if self.ranges[parts[0].inputs[0]].low.min() < 0 or not 0 <= ceiling.low.min() == ceiling.high.max():
            return None
        if len(self.readers[runs[0]]) > 1 or sum(self.ranges[run].reach for run in runs) >= ir.SUM_LIMIT:
            return None
        total = replace(parts[0], weight=np.sum([part.weight for part in parts], axis=0))
        return {runs[0]: total, value: ir.Requantize((runs[0],), 0, 0, ceiling.magnitude)}

    def saturating_product(self, value: ir.Value) -> dict[ir.Value, ir.Op] | None:
        """clip(x) g + clip(x) h = x (g + h), before a rounding that clips wherever one of those clips counts"""
        rounding = self.ops[value]
        if not isinstance(rounding, ir.Requantize) or not (terms := self.terms(total := rounding.inputs[0], 1, 1)):
            return None
        products = [op.inputs for term in terms if isinstance(op := self.ops[term], ir.Product)]
        gains = [op for _, x in products if isinstance(op := self.ops[x], ir.Threshold) and op.levels.min() >= 0]
        if len(gains) != 2 or gains[0].inputs != gains[1].inputs:
            return None
        window, sources = (max(-rounding.low, rounding.high) << rounding.shift) + rounding.half, set()
        for (x, _), gain in zip(products, gains, strict=True):
            clip, least = self.ops[x], gain.levels[gain.levels > 0].min(initial=window)
            is_idle = isinstance(clip, ir.Requantize) and not clip.shift and min(-clip.low, clip.high) * least >= window
            sources.add(clip.inputs[0] if is_idle else x)
        starts, joint = np.union1d(gains[0].thresholds, gains[1].thresholds), max(x for _, x in products)
        levels = np.sum([gain.levels[gain.reached([starts[0] - 1, *starts])] for gain in gains], axis=0)
        if len(sources) > 1 or len(self.readers[total]) > 1 or len(self.readers[joint]) > 1:
            return None
        if self.ranges[source := sources.pop()].magnitude * int(levels.max()) + window >= ir.SUM_LIMIT:
            return None
        staircase = ir.Threshold(gains[0].inputs, int(levels[0]), starts, np.diff(levels))
        return {joint: staircase, total: ir.Product((source, joint))}


def joined(graph: ir.Graph) -> tuple[ir.Graph, list[ir.Value], set[ir.Value]]:
    """The same outputs in fewer, wider ops, for a target with 32 bits: what was split to fit 24 is put together.

    Also which old value each new one stands in the place of, and those of them whose op was replaced.
    """
    matcher, replaced = Matcher(graph), dict[ir.Value, ir.Op]()
    for value in range(len(graph.ops)):
        replaced |= matcher.saturating_sum(value) or matcher.saturating_product(value) or {}
    ops = [replaced.get(value, op) for value, op in enumerate(graph.ops)]
    return *live_graph(ops, graph.labels, graph.outputs), set(replaced)
