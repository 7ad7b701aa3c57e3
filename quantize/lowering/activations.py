"""Elementwise functions as staircases."""

from collections.abc import Callable

import numpy as np
import torch

from hcompile.compiler import ir
from hcompile.compiler.ir.builder import Builder, integers
from hcompile.compiler.ir.fixed_point import Fixed, rescale

Function = Callable[[torch.Tensor], torch.Tensor]

STEP_HEIGHT = 0.01  # the usual height of a step in what is left of a function once its straight parts are taken out
FEWEST_LEVELS = 255  # for a function with no straight part
KNEE = 2  # beyond this height, steps grow in proportion to it
TALLEST = 2.0**13
MOST_POINTS = 2**17
FAR = np.array([-2e3, -1e3, 1e3, 2e3])


def activate(graph: Builder, x: Fixed, function: Function, height: float) -> Fixed:
    """`x` has one scale and no offset."""
    proven, scale = graph.ranges[x.value], x.scale[0]
    low, high = proven.bounds
    # Every integer near zero, where functions bend; a sparser net beyond.
    near = np.arange(max(low, -MOST_POINTS // 2), min(high, MOST_POINTS // 2) + 1)
    points = np.union1d(near, integers(np.linspace(low, high, MOST_POINTS // 8)))
    heights = heights_of(function, points * scale)

    left, right, bump = straight_parts(function, points * scale)
    if (left, right) == (0, 1):
        stride = max(1, round(height / scale))
        levels = _levels(bump, stride * scale, KNEE) * stride
        # The clip is not merged with x's own, so that both parts read x and a target can make one table of them.
        terms = [graph.add(ir.Requantize((x.value,), 0, 0, max(high, 0)))]
        terms += [graph.staircase(x.value, points, levels)] if levels.any() else []
        return Fixed.plain(graph.sum([(1, term) for term in terms]), x.scale)

    # Where the function has no value, neither has the float head, so any level serves.
    bump = np.nan_to_num(bump).clip(-TALLEST, TALLEST)
    step = STEP_HEIGHT if left or right else min(STEP_HEIGHT, (np.ptp(bump) or np.abs(bump).max() or 1) / FEWEST_LEVELS)
    step = max(min(step, height), np.abs(bump).max() / 2**22)
    stairs = Fixed.plain(
        graph.staircase(x.value, points, _levels(bump, step, KNEE * height / STEP_HEIGHT)), np.full_like(x.scale, step)
    )
    if not (left or right):
        return stairs
    lines = [x.times(left), Fixed.plain(graph.requantize(x.value, 0, 0), x.scale).times(right - left)]
    target = x.scale * max(abs(left), abs(right))
    bound = int(np.abs(heights).max() / target[0]) + 2
    return rescale(graph, [*(line for line in lines if line.scale.any()), stairs], target, -bound, bound)


def straight_parts(function: Function, points: np.ndarray) -> tuple[float, float, np.ndarray]:
    """The slopes to the left and right of 0, and the bump that is left at the points.

    GELU and its kin are two straight lines and a small bump: a few dozen thresholds instead of thousands.
    """
    with np.errstate(invalid="ignore"):
        left, right = np.nan_to_num(np.diff(heights_of(function, FAR))[::2] / 1e3, posinf=0, neginf=0).round(9)
    heights = heights_of(function, points)
    bump = heights - points * np.where(points < 0, left, right)
    return (left, right, bump) if np.isfinite(heights).all() and np.ptp(bump) < np.ptp(heights) / 2 else (0, 0, heights)


def heights_of(function: Function, points: np.ndarray) -> np.ndarray:
    with torch.no_grad():
        return function(torch.tensor(points, dtype=torch.float64)).numpy()


def _levels(heights: np.ndarray, step: float, knee: float) -> np.ndarray:
    """In whole steps. Tall heights skip some, so that an exponential needs few thresholds."""
    tall = np.abs(heights) > knee
    ratio = np.log(np.abs(heights[tall]) / knee)
    heights = heights.copy()
    heights[tall] = np.sign(heights[tall]) * knee * np.exp(np.rint(ratio * KNEE / STEP_HEIGHT) * STEP_HEIGHT / KNEE)
    return integers(heights / step)
