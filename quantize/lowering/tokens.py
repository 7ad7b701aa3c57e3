"""A scale for each token, which keeps a large token from taking the steps of the small ones."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from hcompile.compiler import ir
from hcompile.compiler.ir.builder import Builder, distinct_steps
from hcompile.compiler.ir.fixed_point import Fixed, geometric_edges, shift_to_fit
from hcompile.compiler.passes.attention import INT16

GAIN_SPACING, GAIN_ERROR = 1.03, 0.0005  # between gains, and in a gain times its inverse
LEAST_INVERSE = 4
NORM_PEAK = 2**14 - 1  # so that it is an int16 with its mean taken out
ENERGY_SPACING = 1.0025  # between thresholds: 1/sigma is then 0.04% off, root mean square
NORM_GAINS, NORM_GAIN_RANGE = 64, 2**10  # at least; massive tokens leave the others that far below them
SIGMA_RANGE = 80  # the largest 1/sigma is for a sigma this many times below a token's peak


class TokenScaled(NamedTuple):
    """`value` is x * gain / 2^shift, where each token takes the largest of `gains` that its `peak` allows."""

    value: ir.Value
    peak: ir.Value
    starts: np.ndarray
    gains: np.ndarray
    shift: int

    def by_gain(self, graph: Builder, levels: ArrayLike) -> ir.Value:
        """For each token, the level that stands where its gain does."""
        return graph.staircase(self.peak, self.starts, levels)


def wide_product(
    graph: Builder, a: ir.Value, b: ir.Value, multiply: Callable[[ir.Value, ir.Value], ir.Value], terms: int = 1
) -> tuple[ir.Value, int]:
    """A sum of so many products, and the bits that it dropped. Where it is too wide, `a` goes in two digits."""
    room, sizes = ir.SUM_LIMIT / 2 / terms, np.array([graph.ranges[x].magnitude + 1.0 for x in (a, b)])
    if (sizes - 1).prod() * terms < ir.SUM_LIMIT:
        return multiply(a, b), 0
    dropped = np.zeros(2, int)
    while (left := sizes / 2**dropped)[1] * np.sqrt(2 * left[0]) > room:
        dropped[left.argmax()] += 1
    a, b, cut = graph.requantize(a, dropped[0]), graph.requantize(b, dropped[1]), int(shift_to_fit(left.prod(), room))
    high, half = graph.requantize(a, cut), 2**cut // 2
    low = graph.requantize(graph.sum([(1, a), (-(2**cut), high)]), 0, -half, half)  # the clip is for the proof
    total = graph.sum([(1, multiply(high, b)), (1, graph.requantize(multiply(low, b), cut))])
    return total, cut + int(dropped.sum())


def token_scaled(graph: Builder, x: ir.Value, gains: np.ndarray, shift: int, limit: int) -> TokenScaled:
    """Within +-limit. `gains` fall."""
    ends = [graph.add(ir.ReduceMax((each,), 1)) for each in (x, graph.sum([(-1, x)]))]
    peak = graph.add(ir.ReduceMax((graph.concat(ends),), 1))
    starts = np.append(0, np.ceil((limit + 0.5) * 2**shift / gains[:-1]))
    starts, gains = distinct_steps(starts, gains)
    product, dropped = wide_product(graph, x, graph.staircase(peak, starts, gains), graph.product)
    return TokenScaled(graph.requantize(product, shift - dropped, -limit, limit), peak, starts, gains, shift)


def with_inverse(graph: Builder, x: Fixed, limit: int, most_inverse: int | None = None) -> tuple[Fixed, ir.Value]:
    """x, which has one scale and no offset, as a value within +-limit times a number for each token."""
    magnitude = max(graph.ranges[x.value].magnitude, INT16)
    bits = magnitude.bit_length()
    shift = max(30 - bits - (limit // 128).bit_length(), bits - limit.bit_length())
    least, most = max((limit + 1 << shift) // magnitude, 1), 2 ** (30 - bits) - 1
    whole = least * most_inverse if most_inverse else (most + 1) * 2 * LEAST_INVERSE
    whole = 2 ** int(np.ceil(np.log2(whole)))
    # Of a gain and its inverse the smaller is exact, and the larger is rounded.
    small = np.arange(1, int(np.sqrt(whole)) + 1)
    gains = np.union1d(small, np.rint(whole / small))
    inverses = np.rint(whole / gains)
    fits = (gains >= least) & (gains <= most) & (inverses >= LEAST_INVERSE) & (inverses <= (most_inverse or whole))
    gains = gains[fits & (np.abs(gains * inverses / whole - 1) <= GAIN_ERROR * np.sqrt(magnitude / INT16))]
    gains = gains[np.unique(np.floor(np.log(gains) / np.log(GAIN_SPACING)), return_index=True)[1]][::-1]
    scaled = token_scaled(graph, x.value, gains, shift, limit)
    inverse = scaled.by_gain(graph, whole / scaled.gains)
    return Fixed.plain(scaled.value, x.scale * 2.0**shift / whole), inverse


def normalized(graph: Builder, x: Fixed, eps: float, centred: bool) -> Fixed:
    """A LayerNorm or RMS norm of x, which has one scale and no offset, in 16 bits."""
    proven, channels = graph.ranges[x.value], len(x.scale)
    coarser = int(shift_to_fit((2 * NORM_PEAK + 2**8) * np.sqrt(channels), np.sqrt(0.75 * ir.SUM_LIMIT)))
    root = np.sqrt(channels * eps) / x.scale[0] / 2**coarser  # of eps's part in the energy
    shift = int(max(shift_to_fit(proven.magnitude, NORM_PEAK), shift_to_fit(root, NORM_PEAK)))
    most = (ir.SUM_LIMIT - 2**shift) / (proven.magnitude + 1) - 1
    most = min(most if most > NORM_GAIN_RANGE else 8 * NORM_GAIN_RANGE, NORM_PEAK * 2**shift / max(root, 1e-9))
    gains = np.unique(np.geomspace(1, most, NORM_GAINS).astype(np.int64))[::-1]
    scaled = token_scaled(graph, x.value, gains, shift, NORM_PEAK)
    value = graph.sum([(1, scaled.value), (-1, _mean(graph, scaled.value))]) if centred else scaled.value
    rough = graph.requantize(value, coarser)
    squares = graph.dense(graph.product(rough, rough), np.ones(channels))
    energy = graph.sum([(1, squares), (1, scaled.by_gain(graph, (root * scaled.gains / 2**shift) ** 2))])

    least = (NORM_PEAK >> coarser) ** 2 * min(channels / SIGMA_RANGE**2, 1 / 4)
    most = max(graph.ranges[energy].magnitude, least) + 1
    ends = geometric_edges(least, most, ENERGY_SPACING)
    gains = np.sqrt(channels / ((ends[:-1] + ends[1:] - 1) / 2 - channels / 12)) / 2**coarser  # less the rounding's
    bits, fraction = int(np.log2(INT16 / gains.max())), int(np.log2(INT16 / np.sqrt(channels)))
    product = graph.product(value, graph.staircase(energy, ends[:-1], gains * 2**bits))
    fraction = min(fraction, bits)
    bound = min(int(1.01 * np.sqrt(channels) * 2**fraction), INT16)
    return Fixed.plain(graph.requantize(product, bits - fraction, -bound, bound), np.full(channels, 2.0**-fraction))


def _mean(graph: Builder, x: ir.Value) -> ir.Value:
    channels = graph.ranges[x].channels
    bits = channels.bit_length() - 1
    total = graph.requantize(graph.dense(x, np.ones(channels)), bits)
    return graph.requantize(graph.sum([(2 ** (14 + bits) / channels, total)]), 14, -NORM_PEAK, NORM_PEAK)
