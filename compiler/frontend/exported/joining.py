"""Joins tensors with constants: class and register tokens, padding, and channels of coordinates."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from hcompile.compiler import ir
from hcompile.compiler.frontend.exported.calls import Unsupported
from hcompile.compiler.frontend.exported.elementwise import Tracked, combine
from hcompile.compiler.frontend.exported.index_tensor import HOLE, IndexTensor, Tracker


def join(graph: Tracker, parts: Sequence[Any], axis: int) -> IndexTensor:
    """As torch.cat."""
    parts = [each for each in parts if each.shape.numel()]
    like = max((each for each in parts if isinstance(each, IndexTensor)), key=lambda each: each.shape[axis])
    axis %= len(like.shape)
    is_over_places = axis in like.place_axes or (like.shape[axis] == 1 and like.channel_axes)
    if is_over_places and any(isinstance(each, torch.Tensor) for each in parts):
        return _with_constant_tokens(graph, parts, axis, like.place_axes)
    first = like.map(lambda part: part.narrow(axis, 0, 1))
    return _joined([each if isinstance(each, IndexTensor) else beside(graph, first, each) for each in parts], axis)


def beside(graph: Tracker, x: IndexTensor, constant: torch.Tensor) -> IndexTensor:
    """A constant as values on the grids of x, which broadcasts to it."""

    def on_grid(own: Tracked, values: Any) -> ir.Value:
        grid, channels = graph.shapes[own.value]
        known: Any = graph.ops[values.value] if isinstance(values, Tracked) else None
        return graph.constant(np.broadcast_to(known.values if known else values, (*grid, channels)))

    return combine(graph, [x.map(lambda part: part.expand(constant.shape)), constant], on_grid)


def _with_constant_tokens(graph: Tracker, parts: Sequence[Any], axis: int, place_axes: list[int]) -> IndexTensor:
    """The other tokens, with zeros where the constants go, plus the constants with zeros elsewhere."""
    holes = [x if isinstance(x, IndexTensor) else IndexTensor(*torch.full((3, *x.shape), HOLE)) for x in parts]
    constants = [x if isinstance(x, torch.Tensor) else torch.zeros(x.shape) for x in parts]
    spaced = _joined(holes, axis)
    places = sorted({axis, *place_axes})
    last = list(range(-len(places), 0))
    shape = spaced.value.movedim(places, last).shape

    def as_tokens(x: torch.Tensor) -> torch.Tensor:
        return x.movedim(places, last).reshape(graph.images, -1, shape[last[0] :].numel()).mT

    value, added = graph.from_tokens(spaced.map(as_tokens)), as_tokens(torch.cat(constants, axis))
    if (added != added[0]).any():
        raise Unsupported("its constant differs between images")
    if added.any():
        value = graph.sum([(1, value), (1, graph.constant(added[0].unflatten(0, graph.shapes[value].grid)))])
    return graph.as_tokens(value).map(lambda part: part.mT.reshape(shape).movedim(last, places))


def _joined(parts: Sequence[IndexTensor], axis: int) -> IndexTensor:
    return IndexTensor(*(torch.cat(each, axis) for each in zip(*parts, strict=True)))
