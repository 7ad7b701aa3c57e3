"""A network's curves, such as SiLU and the sigmoid, as tables that all channels share."""

import numpy as np

from hcompile.compiler.ir.builder import Builder
from hcompile.compiler.ir.fixed_point import Fixed
from hcompile.quantize.lowering.activations import TALLEST, Function, heights_of, straight_parts
from hcompile.quantize.network.ranges import spanning_all
from hcompile.quantize.plan import Rounding

TABLE_BITS = 12  # of a long table's input
LINE_BITS = 15  # of the input of a curve that is two straight lines and a bump
LEVELS = 2**20  # of a long table
POINTS = 4097
FLAT_BUMP = 0.01  # of its height


def table_input(function: Function, least: float, most: float, bits: int, channels: int) -> Rounding:
    """None of its levels is spent where the function changes by less than half a step of `bits` or of LEVELS."""
    points = np.linspace(least, most, POINTS)
    start, stop = _changing(points, _finite(function, points), 0.5 / (2**bits if bits <= 8 else LEVELS))
    return spanning_all(start, stop, bits, channels)


def reach(function: Function, given: Rounding) -> tuple[float, float]:
    heights = _finite(function, _levels(given) * given.scale[0])
    return heights.min(), heights.max()


def table_output(function: Function, given: Rounding) -> Rounding:
    """As wide as the input. Where it can, it keeps the input's steps, so that a straight part is not rounded twice."""
    least, most = reach(function, given)
    fitted = spanning_all(least, most, given.bits, len(given.scale))
    if 0.5 < fitted.scale[0] / given.scale[0] <= 1:
        low = np.rint(min(least, 0) / given.scale).astype(np.int64)
        return Rounding(given.bits, given.scale, low, low + 2**given.bits - 1)
    return fitted


def line_input(function: Function, least: float, most: float, channels: int) -> Rounding | None:
    """If the function has straight parts. The bump then spans a byte, after a shift."""
    points = np.linspace(least, most, POINTS)
    left, right, bump = straight_parts(function, points)
    if not (left or right):
        return None
    fitted, extent = spanning_all(least, most, LINE_BITS, channels), _bump_extent(points, bump)
    scale = extent / 127 / 2 ** np.floor(np.log2(extent / 127 / fitted.scale)) if extent else fitted.scale
    low, high = np.floor(min(least, 0) / scale), np.ceil(max(most, 0) / scale)
    return Rounding(LINE_BITS, scale, low.astype(np.int64), high.astype(np.int64))


def short_table(graph: Builder, x: Fixed, function: Function, given: Rounding, result: Rounding) -> Fixed:
    """From the levels of one rounding to those of another. `x` is counted from the lowest."""
    levels, low = _levels(given), int(np.min(result.low))
    heights = np.rint(_finite(function, levels * given.scale[0]) / result.scale[0]).clip(low, np.max(result.high))
    return Fixed.plain(graph.sum([(1, graph.staircase(x.value, levels - levels[0], heights - low))], low), result.scale)


def long_table(graph: Builder, x: Fixed, function: Function, given: Rounding) -> Fixed:
    """Its steps are fine enough for the smallest score that a detector keeps. `x` is counted from the lowest level."""
    levels = _levels(given)
    heights = _finite(function, levels * given.scale[0])
    step = (np.abs(heights).max() or 1) / LEVELS
    return Fixed.plain(graph.staircase(x.value, levels - levels[0], heights / step), np.full_like(x.scale, step))


def lines_and_bump(graph: Builder, x: Fixed, function: Function, given: Rounding) -> list[Fixed]:
    """Terms that add up to the function. Only the bump needs a table, and a short one."""
    scale = given.scale[0]
    points = np.linspace(np.min(given.low), np.max(given.high), POINTS) * scale
    left, right, bump = straight_parts(function, points)
    terms = [x.times(left)] if left else []
    if right != left:
        terms.append(Fixed.plain(graph.requantize(x.value, 0, 0), x.scale * (right - left)))
    if extent := _bump_extent(points, bump):
        bits, index = max(round(np.log2(extent / 127 / scale)), 0), np.arange(-128, 128)
        at = index * scale * 2**bits
        heights = _finite(function, at) - at * np.where(at < 0, left, right)
        step = np.ptp(heights) / 255 or 1
        stairs = graph.staircase(graph.requantize(x.value, bits, -128, 127), index, (heights - heights.min()) / step)
        terms.append(Fixed.plain(stairs, np.full_like(x.scale, step)).times(1, heights.min()))
    return terms


def _levels(rounding: Rounding) -> np.ndarray:
    return np.arange(np.min(rounding.low), np.max(rounding.high) + 1)


def _finite(function: Function, points: np.ndarray) -> np.ndarray:
    """Where the function has no value, neither has the float network, so any level serves."""
    return np.nan_to_num(heights_of(function, points)).clip(-TALLEST, TALLEST)


def _changing(points: np.ndarray, heights: np.ndarray, share: float) -> tuple[float, float]:
    """Outside these points, the heights stay within that share of their whole range."""
    first, last = ((np.abs(each - each[0]) > share * np.ptp(heights)).argmax() for each in (heights, heights[::-1]))
    start, stop = points[max(first - 1, 0)], points[-max(last, 1)]
    return min(start, stop), max(start, stop)


def _bump_extent(points: np.ndarray, bump: np.ndarray) -> float:
    return float(np.abs(_changing(points, bump, FLAT_BUMP)).max()) if np.ptp(bump) > 1e-6 * np.ptp(points) else 0
