"""From a float transformer to its fake-quantized graph: equalized, rotated, and with most matrices in bytes."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hcompile.compiler import ir
from hcompile.compiler.ir.dataflow import users
from hcompile.compiler.ir.floatgraph import FloatBuilder, FloatGraph, QuantizeTokens, Softmax, TrainedDense
from hcompile.compiler.passes.fold import rewrite
from hcompile.quantize.transformer.equalization import Basis, matrix_basis, score_bases, value_basis
from hcompile.quantize.transformer.statistics import TINY, Moments, Site
from hcompile.quantize.transformer.structure import plain_attentions
from hcompile.quantize.transformer.values import power_above
from hcompile.quantize.weights import gptq, quant_layer, row_peaks
from hcompile.settings import Settings

MOST_ROW_GAIN = 127  # each row's scale is a whole number of one power of two, so that applying it is exact
WIDE_SHARE = 0.07  # of all products with weights may take more than a byte, and twice the time


class MatrixInput(NamedTuple):
    basis: Basis
    before: Basis | None  # which the value has been put in already
    noise: float  # what rounding it adds to the outputs' squared error, up to a factor that all share


class Rounder:
    def __init__(self, graph: FloatGraph, moments: Mapping[Site, Moments], settings: Settings) -> None:
        self.graph, self.moments, self.settings = graph, moments, settings
        self.attentions, self.readers = plain_attentions(graph), users(graph.ops, graph.output_values)
        self.folded: dict[ir.Value, Basis] = {}  # of the results of matrices and of attentions
        self.running: dict[ir.Value, tuple[Basis, Basis]] = {}  # of an attention's queries and keys
        self.score_gains: dict[ir.Value, np.ndarray] = {}
        for value in self.attentions:
            self._choose_bases(value)
        self.inputs = {site.value: self._matrix_input(site.value) for site in moments if site.reader is None}
        self.wide = self._most_sensitive()
        self._made: dict[ir.Value, tuple[ir.Value, Tensor | None]] = {}

    def fake_quantized(self, on_matrix: Callable[[], object]) -> FloatGraph:
        """A matrix that is to take more than a byte stays in float."""
        moved: dict[ir.Value, ir.Op] = {}

        def rule(new: FloatBuilder, op: ir.Op, value: ir.Value) -> ir.Value | None:
            moved[value], new.label = op, self.graph.labels[value]
            if value in self.attentions:
                return self._attention(new, op, value, moved[self.attentions[value].inner[0]])
            if not isinstance(op, ir.Dense):
                return None
            on_matrix()
            return self._matrix(new, op, value)

        return rewrite(self.graph, rule)

    def _choose_bases(self, value: ir.Value) -> None:
        attention, ops = self.attentions[value], self.graph.ops
        can_fold = [
            isinstance(ops[x], ir.Dense) and len(self.readers[x]) == 1 and attention.operands.count(x) == 1
            for x in attention.operands
        ]
        queries, keys, self.score_gains[value] = score_bases(attention, value, self.moments, all(can_fold[:2]))
        if all(can_fold[:2]):
            self.folded |= {attention.queries: queries, attention.keys: keys}
        else:
            self.running[value] = queries, keys
        if can_fold[2] and all(isinstance(reader, ir.Dense) for reader in self.readers[value]):
            self.folded[attention.values] = self.folded[value] = value_basis(attention, value, self.moments)

    def _matrix_input(self, value: ir.Value) -> MatrixInput:
        moments, before = self.moments[Site(value)], self.folded.get(value)
        mean, sensitivity = moments.mean, moments.sensitivity
        if before:
            mean = before.times(torch.tensor(mean - before.centre)).numpy()
            sensitivity = before.undone_by(before.undone_by(sensitivity).T)
        variance = self._covariance(value).diagonal().double().numpy().clip(0)
        sensitivities = (sensitivity.diagonal() if sensitivity.ndim == 2 else sensitivity).double().numpy().clip(0)
        basis = matrix_basis(mean, variance, sensitivities, is_rotated=before is not None)
        return MatrixInput(basis, before, np.mean(variance * basis.gains**2) * np.sum(sensitivities / basis.gains**2))

    def _covariance(self, value: ir.Value) -> Tensor:
        covariance, before = self.moments[Site(value)].covariance, self.folded.get(value)
        return before.times(before.times(covariance).T) if before else covariance

    def _most_sensitive(self) -> set[ir.Value]:
        """The inputs of matrices where more bits take most off the error, for the work that they add."""
        if self.settings.activation_bits or self.settings.weight_bits < 8:
            return set()
        work = {
            value: np.prod(self.graph.shapes[value].grid)
            * sum(reader.weight.size for reader in self.readers[value] if isinstance(reader, ir.Dense))
            for value in self.inputs
        }
        left, chosen = WIDE_SHARE * sum(work.values()), set[ir.Value]()
        for value in sorted(work, key=lambda x: -self.inputs[x].noise / work[x]):
            if work[value] <= left:
                left, chosen = left - work[value], chosen | {value}
        return chosen

    def _attention(self, new: FloatBuilder, op: ir.Op, value: ir.Value, products: ir.Op) -> ir.Value:
        operands, gains = products.inputs, self.score_gains[value]
        if value in self.running:
            operands = tuple(basis.run(new, x) for basis, x in zip(self.running[value], operands, strict=True))
        scores = new.add(ir.MatMul(operands, len(gains), "channels"))
        scores = new.sum([(gains.repeat(new.shapes[scores].channels // len(gains)), scores)])
        return new.add(ir.MatMul((new.add(Softmax((scores,), len(gains))), op.inputs[1]), len(gains), "locations"))

    def _matrix(self, new: FloatBuilder, op: ir.Dense, value: ir.Value) -> ir.Value:
        (source,) = self.graph.ops[value].inputs
        op = self.folded[value].after(op) if value in self.folded else op
        weight, bias = torch.tensor(op.weight), op.bias
        for basis in filter(None, (self.inputs[source].before, self.inputs[source].basis)):
            weight, bias = basis.undone_by(weight), bias + weight.numpy() @ basis.centre
        if source not in self._made:
            self._made[source] = self._operand(new, op.inputs[0], source)
        x, samples = self._made[source]
        if self.readers[source][-1] is self.graph.ops[value]:
            del self._made[source]
        if source in self.wide:
            return new.add(ir.Dense((x,), weight.numpy(), bias))
        integers, scales = rounded_rows(weight.numpy(), self.settings.weight_bits, samples)
        return new.add(TrainedDense((x,), (integers * scales[:, None]).astype(np.float32), bias, integers))

    def _operand(self, new: FloatBuilder, x: ir.Value, source: ir.Value) -> tuple[ir.Value, Tensor | None]:
        """And a few samples that have its covariance."""
        basis = self.inputs[source].basis
        x = basis.run(new, x)
        if source in self.wide:
            return x, None
        covariance = basis.times(basis.times(self._covariance(source)).T)
        size, x = covariance.diagonal().mean(), new.add(QuantizeTokens((x,)))
        if self.settings.rounding == "nearest" or size < TINY:
            return x, None
        return x, torch.linalg.cholesky(covariance / size + 1e-3 * torch.eye(len(covariance))).T


def row_unit(scales: np.ndarray) -> float:
    return power_above(scales.max() / (MOST_ROW_GAIN + 0.01))


def whole_scales(least: np.ndarray) -> np.ndarray:
    unit = row_unit(least)
    return np.ceil(least / unit).clip(1, MOST_ROW_GAIN) * unit


def rounded_rows(weight: np.ndarray, bits: int, samples: Tensor | None) -> tuple[np.ndarray, np.ndarray]:
    """The integers, and each row's scale."""
    peaks = row_peaks(weight)
    layer, top = quant_layer(weight / peaks[:, None], bits, reads_bytes=False), 2 ** (bits - 1) - 1
    scales = whole_scales(layer.quant_weight().scale.detach().double().numpy().ravel() * peaks)
    steps = torch.tensor(weight / scales[:, None]).float()
    bounds = layer.lowest.clamp(min=-top), layer.highest.clamp(max=top)
    rounded = steps.round().clamp(*bounds) if samples is None else gptq(steps, *bounds, samples)
    return rounded.numpy().astype(np.int64), scales
