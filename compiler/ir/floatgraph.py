"""The float graph: the threshold graph's sums, products and rearrangements over floats, and a few ops of its own."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike

from hcompile.compiler import ir
from hcompile.compiler.ir.dataflow import last_uses, live_ops
from hcompile.compiler.ir.expression import RELU, Expression
from hcompile.compiler.ir.interpreter import Outputs

# What to put in a value's place, given that value and its op's inputs.
Changes = Mapping[ir.Value, Callable[..., torch.Tensor]]


@dataclass(frozen=True, eq=False)
class FloatInput(ir.Op):
    """y = the input of this name."""

    name: str
    grid: ir.Grid
    channels: int


@dataclass(frozen=True, eq=False)
class Normalize(ir.Op):
    """y = (x - mean(x)) / sqrt(variance(x) + eps), over channels. Unless `centred`, the mean is taken as 0."""

    eps: float
    centred: bool = True


@dataclass(frozen=True, eq=False)
class Maximum(ir.Op):
    """y = the largest of the inputs, element by element."""


@dataclass(frozen=True, eq=False)
class Quantize(ir.Op):
    """y = step * clip(round(x / step), low, high): a rounding that the head was trained with."""

    step: float
    low: int
    high: int


@dataclass(frozen=True, eq=False)
class TrainedDense(ir.Dense):
    """A Dense whose weights are `integers` times one step a row already. It keeps them."""

    integers: np.ndarray

    @property
    def scales(self) -> np.ndarray:
        scales = (self.weight * self.integers).sum(axis=1) / np.maximum(np.square(self.integers).sum(axis=1), 1)
        return np.where(scales, scales, np.abs(scales).max() or 1)


@dataclass(frozen=True, eq=False)
class Activation(ir.Op):
    """y = function(x), element by element."""

    function: Expression

    @property
    def is_relu(self) -> bool:
        return self.function == RELU


@dataclass(frozen=True, eq=False)
class ComposedResample(ir.Resample):
    """Several Resamples as one, which saves layers of gates. It keeps its input's scales, as each of them would."""


@dataclass(frozen=True, eq=False)
class UnroundedResample(ir.Resample):
    """A Resample whose rounding waits until after the subtraction that reads it, which saves a layer of gates."""


class Shape(NamedTuple):
    grid: ir.Grid
    channels: int


class FloatOutput(NamedTuple):
    """As `ir.Output`: the locations of each value in turn. If `squeezed`, there is no axis for their one channel."""

    values: tuple[ir.Value, ...]
    squeezed: bool = False


@dataclass(frozen=True, eq=False)
class FloatGraph:
    """`ops[0]` is the input. `shapes` and `labels` run over the values."""

    ops: tuple[ir.Op, ...]
    shapes: tuple[Shape, ...]
    labels: tuple[str, ...]
    outputs: dict[str, FloatOutput]

    @property
    def input(self) -> FloatInput:
        assert isinstance(self.ops[0], FloatInput)
        return self.ops[0]

    @property
    def output_values(self) -> list[ir.Value]:
        return [value for output in self.outputs.values() for value in output.values]

    def evaluate(
        self, features: torch.Tensor, changes: Changes | None = None, outputs_only: bool = False
    ) -> list[torch.Tensor]:
        """Every value, as [N, H, W, C]. Freeing all but the outputs early halves the time."""
        values: list[torch.Tensor] = []
        features = features.permute(0, 2, 3, 1).contiguous()
        finished = last_uses(self.ops, self.output_values)
        for value, op in enumerate(self.ops):
            inputs = [values[source] for source in op.inputs]
            result, features = apply(op, inputs) if value else features, torch.empty(0)
            values.append(changes[value](result, inputs) if changes and value in changes else result)
            for source in finished[value] if outputs_only else ():
                values[source] = torch.empty(0)
        return values

    def __call__(self, features: np.ndarray, changes: Changes | None = None) -> Outputs:
        with torch.inference_mode():
            values = self.evaluate(
                torch.from_numpy(np.require(features, np.float32, ["C", "W"])), changes, outputs_only=True
            )
            joined = [torch.cat([values[x].flatten(1, 2) for x in each.values], 1) for each in self.outputs.values()]
        pairs = zip(joined, self.outputs.values(), strict=True)
        return tuple((tensor[..., 0] if output.squeezed else tensor).numpy() for tensor, output in pairs)


class FloatBuilder:
    def __init__(self, first: FloatInput) -> None:
        self.ops: list[ir.Op] = [first]
        self.shapes, self.labels = [Shape(first.grid, first.channels)], ["input"]
        self.label = "input"  # of the ops that are added without one

    def add(self, op: ir.Op, label: str | None = None) -> ir.Value:
        self.shapes.append(shape_of(op, [self.shapes[source] for source in op.inputs]))
        self.ops.append(op)
        self.labels.append(self.label if label is None else label)
        return len(self.ops) - 1

    def sum(
        self, terms: Sequence[tuple[ArrayLike, ir.Value]], bias: ArrayLike = 0, label: str | None = None
    ) -> ir.Value:
        width = max(self.shapes[x].channels for _, x in terms)
        offsets, *gains = (np.broadcast_to(np.asarray(x, float), width) for x in (bias, *(gain for gain, _ in terms)))
        return self.add(ir.Sum(tuple(x for _, x in terms), np.stack(gains), offsets.copy()), label)

    def select(self, x: ir.Value, channels: np.ndarray) -> ir.Value:
        return (
            x if np.array_equal(channels, np.arange(self.shapes[x].channels)) else self.add(ir.Select((x,), channels))
        )

    def concat(self, parts: Sequence[ir.Value]) -> ir.Value:
        return parts[0] if len(parts) == 1 else self.add(ir.Concat(tuple(parts)))

    def finish(self, outputs: Mapping[str, FloatOutput]) -> FloatGraph:
        ops, position = live_ops(self.ops, [value for output in outputs.values() for value in output.values])
        shapes, labels = tuple(self.shapes[x] for x in position), tuple(self.labels[x] for x in position)
        return FloatGraph(ops, shapes, labels, renumbered(outputs, position))


def renumbered(outputs: Mapping[str, FloatOutput], position: Mapping[ir.Value, ir.Value]) -> dict[str, FloatOutput]:
    return {name: each._replace(values=tuple(position[x] for x in each.values)) for name, each in outputs.items()}


def shape_of(op: ir.Op, inputs: Sequence[Shape]) -> Shape:
    grid, channels = inputs[0].grid, max(x.channels for x in inputs)
    match op:
        case ir.Dense() | ir.Sum():
            channels = len(op.bias)
        case ir.Resample():
            grid = len(op.row_index), len(op.column_index)
        case ir.Select():
            channels = len(op.channels)
        case ir.Concat():
            channels = sum(x.channels for x in inputs)
    return Shape(grid, channels)


def apply(op: ir.Op, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
    x = inputs[0]

    def tensor(array: np.ndarray) -> torch.Tensor:
        return torch.tensor(array, dtype=x.dtype)

    match op:
        case ir.Dense():
            return F.linear(x, tensor(op.weight), tensor(op.bias))
        case ir.Resample():
            return _resample(op, x)
        case ir.Sum() if ir.is_difference(op):
            return x - inputs[1]
        case ir.Sum():
            total = tensor(op.bias)
            for gain, term in zip(tensor(op.gains), inputs, strict=True):
                total = torch.addcmul(total, gain, term)
            return total
        case Normalize():
            return (F.layer_norm if op.centred else F.rms_norm)(x, x.shape[-1:], eps=op.eps)
        case Maximum():
            return reduce(torch.maximum, inputs)
        case Quantize():
            return round_through(x / op.step).clamp(op.low, op.high) * op.step
        case ir.Product():
            return x * inputs[1]
        case ir.Concat():
            return torch.cat(list(inputs), dim=-1)
        case Activation():
            return op.function(x)
        case ir.Select():
            return x[..., torch.tensor(op.channels)]
    raise TypeError(f"the float graph has no rule for {type(op).__name__}")


def _resample(op: ir.Resample, x: torch.Tensor) -> torch.Tensor:
    images, height, width, channels = x.shape
    taps = op.row_index.shape[1] * op.column_index.shape[1]
    index = op.row_index[:, None, :, None] * width + op.column_index[None, :, None, :]
    weight = op.row_weight[:, None, :, None] * op.column_weight[None, :, None, :]
    cells = index.reshape(1, -1, taps) + np.arange(images)[:, None, None] * height * width
    weights = torch.tensor(np.tile(weight.reshape(-1, taps), (images, 1)), dtype=x.dtype)
    sums = F.embedding_bag(
        torch.tensor(cells.reshape(-1, taps)), x.reshape(-1, channels), mode="sum", per_sample_weights=weights
    )
    return sums.view(images, *index.shape[:2], channels)


def round_through(x: torch.Tensor) -> torch.Tensor:
    """Gradients pass straight through the rounding."""
    return x.round().detach() + (x - x.detach())


def noise(graph: FloatGraph) -> np.ndarray:
    """One image, for where there is no calibration data."""
    return np.random.default_rng(0).standard_normal((1, graph.input.channels, *graph.input.grid), np.float32)


def rms_errors(exact: Outputs, other: Outputs) -> list[float]:
    """Each output's root mean square error."""
    return [float(np.sqrt(np.mean((a - b) ** 2))) for a, b in zip(exact, other, strict=True)]


def worst_error(exact: Outputs, other: Outputs) -> float:
    return max(rms_errors(exact, other))
