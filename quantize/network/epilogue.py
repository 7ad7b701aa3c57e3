"""The end of a layer: one gain for each channel of each term, one shift and one clip."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir import fixed_point
from hcompile.compiler.ir.builder import UNBOUNDED, Builder, integers
from hcompile.compiler.ir.fixed_point import Fixed
from hcompile.quantize.plan import Rounding

SCALED_BITS = 22  # of a sum before its shift: float32 then holds it, with room to break ties
LEAST_SHIFT, MOST_SHIFT = 8, 21
EXACT, TOLERATED = 1 / 8, 1  # in steps: what rounding the gains may move a result by
PRECISE_LEVELS = 2**12  # a result with more has them for its range, so that its steps count as these
FINE_STEP = 2.0**-3  # of the result's: a term loses nothing in such steps


def usual_shift(bits: int) -> int:
    return max(SCALED_BITS - bits, LEAST_SHIFT)


def half_up(x: np.ndarray) -> np.ndarray:
    """Also where float arithmetic has left a half slightly short."""
    return np.floor(x + 0.501)


def rounded(graph: Builder, terms: Sequence[Fixed], rounding: Rounding) -> Fixed:
    """The sum of `terms`, in the rounding's steps."""
    x = terms[0]
    if len(terms) == 1 and np.allclose(x.scale, rounding.scale, rtol=1e-6, atol=0):
        added, proven = half_up(x.offset / x.scale), graph.ranges[x.value]
        if (proven.low + added >= rounding.low).all() and (proven.high + added <= rounding.high).all():
            return Fixed.plain(graph.sum([(1, x.value)], added), rounding.scale)
    return Fixed.plain(graph.sum([(1, from_lowest(graph, terms, rounding).value)], rounding.low), rounding.scale)


def from_lowest(graph: Builder, terms: Sequence[Fixed], rounding: Rounding) -> Fixed:
    """The same, but counted from the lowest level, since a clip has the same limits in all channels."""
    scale, top, lowest = rounding.scale, int(np.max(rounding.high - rounding.low)), rounding.low * rounding.scale
    steps = [Fixed.plain(x.value, x.scale / scale) for x in terms]
    bias = fixed_point.bias_in_steps(graph, [terms[0].times(1, -lowest), *terms[1:]], scale, 0, top)
    usual, step = usual_shift(rounding.bits), max(top / PRECISE_LEVELS, 1)
    shifts = [*range(usual, MOST_SHIFT + 1), *range(usual - 1, LEAST_SHIFT - 1, -1)]
    for narrow in (None, _shifted, _evened):  # each costs more ops, and fits more
        own = [narrow(graph, x, _window(graph, x, steps, bias, top)) if narrow else x for x in steps]
        gains = [(x.scale, x.value) for x in own]
        errors = {shift: fixed_point.gain_error(graph, gains, shift, top) / step for shift in shifts}
        for shift in sorted(errors, key=lambda shift: max(errors[shift], EXACT)):
            if errors[shift] <= TOLERATED and (total := _scaled_sum(graph, own, bias, shift, top)) is not None:
                return Fixed(graph.requantize(total, shift, 0, top), scale, lowest)
    biased = [steps[0].times(1, bias), *steps[1:]]
    return Fixed(fixed_point.rescale(graph, biased, np.ones_like(scale), 0, top, TOLERATED * step).value, scale, lowest)


def _window(graph: Builder, x: Fixed, steps: Sequence[Fixed], bias: np.ndarray, top: int) -> np.ndarray:
    """Where this term is larger, the sum is clipped whatever the others are."""
    others = (np.abs(each.scale) * graph.ranges[each.value].magnitudes for each in steps if each is not x)
    return sum(others, np.maximum(np.abs(bias), np.abs(top - bias)) + 1)


def _shifted(graph: Builder, x: Fixed, window: np.ndarray) -> Fixed:
    """Without the low bits that no channel needs."""
    return fixed_point.shift(graph, x, int(np.clip(np.log2(FINE_STEP / max(np.abs(x.scale).max(), 1e-30)), 0, 29)))


def _evened(graph: Builder, x: Fixed, window: np.ndarray) -> Fixed:
    """In like steps in all channels, by a rough gain of its own, so that one clip suits them all."""
    x = _shifted(graph, x, window)
    wanted, sizes = np.abs(x.scale) / FINE_STEP, graph.ranges[x.value].magnitudes + 1
    bits = int(np.clip(np.log2(0.45 * graph.sum_limit / max((wanted * sizes).max(), 1)), 0, MOST_SHIFT))
    gain = np.clip(np.rint(wanted * 2**bits), 1, 0.9 * graph.sum_limit // sizes + 1)
    scale = x.scale * 2**bits / gain
    bound = int(min((window / np.maximum(np.abs(scale), 1e-30)).max() + 1, UNBOUNDED))
    return Fixed.plain(graph.requantize(graph.sum([(gain, x.value)]), bits, -bound, bound), scale)


def _scaled_sum(graph: Builder, steps: Sequence[Fixed], bias: np.ndarray, shift: int, top: int) -> ir.Value | None:
    """None if it does not fit. The widest term may be clipped first, where the result would be in any case."""
    terms = [(integers(x.scale * 2**shift), x.value) for x in steps]
    (gain, first), *others = sorted(terms, key=lambda term: -graph.ranges[term[1]].magnitude)
    op, proven, sizes = graph.ops[first], graph.ranges[first], np.maximum(np.abs(gain), 1)
    # Runtimes add the bias before the gain, so it is a whole number of the first term's steps where those are fine.
    is_fine = (gain != 0) & (sizes <= 2**shift / 2)
    before, bias = integers(bias * 2**shift / sizes * np.sign(gain) * is_fine), bias * 2**shift * ~is_fine
    if not isinstance(op, ir.Dense | ir.Conv) or proven.reach + np.abs(before).max() >= graph.sum_limit:
        before, bias = 0 * before, bias + before * gain
    rest = sum((np.abs(each) * graph.ranges[x].magnitudes.astype(float) for each, x in others), np.abs(bias))
    reach = np.maximum(-proven.low - before, proven.high + before).astype(float)
    window, room = np.minimum(((top + 1 << shift) + rest) / sizes + 1, reach).max(), graph.sum_limit - 2**shift - rest
    if (np.minimum(reach, window) * sizes >= room).any():
        return None
    if isinstance(op, ir.Dense | ir.Conv) and before.any():
        first = graph.add(replace(op, bias=op.bias + before))
    if (reach * sizes >= room).any():
        first = graph.requantize(first, 0, -int(window), int(window))
    return graph.sum([(gain, first), *others], bias)
