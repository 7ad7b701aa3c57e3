"""The end of a layer: one gain for each channel of each term, one shift and one clip."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir import fixed_point
from hcompile.compiler.ir.builder import Builder, integers
from hcompile.compiler.ir.fixed_point import Fixed
from hcompile.quantize.plan import Rounding

SCALED_BITS = 22  # of a sum before its shift: float32 then holds it, with room to break ties
LEAST_SHIFT, MOST_SHIFT = 8, 21
EXACT, TOLERATED = 2.0**-11, 2.0**-8  # of the range: what rounding the gains may move a result by
FINE_GAIN = 2.0**-2  # a sum with steps this much finer than the result's can hold the bias itself


def usual_shift(bits: int) -> int:
    return max(SCALED_BITS - bits, LEAST_SHIFT)


def rounded(graph: Builder, terms: Sequence[Fixed], rounding: Rounding) -> Fixed:
    """The sum of `terms`, in the rounding's steps."""
    x = terms[0]
    if len(terms) == 1 and np.allclose(x.scale, rounding.scale, rtol=1e-6, atol=0):
        added, proven = np.floor(x.offset / x.scale + 0.5 + 1e-3), graph.ranges[x.value]
        if (proven.low + added >= rounding.low).all() and (proven.high + added <= rounding.high).all():
            return Fixed.plain(graph.sum([(1, x.value)], added), rounding.scale)
    return Fixed.plain(graph.sum([(1, from_lowest(graph, terms, rounding).value)], rounding.low), rounding.scale)


def from_lowest(graph: Builder, terms: Sequence[Fixed], rounding: Rounding) -> Fixed:
    """The same, but counted from the lowest level, since a clip has the same limits in all channels."""
    scale, top, lowest = rounding.scale, int(np.max(rounding.high - rounding.low)), rounding.low * rounding.scale
    terms = [terms[0].times(1, -lowest), *terms[1:]]
    steps = [x.times(1 / scale) for x in terms]
    errors = {
        shift: _gain_error(graph, steps, shift, top) for shift in range(usual_shift(rounding.bits), MOST_SHIFT + 1)
    }
    for shift in sorted(errors, key=lambda shift: max(errors[shift], EXACT)):
        if errors[shift] <= TOLERATED and (total := _scaled_sum(graph, steps, shift, top)) is not None:
            return Fixed(graph.requantize(total, shift, 0, top), scale, lowest)
    return replace(fixed_point.rescale(graph, terms, scale, 0, top), offset=lowest)


def _gain_error(graph: Builder, steps: Sequence[Fixed], shift: int, top: int) -> float:
    """As a share of the range. A term is taken to stay within that."""
    total = np.zeros(1)
    for x in steps:
        reach = np.minimum(graph.ranges[x.value].magnitudes, top / np.maximum(np.abs(x.scale), 1e-30))
        total = total + np.abs(x.scale - np.rint(x.scale * 2**shift) / 2**shift) * reach
    return float(total.max()) / top


def _scaled_sum(graph: Builder, steps: Sequence[Fixed], shift: int, top: int) -> ir.Value | None:
    """None if it does not fit. The widest term may be clipped first, where the result would be in any case."""
    terms = sorted(
        ((integers(x.scale * 2**shift), x.value) for x in steps), key=lambda x: -graph.ranges[x[1]].magnitude
    )
    (gain, first), *others = terms
    bias, op, sizes = sum(x.offset for x in steps) * 2**shift, graph.ops[first], np.maximum(np.abs(gain), 1)
    own_bias = np.zeros(len(gain), np.int64)
    if isinstance(op, ir.Dense | ir.Conv) and gain.all() and sizes.max() <= FINE_GAIN * 2**shift:
        own_bias, bias = integers(bias / gain), np.zeros(len(gain))
    rest = sum((np.abs(each) * graph.ranges[x].magnitudes.astype(float) for each, x in others), np.abs(bias))
    reach = graph.ranges[first].magnitudes + np.abs(own_bias).astype(float)
    window = np.minimum(((top + 1 << shift) + rest) / sizes + 1, reach).max()
    room = graph.sum_limit - 2**shift - 1 - rest
    if (np.minimum(reach, window) * sizes >= room).any() or graph.ranges[first].reach + np.abs(
        own_bias
    ).max() >= graph.sum_limit:
        return None
    if isinstance(op, ir.Dense | ir.Conv) and own_bias.any():
        first = graph.add(replace(op, bias=op.bias + own_bias))
    if (reach * sizes >= room).any():
        first = graph.requantize(first, 0, -int(window), int(window))
    return graph.sum([(gain, first), *others], bias)
