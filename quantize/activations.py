"""Elementwise functions as staircases."""

from collections.abc import Callable

import numpy as np
import torch

from hcompile.compiler import ir
from hcompile.compiler.ir.builder import Builder, integers
from hcompile.compiler.ir.floatgraph import FloatGraph, worst_error
from hcompile.compiler.ir.interpreter import Outputs
from hcompile.quantize.fixed import Fixed, rescale

Function = Callable[[torch.Tensor], torch.Tensor]

CURVE_STEP = 0.01  # the height of a step in what is left of a function once its straight parts are taken out
FEWEST_LEVELS = 255  # for a function with no straight part
KNEE = 2  # beyond this height, steps grow in proportion to it
TOLERATED_ERROR, AIMED_ERROR, FINEST = 0.01, 0.005, 1 / 64  # errors are in any output, from one staircase
TALLEST = 2.0**13
MOST_POINTS = 2**17
FAR = np.array([-2e3, -1e3, 1e3, 2e3])


def is_relu(function: Function) -> bool:
    points = np.outer([-1, 1], np.geomspace(1e-4, 1e6, 200)).ravel()
    return np.array_equal(_heights(function, points), np.maximum(points, 0))


def fineness(head: FloatGraph, value: ir.Value, probe: np.ndarray, exact: Outputs) -> float:
    """What follows an activation may magnify its steps, which then have to be this share of their usual height."""
    random, height = torch.Generator().manual_seed(0), CURVE_STEP * FINEST
    rough = head(probe, {value: lambda y, _: y + (torch.rand(y.shape, generator=random) - 0.5) * height})
    error = worst_error(exact, rough) / FINEST
    return max(AIMED_ERROR / error, FINEST) if error > TOLERATED_ERROR else 1


def activate(graph: Builder, x: Fixed, function: Function, fine: float) -> Fixed:
    """`x` has one scale and no offset."""
    proven, scale = graph.ranges[x.value], x.scale[0]
    low, high = int(proven.low.min()), int(proven.high.max())
    # Every integer near zero, where functions bend; a sparser net beyond.
    near = np.arange(max(low, -MOST_POINTS // 2), min(high, MOST_POINTS // 2) + 1)
    points = np.union1d(near, integers(np.linspace(low, high, MOST_POINTS // 8)))
    heights = _heights(function, points * scale)

    # GELU and its kin are two straight lines and a small bump: a few dozen thresholds instead of thousands.
    with np.errstate(invalid="ignore"):
        left, right = np.nan_to_num(np.diff(_heights(function, FAR))[::2] / 1e3, posinf=0, neginf=0).round(9)
    bump = heights - points * scale * np.where(points < 0, left, right)
    if not (np.isfinite(heights).all() and np.ptp(bump) < np.ptp(heights) / 2):
        left, right, bump = 0, 0, heights
    if (left, right) == (0, 1):
        stride = max(1, round(CURVE_STEP * fine / scale))
        levels = _levels(bump, stride * scale, KNEE) * stride
        terms = [graph.requantize(x.value, 0, 0)] + ([graph.staircase(x.value, points, levels)] if levels.any() else [])
        return Fixed.plain(graph.sum([(1, term) for term in terms]), x.scale)

    # Where the function has no value, neither has the float head, so any level serves.
    bump = np.nan_to_num(bump).clip(-TALLEST, TALLEST)
    step = CURVE_STEP if left or right else min(CURVE_STEP, (np.ptp(bump) or np.abs(bump).max() or 1) / FEWEST_LEVELS)
    step = max(min(step, CURVE_STEP * fine), np.abs(bump).max() / 2**22)
    stairs = Fixed.plain(
        graph.staircase(x.value, points, _levels(bump, step, KNEE * fine)), np.full_like(x.scale, step)
    )
    if not (left or right):
        return stairs
    lines = [x.times(left), Fixed.plain(graph.requantize(x.value, 0, 0), x.scale).times(right - left)]
    target = x.scale * max(abs(left), abs(right))
    bound = int(np.abs(heights).max() / target[0]) + 2
    return rescale(graph, [*(line for line in lines if line.scale.any()), stairs], target, -bound, bound)


def _heights(function: Function, points: np.ndarray) -> np.ndarray:
    with torch.no_grad():
        return function(torch.tensor(points, dtype=torch.float64)).numpy()


def _levels(heights: np.ndarray, step: float, knee: float) -> np.ndarray:
    """In whole steps. Tall heights skip some, so that an exponential needs few thresholds."""
    tall = np.abs(heights) > knee
    ratio = np.log(np.abs(heights[tall]) / knee)
    heights = heights.copy()
    heights[tall] = np.sign(heights[tall]) * knee * np.exp(np.rint(ratio * KNEE / CURVE_STEP) * CURVE_STEP / KNEE)
    return integers(heights / step)
