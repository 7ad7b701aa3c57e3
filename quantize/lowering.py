"""Turns a folded float graph into a threshold graph, op by op."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from hcompile.compiler import ir
from hcompile.compiler.builder import Builder, integers
from hcompile.compiler.floatgraph import Activation, FloatGraph, Normalize
from hcompile.quantize import fixed
from hcompile.quantize.activations import activate
from hcompile.quantize.calibration import Calibration
from hcompile.quantize.costs import Roundings, Steps, WeightError
from hcompile.quantize.fixed import Fixed
from hcompile.quantize.inputs import InputPlan
from hcompile.quantize.layernorm import normalized_narrow, normalized_wide
from hcompile.quantize.weights import Rounded, round_weights

TAP_BITS = 7
HIDDEN_HEADROOM = 1.5  # where there are bits to spare
FINE_STEP = 2.0**-9


@dataclass(frozen=True)
class Widths:
    weights: int
    hidden: int | None  # None: as many bits as the proven range needs


class Lowering:
    """`run` once. After that, `roundings` holds what was rounded, in the float graph's terms."""

    def __init__(self, source: FloatGraph, calibration: Calibration | None, plan: InputPlan, widths: Widths) -> None:
        self.source, self.calibration, self.plan, self.widths = source, calibration, plan, widths
        self.graph, self.roundings = Builder(), Roundings()
        first = plan.format
        self.graph.add(
            ir.Features((), source.input.grid, first.scale, first.low, first.high, first.floor, first.ceiling)
        )
        self.exponent = self.graph.add(ir.Exponent((), first.max_exponent)) if first.max_exponent else None
        scale = first.scale.astype(float)
        self.values = {0: Fixed(0, scale, np.zeros_like(scale), by_image=self.exponent is not None)}

    def run(self) -> ir.Graph:
        for value, op in enumerate(self.source.ops[1:], start=1):
            self.graph.label, self.current = self.source.labels[value], value
            if not isinstance(op, Normalize):  # lowered with the matrix that reads it
                self.values[value] = self.lower(op, value)
        bands = []
        for band in self.source.bands:
            outputs = []
            for value in band.outputs:
                self.graph.label = self.source.labels[value]
                outputs.append(fixed.to_output(self.graph, self.settled(self.values[value])))
            bands.append(ir.Band(band.reduction, tuple(outputs)))
        return self.graph.finish(bands)

    def lower(self, op: ir.Op, value: ir.Value) -> Fixed:
        first = op.inputs[0]
        match op:
            case ir.Dense():
                norm = self.source.ops[first]
                result = self.normalized_dense(op, norm) if isinstance(norm, Normalize) else self.dense(op)
                return replace(result, offset=result.offset + op.bias)
            case ir.Resample():
                return self.resample(op)
            case ir.Sum() if value in self.plan.tied:
                terms = [(gain, self.values[x].value) for gain, x in zip(op.gains, op.inputs, strict=True)]
                return replace(self.values[first], value=self.graph.sum(terms))
            case ir.Select():
                x = self.values[first]
                channels = op.channels
                return Fixed(self.graph.select(x.value, channels), x.scale[channels], x.offset[channels], x.by_image)
            case Activation():
                return activate(self.graph, self.narrowed(first, one_scale=True), op.function)
        raise TypeError(f"there is no lowering for {type(op).__name__}")

    def round(self, weight: np.ndarray, source: ir.Value, scale: np.ndarray, reads_bytes: bool) -> Rounded:
        """Round a matrix that reads `source` in steps of `scale`."""
        samples = self.calibration and self.calibration.samples[source] / torch.tensor(scale, dtype=torch.float32)
        rounded = round_weights(weight * scale, self.widths.weights, reads_bytes, samples)
        error = rounded.integers * rounded.scale[:, None] / scale - weight
        self.roundings.weights[self.current] = WeightError(self.widths.weights, error, rounded.bias)
        return rounded

    def is_bytes(self, x: Fixed) -> bool:
        return self.graph.ranges[x.value].span < 256

    def dense(self, op: ir.Dense) -> Fixed:
        x = self.operand(op.inputs[0])
        rounded = self.round(op.weight, op.inputs[0], x.scale, self.is_bytes(x))
        sums, dropped = fixed.matrix_product(self.graph, x.value, rounded.integers)
        return self.settled(Fixed(sums, rounded.scale * 2**dropped, rounded.bias, x.by_image))

    def normalized_dense(self, op: ir.Dense, norm: Normalize) -> Fixed:
        source, normalized = norm.inputs[0], op.inputs[0]
        tied = source in self.plan.tied
        x = self.operand(source) if tied else self.narrowed(source, one_scale=True)
        if tied and self.plan.unit is not None:
            ceiling = ir.FLOAT32_LIMIT
            assert self.calibration is not None
            if self.plan.bits > 8 or 2 * self.calibration.peak_energy[source] / self.plan.unit**2 > ceiling:
                ceiling = ir.SUM_LIMIT // 2
            round_matrix = partial(self.round, source=normalized, scale=x.scale, reads_bytes=self.is_bytes(x))
            return normalized_narrow(self.graph, x, self.plan.unit, norm.eps, op.weight, round_matrix, ceiling)
        rounded = self.round(op.weight, normalized, np.ones_like(x.scale), reads_bytes=False)
        return normalized_wide(self.graph, x, norm.eps, rounded, self.exponent)

    def resample(self, op: ir.Resample) -> Fixed:
        source = op.inputs[0]
        x = self.values[source] if source in self.plan.tied else self.operand(source)
        (row_weight, row_bits), (column_weight, column_bits) = map(_integer_taps, (op.row_weight, op.column_weight))
        proven = self.graph.ranges[x.value]
        stages = [((op.row_index, row_weight, op.column_index, column_weight), row_bits + column_bits)]
        if proven.magnitude << (row_bits + column_bits) >= ir.FLOAT32_LIMIT and proven.grid:
            stages = [
                ((op.row_index, row_weight, *_unit_taps(proven.grid[1])), row_bits),
                ((*_unit_taps(len(op.row_index)), op.column_index, column_weight), column_bits),
            ]
        value = x.value
        for taps, bits in stages:
            value = self.graph.requantize(self.graph.add(ir.Resample((value,), *taps)), bits)
        return replace(x, value=value)

    def settled(self, x: Fixed) -> Fixed:
        """With the image's scale multiplied in."""
        if not x.by_image or self.exponent is None:
            return x
        most = self.graph.ranges[self.exponent].magnitude
        x = fixed.shift(self.graph, x, int(fixed.shift_to_fit(self.graph.ranges[x.value].magnitude, 2 ** (29 - most))))
        power = self.graph.staircase(self.exponent, np.arange(most + 1), 2 ** np.arange(most + 1))
        bound = ir.OUTPUT_LIMIT // 2
        return Fixed(self.graph.requantize(self.graph.product(x.value, power), 0, -bound, bound), x.scale, x.offset)

    def operand(self, source: ir.Value) -> Fixed:
        """A value as a weighted sum reads it: within its width, and with no offset."""
        x = self.values[source]
        if source not in self.plan.tied:
            return self.narrowed(source, one_scale=False)
        if x.by_image or self.graph.ranges[x.value].span < 2**self.plan.bits:
            return x
        half = 2 ** (self.plan.bits - 1)
        self.values[source] = replace(x, value=self.graph.requantize(x.value, 0, -half, half - 1))
        return self.values[source]

    def narrowed(self, source: ir.Value, one_scale: bool) -> Fixed:
        x = self.settled(self.values[source])
        proven, bits = self.graph.ranges[x.value], self.widths.hidden
        scale_fits = not one_scale or (x.scale[0] > 0 and (x.scale == x.scale[0]).all())
        least, most = x.span(proven)
        if self.calibration is not None and bits is not None:
            headroom = HIDDEN_HEADROOM if bits > 8 else 1
            seen_least, seen_most = self.calibration.span(source, bits)
            least, most = np.maximum(least, seen_least * headroom), np.minimum(most, seen_most * headroom)
        peak = np.maximum(-least, most)
        if bits is None:
            bits = int(np.clip(np.ceil(np.log2(peak.max() / FINE_STEP + 1)) + 1, 16, 22))
        if scale_fits and not x.offset.any() and proven.span < 2**bits:
            return x
        low, high = (0, 2**bits - 1) if not least.any() else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
        peak = np.full_like(peak, peak.max()) if one_scale else np.maximum(peak, np.median(peak) / 8)
        step = np.where(peak > 0, peak, 1) / high
        self.roundings.hidden[source] = Steps(bits, step, low, high)
        self.values[source] = fixed.rescale(self.graph, [x], step, low, high)
        return self.values[source]


def _integer_taps(weight: np.ndarray) -> tuple[np.ndarray, int]:
    """Integer weights and their shift. Where they have to be rounded, each output's weights keep their sum."""
    bits = next((bits for bits in range(TAP_BITS) if not (weight * 2**bits % 1).any()), TAP_BITS)
    return np.diff(integers(np.cumsum(weight, axis=1) * 2**bits), prepend=0), bits


def _unit_taps(size: int) -> tuple[np.ndarray, np.ndarray]:
    return np.arange(size)[:, None], np.ones((size, 1), np.int64)
