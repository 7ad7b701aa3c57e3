"""The rounded form of each matrix of a float graph, by Brevitas."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from hcompile.compiler import ir
from hcompile.compiler.ir.fixed_point import by_weight
from hcompile.compiler.ir.floatgraph import FloatGraph, Trained, convolve
from hcompile.quantize.calibration import Calibration, is_depthwise
from hcompile.quantize.lowering import MatrixOperand
from hcompile.quantize.plan import Weights
from hcompile.quantize.tuning.rounding import WeightedRounding
from hcompile.quantize.weights import BoundedLinear, integers_and_scales, rounded_depthwise, rounded_layer, row_peaks
from hcompile.settings import Settings

SPARSE_SHARE = 0.05
OUTLIER_RATIO = 4  # times its rows' medians
CENTRING_BITS = 7  # fewer cannot hold a row's sum near zero


@dataclass
class Matrix:
    """Each member's weights are factors[member][:, None] * the layer's weights / input_scale."""

    layer: BoundedLinear
    input_scale: np.ndarray  # of each channel
    centred: bool
    factors: dict[ir.Value, np.ndarray]
    biases: dict[ir.Value, np.ndarray]  # added to the float head's


@dataclass(frozen=True)
class Replaced:
    """A Dense or a Conv with other weights, as a change to the float graph."""

    weight: torch.Tensor
    bias: torch.Tensor
    op: ir.Op | None = None

    def __call__(self, y: torch.Tensor, inputs: list[torch.Tensor]) -> torch.Tensor:
        if isinstance(self.op, ir.Conv):
            return convolve(self.op, inputs[0], self.weight, self.bias)
        return F.linear(inputs[0], self.weight, self.bias)


class Matrices:
    """Ops that share one matrix go by the first of them, its owner. `bits` may change between plans.

    Trained integers and depthwise weights have no owner, since their width is not chosen.
    """

    def __init__(self, graph: FloatGraph, calibration: Calibration | None, settings: Settings) -> None:
        self.calibration, self.method = calibration, settings.rounding
        self.may_widen = not (settings.activation_bits or settings.accumulator_bits)
        self.ops = {value: op for value, op in enumerate(graph.ops) if isinstance(op, ir.Dense | ir.Conv)}
        self.owner: dict[ir.Value, ir.Value] = {}
        for value, op in self.ops.items():
            if not (isinstance(op, Trained) or is_depthwise(op)):
                earlier = self.owner.values() if settings.matrices == "shared" else ()
                self.owner[value] = next((x for x in earlier if _alike(self.ops[x], op)), value)
        self.bits = dict.fromkeys(self.owner.values(), settings.weight_bits)
        self.weighted: WeightedRounding | None = None  # rounds those of few bits, if set
        self._operands: dict[ir.Value, tuple[MatrixOperand, np.ndarray]] = {}  # equalized, and the gains that did it
        self._made: dict[tuple[ir.Value, int], Matrix] = {}

    def members(self, owner: ir.Value) -> list[ir.Value]:
        return [value for value, own in self.owner.items() if own == owner]

    def required_scale(self, value: ir.Value) -> np.ndarray | None:
        """What the scales of this op's input must be a multiple of, if its integers are fixed already."""
        if value not in self.owner:
            return None if is_depthwise(self.ops[value]) else np.ones(1)
        operand, gains = self._operands.get(self.owner[value], (None, 1))
        return operand and operand.scale * gains

    def rounded(self, value: ir.Value, operand: MatrixOperand) -> Weights:
        op, required = self.ops[value], self.required_scale(value)
        if isinstance(op, Trained):
            met = by_weight(op, operand.scale)[..., 0]  # one for all rows, unless each reads its own channel
            return Weights(op.integers, op.scales * met, np.zeros(len(op.bias)), input_scale=required)
        if is_depthwise(op):
            weight, samples = op.weight * by_weight(op, operand.scale), self._samples(value, operand.scale)
            integers, scale = rounded_depthwise(weight, None if self.method == "nearest" else samples)
            return Weights(integers, scale, mean_error(weight - integers * scale[:, None], samples))
        if (owner := self.owner[value]) not in self._operands:
            gains = self._equalization(owner, operand)
            self._operands[owner] = operand._replace(scale=operand.scale / gains), gains
        matrix, gains = self.matrix(owner), self._operands[owner][1]
        integers, scale = integers_and_scales(matrix.layer)
        scale = scale * matrix.factors[value] * (operand.scale[0] / gains[0] / matrix.input_scale[0])
        return Weights(integers, scale, matrix.biases[value].copy(), matrix.centred, required, gains)

    def _equalization(self, owner: ir.Value, operand: MatrixOperand) -> np.ndarray:
        """A gain for each channel. A column that is far larger than the rest would otherwise take each row's levels.

        Batch norm makes such a column of a channel that training left dead.
        """
        op = self.ops[owner]
        if operand.headroom is None or not self.may_widen or len(self.members(owner)) > 1 or ir.groups_of(op) > 1:
            return np.ones_like(operand.scale)
        sizes = np.ma.masked_equal(np.abs(op.weight * by_weight(op, operand.scale)), 0)
        heights = (sizes / np.ma.median(sizes, axis=1, keepdims=True)).reshape(-1, len(operand.scale)).mean(0).filled(1)
        gains = np.where(heights > OUTLIER_RATIO, np.minimum(heights, operand.headroom), 1)
        return 2 ** np.floor(np.log2(gains.clip(1)))

    def matrix(self, owner: ir.Value) -> Matrix:
        key = (owner, self.bits[owner])
        if key not in self._made:
            self._made[key] = self._round(*key)
        return self._made[key]

    def in_float_graph(self, owner: ir.Value) -> dict[ir.Value, Replaced]:
        """The rounded weights of each member. Gradients reach the Brevitas layer."""
        matrix = self.matrix(owner)
        weight = (
            matrix.layer.quant_weight().value / torch.tensor(by_weight(self.ops[owner], matrix.input_scale)).float()
        )
        return {
            member: Replaced(
                weight * torch.tensor(factors).float()[:, None],
                torch.tensor(self.ops[member].bias + matrix.biases[member]).float(),
                self.ops[member],
            )
            for member, factors in matrix.factors.items()
        }

    def all_in_float_graph(self, owners: Iterable[ir.Value]) -> dict[ir.Value, Replaced]:
        return {member: each for owner in owners for member, each in self.in_float_graph(owner).items()}

    def _round(self, owner: ir.Value, bits: int) -> Matrix:
        operand, members = self._operands[owner][0], self.members(owner)
        # Folding the mean into the matrix is free, but would refill a pruned one.
        centred = operand.is_centred and bits >= CENTRING_BITS and np.mean(self.ops[owner].weight == 0) <= SPARSE_SHARE
        weights, factors, samples = {}, {}, {}
        for member in members:
            op = self.ops[member]
            weights[member] = (op.weight - centred * op.weight.mean(axis=1, keepdims=True)) * by_weight(
                op, operand.scale
            )
            # Brevitas has an absolute floor on scales, which rows of unit size stay clear of.
            factors[member] = row_peaks(weights[member]) * _signs(weights[member], weights[owner])
            if (own := self._samples(member, operand.scale)) is not None:
                samples[member] = own
        unit_rows = weights[owner] / factors[owner][:, None]
        if self.weighted and self.weighted.covers(owner, bits):
            layer, means = self.weighted.round(unit_rows, bits, operand.scale, factors)
            samples = dict.fromkeys(members, means[None])
        else:
            pooled = torch.cat(list(samples.values())) if samples else None
            layer = rounded_layer(unit_rows, bits, operand.is_bytes, pooled, self.method)
        integers, scale = integers_and_scales(layer)
        biases = {}
        for member in members:
            error = weights[member] - integers * (scale * factors[member])[:, None]
            biases[member] = mean_error(error, samples.get(member))
        return Matrix(layer, operand.scale, bool(centred), factors, biases)

    def _samples(self, value: ir.Value, scale: np.ndarray) -> torch.Tensor | None:
        return self.calibration.operand(value, self.ops[value], scale) if self.calibration else None


def mean_error(error: np.ndarray, samples: torch.Tensor | None) -> np.ndarray:
    """Of each row, on samples [count, groups, columns]."""
    if samples is None:
        return np.zeros(len(error))
    return (error * samples.mean(0).double().numpy().repeat(len(error) // samples.shape[1], axis=0)).sum(axis=1)


def _signs(weight: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.where((weight * other).sum(axis=1) < 0, -1, 1)


def _alike(first: ir.Dense | ir.Conv, second: ir.Dense | ir.Conv) -> bool:
    """Whether each row of one is a multiple of the other's."""
    a, b = first.weight, second.weight
    forms = [
        (op.weight.shape, (op.window.kernel, op.groups) if isinstance(op, ir.Conv) else ()) for op in (first, second)
    ]
    return forms[0] == forms[1] and np.allclose(a / row_peaks(a)[:, None], b / (row_peaks(b) * _signs(a, b))[:, None])
