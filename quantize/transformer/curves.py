"""GELU and its kin as 64 straight lines. Two short tables then give far more than a byte's precision."""

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.builder import Builder
from hcompile.compiler.ir.fixed_point import Fixed
from hcompile.quantize.lowering.activations import Function, heights_of

LINES, POINTS = 64, 65
TOLERATED_ERROR = 0.02  # anywhere, as a share of the result's typical size


def straight_lines(graph: Builder, x: Fixed, function: Function, step: float, typical: float) -> Fixed | None:
    """In steps no coarser than `step`, if lines are close enough. `x` has one scale, a power of two, and no offset."""
    magnitude, scale = graph.ranges[x.value].magnitude + 1, x.scale[0]
    fits = [(_fit(function, scale, magnitude, bits), bits) for bits in range(1, max(magnitude.bit_length() - 4, 2))]
    (error, middles, heights, slopes), bits = min(fits, key=lambda each: each[0][0])
    if not error <= TOLERATED_ERROR * typical:
        return None
    fraction = int(np.log2(min(2**15 - 1, ir.SUM_LIMIT / 2 / magnitude) / max(np.abs(slopes).max(), 2.0**-10)))
    dropped = int(np.clip(np.log2(step / scale) + fraction, 0, 29))
    step, slopes = scale * 2.0 ** (dropped - fraction), np.rint(slopes * 2.0**fraction)
    intercepts = heights / step - middles * slopes / 2**dropped
    index, starts = graph.requantize(x.value, bits, -LINES // 2, LINES // 2 - 1), np.arange(LINES) - LINES // 2
    lines = graph.requantize(graph.product(x.value, graph.staircase(index, starts, slopes)), dropped)
    total = graph.sum([(1, lines), (1, graph.staircase(index, starts, intercepts))])
    return Fixed.plain(total, np.full_like(x.scale, step))


def _fit(
    function: Function, scale: float, magnitude: int, bits: int
) -> tuple[float, np.ndarray, np.ndarray, np.ndarray]:
    """For lines of 2^bits steps: the largest error, and each line's middle, height there and slope."""
    edges = (np.arange(LINES + 1) - LINES // 2 - 0.5) * 2**bits
    edges[[0, -1]] = min(edges[0], -magnitude), max(edges[-1], magnitude)
    points = np.linspace(edges[:-1], edges[1:] - 1, POINTS, axis=1)
    exact = heights_of(function, points * scale)
    if not np.isfinite(exact).all():
        return np.inf, edges, edges, edges
    middles, heights = points.mean(axis=1), exact.mean(axis=1)
    across = (points - middles[:, None]) * scale
    slopes = (across * exact).sum(axis=1) / np.square(across).sum(axis=1)
    return np.abs(exact - heights[:, None] - slopes[:, None] * across).max(), middles, heights, slopes
