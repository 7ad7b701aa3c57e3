"""A matrix applied to a normalised value, in integers: the matrix first, then one 1/sigma a location.

A norm does not change when its input is multiplied. So a wide input first takes a gain for each location, which
brings it into a few bits and never has to be undone.
"""

from typing import NamedTuple

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.builder import Builder, distinct_steps, integers
from hcompile.compiler.ir.fixed_point import Fixed, geometric_edges, matrix_product, saturating_sum, shift, shift_to_fit
from hcompile.quantize.plan import Weights

ENERGY_LIMIT = ir.OUTPUT_LIMIT - 1  # of a sum of squares
MEAN_WEIGHT = 63  # adjacent pairs of these are safe without VNNI
MEAN_MARGIN = 1.001  # a token that is the same in every channel must come out with no variance, despite rounding
LEVEL_SPACING = 1.01  # of the variance, between thresholds: 1/sigma is then 0.14% off, root mean square
ROUNDING_VARIANCE = 1 / 8  # of a value that was rounded once or twice on its way here
SIGMA_RANGE = 50  # the largest 1/sigma is for a sigma this many times below the top of the range; less is mostly noise
RESPONSE_BITS = 12  # below the point, in the correction for the mean
WIDEST = 2**16  # times a gain, this fits
CENTRING_CHANNELS = 64


class Operand(NamedTuple):
    """What a norm squares. Squares are counted in steps of `counts` times the value's."""

    value: ir.Value
    counts: np.ndarray
    ceiling: int  # no sum of squares is expected above this
    least_variance: float  # below which 1/sigma grows no further
    eps: float = 0
    eps_root: ir.Value | None = None  # in place of `eps`, where it differs from location to location


def direct_operand(graph: Builder, x: Fixed, unit: float, eps: float) -> Operand:
    """For x of a few bits, whose scales' squares are whole numbers of `unit` squared."""
    counts, proven = integers((x.scale / unit) ** 2), graph.ranges[x.value]
    ceiling = min(int(counts @ proven.magnitudes**2), ENERGY_LIMIT)
    return Operand(
        x.value, counts, ceiling, counts.sum() * (proven.span / 2 / SIGMA_RANGE) ** 2, len(counts) * eps / unit**2
    )


def scaled_operand(
    graph: Builder, x: Fixed, unit: float, eps: float, bits: int, exponent: ir.Value | None, centre: bool
) -> Operand:
    """x of any width in `bits`, by a gain for each location. With `centre`, most of its mean is taken out first."""
    counts, half = integers((x.scale / unit) ** 2), 2 ** (bits - 1)
    peak = int(np.sqrt(0.88 * ENERGY_LIMIT / counts.sum()))  # up to this, the squares add up with no rounding
    peak = peak if half / 2 <= peak < half else half - 1
    # sqrt(eps) rides along as one more channel, of about a channel's peak, so that it follows every gain.
    weight = max(round(np.sqrt(counts.sum()) / 4), 1)
    root = np.sqrt(len(counts) * eps) / unit / weight * (1 + centre)
    if exponent is not None and x.dynamic:
        exponents = np.arange(graph.ranges[exponent].magnitude + 1)
        extra = graph.staircase(exponent, exponents, root / 2.0**exponents)
    else:
        extra = graph.sum([(0, graph.select(x.value, [0]))], root)
    body = _roughly_centred(graph, x.value) if centre else x.value
    top = graph.maximum(graph.largest_channels(graph.maximum(body, graph.sum([(-1, body)]))), extra)
    reach = graph.ranges[top].magnitude
    if max(graph.ranges[x.value].magnitude, graph.ranges[extra].magnitude // 2) <= WIDEST:
        reach = min(reach, 2 * WIDEST)  # more takes a mean and a channel at opposite ends of the proven range
    elif spare := int(shift_to_fit(reach, 2 * WIDEST)):
        body, extra, top = (_high_or_low_bits(graph, part, top, spare) for part in (body, extra, top))
        reach = 2 * WIDEST
    body, extra = (_filling(graph, part, top, reach, peak, half) for part in (body, extra))
    ceiling = int(counts.sum()) * peak**2
    return Operand(body, counts, ceiling, (peak / 2.2) ** 2, eps_root=graph.sum([(weight, extra)]))


def _roughly_centred(graph: Builder, x: ir.Value) -> ir.Value:
    """Less the mean of a few channels, in half steps. It is odd, so that it meets no ties when it is rounded."""
    channels = graph.ranges[x].channels
    bits = min(channels, CENTRING_CHANNELS).bit_length() - 1
    chosen = np.isin(np.arange(channels), np.linspace(0, channels - 1, 2**bits).round())
    total, dropped = matrix_product(graph, x, chosen[None].astype(int))
    mean = shift(graph, Fixed.plain(total, np.ones(1)), bits - dropped).value
    return graph.sum([(2, x), (-2, mean)], 1)


def _high_or_low_bits(graph: Builder, x: ir.Value, top: ir.Value, spare: int) -> ir.Value:
    """A location keeps its high bits if any channel needs them, else its low ones."""
    bound, edge = 2 * WIDEST, np.array([0, 2 * WIDEST])
    high = graph.product(graph.requantize(x, spare), graph.staircase(top, edge, [0, 1]))
    low = graph.product(graph.requantize(x, 0, -bound, bound), graph.staircase(top, edge, [1, 0]))
    return graph.requantize(graph.sum([(1, high), (1, low)]), 0, -bound, bound)


def _filling(graph: Builder, x: ir.Value, top: ir.Value, reach: int, peak: int, half: int) -> ir.Value:
    """x times the gain that takes `top`, which is at most `reach`, to `peak`.

    Only small values take large gains, which the proof cannot see. So those gains have a product of their own,
    on a copy of x that is clipped where the result would be.
    """
    bits, products = max(int(shift_to_fit(reach, half)), 2), 1 + (graph.sum_limit >= ir.OUTPUT_LIMIT)
    window = (half + 1) << bits
    ratio = max(int(0.98 * ir.OUTPUT_LIMIT / products / window), 2)
    gains = np.unique(np.floor(np.geomspace(1, ratio**products, 40 * products)))[::-1]
    gains -= gains % 2**bits == 2 ** (bits - 1)  # these would make ties of odd values
    starts, terms = np.append(0, (peak << bits) // gains[:-1] + 1), []
    for least in (1, ratio)[:products]:
        own = gains * ((gains >= least) & ((gains < least * ratio) | (least * ratio == ratio**products)))
        clipped = graph.requantize(x, 0, -window // least, -(-window // least))
        terms.append((1, graph.product(clipped, graph.staircase(top, *distinct_steps(starts, own)))))
    return graph.requantize(graph.sum(terms), bits, -half, half - 1)


def normalized(graph: Builder, x: Operand, centre: bool, rounded: Weights | None) -> Fixed:
    """The norm alone if there is no matrix. `rounded` was made for scales of sqrt(x.counts)."""
    channels = len(x.counts)
    rows = channels if rounded is None else len(rounded.integers)
    sums, dropped, mean = _sums_and_mean(graph, x, rounded, centre)
    norms = np.linalg.norm(rounded.integers / np.sqrt(x.counts), axis=1) if rounded else np.ones(1)
    # The low bits hold less than the noise that x's own rounding has already put there.
    spare = int(np.log2(max(np.median(norms[norms > 0]) / 1.5, 1))) if norms.any() else 0
    bound = norms.max() * np.sqrt(x.ceiling) + 1
    bits = max(spare if rounded else dropped, dropped, int(shift_to_fit(bound / 2.0**dropped, WIDEST / 2)) + dropped)
    limit = int(bound / 2.0**bits) + 1
    sums = graph.requantize(sums, bits - dropped, -limit, limit)
    variance, coarser = _variance(graph, x, mean)
    quotient, step = _divide(graph, sums, variance, x, norms.max() / 2.0**bits, 4.0**coarser)
    scale = np.full(rows, 2.0**bits * step * np.sqrt(channels))
    result = Fixed.plain(graph.select(quotient, np.arange(rows)), scale)
    return result.times(rounded.scale, rounded.bias) if rounded else result


def _sums_and_mean(
    graph: Builder, x: Operand, rounded: Weights | None, centre: bool
) -> tuple[ir.Value, int, ir.Value | None]:
    """The matrix times x less its mean, the bits dropped from that, and the mean times sqrt(channels)."""
    shares = np.sqrt(x.counts / len(x.counts))
    mean_bits = int(np.log2(MEAN_WEIGHT / shares.max() / MEAN_MARGIN - 1))
    mean_row = _diffused(shares * 2.0**mean_bits * MEAN_MARGIN)[None]
    # As one more row, the mean shares the product, unless it would widen the stored weights.
    joint = centre and rounded is not None and np.abs(rounded.integers).max() >= MEAN_WEIGHT
    weight = rounded and (np.vstack([rounded.integers, mean_row]) if joint else rounded.integers)
    sums, dropped = (x.value, 0) if weight is None else matrix_product(graph, x.value, weight)
    if not centre:
        return sums, dropped, None
    last = graph.ranges[sums].channels - 1
    total, lost = (graph.select(sums, [last]), dropped) if joint else matrix_product(graph, x.value, mean_row)
    root = int(np.sqrt(x.ceiling))
    mean = graph.requantize(shift(graph, Fixed.plain(total, np.ones(1)), mean_bits - lost).value, 0, -root, root)
    if rounded and rounded.centred:
        return sums, dropped, mean
    response = (1 if weight is None else weight @ x.counts**-0.5) / np.sqrt(len(x.counts)) / MEAN_MARGIN / 2**dropped
    reach = graph.ranges[sums].magnitude + (np.abs(response).max() + 1) * root
    finer = min(int(np.floor(np.log2(min(graph.sum_limit, ir.OUTPUT_LIMIT) * 0.9 / reach))), RESPONSE_BITS)
    sums = graph.requantize(sums, max(-finer, 0))
    return graph.sum([(2 ** max(finer, 0), sums), (-response * 2.0**finer, mean)]), dropped - finer, mean


def _variance(graph: Builder, x: Operand, mean: ir.Value | None) -> tuple[ir.Value, int]:
    """Times the channel count, and the bits by which its root is coarser than x."""
    squares, limit = graph.product(x.value, x.value), min(graph.sum_limit, ir.OUTPUT_LIMIT) - 1
    ceiling = x.ceiling + (0 if x.eps_root is None else graph.ranges[x.eps_root].magnitude ** 2)
    coarser = 0
    if ceiling <= limit and (x.counts * graph.ranges[squares].high).max() <= limit:
        energy = saturating_sum(graph, squares, x.counts, x.ceiling)
    else:
        total, dropped = matrix_product(graph, squares, x.counts[None])
        coarser = -(-max(dropped, int(shift_to_fit(ceiling, 0.98 * limit))) // 2)
        energy = graph.requantize(total, 2 * coarser - dropped, 0, x.ceiling >> 2 * coarser)
    roots = [
        (sign, graph.requantize(root, coarser)) for sign, root in ((1, x.eps_root), (-1, mean)) if root is not None
    ]
    return graph.sum([(1, energy), *((sign, graph.product(root, root)) for sign, root in roots)]), coarser


def _divide(
    graph: Builder, sums: ir.Value, variance: ir.Value, x: Operand, largest: float, unit: float
) -> tuple[ir.Value, float]:
    """sums / sqrt(variance * unit + eps), and the size of one step of it. No sum exceeds `largest` times that root."""
    noise = ROUNDING_VARIANCE * x.counts.sum()
    lowest = max(min(noise, x.least_variance) / unit, 1)
    ends = geometric_edges(lowest, max(graph.ranges[variance].high[0], lowest) + 1, LEVEL_SPACING)
    starts = np.concatenate([[0], ends[:-1]])
    middles = (starts + ends - 1) / 2 * unit
    if x.eps_root is None:
        # Rounding noise adds to the variance but is no signal: this is the least-squares gain, and is 0 on noise alone.
        gains = np.sqrt(np.maximum(middles - noise, 0) + x.eps) / (middles + x.eps + 1e-9)
        gains[0] = gains[1] if x.eps > noise else 0
    else:
        gains = (middles + 1e-9) ** -0.5
    gains = np.minimum(gains, (x.least_variance + x.eps) ** -0.5)
    # The tallest gain leaves room beside the product for a bias, and for the clip that follows.
    reach = max(graph.ranges[sums].magnitude, 64) + 1.1 * largest / max(gains.max(), 1e-9) * (x.eps_root is not None)
    tallest = max(int(0.97 * ir.OUTPUT_LIMIT / reach), 1)
    factor = tallest / max(gains.max(), 1e-9)
    # A value wider than bytes leaves too few bits for one gain, so the whole part and the fraction take a product each.
    is_split = graph.ranges[x.value].span > 255 and graph.sum_limit >= ir.OUTPUT_LIMIT
    digit = min(tallest.bit_length() - 1, 8) * is_split
    whole, fraction = np.divmod(np.rint(gains * factor * 2**digit), 2**digit)
    terms = [
        (1, graph.requantize(graph.product(sums, graph.staircase(variance, starts, levels)), bits))
        for levels, bits in ((whole, 0), (fraction, digit))[: 1 + is_split]
    ]
    if x.eps_root is None:  # calibration has the range of the result, so its proof need not be close
        return graph.sum(terms), 1 / factor
    most = int(1.1 * largest * factor) + 1
    return graph.requantize(graph.sum(terms), 0, -most, most), 1 / factor


def _diffused(values: np.ndarray) -> np.ndarray:
    """Rounded so that the errors of like values cancel."""
    order = np.argsort(values, kind="stable")
    return np.diff(integers(np.cumsum(values[order])), prepend=0)[np.argsort(order)]
