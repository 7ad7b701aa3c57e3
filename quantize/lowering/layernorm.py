"""A matrix applied to a normalised value, in integers: the matrix first, then one 1/sigma a location."""

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.builder import Builder, integers
from hcompile.compiler.ir.fixed_point import Fixed, matrix_product, saturating_sum, shift_to_fit
from hcompile.quantize.plan import Weights

MEAN_WEIGHT = 63  # adjacent pairs of these are safe without VNNI
MEAN_MARGIN = 1.001  # a token that is the same in every channel must come out with no variance, despite rounding
LEVEL_SPACING = 1.01  # of the variance, between thresholds: 1/sigma is then 0.14% off, root mean square
ROUNDING_VARIANCE = 1 / 8  # of a value that was rounded once or twice on its way here
RESPONSE_BITS = 5  # below the point, in the correction for the mean
WIDEST = 2**16  # times a gain, this fits
NARROW = 1023
ROUGH = 1056  # a 16-bit band less its mean just passes 2^17, which should not cost the rough norm a bit
GAIN_SHIFT = 12


def normalized_narrow(graph: Builder, x: Fixed, unit: float, eps: float, rounded: Weights, ceiling: int) -> Fixed:
    """For x of a few bits, whose scales' squares are whole numbers of `unit` squared."""
    channels, rows = len(x.scale), len(rounded.integers)
    counts = integers((x.scale / unit) ** 2)
    mean_shift = int(np.log2(MEAN_WEIGHT / np.sqrt(counts.max() / channels) / MEAN_MARGIN - 1))
    mean_row = _diffused(np.sqrt(counts / channels) * 2**mean_shift * MEAN_MARGIN)
    shift, root = max(_spare_bits(rounded.integers) - 1, 0), int(np.sqrt(ceiling))
    roomy = graph.sum_limit == ir.SUM_LIMIT

    if rounded.centred and roomy and np.abs(rounded.integers).max() >= MEAN_WEIGHT and shift <= mean_shift:
        # As one more row, the mean shares the product and its rounding; the row's own output is never read.
        sums = graph.requantize(graph.dense(x.value, np.vstack([rounded.integers, mean_row])), shift)
        mean = graph.requantize(graph.select(sums, [rows]), mean_shift - shift, -root, root)
    else:
        total, dropped = matrix_product(graph, x.value, mean_row[None])
        root = min(root, int(0.99 * np.sqrt(graph.value_limit)))
        mean = graph.requantize(total, mean_shift - dropped, -root, root)  # times sqrt(channels) / unit
        sums, dropped = matrix_product(graph, x.value, rounded.integers)
        shift, finer = max(shift, dropped), 0
        if not rounded.centred:
            response = rounded.integers @ (unit / x.scale) / np.sqrt(channels) / MEAN_MARGIN / 2**dropped
            room = np.log2(graph.sum_limit / (graph.ranges[sums].magnitude + np.abs(response).max() * root + root))
            finer = int(np.clip(RESPONSE_BITS - (shift - dropped), 0, max(room, 0)))
            sums = graph.sum([(2**finer, sums), (-response * 2**finer, mean)])
        sums = graph.requantize(sums, shift - dropped + finer)

    squares = graph.product(x.value, x.value)
    energy, coarser = (
        (saturating_sum(graph, squares, counts, ceiling), 0) if roomy else matrix_product(graph, squares, counts[None])
    )
    variance = graph.sum(
        [(1, energy), (-1, graph.requantize(graph.product(mean, mean), coarser, 0, graph.ranges[energy].magnitude))]
    )
    largest = np.linalg.norm(rounded.integers / np.sqrt(counts), axis=1).max() / 2**shift
    noise, floor = (each / 2**coarser for each in (ROUNDING_VARIANCE * counts.sum(), channels * eps / unit**2))
    split = not roomy or graph.ranges[x.value].span > 255
    result, step = _divide(graph, sums, variance, largest * 2 ** (coarser / 2), noise, floor, split)
    scale = rounded.scale * 2 ** (shift - coarser / 2) * step * np.sqrt(channels) / unit
    return Fixed(graph.select(result, np.arange(rows)), scale, rounded.bias)


def normalized_wide(
    graph: Builder, x: Fixed, eps: float, rounded: Weights | None, exponent: ir.Value | None, centre: bool = True
) -> Fixed:
    """For x of any width, with one scale; the norm alone if there is no matrix.

    A rough gain for each location first brings it within NARROW.
    """
    channels = len(x.scale)
    ones = np.ones(channels)
    # sqrt(eps) rides along as one more channel, so that it follows the image's scale and the gain.
    floor = np.sqrt(channels * eps) / x.scale[0]
    if exponent is not None and x.dynamic:
        exponents = np.arange(graph.ranges[exponent].magnitude + 1)
        extra = graph.staircase(exponent, exponents, floor / 2.0**exponents)
    else:
        extra = graph.sum([(0, graph.select(x.value, [0]))], floor)
    centred = graph.sum([(1, x.value), (-1, _mean(graph, x.value))]) if centre else x.value

    def energy(body: ir.Value, tail: ir.Value) -> ir.Value:
        squares = saturating_sum(graph, graph.product(body, body), ones, ir.FLOAT32_LIMIT // 2)
        return graph.sum([(1, squares), (1, graph.product(tail, tail))])

    def spare(limit: int) -> int:
        return int(shift_to_fit(max(graph.ranges[part].magnitude for part in (centred, extra)), limit))

    if spare((ir.SUM_LIMIT >> GAIN_SHIFT) - 1):
        # Too wide for a gain: a location keeps its high bits if any channel needs them, else its low ones.
        rough = energy(*(graph.requantize(part, spare(NARROW + 1)) for part in (centred, extra)))
        edge = np.array([0, max((WIDEST >> spare(NARROW + 1)) - 1, 1) ** 2])
        is_large, is_small = graph.staircase(rough, edge, [0, 1]), graph.staircase(rough, edge, [1, 0])

        def chosen(part: ir.Value) -> ir.Value:
            high, low = graph.requantize(part, spare(WIDEST)), graph.requantize(part, 0, -WIDEST, WIDEST)
            both = graph.sum([(1, graph.product(high, is_large)), (1, graph.product(low, is_small))])
            return graph.requantize(both, 0, -WIDEST, WIDEST)

        centred, extra = chosen(centred), chosen(extra)
    coarse_shift = spare(ROUGH)
    if coarse_shift:
        rough = energy(graph.requantize(centred, coarse_shift), graph.requantize(extra, coarse_shift))
        ends = _geometric(1, graph.ranges[rough].magnitude + 1, 1.2)
        # No channel can exceed this norm, so none is clipped.
        gains = np.minimum(NARROW / ((np.sqrt(ends[1:]) + 0.5) * 2**coarse_shift), 1) * 2**GAIN_SHIFT
        gain = graph.staircase(rough, ends[:-1], np.maximum(np.floor(gains), 1))
        centred, extra = (
            graph.requantize(graph.product(part, gain), GAIN_SHIFT, -NARROW, NARROW) for part in (centred, extra)
        )
    if rounded is None:
        result, step = _divide(graph, centred, energy(centred, extra), 1, ROUNDING_VARIANCE * channels, 0)
        return Fixed.plain(result, ones * step * np.sqrt(channels))
    shift = _spare_bits(rounded.integers)
    sums = graph.requantize(graph.dense(centred, rounded.integers), shift)
    largest = np.linalg.norm(rounded.integers, axis=1).max() / 2**shift
    result, step = _divide(graph, sums, energy(centred, extra), largest, ROUNDING_VARIANCE * channels, 0)
    return Fixed(result, rounded.scale * 2**shift * step * np.sqrt(channels), rounded.bias)


def _divide(
    graph: Builder, sums: ir.Value, variance: ir.Value, largest: float, noise: float, eps: float, split: bool = False
) -> tuple[ir.Value, float]:
    """sums / sqrt(variance + eps), and the size of one step of it. No sum exceeds `largest` * sqrt(variance)."""
    ends = _geometric(max(noise, 1), max(graph.ranges[variance].high[0], noise, 1) + 1, LEVEL_SPACING)
    starts = np.concatenate([[0], ends[:-1]])
    middles = (starts + ends - 1) / 2
    # Rounding noise adds to the variance but is no signal: this is the least-squares gain, and is 0 on noise alone.
    gains = np.sqrt(np.maximum(middles - noise, 0) + eps) / (middles + eps + 1e-9)
    gains[0] = gains[1] if eps > noise else 0
    reach = max(largest * (gains * np.sqrt(ends)).max(), 1e-9) * 1.05
    bound = min(ir.OUTPUT_LIMIT, graph.sum_limit) / 2
    # Clipping adds the bound to the product, which a narrow accumulator must hold too.
    room = graph.value_limit - (bound if graph.sum_limit < ir.SUM_LIMIT else 0)
    tallest = 0.99 * room / max(graph.ranges[sums].magnitude, 64)  # gain, for the product to fit
    if not split:
        factor = min(bound / reach, tallest / max(gains.max(), 1e-9))
        quotient = graph.product(sums, graph.staircase(variance, starts, np.floor(gains * factor + 0.5)))
    else:
        # The sums leave too few bits for one gain, so its whole part and its fraction take a product each.
        factor, digit = min(bound / 2 / reach, tallest / max(gains.max(), 1e-9)), int(np.clip(np.log2(tallest), 0, 8))
        whole, fraction = np.divmod(np.floor(gains * factor * 2**digit + 0.5), 2**digit)
        limit = int(bound) - 1
        parts = [
            graph.requantize(graph.product(sums, graph.staircase(variance, starts, levels)), bits, -limit, limit)
            for levels, bits in ((whole, 0), (fraction, digit))
        ]
        quotient = graph.sum([(1, part) for part in parts])
    most = int(reach * factor) + 1
    return graph.requantize(quotient, 0, -most, most), 1 / factor


def _mean(graph: Builder, x: ir.Value) -> ir.Value:
    """The mean over channels, to the nearest integer: an estimate, then the mean of what that leaves."""
    channels = graph.ranges[x].channels
    if surplus := int(shift_to_fit(graph.ranges[x].magnitude * channels, ir.SUM_LIMIT / 4)):
        return graph.sum([(2**surplus, _mean(graph, graph.requantize(x, surplus)))])
    total = graph.dense(x, np.ones(channels))

    def divided(value: ir.Value) -> ir.Value:
        dropped = int(shift_to_fit(graph.ranges[value].magnitude, 2**16))
        precision = int(np.log2(2**13 * channels / 2**dropped))
        gain = 2.0 ** (precision + dropped) / channels
        return graph.requantize(graph.sum([(gain, graph.requantize(value, dropped))]), precision)

    estimate = divided(total)
    left = graph.requantize(graph.sum([(1, total), (-channels, estimate)]), 0, -32 * channels, 32 * channels)
    return graph.sum([(1, estimate), (1, divided(left))])


def _spare_bits(weight: np.ndarray) -> int:
    """Low bits of weight @ x that hold a quarter of the noise that x's own rounding has already put there."""
    norms = np.linalg.norm(weight, axis=1)
    return int(np.log2(max(np.median(norms[norms > 0]) / 3, 1))) if norms.any() else 0


def _geometric(start: float, stop: float, ratio: float) -> np.ndarray:
    count = int(np.log(stop / start) / np.log(ratio)) + 2
    return np.unique(np.ceil(np.geomspace(start, stop, count)))


def _diffused(values: np.ndarray) -> np.ndarray:
    """Weights so that the errors of like values cancel."""
    order = np.argsort(values, kind="stable")
    return np.diff(integers(np.cumsum(values[order])), prepend=0)[np.argsort(order)]
