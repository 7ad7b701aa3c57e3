"""Fixed-point arithmetic on a graph under construction: changing scales without overflow or needless loss."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.builder import UNBOUNDED, Builder
from hcompile.compiler.ir.ranges import Range

GAIN_BITS, WORKING_BITS = 10, 12
CHEAP_BITS, AMPLE_BITS = 2, 12  # an operand too wide for its sum may lose the first, if it keeps the second
FEWEST_DIGIT_BITS = 4
GAIN_ERROR = 1 / 32  # of a result's range
OUTPUT_STEP = 2.0**-8
SHARED_SHIFT_SPREAD = 4  # channels whose ideal shifts lie this close share one, given bits to spare


@dataclass(frozen=True, eq=False)
class Fixed:
    """Stands for scale * value + offset, by channel. If `dynamic` names an Exponent, the scale is times 2^that."""

    value: ir.Value
    scale: np.ndarray
    offset: np.ndarray
    dynamic: ir.Value = 0

    @classmethod
    def plain(cls, value: ir.Value, scale: np.ndarray) -> "Fixed":
        return cls(value, scale, np.zeros_like(scale))

    def times(self, gain: np.ndarray | float, bias: np.ndarray | float = 0) -> "Fixed":
        return replace(self, scale=self.scale * gain, offset=self.offset * gain + bias)

    def span(self, proven: Range) -> tuple[np.ndarray, np.ndarray]:
        ends = np.stack([proven.low, proven.high]) * self.scale + self.offset
        return np.minimum(ends.min(axis=0), 0), np.maximum(ends.max(axis=0), 0)


def shift_to_fit(magnitude: np.ndarray | float, limit: float) -> np.ndarray:
    return np.ceil(np.log2(np.maximum(magnitude / limit, 1))).astype(np.int64)


def geometric_edges(start: float, stop: float, ratio: float) -> np.ndarray:
    """Rising whole numbers, each about `ratio` times the one before."""
    count = int(np.log(stop / start) / np.log(ratio)) + 2
    return np.unique(np.ceil(np.geomspace(start, stop, count)))


def shift(graph: Builder, x: Fixed, bits: int) -> Fixed:
    """To steps that are coarser by so many bits, or finer if that is negative."""
    value = graph.requantize(x.value, bits) if bits >= 0 else graph.sum([(2**-bits, x.value)])
    return replace(x, value=value, scale=x.scale * 2.0**bits)


def spread(graph: Builder, x: Fixed, channels: int) -> Fixed:
    """A single channel, repeated."""
    if len(x.scale) == channels:
        return x
    return replace(x.times(np.ones(channels)), value=graph.select(x.value, np.zeros(channels)))


def by_weight(op: ir.Op | None, by_channel: np.ndarray) -> np.ndarray:
    """For each weight of a Dense or a Conv, the entry of the channel that it meets. It broadcasts over the rows."""
    if not isinstance(op, ir.Conv):
        return by_channel
    met = by_channel[op.read_channels]
    return met.repeat(len(op.bias) // op.groups, axis=0) if op.groups > 1 else met[0]


def matrix_product(
    graph: Builder, x: ir.Value, weight: np.ndarray, conv: ir.Conv | None = None
) -> tuple[ir.Value, int]:
    """weight @ x >> dropped, and the fewest `dropped` at which the sum fits. `conv` gives a window and groups."""
    proven, channels = graph.ranges[x], weight.shape[1] // (conv.window.size if conv else 1)
    reach = (np.abs(weight) * by_weight(conv, proven.magnitudes + 1.0)).sum(axis=1)
    dropped = int(shift_to_fit(reach.max(), 0.9 * graph.sum_limit))
    if dropped <= min(CHEAP_BITS, max(proven.bits - AMPLE_BITS, 0)) or channels == 1:
        x = graph.requantize(x, dropped)
        if conv is None:
            return graph.dense(x, weight), dropped
        return graph.add(ir.Conv((x,), weight, np.zeros(len(weight), np.int64), conv.window, conv.groups)), dropped
    if proven.bits - dropped < FEWEST_DIGIT_BITS:  # then each half of a group's channels takes a product of its own
        read, parts = np.arange(proven.channels).reshape(-1, channels), []
        for half in np.array_split(np.arange(channels), 2):
            own = weight.reshape(len(weight), -1, channels)[..., half].reshape(len(weight), -1)
            parts.append(
                matrix_product(graph, graph.select(x, read[:, half].ravel()), own, conv and replace(conv, weight=own))
            )
    else:  # else the high bits and the low ones do: two bytes, if they hold it
        early = int(shift_to_fit(proven.magnitude + 2**dropped, 0.48 * graph.sum_limit))
        x = graph.requantize(x, early)
        cut = max(dropped - early, 1, graph.ranges[x].bits - 8 if graph.ranges[x].bits <= 16 else 0)
        high = graph.requantize(graph.sum([(1, x)], -(2 ** (cut - 1))), cut)
        low = graph.requantize(graph.sum([(1, x), (-(2**cut), high)]), 0, 0, 2**cut - 1)  # the clip is for the proof
        (high, above), (low, below) = (matrix_product(graph, digit, weight, conv) for digit in (high, low))
        parts = [(high, above + cut + early), (low, below + early)]
    reach = sum(graph.ranges[part].magnitude * 2.0**bits for part, bits in parts)
    dropped = max(int(shift_to_fit(reach, 0.98 * graph.sum_limit)), *(bits for _, bits in parts))
    return graph.sum([(1, graph.requantize(part, dropped - bits)) for part, bits in parts]), dropped


def saturating_sum(graph: Builder, x: ir.Value, weight: np.ndarray, ceiling: int) -> ir.Value:
    """min(weight . x, ceiling) for terms that are not negative. Runs of channels use up what is left of it in turn."""
    worst, runs, start = weight * graph.ranges[x].high, [], 0
    while start < len(worst):
        stop = start + max(int((np.cumsum(worst[start:]) < graph.sum_limit).sum()), 1)
        runs.append(graph.dense(x, weight * np.isin(np.arange(len(worst)), range(start, stop))))
        start = stop
    if len(runs) == 1:
        return graph.requantize(runs[0], 0, 0, ceiling)
    whole = left = graph.sum([(0, runs[0])], ceiling)  # as a bias, it would count towards each sum's reach
    for run in runs:
        left = graph.requantize(graph.sum([(1, left), (-1, run)]), 0, 0)
    return graph.sum([(1, whole), (-1, left)])


def bias_in_steps(graph: Builder, terms: Sequence[Fixed], target: np.ndarray, low: int, high: int) -> np.ndarray:
    """The terms' offsets. A dead channel, which is clipped whatever its input, takes no more than that needs."""
    spans = [Fixed.plain(x.value, x.scale / target).span(graph.ranges[x.value]) for x in terms]
    least, most = np.sum(np.broadcast_arrays(*spans), axis=0)
    return (sum(x.offset for x in terms) / target).clip(low - most - 1, high - least + 1)


def rescale(
    graph: Builder, terms: Sequence[Fixed], target: np.ndarray, low: int, high: int, tolerated: float = 0
) -> Fixed:
    """The sum of `terms` in steps of `target`, clipped to low..high.

    Rounding the gains moves it by `tolerated` steps at most, or else by a small share of its range.
    """
    limit, bias = max(-low, high, 1), bias_in_steps(graph, terms, target, low, high)
    bits = round(-np.log2(max(terms[0].scale[0] / target[0], 2.0**-40)))
    if len(terms) == 1 and 0 <= bits < 30 and np.allclose(terms[0].scale * 2.0**bits, target, rtol=1e-6, atol=0):
        value, added = terms[0].value, np.abs(bias).max() * 2**bits
        if not (bits or added) or graph.ranges[value].magnitude + added + 2**bits < graph.sum_limit:  # a shift will do
            value = graph.sum([(1, value)], np.floor(bias * 2**bits) if bits else bias)
            return Fixed.plain(graph.requantize(value, bits, low, high), target)
    shifted, worst = [], np.abs(bias)
    finer = max(1, WORKING_BITS - limit.bit_length())  # bits below the target's step that stay until the end
    for term in terms:
        ratio = np.abs(term.scale / target)
        spare = np.floor(-np.log2(np.maximum(ratio, 2.0**-40))) - finer
        window = (limit + np.abs(bias)) * 1.01 * target if len(terms) == 1 else None
        x = shift_channels(graph, term, np.maximum(spare, 0).astype(np.int64), at_least=False, window=window)
        shifted.append((x.scale / target, x.value))
        worst = worst + np.abs(x.scale / target) * (graph.ranges[x.value].magnitudes + 1)
    room = int(np.log2(graph.sum_limit / (1.1 * worst.max() + limit)))
    precision = max(0, min(max(23 - limit.bit_length(), GAIN_BITS), room))
    products = [(gain * 2**precision, x) for gain, x in shifted]
    # Further digits of each gain. What is left of one is below a half, so the operands alone limit their width.
    widest = max(1, int(np.log2(graph.sum_limit / sum(graph.ranges[x].magnitude + 1 for _, x in shifted))))
    left, below = list(products), 0
    least = min(GAIN_BITS, max(limit.bit_length() - 4, 8))
    tolerated = tolerated or max(GAIN_ERROR * limit, 1)  # one huge gain or bias leaves few bits to the other gains
    while precision + below < least or gain_error(graph, shifted, precision + below, limit) > tolerated:
        digit = min(max(precision, GAIN_BITS + 3 - precision - below, FEWEST_DIGIT_BITS), widest)
        left, below = [((gain - np.rint(gain)) * 2**digit, x) for gain, x in left], below + digit
        products.append((np.ones(1), graph.requantize(graph.sum(left), below)))
    return Fixed.plain(graph.requantize(graph.sum(products, bias * 2**precision), precision, low, high), target)


def gain_error(graph: Builder, terms: Sequence[tuple[np.ndarray, ir.Value]], shift: int, top: int) -> float:
    """How far a sum moves if its gains keep `shift` bits below the point. Each term is taken to stay within `top`."""
    total = np.zeros(1)
    for gain, x in terms:
        reach = np.minimum(graph.ranges[x].magnitudes, top / np.maximum(np.abs(gain), 1e-30))
        total = total + np.abs(gain - np.rint(gain * 2**shift) / 2**shift) * reach
    return float(total.max())


def shift_channels(
    graph: Builder, x: Fixed, wanted: np.ndarray, at_least: bool, window: np.ndarray | None = None
) -> Fixed:
    """Shift each channel by about `wanted` bits, no fewer or no more; clip where it passes `window`, in real units."""
    distance = wanted.max() - wanted if at_least else wanted - wanted.min()
    cluster = distance // (SHARED_SHIFT_SPREAD if graph.sum_limit >= ir.OUTPUT_LIMIT else 1)
    members = [np.flatnonzero(cluster == each) for each in np.unique(cluster)]
    scale, parts = x.scale.copy(), []
    for channels in members:
        bits = int(wanted[channels].max() if at_least else wanted[channels].min())
        scale[channels] *= 2.0**bits
        bound = UNBOUNDED
        if window is not None:
            bound = int(min((window[channels] / np.maximum(np.abs(scale[channels]), 1e-300)).max() + 1, UNBOUNDED))
        part = graph.select(x.value, channels)
        vanishes = graph.ranges[part].magnitude < 2 ** (bits - 1)
        parts.append(graph.sum([(0, part)]) if vanishes else graph.requantize(part, bits, -bound, bound))
    return replace(x, value=graph.select(graph.concat(parts), np.argsort(np.concatenate(members))), scale=scale)


def to_output(graph: Builder, x: Fixed) -> ir.Part:
    """Add the offset, at a scale that leaves the result exact in float32."""
    if (silent := x.scale == 0).any():
        x = replace(x, value=graph.sum([(~silent, x.value)]), scale=np.where(silent, 1e-30, x.scale))
    magnitude = graph.ranges[x.value].magnitudes + (np.abs(x.offset) + 1e-20) / np.abs(x.scale)
    limit = min(ir.OUTPUT_LIMIT, graph.sum_limit) - 4
    x = shift_channels(graph, x, shift_to_fit(magnitude, limit), at_least=True)
    # Narrow weights on narrow activations leave steps too coarse for a bias.
    room = np.floor(np.log2(np.maximum(limit / (magnitude + 1), 1)))
    gain = 2 ** np.minimum(shift_to_fit(np.abs(x.scale), OUTPUT_STEP), room)
    scale = x.scale / gain
    return ir.Part(graph.sum([(gain, x.value)], x.offset / scale), scale.astype(np.float32))
