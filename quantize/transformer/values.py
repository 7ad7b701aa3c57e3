"""A transformer's values between its layers: 16 bits or more, with one step for all channels, which is a power of two.

Changing such steps is a shift, and the matrices' own scales make up the rest.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir import fixed_point
from hcompile.compiler.ir.builder import Builder
from hcompile.compiler.ir.fixed_point import Fixed
from hcompile.compiler.ir.floatgraph import FloatGraph
from hcompile.quantize.lowering.values import Values
from hcompile.quantize.plan import Plan
from hcompile.quantize.transformer.statistics import Extent

FEWEST_BITS, MOST_BITS, MOST_SUM_BITS = 16, 20, 24
HEADROOM = 3  # over the calibrated peak, at least
FINE, FINEST = 384, 4096  # steps in a typical token's root mean square: what most values need, and what a sum does
WHOLE_GAIN_BITS = 7


def power_above(x: float) -> float:
    """The least power of two that is no smaller."""
    return float(2.0 ** np.ceil(np.log2(max(x, 2.0**-60))))


def choose_steps(
    peak: float, typical: float, fineness: float, headroom: float = HEADROOM, most_bits: int = MOST_BITS
) -> tuple[float, int]:
    """The step and the bound. A few massive tokens make a value wider, so that the others keep their precision."""
    top = power_above(peak * headroom)
    needed = np.ceil(np.log2(top * fineness / (typical or top) + 1)) + 1
    bits = int(np.clip(needed, FEWEST_BITS, most_bits))
    return top / 2 ** (bits - 1), 2 ** (bits - 1) - 1


class UniformValues(Values):
    def __init__(self, graph: Builder, source: FloatGraph, plan: Plan, extents: Mapping[ir.Value, Extent]) -> None:
        super().__init__(graph, source, plan)
        self.extents = extents

    def steps(self, value: ir.Value, fineness: float = FINE, most_bits: int = MOST_BITS) -> tuple[float, int]:
        return choose_steps(self.extents[value].peak, self.extents[value].typical, fineness, HEADROOM, most_bits)

    def narrowed(
        self, value: ir.Value, terms: Sequence[Fixed], shape: np.ndarray | None = None, rectified: bool = False
    ) -> Fixed:
        if len(terms) == 1 and not rectified and self._is_uniform(terms[0], MOST_BITS):
            return terms[0]
        step, bound = self.steps(value)
        if len(terms) > 1:  # such as the residual stream, whose roundings add up, and where massive tokens are
            step, bound = min(self.steps(value, FINEST), self.steps(value, FINE, MOST_SUM_BITS))
        return self.in_steps(terms, step, 0 if rectified else -bound, bound)

    def operand(self, source: ir.Value, scales: np.ndarray | int | None = None, dynamic: bool = True) -> Fixed:
        return super().operand(source)

    def widest(self, source: ir.Value) -> Fixed:
        """An operand that keeps all of a sum's bits."""
        return self[source] if self._is_uniform(self[source], MOST_SUM_BITS) else self.operand(source)

    def in_steps(self, terms: Sequence[Fixed], step: float, low: int, high: int) -> Fixed:
        """Their sum."""
        graph, target = self.graph, np.full(len(terms[0].scale), step)
        shifted = [self._shifted(term, step) for term in terms]
        if None in shifted or sum(graph.ranges[x].magnitude for x in shifted if x) > 0.75 * ir.SUM_LIMIT:
            return fixed_point.rescale(graph, terms, target, low, high)
        total = graph.sum([(1, x) for x in shifted if x is not None], sum(term.offset for term in terms) / step)
        return Fixed.plain(graph.requantize(total, 0, low, high), target)

    def whole_multiples(self, x: Fixed) -> tuple[np.ndarray, float] | None:
        """Its scales as small whole numbers of a power of two, if they are, and if x times those fits."""
        unit = 2.0 ** np.floor(np.log2(np.abs(x.scale).max() or 1) - WHOLE_GAIN_BITS)
        if (x.scale % unit).any() or not x.scale.any():
            return None
        common = np.bitwise_or.reduce(np.abs(x.scale / unit).astype(np.int64))
        unit *= common & -common
        fits = (np.abs(x.scale / unit) * self.graph.ranges[x.value].magnitudes).max() < 0.99 * ir.SUM_LIMIT
        return (x.scale / unit, unit) if fits else None

    def _shifted(self, x: Fixed, step: float) -> ir.Value | None:
        if not (multiples := self.whole_multiples(x)):
            return None
        graph, (gains, unit) = self.graph, multiples
        value, bits = graph.sum([(gains, x.value)]), round(np.log2(step / unit))
        if bits >= 0:
            fits = bits < 30 and graph.ranges[value].magnitude + 2**bits / 2 < ir.SUM_LIMIT
            return graph.requantize(value, bits) if fits else None
        return graph.sum([(2**-bits, value)]) if graph.ranges[value].magnitude << -bits < ir.SUM_LIMIT else None

    def _is_uniform(self, x: Fixed, bits: int) -> bool:
        is_narrow = self.graph.ranges[x.value].magnitude < 2 ** (bits - 1)
        return is_narrow and not (x.offset.any() or np.ptp(x.scale)) and np.frexp(x.scale[0])[0] == 0.5
