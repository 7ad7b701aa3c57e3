"""The threshold graph: a flat list of integer ops, each of which defines one value, with named inputs and outputs.

A value is named by its op's position in the list, and is an integer array [images, rows, columns, channels].
Where an op has several inputs, one of a single channel is repeated over channels, and one that has no grid
(the exponent, and what is computed from it alone) is repeated over locations.

There are three kinds of work: weighted sums (Dense, Conv, Resample, Sum), thresholds (Threshold, Requantize for evenly
spaced ones, and the maxima MaxPool and ReduceMax) and products (Product, MatMul). Select, Concat and Gather only
rearrange. H(z) is 1 for z >= 0, else 0. Locations count row by row, and a list of tokens is a grid of one row.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from hcompile.compiler.ir.host import InputFormat, TensorSpec
from hcompile.errors import InputError

Value: TypeAlias = int
Grid: TypeAlias = tuple[int, int]
AnyOp = TypeVar("AnyOp", bound="Op")

SUM_LIMIT = 2**30  # Lava's connections wrap from here
FLOAT32_LIMIT = 2**24  # float32 holds every integer up to here
OUTPUT_LIMIT = 2**23  # below this, different integers stay different when scaled in float32
NARROW_BITS = 24  # Lava's neurons hold this many, and so does float32; a graph keeps to them where it can
BYTE_PAIR_LIMIT = 128  # x86 without VNNI adds two products of a byte and a weight in 16 bits, and saturates


class Window(NamedTuple):
    """The locations that one output reads. Each pair is rows, then columns."""

    kernel: Grid
    stride: Grid = (1, 1)
    dilation: Grid = (1, 1)
    before: Grid = (0, 0)  # padding
    after: Grid = (0, 0)

    @property
    def size(self) -> int:
        return self.kernel[0] * self.kernel[1]

    @property
    def is_padded(self) -> bool:
        return any(self.before + self.after)

    def output_grid(self, grid: Grid) -> Grid:
        rows, columns = (
            (side + before + after - (kernel - 1) * dilation - 1) // stride + 1
            for side, kernel, stride, dilation, before, after in zip(grid, *self, strict=True)
        )
        return rows, columns

    def taps(self, grid: Grid) -> list[np.ndarray]:
        """For rows, then columns: the index [tap, output] that each tap reads, which may lie in the padding."""
        return [
            np.arange(kernel)[:, None] * dilation + np.arange(side) * stride - before
            for side, kernel, stride, dilation, before, _ in zip(self.output_grid(grid), *self, strict=True)
        ]

    def inner_taps(self, grid: Grid) -> list[np.ndarray]:
        """The same, but a tap in the padding reads another of its window's places, which leaves a maximum as it is."""
        inside = [(index, (index >= 0) & (index < side)) for index, side in zip(self.taps(grid), grid, strict=True)]
        return [np.where(kept, index, np.take_along_axis(index, kept.argmax(0)[None], 0)) for index, kept in inside]


POINTWISE = Window((1, 1))


@dataclass(frozen=True, eq=False)
class Op:
    inputs: tuple[Value, ...]

    def renumbered(self: AnyOp, moved: Mapping[Value, Value] | Sequence[Value]) -> AnyOp:
        """The same op in another graph. `moved` says where each value went."""
        return replace(self, inputs=tuple(moved[source] for source in self.inputs))


@dataclass(frozen=True, eq=False)
class Input(Op):
    """y[c] = clip(round_half_even(x[c] / (scale[c] * 2^exponent)), low[c], high[c]), in float32 on the host.

    `floor` and `ceiling` take no part in that: they are the span of x that the graph is meant for.
    """

    name: str
    grid: Grid
    scale: np.ndarray
    low: np.ndarray
    high: np.ndarray
    floor: np.ndarray
    ceiling: np.ndarray


@dataclass(frozen=True, eq=False)
class Exponent(Op):
    """y = the least of 0..high at which an image of the Input just before it is not clipped. Without it, that is 0."""

    high: int


@dataclass(frozen=True, eq=False)
class Constant(Op):
    """y[i, j, c] = values[i, j, c], for every image."""

    values: np.ndarray


@dataclass(frozen=True, eq=False)
class Dense(Op):
    """y[o] = bias[o] + sum over c of weight[o, c] * x[c]"""

    weight: np.ndarray
    bias: np.ndarray


@dataclass(frozen=True, eq=False)
class Conv(Op):
    """y[o] = bias[o] + weight[o] . (the channels of o's group at each tap of the window, row by row). Padding is 0.

    Both x's channels and y's are cut into `groups` equal runs.
    """

    weight: np.ndarray
    bias: np.ndarray
    window: Window
    groups: int

    @property
    def kernels(self) -> np.ndarray:
        """The weights as [outputs, rows, columns, channels of a group]."""
        return self.weight.reshape(len(self.bias), *self.window.kernel, -1)

    @property
    def read_channels(self) -> np.ndarray:
        """The channel of x that each weight meets, as [groups, weights of a row]."""
        width = self.weight.shape[1] // self.window.size
        return np.tile(np.arange(self.groups * width).reshape(self.groups, width), self.window.size)


@dataclass(frozen=True, eq=False)
class Resample(Op):
    """y[i, j] = sum over s, t of row_weight[i, s] * column_weight[j, t] * x[row_index[i, s], column_index[j, t]]"""

    row_index: np.ndarray
    row_weight: np.ndarray
    column_index: np.ndarray
    column_weight: np.ndarray

    @property
    def is_copy(self) -> bool:
        """Whether each output is one location of the input, or zero."""
        return all(x.shape[1] == 1 and np.isin(x, (0, 1)).all() for x in (self.row_weight, self.column_weight))


@dataclass(frozen=True, eq=False)
class Sum(Op):
    """y[c] = bias[c] + sum over k of gains[k, c] * x_k[c]"""

    gains: np.ndarray
    bias: np.ndarray


@dataclass(frozen=True, eq=False)
class Threshold(Op):
    """y = base + sum over k of steps[k] * H(x - thresholds[k]), with rising thresholds."""

    base: int
    thresholds: np.ndarray
    steps: np.ndarray

    @property
    def levels(self) -> np.ndarray:
        """y, by the number of thresholds reached."""
        return self.base + np.concatenate([[0], np.cumsum(self.steps)]).astype(np.int64)

    def reached(self, x: ArrayLike) -> np.ndarray:
        """How many thresholds x reaches."""
        return np.searchsorted(self.thresholds, np.asarray(x), side="right")


@dataclass(frozen=True, eq=False)
class Requantize(Op):
    """y = low + sum over k in low+1..high of H(x - (k - 1/2) * 2^shift): x / 2^shift, halves rounded up, clipped."""

    shift: int
    low: int
    high: int

    @property
    def half(self) -> int:
        return (1 << self.shift) >> 1

    def unclipped(self, x: np.ndarray) -> np.ndarray:
        return (x + self.half) >> self.shift

    def never_clips(self, low: np.ndarray, high: np.ndarray) -> bool:
        """On an x within these bounds."""
        return bool(self.low <= self.unclipped(low).min() and self.unclipped(high).max() <= self.high)


@dataclass(frozen=True, eq=False)
class MaxPool(Op):
    """y[c] = the largest x[c] in the window. Padding takes no part."""

    window: Window


@dataclass(frozen=True, eq=False)
class ReduceMax(Op):
    """y[g] = the largest channel in the g-th of `groups` equal runs of x."""

    groups: int


@dataclass(frozen=True, eq=False)
class Product(Op):
    """y = x_0 * x_1"""


@dataclass(frozen=True, eq=False)
class MatMul(Op):
    """A product of two values, on a's grid. b has L locations, and `heads` runs of D channels.

    Over channels:  y[i, h L + j] = sum over d of a[i, h D + d] * b[j, h D + d]
    Over locations: y[i, h D + d] = sum over j of a[i, h L + j] * b[j, h D + d]
    """

    heads: int
    over: Literal["channels", "locations"]


@dataclass(frozen=True, eq=False)
class Select(Op):
    """y[k] = x[channels[k]]"""

    channels: np.ndarray

    @property
    def is_slice(self) -> bool:
        return bool((np.diff(self.channels) == 1).all())


@dataclass(frozen=True, eq=False)
class Concat(Op):
    """y = the channels of x_0, then those of x_1, and so on."""


@dataclass(frozen=True, eq=False)
class Gather(Op):
    """y[i, j] = x at the location index[i, j], or 0 where that is -1."""

    index: np.ndarray


BASIC_OPS = (Input, Exponent, Dense, Resample, Sum, Threshold, Requantize, Product, Select, Concat)  # on every target
OPS = (*BASIC_OPS, Conv, MaxPool, ReduceMax, Constant, Gather, MatMul)
MATRICES = (Dense, Conv)
WEIGHTED_SUMS = (*MATRICES, Resample, Sum, MatMul)


class Part(NamedTuple):
    """The host reads float32(value[c]) * scale[c]."""

    value: Value
    scale: np.ndarray


# A float tensor [images, locations, channels]: the locations of each part in turn, row by row.
# Where the scales are scalars, each part has one channel, and the tensor has no axis for it.
Output: TypeAlias = tuple[Part, ...]


@dataclass(frozen=True, eq=False)
class Graph:
    """`ops[0]` is an Input. `labels[v]` names the layer of the model that value v belongs to.

    `specs` says how callers hold each input that is not float32 [N, C, H, W], and each output that is not as above.
    """

    ops: tuple[Op, ...]
    labels: tuple[str, ...]
    outputs: dict[str, Output]
    specs: dict[str, TensorSpec] = field(default_factory=dict)

    @property
    def inputs(self) -> dict[Value, Input]:
        return {value: op for value, op in enumerate(self.ops) if isinstance(op, Input)}

    @property
    def input(self) -> Input:
        """For what takes one input only."""
        first, *others = self.inputs.values()
        if others:
            raise InputError(f"a second input, {others[0].name}, is not supported here")
        return first

    def format_of(self, value: Value) -> InputFormat:
        op, max_exponent = self.inputs[value], 0
        if value + 1 < len(self.ops) and isinstance(following := self.ops[value + 1], Exponent):
            max_exponent = following.high
        return InputFormat(op.scale, op.low, op.high, op.floor, op.ceiling, max_exponent)

    @property
    def input_format(self) -> InputFormat:
        return self.format_of(self.ops.index(self.input))

    @property
    def output_values(self) -> list[Value]:
        return [part.value for output in self.outputs.values() for part in output]

    def as_maps(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """From the inputs as callers hold them to [N, C, H, W]."""
        pairs = zip(self.inputs.values(), inputs, strict=True)
        return [self.specs[op.name].to_maps(x, op.grid) if op.name in self.specs else x for op, x in pairs]

    def as_specified(self, outputs: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
        """From outputs [N, locations, channels] to how callers hold them."""
        pairs = zip(self.outputs, outputs, strict=True)
        return tuple(self.specs[name].from_rows(y) if name in self.specs else y for name, y in pairs)


def groups_of(op: Op) -> int:
    return op.groups if isinstance(op, Conv) else 1


def is_difference(op: Op) -> bool:
    return isinstance(op, Sum) and len(op.inputs) == 2 and (op.gains.T == [1, -1]).all() and not op.bias.any()


def pooling_taps(size: int) -> tuple[np.ndarray, np.ndarray]:
    """One axis of avg_pool2d(x, 2)."""
    index = np.arange(size // 2 * 2).reshape(-1, 2)
    return index, np.full(index.shape, 0.5)


def bilinear_taps(size: int, new_size: int) -> tuple[np.ndarray, np.ndarray]:
    """One axis of bilinear interpolation with align_corners=False. Edges repeat an index, so weights stay periodic."""
    position = ((2 * np.arange(new_size) + 1) * size - new_size) / (2 * new_size)
    before = np.floor(position)
    index = np.clip(before[:, None] + [0, 1], 0, size - 1).astype(np.int64)
    return index, np.stack([1 - (position - before), position - before], axis=1)


def copying_taps(index: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """One axis of a Resample that copies from `index`, and gives 0 where that lies outside 0..size."""
    return index.clip(0, size - 1)[:, None], ((index >= 0) & (index < size)).astype(np.int64)[:, None]


def tap_matrix(index: np.ndarray, weight: np.ndarray, size: int) -> np.ndarray:
    """One axis of a Resample as a matrix [outputs, size]."""
    matrix = np.zeros((len(index), size), weight.dtype)
    np.add.at(matrix, (np.arange(len(index))[:, None], index), weight)
    return matrix


def largest_pair(weight: np.ndarray) -> int:
    """The largest sum of two neighbouring weights of one sign in a Dense, to hold against BYTE_PAIR_LIMIT."""
    return int(np.add.reduceat(np.stack([weight, -weight]).clip(0), np.arange(0, weight.shape[1], 2), axis=2).max())
