"""Follows where each element of a traced tensor comes from.

A tensor that depends on the features is held as `Cells`: one integer an element, naming a value of the float graph and
an image, row, column and channel in it. torch's own reshapes, slices and concatenations then move those names about,
and no op enters the graph until some arithmetic needs the elements side by side.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
import torch

from hcompile.compiler import ir
from hcompile.compiler.frontend.exported.calls import Unsupported
from hcompile.compiler.ir.floatgraph import FloatBuilder, FloatInput
from hcompile.settings import MAX_GRID_SIDE

COLUMN, ROW, IMAGE, VALUE = 16, 26, 36, 46  # each field's lowest bit; the channel has those below
CHANNEL_MASK, SIDE_MASK = (1 << COLUMN) - 1, (1 << 10) - 1
PLACE_MASK = (1 << VALUE) - (1 << COLUMN)
MOST_STRANDS = 256


@dataclass(frozen=True, eq=False)
class Cells:
    names: torch.Tensor

    @property
    def shape(self) -> torch.Size:
        return self.names.shape

    def copy_(self, other: "Cells") -> "Cells":
        """An in-place op. Views of this tensor see the change, as they would in torch."""
        self.names.copy_(other.names)
        return self


class Group(NamedTuple):
    """Vectors that lie on one grid: which of those asked for, each operand's value, and where in it each one is."""

    vectors: np.ndarray
    values: list[ir.Value]
    places: np.ndarray


class Tracker(FloatBuilder):
    def __init__(self, first: FloatInput, images: int) -> None:
        super().__init__(first)
        self.images, self.label = images, "input"
        self.grids, self.widths = [first.grid], [first.channels]
        self._known: dict[tuple[Any, ...], ir.Value] = {}

    def emit(self, op: ir.Op, channels: int | None = None, grid: ir.Grid | None = None) -> ir.Value:
        """The same op on the same inputs is one value."""
        contents = (getattr(op, field.name) for field in fields(op))
        key = (type(op), *((x.shape, x.tobytes()) if isinstance(x, np.ndarray) else x for x in contents))
        if key not in self._known:
            self.grids.append(grid or self.grids[op.inputs[0]])
            self.widths.append(channels or max(self.widths[x] for x in op.inputs))
            if max(self.grids[-1]) > MAX_GRID_SIDE or self.widths[-1] > CHANNEL_MASK or len(self.ops) >> (62 - VALUE):
                raise Unsupported(f"a value may have {MAX_GRID_SIDE} rows and columns and {CHANNEL_MASK:,} channels")
            self._known[key] = self.add(op, self.label)
        return self._known[key]

    def sum(self, terms: Sequence[tuple[Any, ir.Value]], bias: Any = 0) -> ir.Value:
        width = max(self.widths[x] for _, x in terms)
        offsets, *gains = (np.broadcast_to(np.asarray(x, float), width) for x in (bias, *(gain for gain, _ in terms)))
        return self.emit(ir.Sum(tuple(x for _, x in terms), np.stack(gains), offsets.copy()))

    def select(self, x: ir.Value, channels: np.ndarray) -> ir.Value:
        whole = np.array_equal(channels, np.arange(self.widths[x]))
        return x if whole else self.emit(ir.Select((x,), channels), len(channels))

    def concat(self, parts: Sequence[ir.Value]) -> ir.Value:
        return parts[0] if len(parts) == 1 else self.emit(ir.Concat(tuple(parts)), sum(self.widths[x] for x in parts))

    def pick(self, x: ir.Value, rows: np.ndarray, columns: np.ndarray) -> ir.Value:
        """x[rows][:, columns], with zeros where an index lies outside."""
        taps: list[np.ndarray] = []
        for index, side in zip((rows, columns), self.grids[x], strict=True):
            taps += [index.clip(0, side - 1)[:, None], ((index >= 0) & (index < side)).astype(float)[:, None]]
        if all(
            np.array_equal(index, np.arange(side)) for index, side in zip((rows, columns), self.grids[x], strict=True)
        ):
            return x
        return self.emit(ir.Resample((x,), *taps), grid=(len(rows), len(columns)))

    def as_maps(self, x: ir.Value) -> Cells:
        """[N, C, H, W]"""
        images, channels, rows, columns = np.ogrid[
            : self.images, : self.widths[x], : self.grids[x][0], : self.grids[x][1]
        ]
        return Cells(torch.from_numpy(x << VALUE | images << IMAGE | rows << ROW | columns << COLUMN | channels))

    def from_maps(self, cells: Cells) -> ir.Value:
        """The value whose grid is the last two axes of `cells` [N, C, H, W]."""
        if len(cells.shape) != 4 or cells.shape[0] != self.images:
            raise Unsupported(f"it needs maps [N, C, H, W], not {list(cells.shape)}")
        images, channels, height, width = cells.shape
        parts = []
        for group in self.gather([cells.names.permute(0, 2, 3, 1).reshape(-1, channels).numpy()]):
            image, row, column = np.unravel_index(group.vectors, (images, height, width))
            rows, columns = np.full(height, -1), np.full(width, -1)
            rows[row], columns[column] = group.places >> ROW & SIDE_MASK, group.places >> COLUMN & SIDE_MASK
            separable = np.array_equal(group.places, image << IMAGE | rows[row] << ROW | columns[column] << COLUMN)
            if not separable or len(row) != images * (rows >= 0).sum() * (columns >= 0).sum():
                raise Unsupported("its input's rows and columns are not the features' rows and columns")
            parts.append(self.pick(group.values[0], rows, columns))
        return parts[0] if len(parts) == 1 else self.sum([(1, part) for part in parts])

    def along(self, operands: Sequence[Cells], axes: Sequence[int], function: Callable[[Group], ir.Value]) -> Cells:
        """Apply `function` to the vectors along `axes`. If it changes their length, the first of them takes that."""
        shape, last = operands[0].shape, list(range(-len(axes), 0))
        moved = [each.names.movedim(list(axes), last) for each in operands]
        outer = moved[0].shape[: len(shape) - len(axes)]
        result = None
        for group in self.gather([each.reshape(outer.numel(), -1).numpy() for each in moved]):
            value = function(group)
            result = np.empty((outer.numel(), self.widths[value]), np.int64) if result is None else result
            result[group.vectors] = value << VALUE | group.places[:, None] | np.arange(self.widths[value])
        assert result is not None
        inner = max((each.shape[len(outer) :] for each in moved), key=torch.Size.numel)
        lengths = inner if inner.numel() == result.shape[1] else (-1, *[1] * (len(axes) - 1))
        return Cells(torch.from_numpy(result).reshape((*outer, *lengths)).movedim(last, list(axes)).contiguous())

    def gather(self, operands: Sequence[np.ndarray]) -> list[Group]:
        """Each operand is [vectors, channels]. Vectors of the same make-up form a group, in order of appearance."""
        joined = np.concatenate(operands, axis=1)
        owners = np.repeat(np.arange(len(operands)), [each.shape[1] for each in operands])
        return [self._group(vectors, joined[vectors], owners) for vectors in _alike(joined & ~PLACE_MASK)]

    def _group(self, vectors: np.ndarray, names: np.ndarray, owners: np.ndarray) -> Group:
        # A strand is the channels that one operand takes from one value at one set of places.
        strands = _alike(np.vstack([names & ~CHANNEL_MASK, owners]).T)
        leads = names[:, [strand[0] for strand in strands]]
        (rows, row), (columns, column) = (
            np.unique(leads >> field & SIDE_MASK, axis=0, return_inverse=True) for field in (ROW, COLUMN)
        )
        images = leads >> IMAGE & SIDE_MASK
        if (images != images[:, :1]).any() or len(strands) > MOST_STRANDS or len(rows) * len(columns) > len(vectors):
            raise Unsupported("it mixes images, or mixes locations other than by whole rows and columns")
        values = []
        for owner in range(owners[-1] + 1):
            own = [(k, strand) for k, strand in enumerate(strands) if owners[strand[0]] == owner]
            parts = [
                self.select(
                    self.pick(int(leads[0, k] >> VALUE), rows[:, k], columns[:, k]), names[0, strand] & CHANNEL_MASK
                )
                for k, strand in own
            ]
            values.append(self.select(self.concat(parts), np.argsort(np.concatenate([strand for _, strand in own]))))
        return Group(vectors, values, images[:, 0] << IMAGE | row.ravel() << ROW | column.ravel() << COLUMN)


def varies(names: torch.Tensor, axis: int, mask: int = -1) -> bool:
    return bool(((names ^ names.narrow(axis, 0, 1)) & mask).any())


def _alike(rows: np.ndarray) -> list[np.ndarray]:
    positions: dict[bytes, list[int]] = {}
    for position, row in enumerate(np.ascontiguousarray(rows)):
        positions.setdefault(row.tobytes(), []).append(position)
    return [np.array(each) for each in positions.values()]
