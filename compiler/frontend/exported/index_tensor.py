"""Follows where each element of a traced tensor comes from.

A tensor that depends on the inputs is held as an `IndexTensor`: for each element, a value of the float graph and a
place and channel in it. torch's own reshapes, slices and concatenations then move those indices about, and no op
enters the graph until some arithmetic needs the elements side by side.
"""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
import torch

from hcompile.compiler import ir
from hcompile.compiler.frontend.exported.calls import Unsupported
from hcompile.compiler.ir.floatgraph import FloatBuilder, FloatInput, apply, shape_of
from hcompile.compiler.ir.ranges import MAX_LOCATIONS, MAX_SIDE

ROW, IMAGE, SIDE_MASK = 20, 40, 2**20 - 1  # a place is image << IMAGE | row << ROW | column
MOST_CHANNELS, MOST_RUNS, MOST_VALUES = 2**16 - 1, 256, 2**29
HOLE = -1  # in place of a value: elements that are 0
MIXES = "it mixes images, or treats locations as channels, which is unsupported"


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

    @property
    def place_axes(self) -> list[int]:
        """Along which the location changes within a value. Places in different values say nothing."""
        values, locations = collapsed(self.value), collapsed(self.place) & (1 << IMAGE) - 1
        return [
            axis
            for axis in _changing(locations)
            if values.shape[axis] == 1 or ((locations.diff(dim=axis) != 0) & (values.diff(dim=axis) == 0)).any()
        ]

    @property
    def image_axes(self) -> list[int]:
        return _changing(collapsed(self.place) >> IMAGE)

    @property
    def channel_axes(self) -> list[int]:
        """Along which the channel changes, and nothing else."""
        return sorted({*_changing(self.channel)} - {*_changing(self.value), *_changing(self.place)})


class Group(NamedTuple):
    """Vectors that lie on one grid: which of those asked for, each operand's value, and where in it each one is."""

    vectors: np.ndarray
    values: list[ir.Value]
    places: np.ndarray


class Padded(NamedTuple):
    """How a value was made by padding another, which a window that reads it may do itself."""

    source: ir.Value
    before: ir.Grid
    after: ir.Grid
    fill: float


class Tracker(FloatBuilder):
    def __init__(self, first: FloatInput, images: int) -> None:
        super().__init__(first)
        self.images = images
        self.in_full = False  # while it makes a tensor that is written to through a view
        self.has_tokens = False
        self.padded: dict[ir.Value, Padded] = {}
        self._known: dict[tuple[Any, ...], ir.Value] = {}

    def add(self, op: ir.Op, label: str | None = None) -> ir.Value:
        """The same op on the same inputs is one value, and an op on constants is a constant."""
        contents = [getattr(op, field.name) for field in fields(op)]
        key = (type(op), *(_fingerprint(x) if isinstance(x, np.ndarray) else x for x in contents))
        if key in self._known:
            return self._known[key]
        grid, channels = shape_of(op, [self.shapes[x] for x in op.inputs])
        if min(grid) < 1:
            raise Unsupported("its window is larger than its input")
        too_many = math.prod(grid) * channels > MOST_VALUES and not isinstance(op, ir.Concat)
        if too_many or max(grid) > MAX_SIDE or math.prod(grid) > MAX_LOCATIONS or channels > MOST_CHANNELS:
            raise Unsupported(
                f"it makes {channels:,} channels on a {grid[0]}x{grid[1]} grid; the limits are {MOST_CHANNELS:,} "
                f"channels, {MAX_SIDE:,} a side, {MAX_LOCATIONS:,} locations and {MOST_VALUES:,} elements"
            )
        if not all(np.isfinite(x).all() for x in contents if isinstance(x, np.ndarray)):
            raise Unsupported("its constants hold NaN or infinity")
        constants = [source.values for x in op.inputs if isinstance(source := self.ops[x], ir.Constant)]
        if constants and len(constants) == len(op.inputs):
            return self.constant(apply(op, [torch.tensor(each[None]) for each in constants])[0])
        self.has_tokens |= isinstance(op, ir.Gather | ir.MatMul)
        return self._known.setdefault(key, super().add(op, label))

    def constant(self, values: Any) -> ir.Value:
        """`values` is [H, W, C]."""
        return self.add(ir.Constant((), np.ascontiguousarray(values, float)))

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
        height, width = grid = self.shapes[x].grid
        if np.array_equal(rows, np.arange(height)) and np.array_equal(columns, np.arange(width)):
            return x
        if self.has_tokens and height == 1 and (width > 1 or len(rows) == 1):
            return self._gathered(x, _crossed(rows, columns, grid))
        (row, row_kept), (column, column_kept) = ir.copying_taps(rows, height), ir.copying_taps(columns, width)
        return self.add(ir.Resample((x,), row, row_kept.astype(float), column, column_kept.astype(float)))

    def rearranged(self, x: ir.Value, index: np.ndarray) -> ir.Value:
        """As `ir.Gather`, but by whole rows and columns where it can be, which every target takes."""
        grid = self.shapes[x].grid
        rows, columns = (index // grid[1]).max(axis=1), np.where(index < 0, -1, index % grid[1]).max(axis=0)
        is_separable = np.array_equal(index, _crossed(rows, columns, grid))
        return self.pick(x, rows, columns) if is_separable else self._gathered(x, index)

    def _gathered(self, x: ir.Value, index: np.ndarray) -> ir.Value:
        if isinstance(op := self.ops[x], ir.Gather):
            return self.rearranged(op.inputs[0], np.where(index < 0, -1, op.index.ravel()[index]))
        return self.add(ir.Gather((x,), index))

    def grid_of(self, x: IndexTensor) -> ir.Grid:
        """That its first element lies on."""
        first = int(x.value[(0,) * len(x.shape)])
        return (1, 1) if first == HOLE else self.shapes[first].grid

    def locations(self, group: Group) -> np.ndarray:
        """Where each vector lies on its values' grid, counted row by row."""
        return _locations(group.places, self.shapes[group.values[0]].grid)

    def as_maps(self, x: ir.Value) -> IndexTensor:
        """[N, C, H, W]"""
        grid, count = self.shapes[x]
        return self._new(_broadcast(x, _places(self.images, grid)[:, None], np.arange(count)[:, None, None]))

    def as_tokens(self, x: ir.Value) -> IndexTensor:
        """[N, L, C]"""
        return self.as_maps(x).map(lambda part: part.flatten(2).mT)

    def from_maps(self, maps: IndexTensor) -> ir.Value:
        """The value whose grid is the last two axes of `maps` [N, C, H, W]."""
        if len(maps.shape) != 4 or maps.shape[0] != self.images:
            raise Unsupported(f"it needs maps [N, C, H, W], not {list(maps.shape)}")
        images, channels, height, width = maps.shape
        parts = []
        for group in self.gather([maps.map(lambda part: part.permute(0, 2, 3, 1).reshape(-1, channels))]):
            index = np.full((images, height, width), -1)
            index.ravel()[group.vectors] = self.locations(group)
            if (group.places >> IMAGE != group.vectors // (height * width)).any() or (index != index[0]).any():
                raise Unsupported(MIXES)
            parts.append(self.rearranged(group.values[0], index[0]))
        return parts[0] if len(parts) == 1 else self.sum([(1, part) for part in parts])

    def from_tokens(self, tokens: IndexTensor) -> ir.Value:
        """The value whose locations are the second axis of `tokens` [N, L, C]. All of a grid stays that grid."""
        grid = grid if math.prod(grid := self.grid_of(tokens)) == tokens.shape[1] else (1, tokens.shape[1])
        return self.from_maps(tokens.map(lambda part: part.mT.unflatten(2, grid)))

    def along(
        self, operands: Sequence[IndexTensor], axes: Sequence[int], function: Callable[[Group], ir.Value]
    ) -> IndexTensor:
        """Apply `function` to the vectors along `axes`. If it changes their length, the first of them takes that."""
        last = list(range(-len(axes), 0))
        moved = [each.map(lambda part: part.movedim(list(axes), last)) for each in operands]
        outer = moved[0].shape[: len(moved[0].shape) - len(axes)]
        values, places = np.empty((2, outer.numel(), 1), np.int64)
        groups = self.gather([each.map(lambda part: part.reshape(outer.numel(), -1)) for each in moved])
        inner = max((each.shape[len(outer) :] for each in moved), key=torch.Size.numel)
        for group in groups:
            values[group.vectors], places[group.vectors, 0] = function(group), group.places
        width = self.shapes[values[0, 0]].channels
        shape = (*outer, *(inner if inner.numel() == width else (width, *[1] * (len(axes) - 1))))
        result = _broadcast(values, places, np.arange(width))
        return self._new(result.map(lambda part: part.reshape(shape).movedim(last, list(axes))))

    def in_runs(
        self,
        x: IndexTensor,
        axes: Sequence[int],
        function: Callable[[ir.Value, int], ir.Value],
        across: Sequence[int] | None = None,
    ) -> IndexTensor:
        """As `along`, but the vectors `across` other axes of channels, such as heads, are the runs of one value."""
        axes = [axis % len(x.shape) for axis in axes]
        across = [axis for axis in x.channel_axes if axis not in axes] if across is None else across
        runs, inner = ([x.shape[axis] for axis in each] for each in (across, axes))
        chosen, last = [*across, *axes], list(range(-len(across) - len(axes), 0))
        joined = x.map(lambda part: part.movedim(chosen, last).flatten(last[0]))
        result = self.along([joined], [-1], lambda group: function(group.values[0], math.prod(runs)))
        shape = (*runs, *(inner if result.shape == joined.shape else (-1, *[1] * (len(axes) - 1))))
        return result.map(lambda part: part.unflatten(-1, shape).movedim(last, chosen))

    def _new(self, result: IndexTensor) -> IndexTensor:
        return result.map(torch.Tensor.contiguous) if self.in_full else result

    def gather(self, operands: Sequence[IndexTensor]) -> list[Group]:
        """Each operand is [vectors, channels]. Vectors of the same make-up form a group, in order of appearance."""
        count = operands[0].shape[0]
        parts = [collapsed(part).numpy() for each in operands for part in (each.value, each.channel)]
        varying = [part for part in parts if len(part) > 1]
        if len(groups := _alike(np.hstack(varying)) if varying else [np.arange(count)]) > MOST_RUNS:
            raise Unsupported(MIXES)
        return [self._group(each, operands) for each in groups if operands[0].value[each[0], 0] != HOLE]

    def _group(self, vectors: np.ndarray, operands: Sequence[IndexTensor]) -> Group:
        runs = [_runs(each, vectors) for each in operands]
        aligned, places = self._aligned([run for own in runs for run in own])
        values = []
        for own in runs:
            parts = [self.select(aligned.pop(0), run.channels) for run in own]
            values.append(self.select(self.concat(parts), np.argsort(np.concatenate([run.positions for run in own]))))
        return Group(vectors, values, places)

    def _aligned(self, runs: Sequence["_Run"]) -> tuple[list[ir.Value], np.ndarray]:
        """The runs' values moved onto one grid, and the place on it of each vector."""
        grids = [self.shapes[run.value].grid for run in runs]
        whole = _places(self.images, grids[0]).ravel()
        if len(set(grids)) == 1 and all(np.array_equal(run.places, whole) for run in runs):
            return [run.value for run in runs], whole
        leads = np.column_stack([run.places for run in runs])
        images = leads >> IMAGE
        if (images != images[:, :1]).any():
            raise Unsupported(MIXES)
        (rows, row), (columns, column) = (_distinct(leads >> shift & SIDE_MASK) for shift in (ROW, 0))
        if len(rows) * len(columns) <= len(leads):
            values = [self.pick(run.value, *own) for run, *own in zip(runs, rows.T, columns.T, strict=True)]
            return values, images[:, 0] << IMAGE | row << ROW | column
        index, rank = _distinct(np.column_stack([*map(_locations, leads.T, grids)]))
        grid = grids[0] if math.prod(grids[0]) == len(index) else (1, len(index))
        values = [self.rearranged(run.value, own.reshape(grid)) for run, own in zip(runs, index.T, strict=True)]
        return values, images[:, 0] << IMAGE | _places(1, grid).ravel()[rank]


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


def _changing(part: torch.Tensor) -> list[int]:
    return [axis for axis, size in enumerate(collapsed(part).shape) if size > 1]


def _broadcast(*parts: Any) -> IndexTensor:
    kinds = zip(parts, (torch.int32, torch.int64, torch.int32), strict=True)
    return IndexTensor(*torch.broadcast_tensors(*(torch.tensor(part, dtype=dtype) for part, dtype in kinds)))


def _places(images: int, grid: ir.Grid) -> np.ndarray:
    """[N, H, W]"""
    image, row, column = np.ogrid[:images, : grid[0], : grid[1]]
    return image << IMAGE | row << ROW | column


def _locations(places: np.ndarray, grid: ir.Grid) -> np.ndarray:
    """Counted row by row."""
    return (places >> ROW & SIDE_MASK) * grid[1] + (places & SIDE_MASK)


def _crossed(rows: np.ndarray, columns: np.ndarray, grid: ir.Grid) -> np.ndarray:
    """The location of each row and column, or -1 where either lies outside."""
    inside = np.outer((rows >= 0) & (rows < grid[0]), (columns >= 0) & (columns < grid[1]))
    return np.where(inside, rows[:, None] * grid[1] + columns, -1)


def _fingerprint(array: np.ndarray) -> tuple[Any, ...]:
    return array.shape, hashlib.sha256(np.ascontiguousarray(array).data).digest()


def _distinct(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """np.unique along rows, with its inverse, but far quicker on many short rows."""
    rank = np.zeros(len(table), np.int64)
    for column in table.T:
        _, first, rank = np.unique(rank << 32 | column, return_index=True, return_inverse=True)
    return table[first], rank


def _alike(rows: np.ndarray) -> list[np.ndarray]:
    if (rows == rows[0]).all():
        return [np.arange(len(rows))]
    positions: dict[bytes, list[int]] = {}
    for position, row in enumerate(np.ascontiguousarray(rows)):
        positions.setdefault(row.tobytes(), []).append(position)
    return [np.array(each) for each in positions.values()]
