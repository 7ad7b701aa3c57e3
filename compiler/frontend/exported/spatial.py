"""Rules for ops that read a neighbourhood: convolution, pooling, resizing and padding."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from hcompile.compiler import ir
from hcompile.compiler.frontend.exported.calls import Unsupported
from hcompile.compiler.frontend.exported.index_tensor import Tracker
from hcompile.compiler.ir.floatgraph import Maximum

Pair = tuple[int, int]


def pair(given: int | Sequence[int]) -> Pair:
    sides = [given] if isinstance(given, int) else list(given)
    return sides[0], sides[-1]


def resample(graph: Tracker, x: ir.Value, function: Callable[[torch.Tensor], torch.Tensor]) -> ir.Value:
    """Any linear map of [N, C, H, W] that treats rows and columns apart. Its taps are read off torch's own op."""
    height, width = graph.shapes[x].grid
    whole = function(torch.ones(1, 1, height, width).double())[0].numpy()
    if len(whole) != 1 or function(torch.zeros(1, 1, height, width).double()).any():
        raise Unsupported("it adds channels, or pads with something other than zeros")
    _, row, column = np.unravel_index(np.abs(whole).argmax(), whole.shape)

    def responses(size: int, shape: Pair, at: Any) -> np.ndarray:
        """To each row or column of ones; a few at a time, since each is as large as the grid."""
        probes = torch.eye(size).double().view(1, size, *shape).expand(-1, -1, height, width)
        return np.vstack([function(some.contiguous())[0].numpy()[at].copy() for some in probes.split(32, 1)]).T

    rows = responses(height, (height, 1), np.s_[:, :, column])
    columns = responses(width, (1, width), np.s_[:, row]) / whole[0, row, column]
    return graph.add(ir.Resample((x,), *_taps(rows.round(12)), *_taps(columns.round(12))))


def _taps(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Bilinear taps keep their periodic form, which targets can run faster."""
    bilinear = ir.bilinear_taps(matrix.shape[1], len(matrix))
    if len(matrix) > matrix.shape[1] and np.allclose(ir.tap_matrix(*bilinear, matrix.shape[1]), matrix, atol=1e-7):
        return bilinear
    index = np.argsort(matrix == 0, axis=1, kind="stable")[:, : max(np.count_nonzero(matrix, axis=1).max(), 1)]
    weight = np.take_along_axis(matrix, index, axis=1)
    return np.where(weight == 0, index[:, :1], index), weight


def windows(shape: Sequence[int], kernel: Pair, stride: Pair, before: Pair, dilation: Pair) -> list[np.ndarray]:
    """For rows, then columns: the index [tap, output] that each tap reads, which may lie outside the grid."""
    return [
        np.arange(kernel[axis])[:, None] * dilation[axis] + np.arange(shape[axis]) * stride[axis] - before[axis]
        for axis in range(2)
    ]


def convolution(graph: Tracker, x: ir.Value, taps: list[np.ndarray], weight: np.ndarray, bias: np.ndarray) -> ir.Value:
    outputs, per_group = weight.shape[:2]
    groups = graph.shapes[x].channels // per_group
    group_of = np.arange(outputs) // (outputs // groups)
    by_tap = weight.reshape(outputs, per_group, -1).transpose(2, 0, 1)
    used = [k for k in range(len(by_tap)) if by_tap[k].any()] or [0]
    places = list(itertools.product(*taps))
    shifted = [graph.pick(x, *places[k]) for k in used]
    if per_group == 1 and groups > 1:
        terms = [(by_tap[k, :, 0], graph.select(part, group_of)) for k, part in zip(used, shifted, strict=True)]
        return graph.sum(terms, bias)
    matrix = np.zeros((outputs, len(used), groups, per_group))
    matrix[np.arange(outputs), :, group_of] = by_tap[used].transpose(1, 0, 2)
    return graph.add(ir.Dense((graph.concat(shifted),), matrix.reshape(outputs, -1), bias))


def max_pool(graph: Tracker, x: ir.Value, taps: list[np.ndarray]) -> ir.Value:
    for axis, index in enumerate(taps):
        inside = (index >= 0) & (index < graph.shapes[x].grid[axis])
        # A tap on the padding reads another of its window's places instead, which leaves the maximum as it is.
        index = np.where(inside, index, np.take_along_axis(index, inside.argmax(axis=0)[None], axis=0))
        other = np.arange(graph.shapes[x].grid[1 - axis])
        picks: list[Any] = [(each, other) if axis == 0 else (other, each) for each in index]
        parts = tuple(dict.fromkeys(graph.pick(x, *each) for each in picks))
        x = parts[0] if len(parts) == 1 else graph.add(Maximum(parts))
    return x
