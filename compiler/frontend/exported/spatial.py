"""Rules for ops that read a neighbourhood: convolution, pooling, resizing and padding."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from hcompile.compiler import ir
from hcompile.compiler.frontend.exported import matrices
from hcompile.compiler.frontend.exported.calls import Operator, Unsupported
from hcompile.compiler.frontend.exported.elementwise import HUGE, MASKED
from hcompile.compiler.frontend.exported.index_tensor import IndexTensor, Padded, Tracker
from hcompile.compiler.frontend.exported.joining import join
from hcompile.compiler.ir.floatgraph import Activation
from hcompile.compiler.ir.ranges import MAX_SIDE

# With these, a pooling or a resizing leaves an axis of length 2 as it is. Antialiasing goes wrong on a length of 1.
NEUTRAL = {"kernel_size": 1, "stride": 1, "padding": 0, "output_size": 2, "scale_factors": 1.0}
LONGEST_PROBED = 4096  # elements of an axis whose weights are read off an identity matrix


def pair(given: int | Sequence[int]) -> ir.Grid:
    sides = [given] if isinstance(given, int) else list(given)
    return sides[0], sides[-1]


def resample(graph: Tracker, op: Operator, x: IndexTensor, *arguments: Any) -> IndexTensor:
    """A pooling or a resizing. Its taps are read off torch's own op, one axis at a time."""
    value, taps = graph.from_maps(x), list[np.ndarray]()
    if max(x.shape[2:]) > LONGEST_PROBED:
        raise Unsupported(f"it reads a side of {max(x.shape[2:]):,}, and the limit is {LONGEST_PROBED:,}")
    names = [each.name for each in op.overload._schema.arguments[1:]]
    for axis, size in enumerate(x.shape[2:]):
        given = dict(zip(names, arguments, strict=True))
        for name in NEUTRAL.keys() & {name for name, each in given.items() if each}:
            given[name] = [own if side == axis else NEUTRAL[name] for side, own in enumerate(pair(given[name]))]
        others = {"scales_w": None} if axis == 0 else {"scales_h": None, "divisor_override": 1}
        given |= {name: each for name, each in others.items() if given.get(name)}
        probes = torch.stack([torch.eye(size, dtype=torch.float64)[None]] * 2, 3 - axis)
        taps += _taps(op(probes, *given.values()).select(3 - axis, 0)[0].T.numpy().round(12))
    return graph.as_maps(graph.add(ir.Resample((value,), *taps)))


def _taps(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Bilinear taps keep their periodic form, which targets can run faster."""
    bilinear = ir.bilinear_taps(matrix.shape[1], len(matrix))
    if len(matrix) > matrix.shape[1] and np.allclose(ir.tap_matrix(*bilinear, matrix.shape[1]), matrix, atol=1e-7):
        return bilinear
    index = np.argsort(matrix == 0, axis=1, kind="stable")[:, : max(np.count_nonzero(matrix, axis=1).max(), 1)]
    weight = np.take_along_axis(matrix, index, axis=1)
    return np.where(weight == 0, index[:, :1], index), weight


def pad(
    graph: Tracker, x: IndexTensor, sizes: list[int], mode: str = "constant", fill: float | None = 0
) -> IndexTensor:
    ends = {len(x.shape) - 1 - k: own for k, own in enumerate(zip(sizes[::2], sizes[1::2], strict=True)) if any(own)}
    if max(sizes, default=0) > MAX_SIDE:
        raise Unsupported(f"it pads by {max(sizes):,}, and the limit is {MAX_SIDE:,}")
    fill = MASKED if (fill or 0) < -HUGE else fill or 0
    if len(x.shape) != 4 or not ends.keys() <= {2, 3} - {*x.channel_axes}:
        for axis, own in ends.items():
            x = _pad_axis(graph, x, axis, own, mode, fill)
        return x
    source, sides = graph.from_maps(x), [ends.get(axis, (0, 0)) for axis in (2, 3)]
    rows, columns = (_padded_index(size, each, mode) for size, each in zip(x.shape[2:], sides, strict=True))
    value = graph.pick(source, rows, columns)
    if fill and (border := ~np.outer(rows >= 0, columns >= 0)).any():
        value = graph.sum([(1, value), (1, graph.constant(fill * border[..., None]))])
    if ends and mode == "constant" and min(sizes) >= 0:
        graph.padded[value] = Padded(source, (sides[0][0], sides[1][0]), (sides[0][1], sides[1][1]), fill)
    return graph.as_maps(value)


def _padded_index(size: int, ends: tuple[int, int], mode: str) -> np.ndarray:
    """-1 stands for the fill."""
    return F.pad(torch.arange(1.0, size + 1)[None, None], ends, mode)[0, 0].long().numpy() - 1


def _pad_axis(graph: Tracker, x: IndexTensor, axis: int, ends: tuple[int, int], mode: str, fill: float) -> IndexTensor:
    index = torch.from_numpy(_padded_index(x.shape[axis], ends, mode))
    kept = x.map(lambda part: part.index_select(axis, index[index >= 0]))
    if mode != "constant":
        return kept
    before, after = (torch.full((*x.shape[:axis], max(n, 0), *x.shape[axis + 1 :]), float(fill)) for n in ends)
    return join(graph, [before, kept, after], axis)


def _through_padding(graph: Tracker, x: ir.Value, window: ir.Window) -> tuple[ir.Value, ir.Window]:
    source, before, after, _ = graph.padded[x]
    wider = (pair(np.add(*each).tolist()) for each in ((before, window.before), (after, window.after)))
    return source, ir.Window(*window[:3], *wider)


def conv2d(
    graph: Tracker, x: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> IndexTensor:
    matrices.require_constant(weight, bias)
    before = after = (0, 0) if isinstance(padding, str) else pair(padding)
    if padding == "same":
        spans = (np.array(weight.shape[2:]) - 1) * pair(dilation)
        before, after = pair((spans // 2).tolist()), pair((spans - spans // 2).tolist())
    window = ir.Window(pair(weight.shape[2:]), pair(stride), pair(dilation), before, after)
    is_pointwise = window.size == groups == max(window.stride) == 1 and not any(before)
    if is_pointwise and (1 in x.shape[2:] or {2, 3} & {*x.channel_axes}):
        return matrices.linear(graph, x, weight.flatten(1), bias, axis=1)
    if not x.place_axes and {2, 3} & {*x.channel_axes} and x.shape[1:].numel() <= LONGEST_PROBED:
        return _along_channels(graph, x, lambda y: F.conv2d(y, weight, bias, stride, padding, dilation, groups))
    offsets = np.zeros(len(weight)) if bias is None else bias.numpy()
    return graph.as_maps(_convolve(graph, graph.from_maps(x), weight.numpy(), offsets, window, groups))


def _along_channels(graph: Tracker, x: IndexTensor, convolve: Callable[[torch.Tensor], torch.Tensor]) -> IndexTensor:
    """A window that slides over pooled channels, as in efficient channel attention, is a matrix."""
    units = torch.eye(x.shape[1:].numel(), dtype=torch.float64).view(-1, *x.shape[1:])
    bias = convolve(0 * units[:1])
    weight = (convolve(units) - bias).flatten(1).T
    result = matrices.linear(graph, x.map(lambda part: part.flatten(1)), weight, bias.flatten())
    return result.map(lambda part: part.unflatten(1, bias.shape[1:]))


def _convolve(
    graph: Tracker, x: ir.Value, kernels: np.ndarray, bias: np.ndarray, window: ir.Window, groups: int
) -> ir.Value:
    if graph.shapes[x].channels != kernels.shape[1] * groups:
        raise Unsupported(f"its weights are for {kernels.shape[1] * groups} channels, not {graph.shapes[x].channels}")
    if x in graph.padded and graph.padded[x].fill == 0:
        x, window = _through_padding(graph, x, window)
    weight, grid = kernels.transpose(0, 2, 3, 1).reshape(len(kernels), -1), graph.shapes[x].grid
    if window.size == groups == max(window.stride) == 1:
        return matrices.dense(graph, graph.pick(x, *(each[0] for each in window.taps(grid))), weight, bias)
    return graph.add(ir.Conv((x,), np.ascontiguousarray(weight), bias, window, groups))


def conv_transpose2d(
    graph: Tracker, x: Any, weight: Any, bias: Any, stride: Any, padding: Any, extra: Any, groups: int, dilation: Any
) -> IndexTensor:
    """Outputs at the same offset within a stride are one plain convolution, and a pixel shuffle interleaves those."""
    matrices.require_constant(weight, bias)
    axes = zip(x.shape[2:], weight.shape[2:], *map(pair, (stride, padding, extra, dilation)), strict=True)
    (rows, height, top, bottom), (columns, width, left, right) = (_phases(*each) for each in axes)
    by_group = weight.unflatten(0, (groups, -1))
    kernels = torch.einsum("gcoab,pia,qjb->gopqcij", by_group, rows, columns).flatten(0, 3).numpy()
    offsets = np.zeros(len(kernels)) if bias is None else bias.numpy().repeat(len(rows) * len(columns))
    window = ir.Window(pair(kernels.shape[2:]), before=(top, left), after=(bottom, right))
    phases = graph.as_maps(_convolve(graph, graph.from_maps(x), kernels, offsets, window, groups))
    shuffled = phases.map(lambda part: part.unflatten(1, (-1, len(rows), len(columns))).permute(0, 1, 4, 2, 5, 3))
    return graph.as_maps(graph.from_maps(shuffled.map(lambda y: y.flatten(4).flatten(2, 3)[..., :height, :width])))


def _phases(
    size: int, kernel: int, stride: int, padding: int, extra: int, dilation: int
) -> tuple[torch.Tensor, int, int, int]:
    """One axis: which weight each [phase, tap] takes, one-hot; the output's size; and the padding at both ends."""
    new_size = (size - 1) * stride - 2 * padding + dilation * (kernel - 1) + extra + 1
    weights = np.arange(kernel)
    phase = (weights * dilation - padding) % stride
    offset = (phase + padding - weights * dilation) // stride
    first, last = min(int(offset.min()), 0), int(offset.max())
    chosen = torch.zeros(stride, last - first + 1, kernel, dtype=torch.float64)
    chosen[phase, offset - first, weights] = 1
    return chosen, new_size, -first, max(math.ceil(new_size / stride) + last - size, 0)


def max_pool2d(
    graph: Tracker, x: IndexTensor, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> IndexTensor:
    size, step, before, gap = (pair(each) for each in (kernel, stride or kernel, padding, dilation))
    wanted = F.max_pool2d(torch.zeros(1, 1, *x.shape[2:]), size, step, before, gap, ceil_mode).shape[2:]
    reach = (np.array(wanted) - 1) * step + (np.array(size) - 1) * gap + 1
    window = ir.Window(size, step, gap, before, pair(np.maximum(reach - x.shape[2:] - before, before).tolist()))
    return graph.as_maps(max_pool(graph, graph.from_maps(x), window))


def adaptive_max_pool2d(graph: Tracker, x: IndexTensor, size: list[int]) -> IndexTensor:
    kernel, left = np.divmod(x.shape[2:], pair(size))
    if left.any():
        raise Unsupported(f"its windows differ in size, since {list(size)} does not divide {list(x.shape[2:])}")
    return max_pool2d(graph, x, kernel.tolist(), None, 0, 1, False)


def max_pool(graph: Tracker, x: ir.Value, window: ir.Window) -> ir.Value:
    if x in graph.padded:
        source, wider = _through_padding(graph, x, window)
        op, fill, grid = graph.ops[source], graph.padded[x].fill, graph.shapes[source].grid
        # A window's own padding takes no part, so the fill must be no more than any value, in windows that hold one.
        is_least = fill == MASKED or (fill <= 0 and isinstance(op, Activation) and op.is_relu)
        taps = zip(wider.inner_taps(grid), grid, strict=True)
        if is_least and all(index.min() >= 0 and index.max() < side for index, side in taps):
            x, window = source, wider
    return graph.add(ir.MaxPool((x,), window))
