"""Follows where each element of a traced tensor comes from.

A tensor that depends on the features is held as an `IndexTensor`: for each element, a value of the float graph and a
place and channel in it. torch's own reshapes, slices and concatenations then move those indices about, and no op
enters the graph until some arithmetic needs the elements side by side.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
import torch

from hcompile.compiler import ir
from hcompile.compiler.frontend.exported.calls import Unsupported
from hcompile.compiler.ir.floatgraph import FloatBuilder, FloatInput, shape_of
from hcompile.settings import MAX_GRID_SIDE

ROW, IMAGE, SIDE_MASK = 10, 20, 1023  # a place is image << IMAGE | row << ROW | column
MOST_CHANNELS, MOST_RUNS = 2**16 - 1, 256
MIXES = "it mixes images, or mixes locations other than by whole rows and columns"


@dataclass(eq=False)
class IndexTensor:
    """Each part is stored once along the axes where it is constant, so all three are far smaller than the tensor."""

    value: torch.Tensor
    place: torch.Tensor
    channel: torch.Tensor

    def __iter__(self) -> Iterator[torch.Tensor]:
        return iter((self.value, self.place, self.channel))

    @property
    def shape(self) -> torch.Size:
        return self.value.shape

    def map(self, move: Callable[[torch.Tensor], torch.Tensor]) -> "IndexTensor":
        return IndexTensor(*map(move, self))


class Group(NamedTuple):
    """Vectors that lie on one grid: which of those asked for, each operand's value, and where in it each one is."""

    vectors: np.ndarray
    values: list[ir.Value]
    places: np.ndarray


class Tracker(FloatBuilder):
    def __init__(self, first: FloatInput, images: int, in_full: bool) -> None:
        """A head that writes through views needs its index tensors stored `in_full`."""
        super().__init__(first)
        self.images, self.in_full = images, in_full
        self._known: dict[tuple[Any, ...], ir.Value] = {}

    def add(self, op: ir.Op, label: str | None = None) -> ir.Value:
        """The same op on the same inputs is one value."""
        contents = (getattr(op, field.name) for field in fields(op))
        key = (type(op), *((x.shape, x.tobytes()) if isinstance(x, np.ndarray) else x for x in contents))
        if key not in self._known:
            grid, channels = shape_of(op, [self.shapes[x] for x in op.inputs])
            if max(grid) > MAX_GRID_SIDE or channels > MOST_CHANNELS:
                raise Unsupported(f"a value may have {MAX_GRID_SIDE} rows and columns and {MOST_CHANNELS:,} channels")
            self._known[key] = super().add(op, label)
        return self._known[key]

    def stored(self, part: torch.Tensor) -> torch.Tensor:
        return part if self.in_full else collapsed(part).clone().expand(part.shape)

    def write(self, target: IndexTensor, result: IndexTensor) -> IndexTensor:
        """An in-place op."""
        if not self.in_full:
            target.value, target.place, target.channel = result
            return target
        return IndexTensor(*map(torch.Tensor.copy_, target, result))

    def pick(self, x: ir.Value, rows: np.ndarray, columns: np.ndarray) -> ir.Value:
        """x[rows][:, columns], with zeros where an index lies outside."""
        axes = list(zip((rows, columns), self.shapes[x].grid, strict=True))
        if all(np.array_equal(index, np.arange(side)) for index, side in axes):
            return x
        taps: list[np.ndarray] = []
        for index, side in axes:
            taps += [index.clip(0, side - 1)[:, None], ((index >= 0) & (index < side)).astype(float)[:, None]]
        return self.add(ir.Resample((x,), *taps))

    def as_maps(self, x: ir.Value) -> IndexTensor:
        """[N, C, H, W]"""
        (height, width), count = self.shapes[x]
        images, channels, rows, columns = np.ogrid[: self.images, :count, :height, :width]
        return self._new(_broadcast(x, images << IMAGE | rows << ROW | columns, channels))

    def from_maps(self, maps: IndexTensor) -> ir.Value:
        """The value whose grid is the last two axes of `maps` [N, C, H, W]."""
        if len(maps.shape) != 4 or maps.shape[0] != self.images:
            raise Unsupported(f"it needs maps [N, C, H, W], not {list(maps.shape)}")
        images, channels, height, width = maps.shape
        parts = []
        for group in self.gather([maps.map(lambda part: part.permute(0, 2, 3, 1).reshape(-1, channels))]):
            image, row, column = np.unravel_index(group.vectors, (images, height, width))
            rows, columns = np.full(height, -1), np.full(width, -1)
            rows[row], columns[column] = group.places >> ROW & SIDE_MASK, group.places & SIDE_MASK
            separable = np.array_equal(group.places, image << IMAGE | rows[row] << ROW | columns[column])
            if not separable or len(row) != images * (rows >= 0).sum() * (columns >= 0).sum():
                raise Unsupported("its input's rows and columns are not the features' rows and columns")
            parts.append(self.pick(group.values[0], rows, columns))
        return parts[0] if len(parts) == 1 else self.sum([(1, part) for part in parts])

    def along(
        self, operands: Sequence[IndexTensor], axes: Sequence[int], function: Callable[[Group], ir.Value]
    ) -> IndexTensor:
        """Apply `function` to the vectors along `axes`. If it changes their length, the first of them takes that."""
        last = list(range(-len(axes), 0))
        moved = [each.map(lambda part: part.movedim(list(axes), last)) for each in operands]
        outer = moved[0].shape[: len(moved[0].shape) - len(axes)]
        values, places = np.empty((2, outer.numel(), 1), np.int64)
        for group in self.gather([each.map(lambda part: part.reshape(outer.numel(), -1)) for each in moved]):
            values[group.vectors], places[group.vectors, 0] = function(group), group.places
        width = self.shapes[values[0, 0]].channels
        inner = max((each.shape[len(outer) :] for each in moved), key=torch.Size.numel)
        shape = (*outer, *(inner if inner.numel() == width else (width, *[1] * (len(axes) - 1))))
        result = _broadcast(values, places, np.arange(width))
        return self._new(result.map(lambda part: part.reshape(shape).movedim(last, list(axes))))

    def _new(self, result: IndexTensor) -> IndexTensor:
        return result.map(torch.Tensor.contiguous) if self.in_full else result

    def gather(self, operands: Sequence[IndexTensor]) -> list[Group]:
        """Each operand is [vectors, channels]. Vectors of the same make-up form a group, in order of appearance."""
        count = operands[0].shape[0]
        parts = [collapsed(part).numpy() for each in operands for part in (each.value, each.channel)]
        varying = [part for part in parts if len(part) > 1]
        return [self._group(each, operands) for each in (_alike(np.hstack(varying)) if varying else [np.arange(count)])]

    def _group(self, vectors: np.ndarray, operands: Sequence[IndexTensor]) -> Group:
        runs = [_runs(each, vectors) for each in operands]
        leads = np.column_stack([run.places for own in runs for run in own]).astype(np.int64)
        (rows, row), (columns, column) = (_distinct(leads >> shift & SIDE_MASK) for shift in (ROW, 0))
        images = leads >> IMAGE
        if (images != images[:, :1]).any() or len(rows) * len(columns) > len(vectors):
            raise Unsupported(MIXES)
        picks, values = zip(rows.T, columns.T, strict=True), []
        for own in runs:
            parts = [self.select(self.pick(run.value, *next(picks)), run.channels) for run in own]
            values.append(self.select(self.concat(parts), np.argsort(np.concatenate([run.positions for run in own]))))
        return Group(vectors, values, images[:, 0] << IMAGE | row << ROW | column)


class _Run(NamedTuple):
    """The elements that an operand's vectors take from one value at one set of places."""

    positions: np.ndarray
    value: ir.Value
    places: np.ndarray
    channels: np.ndarray


def _runs(operand: IndexTensor, vectors: np.ndarray) -> list[_Run]:
    values, channels = (part[vectors[0]].long().numpy() for part in (operand.value, operand.channel))
    places, kinds = operand.place.numpy(), np.zeros(len(values), np.int64)
    if varies(operand.place, 1):
        for kind, positions in enumerate(_alike(places[vectors].T)):
            kinds[positions] = kind
    if len(runs := _alike(np.column_stack([values, kinds]))) > MOST_RUNS:
        raise Unsupported(MIXES)
    return [_Run(run, int(values[run[0]]), places[vectors, run[0]], channels[run]) for run in runs]


def collapsed(tensor: torch.Tensor) -> torch.Tensor:
    """A view with a length of 1 on each axis along which nothing changes."""
    for axis in sorted(range(tensor.ndim), key=lambda axis: tensor.stride(axis) != 0):
        first = tensor.narrow(axis, 0, min(tensor.shape[axis], 1))
        if tensor.stride(axis) == 0 or torch.equal(tensor, first.expand_as(tensor)):
            tensor = first
    return tensor


def varies(part: torch.Tensor, axis: int) -> bool:
    return collapsed(part).shape[axis] > 1


def _broadcast(*parts: Any) -> IndexTensor:
    return IndexTensor(*torch.broadcast_tensors(*(torch.tensor(part, dtype=torch.int32) for part in parts)))


def _distinct(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """np.unique along rows, with its inverse, but far quicker on many short rows."""
    rank = np.zeros(len(table), np.int64)
    for column in table.T:
        _, first, rank = np.unique(rank << ROW | column, return_index=True, return_inverse=True)
    return table[first], rank


def _alike(rows: np.ndarray) -> list[np.ndarray]:
    positions: dict[bytes, list[int]] = {}
    for position, row in enumerate(np.ascontiguousarray(rows)):
        positions.setdefault(row.tobytes(), []).append(position)
    return [np.array(each) for each in positions.values()]
