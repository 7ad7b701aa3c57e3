"""The float graph: the threshold graph's sums, products and rearrangements over floats, and a few ops of its own."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike

from hcompile.compiler import ir
from hcompile.compiler.ir.dataflow import last_uses, live_ops
from hcompile.compiler.ir.expression import RELU, Expression
from hcompile.compiler.ir.host import TensorSpec
from hcompile.compiler.ir.interpreter import Outputs, matmul

# What to put in a value's place, given that value and its op's inputs.
Changes = Mapping[ir.Value, Callable[..., torch.Tensor]]


@dataclass(frozen=True, eq=False)
class FloatInput(ir.Op):
    """y = the input of this name. Pixels are whole numbers from 0 to 255."""

    name: str
    grid: ir.Grid
    channels: int
    is_pixels: bool = False


@dataclass(frozen=True, eq=False)
class Normalize(ir.Op):
    """y = (x - mean(x)) / sqrt(variance(x) + eps), over channels. Unless `centred`, the mean is taken as 0."""

    eps: float
    centred: bool = True


@dataclass(frozen=True, eq=False)
class GroupNormalize(ir.Op):
    """y = (x - mean(x)) / sqrt(variance(x) + eps), over all locations, in each of `groups` equal runs of channels."""

    eps: float
    groups: int


@dataclass(frozen=True, eq=False)
class Softmax(ir.Op):
    """y = exp(x) / sum(exp(x)), in each of `groups` equal runs of channels."""

    groups: int


@dataclass(frozen=True, eq=False)
class Maximum(ir.Op):
    """y = the largest of the inputs, element by element."""


@dataclass(frozen=True, eq=False)
class Quantize(ir.Op):
    """y = step * clip(round(x / step), low, high): a rounding that the head was trained with, or that is simulated.

    A simulated one may have a step and limits for each channel.
    """

    step: Any
    low: Any
    high: Any


@dataclass(frozen=True, eq=False)
class QuantizeTokens(ir.Op):
    """y = step * round(x / step), where each location's step is its largest magnitude over 127."""


class Trained:
    """An op whose weights are `integers` times one step a row already. It keeps them."""

    weight: np.ndarray
    integers: np.ndarray

    @property
    def scales(self) -> np.ndarray:
        scales = (self.weight * self.integers).sum(axis=1) / np.maximum(np.square(self.integers).sum(axis=1), 1)
        return np.where(scales, scales, np.abs(scales).max() or 1)


@dataclass(frozen=True, eq=False)
class TrainedDense(ir.Dense, Trained):
    integers: np.ndarray


@dataclass(frozen=True, eq=False)
class TrainedConv(ir.Conv, Trained):
    integers: np.ndarray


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
    """`ops[0]` is the first input. `shapes` and `labels` run over the values."""

    ops: tuple[ir.Op, ...]
    shapes: tuple[Shape, ...]
    labels: tuple[str, ...]
    outputs: dict[str, FloatOutput]
    specs: dict[str, TensorSpec] = field(default_factory=dict)  # for a target to follow; passes drop them

    @property
    def input(self) -> FloatInput:
        assert isinstance(self.ops[0], FloatInput)
        return self.ops[0]

    @property
    def inputs(self) -> dict[ir.Value, FloatInput]:
        return {value: op for value, op in enumerate(self.ops) if isinstance(op, FloatInput)}

    @property
    def output_values(self) -> list[ir.Value]:
        return [value for output in self.outputs.values() for value in output.values]

    def evaluate(
        self,
        features: torch.Tensor | Sequence[torch.Tensor],
        changes: Changes | None = None,
        outputs_only: bool = False,
    ) -> list[torch.Tensor]:
        """From each input [N, C, H, W] to every value, as [N, H, W, C]. Freeing others early halves the time."""
        values: list[torch.Tensor] = []
        waiting = [features] if isinstance(features, torch.Tensor) else list(features)
        images, dtype = len(waiting[0]), waiting[0].dtype
        del features  # so that a large input is freed once it has been read
        finished = last_uses(self.ops, self.output_values)
        for value, op in enumerate(self.ops):
            inputs = [values[source] for source in op.inputs]
            if isinstance(op, FloatInput):
                result = waiting.pop(0).permute(0, 2, 3, 1).contiguous()
            elif isinstance(op, ir.Constant):
                result = torch.tensor(op.values, dtype=dtype).expand(images, -1, -1, -1)
            else:
                result = apply(op, inputs)
            values.append(changes[value](result, inputs) if changes and value in changes else result)
            for source in finished[value] if outputs_only else ():
                values[source] = torch.empty(0)
        return values

    def __call__(self, features: np.ndarray | Sequence[np.ndarray], changes: Changes | None = None) -> Outputs:
        arrays = [features] if isinstance(features, np.ndarray) else features
        with torch.inference_mode():
            tensors = [torch.from_numpy(np.require(x, np.float32, ["C", "W"])) for x in arrays]
            values = self.evaluate(tensors, changes, outputs_only=True)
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
    if isinstance(op, FloatInput):
        return Shape(op.grid, op.channels)
    if isinstance(op, ir.Constant):
        return Shape(op.values.shape[:2], op.values.shape[2])
    grid, channels = inputs[0].grid, max(x.channels for x in inputs)
    match op:
        case ir.Conv():
            grid, channels = op.window.output_grid(grid), len(op.bias)
        case ir.MaxPool():
            grid = op.window.output_grid(grid)
        case ir.ReduceMax():
            channels = op.groups
        case ir.MatMul():
            channels = op.heads * math.prod(inputs[1].grid) if op.over == "channels" else inputs[1].channels
        case ir.Gather():
            grid = op.index.shape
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
        case ir.Conv():
            return convolve(op, x, tensor(op.weight), tensor(op.bias))
        case ir.MaxPool():
            pooled = F.max_pool2d(_padded(op.window, x, -math.inf), *op.window[:2], dilation=op.window.dilation)
            return pooled.permute(0, 2, 3, 1)
        case ir.ReduceMax():
            return x.unflatten(-1, (op.groups, -1)).amax(-1)
        case ir.MatMul():
            return matmul(op, x, inputs[1])
        case ir.Gather():
            return F.pad(x.flatten(1, 2), (0, 0, 0, 1))[:, torch.tensor(op.index)]  # -1 is the row of zeros
        case Softmax():
            return x.unflatten(-1, (op.groups, -1)).softmax(-1).flatten(-2)
        case GroupNormalize():
            return torch.group_norm(x.permute(0, 3, 1, 2), op.groups, eps=op.eps).permute(0, 2, 3, 1)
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
            return round_through(x / tensor(op.step)).clamp(tensor(op.low), tensor(op.high)) * tensor(op.step)
        case QuantizeTokens():
            step = x.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
            return round_through(x / step) * step
        case ir.Product():
            return x * inputs[1]
        case ir.Concat():
            return torch.cat(list(inputs), dim=-1)
        case Activation():
            return op.function(x)
        case ir.Select():
            return x[..., torch.tensor(op.channels)]
    raise TypeError(f"the float graph has no rule for {type(op).__name__}")


def convolve(op: ir.Conv, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """With these weights in place of the op's own."""
    window, kernels = op.window, weight.unflatten(1, (*op.window.kernel, -1)).permute(0, 3, 1, 2)
    is_even = window.before == window.after  # then torch pads without a copy
    maps, padding = (x.permute(0, 3, 1, 2), window.before) if is_even else (_padded(window, x, 0), (0, 0))
    return F.conv2d(maps, kernels, bias, window.stride, padding, window.dilation, op.groups).permute(0, 2, 3, 1)


def _padded(window: ir.Window, x: torch.Tensor, fill: float) -> torch.Tensor:
    """As [N, C, H, W]."""
    (top, left), (bottom, right) = window.before, window.after
    return F.pad(x, (0, 0, left, right, top, bottom), value=fill).permute(0, 3, 1, 2)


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


def noise(graph: FloatGraph) -> Any:
    """One image, for where there is no calibration data. It is a tuple where there are several inputs."""
    random = np.random.default_rng(0)
    first, *others = (random.standard_normal((1, op.channels, *op.grid), np.float32) for op in graph.inputs.values())
    return (first, *others) if others else first


def random_signs(like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    return (torch.rand(like.shape, generator=generator) - 0.5).sign()


def rms_errors(exact: Outputs, other: Outputs) -> list[float]:
    """Each output's root mean square error."""
    return [float(np.sqrt(np.mean((a - b) ** 2))) for a, b in zip(exact, other, strict=True)]


def significant(error: float) -> float:
    """To the three digits that are reported."""
    return float(f"{error:.3g}")


def worst_error(exact: Outputs, other: Outputs) -> float:
    return max(rms_errors(exact, other))
