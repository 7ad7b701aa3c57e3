"""A network's curves, such as SiLU and the sigmoid, as tables that all channels share."""

import numpy as np

from hcompile.compiler.ir.builder import Builder
from hcompile.compiler.ir.fixed_point import Fixed
from hcompile.quantize.lowering.activations import TALLEST, Function, heights_of, straight_parts
from hcompile.quantize.network import epilogue
from hcompile.quantize.network.ranges import spanning_all
from hcompile.quantize.plan import Rounding, Span

TABLE_BITS = 12  # of a long table's input
GATED_BITS = 14  # of the input of a curve that is x times a gate
GATE_LEVELS, GATE_REACH = 4096, 64
LEVELS = 2**20  # of a long table
POINTS = 4097
FLAT_GATE = 0.0005  # of its height


def table_input(function: Function, least: float, most: float, bits: int, channels: int) -> Rounding:
    """None of its levels is spent where the function changes by less than half a step of `bits` or of LEVELS."""
    if bits > 8:  # it spans all of a curve that levels off, so that a score can rise above any seen in calibration
        is_level = np.ptp(_finite(function, np.outer([-1, 1], [GATE_REACH / 2, GATE_REACH])), axis=1) < 1 / LEVELS
        least, most = (min(least, -GATE_REACH), max(most, GATE_REACH)) if is_level.all() else (least, most)
    points = np.linspace(least, most, POINTS)
    start, stop = _changing(points, _finite(function, points), 0.5 / (2**bits if bits <= 8 else LEVELS))
    return spanning_all(start, stop, bits, channels)


def reach(function: Function, least: np.ndarray, most: np.ndarray) -> Span:
    """The function's own least and greatest values between these."""
    heights = _finite(function, np.linspace(least, most, POINTS // 8))
    return heights.min(axis=0), heights.max(axis=0)


def table_output(function: Function, given: Rounding) -> Rounding:
    """As wide as the input. Where it can, it keeps the input's steps, so that a straight part is not rounded twice."""
    least, most = map(float, reach(function, *_levels(given)[[0, -1]] * given.scale[0]))
    fitted = spanning_all(least, most, given.bits, len(given.scale))
    if 0.5 < fitted.scale[0] / given.scale[0] <= 1:
        low = np.rint(min(least, 0) / given.scale).astype(np.int64)
        return Rounding(given.bits, given.scale, low, low + 2**given.bits - 1)
    return fitted


def is_gated(function: Function) -> bool:
    """Whether it is x times a gate that levels off, as SiLU, GELU and hard-swish are."""
    left, right, _ = straight_parts(function, np.linspace(-GATE_REACH, GATE_REACH, POINTS))
    return bool(left or right) and heights_of(function, np.zeros(1))[0] == 0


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


def gated(graph: Builder, x: Fixed, function: Function) -> Fixed:
    """Only the gate needs a table, and a short one. So each channel keeps its own scale, however small its values."""

    def gate(points: np.ndarray) -> np.ndarray:
        points = np.where(points, points, 1e-9)
        return _finite(function, points) / points

    least, most = x.span(graph.ranges[x.value])
    points = np.linspace(max(least.min(), -GATE_REACH), min(most.max(), GATE_REACH), POINTS)
    index = spanning_all(*_changing(points, gate(points), FLAT_GATE), 8, len(x.scale))
    levels = _levels(index)
    heights = gate(levels * index.scale[0])
    step = np.abs(heights).max() / min(GATE_LEVELS, graph.value_limit // (graph.ranges[x.value].magnitude + 1) - 1) or 1
    stairs = graph.staircase(epilogue.from_lowest(graph, [x], index).value, levels - levels[0], heights / step)
    return Fixed.plain(graph.product(x.value, stairs), x.scale * step)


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
