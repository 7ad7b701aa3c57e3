"""The rounded form of each matrix of a float graph, by Brevitas."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from hcompile.compiler import ir
from hcompile.compiler.ir.floatgraph import FloatGraph, TrainedDense
from hcompile.quantize.calibration import Calibration
from hcompile.quantize.lowering import MatrixOperand
from hcompile.quantize.plan import Weights
from hcompile.quantize.weights import BoundedLinear, integers_and_scales, rounded_layer
from hcompile.settings import Settings

SPARSE_SHARE = 0.05
TOWERING = 4  # times its rows' medians
CENTRING_BITS = 7  # fewer cannot hold a row's sum near zero


@dataclass
class Matrix:
    """Each member's weights are factors[member][:, None] * the layer's weights / input_scale."""

    layer: BoundedLinear
    input_scale: np.ndarray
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
    """Dense ops that share one matrix go by the first of them, its owner. `bits` may change between plans."""

    def __init__(self, graph: FloatGraph, calibration: Calibration | None, settings: Settings) -> None:
        self.calibration, self.method = calibration, settings.rounding
        self.may_widen = not (settings.activation_bits or settings.accumulator_bits)
        self.ops = {value: op for value, op in enumerate(graph.ops) if isinstance(op, ir.Dense)}
        self.owner: dict[ir.Value, ir.Value] = {}
        for value, op in self.ops.items():
            if not isinstance(op, TrainedDense):
                earlier = self.owner.values() if settings.matrices == "shared" else ()
                self.owner[value] = next((x for x in earlier if _alike(self.ops[x].weight, op.weight)), value)
        self.bits = dict.fromkeys(self.owner.values(), settings.weight_bits)
        self._operands: dict[ir.Value, tuple[MatrixOperand, np.ndarray]] = {}  # equalized, and the gains that did it
        self._made: dict[tuple[ir.Value, int], Matrix] = {}

    def members(self, owner: ir.Value) -> list[ir.Value]:
        return [value for value, own in self.owner.items() if own == owner]

    def required_scale(self, value: ir.Value) -> np.ndarray | None:
        """What the scales of this op's input must be a multiple of, if its integers are fixed already."""
        if value not in self.owner:
            return np.ones(self.ops[value].weight.shape[1])
        operand, gains = self._operands.get(self.owner[value], (None, 1))
        return operand and operand.scale * gains

    def rounded(self, value: ir.Value, operand: MatrixOperand) -> Weights:
        op, required = self.ops[value], self.required_scale(value)
        if isinstance(op, TrainedDense):
            return Weights(op.integers, op.scales * operand.scale[0], np.zeros(len(op.bias)), input_scale=required)
        if (owner := self.owner[value]) not in self._operands:
            gains = self._equalization(owner, operand)
            self._operands[owner] = operand._replace(scale=operand.scale / gains), gains
        matrix, gains = self.matrix(owner), self._operands[owner][1]
        integers, scale = integers_and_scales(matrix.layer)
        scale = scale * matrix.factors[value] * (operand.scale[0] / gains[0] / matrix.input_scale[0])
        return Weights(integers, scale, matrix.biases[value].copy(), matrix.centred, required, gains)

    def _equalization(self, owner: ir.Value, operand: MatrixOperand) -> np.ndarray:
        """A gain for each channel. A column that towers over the rest would otherwise take each row's levels.

        Batch norm makes such a column of a channel that training left dead.
        """
        if operand.headroom is None or not self.may_widen or len(self.members(owner)) > 1:
            return np.ones_like(operand.scale)
        sizes = np.ma.masked_equal(np.abs(self.ops[owner].weight * operand.scale), 0)
        heights = (sizes / np.ma.median(sizes, axis=1, keepdims=True)).mean(axis=0).filled(1)
        return 2 ** np.floor(np.log2(np.where(heights > TOWERING, np.minimum(heights, operand.headroom), 1).clip(1)))

    def matrix(self, owner: ir.Value) -> Matrix:
        key = (owner, self.bits[owner])
        if key not in self._made:
            self._made[key] = self._round(*key)
        return self._made[key]

    def in_float_graph(self, owner: ir.Value) -> dict[ir.Value, Replaced]:
        """The rounded weights of each member. Gradients reach the Brevitas layer."""
        matrix = self.matrix(owner)
        weight = matrix.layer.quant_weight().value / torch.tensor(matrix.input_scale).float()
        return {
            member: Replaced(
                weight * torch.tensor(factors).float()[:, None],
                torch.tensor(self.ops[member].bias + matrix.biases[member]).float(),
            )
            for member, factors in matrix.factors.items()
        }

    def _round(self, owner: ir.Value, bits: int) -> Matrix:
        operand, members = self._operands[owner][0], self.members(owner)
        # Folding the mean into the matrix is free, but would refill a pruned one.
        centred = operand.is_centred and bits >= CENTRING_BITS and np.mean(self.ops[owner].weight == 0) <= SPARSE_SHARE
        weights, factors, samples = {}, {}, {}
        for member in members:
            op = self.ops[member]
            weights[member] = (op.weight - centred * op.weight.mean(axis=1, keepdims=True)) * operand.scale
            # Brevitas has an absolute floor on scales, which rows of unit size stay clear of.
            factors[member] = _row_peaks(weights[member]) * _signs(weights[member], weights[owner])
            if self.calibration:
                samples[member] = self.calibration.samples[op.inputs[0]] / torch.tensor(operand.scale).float()
        pooled = torch.cat(list(samples.values())) if samples else None
        layer = rounded_layer(weights[owner] / factors[owner][:, None], bits, operand.is_bytes, pooled, self.method)
        integers, scale = integers_and_scales(layer)
        biases = {}
        for member in members:
            error = weights[member] - integers * (scale * factors[member])[:, None]
            biases[member] = error @ samples[member].mean(0).double().numpy() if samples else np.zeros(len(error))
        return Matrix(layer, operand.scale, bool(centred), factors, biases)


def _row_peaks(weight: np.ndarray) -> np.ndarray:
    peaks = np.abs(weight).max(axis=1)
    return np.where(peaks > 0, peaks, peaks.max() or 1)


def _signs(weight: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.where((weight * other).sum(axis=1) < 0, -1, 1)


def _alike(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether each row of one is a multiple of the other's."""
    return a.shape == b.shape and np.allclose(a / _row_peaks(a)[:, None], b / (_row_peaks(b) * _signs(a, b))[:, None])
