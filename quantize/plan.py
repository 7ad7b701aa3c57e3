"""The plan: every choice that quantizing makes, as plain data. Lowering needs nothing else."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from hcompile.compiler import ir
from hcompile.compiler.ir.floatgraph import Activation, FloatGraph, round_through
from hcompile.compiler.ir.host import InputFormat
from hcompile.compiler.ir.storage import packed_bits

Span = tuple[np.ndarray, np.ndarray]  # each channel's least and greatest value


@dataclass(frozen=True)
class InputPlan:
    format: InputFormat
    bits: int
    shared_scale: frozenset[ir.Value]  # the values that keep the input's scales
    unit: float | None = None  # if set, each scale's square is a whole number of this unit's squares


@dataclass(frozen=True)
class Rounding:
    """To whole steps of `scale`, from `low` to `high`. Called, it is a change to the float graph."""

    bits: int
    scale: np.ndarray
    low: np.ndarray | int
    high: np.ndarray | int

    def __call__(self, y: torch.Tensor, inputs: list[torch.Tensor]) -> torch.Tensor:
        scale, low, high = (torch.tensor(each).float() for each in (self.scale, self.low, self.high))
        return round_through((y / scale).clamp(low, high)) * scale


class Weights(NamedTuple):
    """A matrix in integers. One step of row r's sum is worth `scale[r]`."""

    integers: np.ndarray
    scale: np.ndarray
    bias: np.ndarray  # makes up for the mean error on the calibration data
    centred: bool = False  # each row's mean was taken out first
    input_scale: np.ndarray | None = None  # if set, the input's scales have to be a multiple of these
    equalization: np.ndarray | int = 1  # each input channel is multiplied by this first
    channels: np.ndarray | None = None  # if set, those that it reads: all, then copies of some


@dataclass(frozen=True)
class Plan:
    """The mappings are by value of the float graph."""

    input: InputPlan
    weights: Mapping[ir.Value, Weights]
    calibrated: bool
    hidden_bits: int | None  # None for as many as each value's range needs
    spans: Mapping[ir.Value, Span]  # where a value is expected to lie; empty if noise overflows the float graph
    step_heights: Mapping[ir.Value, float]  # of each activation's staircase
    norm_bits: int  # of a norm's input, where it is wider than a byte and takes a gain for each location
    accumulator_bits: int | None  # None for as many as the graph allows
    more_inputs: Mapping[ir.Value, InputPlan] = field(default_factory=dict)
    bias_corrections: Mapping[ir.Value, np.ndarray] = field(default_factory=dict)  # added to each channel
    # A network's steps are all fixed before its weights: those of values, and those of what tables and norms read.
    roundings: Mapping[ir.Value, Rounding] = field(default_factory=dict)
    operand_roundings: Mapping[ir.Value, Rounding] = field(default_factory=dict)

    @property
    def inputs(self) -> dict[ir.Value, InputPlan]:
        return {0: self.input, **self.more_inputs}

    @property
    def shared_scale(self) -> dict[ir.Value, InputPlan]:
        """The values that keep an input's scales, each with that input."""
        return {value: each for each in self.inputs.values() for value in each.shared_scale}


def describe_plan(graph: FloatGraph, plan: Plan) -> list[tuple[str, str]]:
    """Each layer that has a choice, and that choice in words."""
    rows, inputs = [], plan.inputs
    names = {x: graph.inputs[value].name for value, each in inputs.items() for x in each.shared_scale}
    for value, (op, label) in enumerate(zip(graph.ops, graph.labels, strict=True)):
        if first := inputs.get(value):
            by_image = " times a power of two for each image" * bool(first.format.max_exponent)
            rows.append((graph.inputs[value].name, f"{first.bits} bits, scale {_extent(first.format.scale)}{by_image}"))
        elif weights := plan.weights.get(value):
            shape = " x ".join(map(str, weights.integers.shape))
            rows.append(
                (label, f"{shape} weights, {packed_bits(weights.integers)} bits, scale {_extent(weights.scale)}")
            )
        elif value in names:
            rows.append((label, f"the scales of {names[value]}"))
        elif isinstance(op, Activation) and not (plan.roundings or plan.operand_roundings):
            steps = "a clip" if op.is_relu else f"steps of {plan.step_heights[value]:.2g}"
            span = f", expected range {_extent(np.array(plan.spans[value]))}" if plan.calibrated else ""
            rows.append((label, f"{steps}, {plan.hidden_bits or '16 or more'} bits{span}"))
        for word, roundings in (("input", plan.operand_roundings), ("output", plan.roundings)):
            if (steps_of := roundings.get(value)) and value not in inputs:
                rows.append((label, f"{word} of {steps_of.bits} bits, scale {_extent(steps_of.scale)}"))
    return rows


def _extent(values: np.ndarray) -> str:
    return " to ".join(dict.fromkeys(f"{end:.3g}" for end in (values.min(), values.max())))
