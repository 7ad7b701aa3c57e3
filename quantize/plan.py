"""The plan: every choice that quantizing makes, as plain data. Lowering needs nothing else."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.floatgraph import Activation, FloatGraph
from hcompile.compiler.ir.host import InputFormat
from hcompile.compiler.ir.storage import packed_bits

Span = tuple[np.ndarray, np.ndarray]  # each channel's least and greatest value


@dataclass(frozen=True)
class InputPlan:
    format: InputFormat
    bits: int
    shared_scale: frozenset[ir.Value]  # the values that keep the input's scales
    unit: float | None = None  # if set, each scale's square is a whole number of this unit's squares


class Weights(NamedTuple):
    """A matrix in integers. One step of row r's sum is worth `scale[r]`."""

    integers: np.ndarray
    scale: np.ndarray
    bias: np.ndarray  # makes up for the mean error on the calibration data
    centred: bool = False  # each row's mean was taken out first
    input_scale: np.ndarray | None = None  # if set, the input's scales have to be a multiple of these
    equalization: np.ndarray | int = 1  # each input channel is multiplied by this first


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


def describe_plan(graph: FloatGraph, plan: Plan) -> list[tuple[str, str]]:
    """Each layer that has a choice, and that choice in words."""
    form = plan.input.format
    scales = f"scale {_extent(form.scale)}" + " times a power of two for each image" * bool(form.max_exponent)
    rows = [(graph.input.name, f"{plan.input.bits} bits, {scales}")]
    for value, (op, label) in enumerate(zip(graph.ops[1:], graph.labels[1:], strict=True), start=1):
        if weights := plan.weights.get(value):
            shape = " x ".join(map(str, weights.integers.shape))
            rows.append(
                (label, f"{shape} weights, {packed_bits(weights.integers)} bits, scale {_extent(weights.scale)}")
            )
        elif value in plan.input.shared_scale:
            rows.append((label, f"the scales of {graph.input.name}"))
        elif isinstance(op, Activation):
            steps = "a clip" if op.is_relu else f"steps of {plan.step_heights[value]:.2g}"
            span = f", expected range {_extent(np.array(plan.spans[value]))}" if plan.calibrated else ""
            rows.append((label, f"{steps}, {plan.hidden_bits or '16 or more'} bits{span}"))
    return rows


def _extent(values: np.ndarray) -> str:
    return " to ".join(dict.fromkeys(f"{end:.3g}" for end in (values.min(), values.max())))
