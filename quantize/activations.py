"""Elementwise functions as staircases."""

from collections.abc import Callable

import numpy as np
import torch

from hcompile.compiler.builder import Builder, integers
from hcompile.errors import InputError
from hcompile.quantize.fixed import Fixed

CURVE_STEP = 0.01  # the height of a step in what is left of a function once its ReLU is taken out
MOST_LEVELS = 1023
MOST_POINTS = 2**17


def activate(graph: Builder, x: Fixed, function: Callable[[torch.Tensor], torch.Tensor]) -> Fixed:
    """`x` has one scale and no offset."""
    proven, scale = graph.ranges[x.value], x.scale[0]
    low, high = int(proven.low.min()), int(proven.high.max())
    # Every integer near zero, where functions bend; a sparser net beyond.
    near = np.arange(max(low, -MOST_POINTS // 2), min(high, MOST_POINTS // 2) + 1)
    points = np.union1d(near, integers(np.linspace(low, high, MOST_POINTS // 8)))
    with torch.no_grad():
        heights = function(torch.tensor(points * scale)).numpy()
    if not np.isfinite(heights).all():
        raise InputError(
            f"cannot compile {graph.label}: it is not finite between {low * scale:.3g} and {high * scale:.3g}"
        )

    # GELU and its kin are a ReLU and a small bump: a few dozen thresholds instead of thousands.
    bump = heights - np.maximum(points, 0) * scale
    if np.ptp(bump) < np.ptp(heights) / 2:
        stride = max(1, round(max(CURVE_STEP, np.ptp(bump) / MOST_LEVELS) / scale))
        levels = integers(bump / scale / stride) * stride
        terms = [graph.requantize(x.value, 0, 0)] + ([graph.staircase(x.value, points, levels)] if levels.any() else [])
        return Fixed.plain(graph.sum([(1, term) for term in terms]), x.scale)
    step = (np.abs(heights).max() or 1) / MOST_LEVELS
    return Fixed.plain(graph.staircase(x.value, points, heights / step), np.full_like(x.scale, step))
