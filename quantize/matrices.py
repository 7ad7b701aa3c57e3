"""The rounded form of each matrix of a float graph, made when lowering first asks for it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from hcompile.compiler import ir
from hcompile.compiler.ir.floatgraph import FloatGraph, TrainedDense
from hcompile.quantize.calibration import Calibration
from hcompile.quantize.weights import BoundedLinear, Rounded, integers_and_steps, rounded_layer
from hcompile.settings import Settings

SPARSE_SHARE = 0.05
TOWERING = 4  # times its rows' medians
CENTRING_BITS = 7  # fewer cannot hold a row's sum near zero


class Reading(NamedTuple):
    """How a matrix meets its input."""

    steps: np.ndarray  # one a channel
    bytes: bool
    may_centre: bool = False  # the input is a norm's, which has no mean, so the rows need none either
    gains: np.ndarray | int = 1  # each channel was multiplied by this, and `steps` allow for it


@dataclass
class Matrix:
    """Each member's weights are factors[member][:, None] * the layer's weights / reading.steps."""

    layer: BoundedLinear
    reading: Reading
    centred: bool
    factors: dict[ir.Value, np.ndarray]
    biases: dict[ir.Value, np.ndarray]  # added to the float head's


@dataclass(frozen=True)
class Replaced:
    """A Dense with other weights, as a change to the float graph."""

    weight: torch.Tensor
    bias: torch.Tensor

    def __call__(self, y: torch.Tensor, inputs: list[torch.Tensor]) -> torch.Tensor:
        return F.linear(inputs[0], self.weight, self.bias)


class Matrices:
    """Dense ops that share one matrix go by the first of them, their leader. `bits` may change between lowerings."""

    def __init__(self, graph: FloatGraph, calibration: Calibration | None, settings: Settings) -> None:
        self.calibration, self.method = calibration, settings.rounding
        self.ops = {value: op for value, op in enumerate(graph.ops) if isinstance(op, ir.Dense)}
        self.leader: dict[ir.Value, ir.Value] = {}
        for value, op in self.ops.items():
            if not isinstance(op, TrainedDense):
                earlier = self.leader.values() if settings.matrices == "shared" else ()
                self.leader[value] = next((x for x in earlier if _alike(self.ops[x].weight, op.weight)), value)
        self.bits = dict.fromkeys(self.leader.values(), settings.weight_bits)
        self.readings: dict[ir.Value, Reading] = {}
        self._made: dict[tuple[ir.Value, int], Matrix] = {}

    def members(self, leader: ir.Value) -> list[ir.Value]:
        return [value for value, own in self.leader.items() if own == leader]

    def required_steps(self, value: ir.Value) -> np.ndarray | None:
        """What the steps of this op's input must be a multiple of, if its integers are settled already."""
        if value not in self.leader:
            return np.ones(self.ops[value].weight.shape[1])
        reading = self.readings.get(self.leader[value])
        return reading and reading.steps * reading.gains

    def levelling(self, value: ir.Value, steps: np.ndarray, room: np.ndarray) -> np.ndarray:
        """A gain for each channel. A column that towers over the rest would otherwise take each row's levels.

        Batch norm makes such a column of a channel that training left dead.
        """
        if value not in self.leader or len(self.members(self.leader[value])) > 1:
            return np.ones_like(steps)
        if value in self.readings:
            return self.readings[value].gains * np.ones_like(steps)
        sizes = np.ma.masked_equal(np.abs(self.ops[value].weight * steps), 0)
        heights = (sizes / np.ma.median(sizes, axis=1, keepdims=True)).mean(axis=0).filled(1)
        return 2 ** np.floor(np.log2(np.where(heights > TOWERING, np.minimum(heights, room), 1).clip(1)))

    def rounded(self, value: ir.Value, reading: Reading) -> Rounded:
        op = self.ops[value]
        if isinstance(op, TrainedDense):
            steps = (op.weight * op.integers).sum(axis=1) / np.maximum(np.square(op.integers).sum(axis=1), 1)
            steps[steps == 0] = np.abs(steps).max() or 1
            return Rounded(op.integers, steps * reading.steps[0], np.zeros(len(steps)))
        self.readings.setdefault(self.leader[value], reading)
        matrix = self.matrix(self.leader[value])
        integers, steps = integers_and_steps(matrix.layer)
        scale = steps * matrix.factors[value] * (reading.steps[0] / matrix.reading.steps[0])
        return Rounded(integers, scale, matrix.biases[value], matrix.centred)

    def matrix(self, leader: ir.Value) -> Matrix:
        key = (leader, self.bits[leader])
        if key not in self._made:
            self._made[key] = self._round(*key)
        return self._made[key]

    def in_float_graph(self, leader: ir.Value) -> dict[ir.Value, Replaced]:
        """The rounded weights of each member. Gradients reach the Brevitas layer."""
        matrix = self.matrix(leader)
        weight = matrix.layer.quant_weight().value / torch.tensor(matrix.reading.steps).float()
        return {
            member: Replaced(
                weight * torch.tensor(factors).float()[:, None],
                torch.tensor(self.ops[member].bias + matrix.biases[member]).float(),
            )
            for member, factors in matrix.factors.items()
        }

    def _round(self, leader: ir.Value, bits: int) -> Matrix:
        reading, members = self.readings[leader], self.members(leader)
        # Folding the mean into the matrix is free, but would refill a pruned one.
        centred = reading.may_centre and bits >= CENTRING_BITS and np.mean(self.ops[leader].weight == 0) <= SPARSE_SHARE
        weights, factors, samples = {}, {}, {}
        for member in members:
            op = self.ops[member]
            weights[member] = (op.weight - centred * op.weight.mean(axis=1, keepdims=True)) * reading.steps
            # Brevitas has an absolute floor on scales, which rows of unit size stay clear of.
            factors[member] = _row_peaks(weights[member]) * _signs(weights[member], weights[leader])
            if self.calibration:
                samples[member] = self.calibration.samples[op.inputs[0]] / torch.tensor(reading.steps).float()
        pooled = torch.cat(list(samples.values())) if samples else None
        layer = rounded_layer(weights[leader] / factors[leader][:, None], bits, reading.bytes, pooled, self.method)
        integers, steps = integers_and_steps(layer)
        biases = {}
        for member in members:
            error = weights[member] - integers * (steps * factors[member])[:, None]
            biases[member] = error @ samples[member].mean(0).double().numpy() if samples else np.zeros(len(error))
        return Matrix(layer, reading, bool(centred), factors, biases)


def _row_peaks(weight: np.ndarray) -> np.ndarray:
    peaks = np.abs(weight).max(axis=1)
    return np.where(peaks > 0, peaks, peaks.max() or 1)


def _signs(weight: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.where((weight * other).sum(axis=1) < 0, -1, 1)


def _alike(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether each row of one is a multiple of the other's."""
    return a.shape == b.shape and np.allclose(a / _row_peaks(a)[:, None], b / (_row_peaks(b) * _signs(a, b))[:, None])
