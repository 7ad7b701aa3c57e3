"""Rules for sums, maxima and norms, over channels or over locations."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from hcompile.compiler import ir
from hcompile.compiler.frontend.exported import elementwise, matrices, spatial
from hcompile.compiler.frontend.exported.calls import Unsupported
from hcompile.compiler.frontend.exported.decompositions import Do
from hcompile.compiler.frontend.exported.index_tensor import IndexTensor, Tracker
from hcompile.compiler.ir.floatgraph import GroupNormalize, Normalize


def total(graph: Tracker, x: IndexTensor, axes: Any, keep: bool = False, *_: Any, mean: bool = False) -> IndexTensor:
    def over_channels(value: ir.Value, runs: int) -> ir.Value:
        count = graph.shapes[value].channels // runs
        return matrices.dense(graph, value, np.full((runs, count), 1 / count if mean else 1), groups=runs)

    def over_locations(value: ir.Value, kernel: ir.Grid) -> ir.Value:
        taps: list[np.ndarray] = []
        for side, size in zip(graph.shapes[value].grid, kernel, strict=True):
            taps += [np.arange(side).reshape(-1, size), np.full((side // size, size), 1 / size)]
        average = graph.add(ir.Resample((value,), *taps))
        return average if mean else graph.sum([(math.prod(kernel), average)])

    return _reduce(graph, x, axes, keep, over_channels, over_locations)


def largest(graph: Tracker, x: IndexTensor, axes: Any, keep: bool = False) -> IndexTensor:
    return _reduce(
        graph,
        x,
        axes,
        keep,
        lambda value, runs: graph.add(ir.ReduceMax((value,), runs)),
        lambda value, kernel: spatial.max_pool(graph, value, ir.Window(kernel, kernel)),
    )


def _reduce(
    graph: Tracker,
    x: IndexTensor,
    axes: Any,
    keep: bool,
    over_channels: Callable[[ir.Value, int], ir.Value],
    over_locations: Callable[[ir.Value, ir.Grid], ir.Value],
) -> IndexTensor:
    chosen = sorted(axis % len(x.shape) for axis in axes) if isinstance(axes, list) else []
    if not chosen:
        raise Unsupported("it reduces over images")
    places = x.place_axes
    is_maps = len(x.shape) == 4 and x.shape[0] == graph.images and {*places} <= {2, 3} and 1 not in places
    if is_maps and not {2, 3} & {*x.channel_axes} and _is_whole(graph, x, {*chosen}, {*places}):
        kernel = spatial.pair([x.shape[axis] if axis in chosen else 1 for axis in (2, 3)])
        x = graph.as_maps(over_locations(graph.from_maps(x), kernel))
    elif places and {*places} <= {*chosen}:
        last, count = list(range(-len(places), 0)), math.prod(x.shape[axis] for axis in places)
        value = graph.from_tokens(x.map(lambda part: part.movedim(places, last).reshape(graph.images, -1, count).mT))
        shape = [1 if axis in places else size for axis, size in enumerate(x.shape)]
        x = graph.as_maps(over_locations(value, graph.shapes[value].grid)).map(lambda part: part.reshape(shape))
    if rest := [axis for axis in chosen if x.shape[axis] > 1]:
        x = graph.in_runs(x, rest, over_channels)
    return x.map(lambda part: part if keep else part.squeeze(chosen))


def _is_whole(graph: Tracker, x: IndexTensor, chosen: set[int], places: set[int]) -> bool:
    """Whether it reduces all locations of a map, or its rows or columns."""
    return bool(chosen & places) and (places <= chosen or x.shape[2:] == graph.grid_of(x))


def vector_norm(
    graph: Tracker, do: Do, x: IndexTensor, order: float, axes: Any = None, keep: bool = False, *_: Any
) -> Any:
    if order not in (2, None):
        raise Unsupported(f"it is the {order}-norm, and hcompile knows the 2-norm")
    squares = elementwise.combine(graph, [x], lambda each: elementwise.square(graph, each.value))
    return do("sqrt.default", total(graph, squares, axes, keep))


def batch_norm(
    graph: Tracker, x: IndexTensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *rest: Any
) -> IndexTensor:
    if training:
        raise Unsupported("it uses the batch's own statistics; export it after .eval()")
    matrices.require_constant(weight, bias, mean, variance)
    gain = (1 if weight is None else weight) / (variance + rest[1]).sqrt()
    offset = (0 if bias is None else bias) - gain * mean
    return graph.along([x], [1], lambda group: graph.sum([(gain.numpy(), group.values[0])], offset.numpy()))


def layer_norm(
    graph: Tracker, do: Do, x: Any, shape: list[int], weight: Any, bias: Any, eps: float, *_: Any, centred: bool = True
) -> Any:
    axes, places = list(range(len(x.shape) - len(shape), len(x.shape))), x.place_axes
    if places and {*places} <= {*axes}:
        if not centred:
            raise Unsupported("it is an RMS norm over locations, which is unsupported")
        last = list(range(-len(places), 0))
        moved, groups = x.map(lambda part: part.movedim(places, last)), x.shape[: axes[0]].numel() // graph.images
        rows = moved.map(lambda part: part.reshape(graph.images, -1, moved.shape[last[0] :].numel()))
        y = group_norm(graph, rows, groups, None, None, eps).map(lambda z: z.reshape(moved.shape).movedim(last, places))
        y = y if weight is None else do("mul.Tensor", y, weight)
        return y if bias is None else do("add.Tensor", y, bias)
    return graph.along(
        [x], axes, lambda group: _affine(graph, graph.add(Normalize((group.values[0],), eps, centred)), weight, bias)
    )


def rms_norm(graph: Tracker, do: Do, x: IndexTensor, shape: list[int], weight: Any, eps: float | None) -> Any:
    return layer_norm(graph, do, x, shape, weight, None, eps or torch.finfo(torch.float32).eps, centred=False)


def group_norm(graph: Tracker, x: IndexTensor, groups: int, weight: Any, bias: Any, eps: float, *_: Any) -> IndexTensor:
    """ONNX exporters reshape to [N, groups, -1] first, so the last axes may hold channels as well as locations."""
    count, grid = x.shape[2:].numel(), graph.grid_of(x)
    if len(x.shape) == 4 and not {2, 3} & {*x.channel_axes}:
        grid = spatial.pair(x.shape[2:])
    elif count % math.prod(grid):
        grid = 1, count
    value = graph.from_maps(x.map(lambda part: part.reshape(x.shape[0], -1, *grid)))
    normalized = _affine(graph, graph.add(GroupNormalize((value,), eps, groups)), weight, bias)
    return graph.as_maps(normalized).map(lambda part: part.reshape(x.shape))


def instance_norm(
    graph: Tracker, x: IndexTensor, weight: Any, bias: Any, mean: Any, variance: Any, is_own: bool, *rest: Any
) -> IndexTensor:
    if is_own:
        return group_norm(graph, x, x.shape[1], weight, bias, rest[1])
    return batch_norm(graph, x, weight, bias, mean, variance, False, *rest)


def _affine(graph: Tracker, x: ir.Value, weight: Any, bias: Any) -> ir.Value:
    """One weight and bias for each equal run of channels."""
    matrices.require_constant(weight, bias)
    gain, offset = (
        default if each is None else each.numpy().repeat(graph.shapes[x].channels // each.numel())
        for each, default in ((weight, 1), (bias, 0))
    )
    return graph.sum([(gain, x)], offset)
