"""Turns a fake-quantized transformer into a threshold graph. What it has no rule for is lowered as in a head."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy.linalg

from hcompile.compiler import ir
from hcompile.compiler.ir import fixed_point
from hcompile.compiler.ir.builder import Builder, integers
from hcompile.compiler.ir.fixed_point import GAIN_BITS, Fixed, shift_to_fit
from hcompile.compiler.ir.floatgraph import Activation, FloatGraph, FloatInput, Normalize, QuantizeTokens, TrainedDense
from hcompile.compiler.ir.host import InputFormat
from hcompile.compiler.passes.attention import Attention
from hcompile.errors import InputError
from hcompile.quantize.lowering import Lowering
from hcompile.quantize.lowering.activations import STEP_HEIGHT
from hcompile.quantize.lowering.attention import SCORE_STEP, unit_offsets, value_bytes
from hcompile.quantize.lowering.tokens import normalized, wide_product, with_inverse
from hcompile.quantize.plan import InputPlan, Plan
from hcompile.quantize.transformer.curves import straight_lines
from hcompile.quantize.transformer.equalization import MOST_HEAD_GAIN, hadamard
from hcompile.quantize.transformer.rounding import MOST_ROW_GAIN, row_unit, whole_scales
from hcompile.quantize.transformer.statistics import Extent
from hcompile.quantize.transformer.structure import PlainAttention, plain_attentions
from hcompile.quantize.transformer.values import (
    FEWEST_BITS,
    FINE,
    FINEST,
    HEADROOM,
    UniformValues,
    choose_steps,
    power_above,
)
from hcompile.quantize.weights import row_peaks

BYTE, WIDE, WIDE_KERNEL, WIDE_INPUT = 127, 511, 8191, 4095  # magnitudes
FINE_FOR_BYTES = 128
ATTENTION_HEADROOM = 1.5  # a norm bounds its operands, and its scales for each token span few octaves
MOST_KEY_SCALE, MOST_CENTRE, MOST_LATE_SHIFT = 256, 255, 16
MOST_QUERY_GAIN = MOST_KEY_SCALE * MOST_HEAD_GAIN
PRODUCT_LIMIT = ir.SUM_LIMIT // 2


class TokenOperand(NamedTuple):
    """A matrix's input is `x` times `factor`, which has one number for each token."""

    x: Fixed
    factor: ir.Value


class TransformerLowering(Lowering):
    values: UniformValues

    def __init__(self, source: FloatGraph, extents: Mapping[ir.Value, Extent]) -> None:
        first, *others = (_input_plan(op, extents[value]) for value, op in source.inputs.items())
        plan = Plan(
            input=first,
            more_inputs=dict(zip(list(source.inputs)[1:], others, strict=True)),
            weights={},
            calibrated=True,
            hidden_bits=FEWEST_BITS,
            spans={},
            step_heights={value: min(STEP_HEIGHT, x.typical / FINE or STEP_HEIGHT) for value, x in extents.items()},
            norm_bits=FEWEST_BITS,
            accumulator_bits=None,
        )
        super().__init__(source, plan)
        self.graph, self.extents, self.attentions = Builder(), extents, plain_attentions(source)
        self.values = UniformValues(self.graph, source, plan, extents)
        self._operands: dict[ir.Value, TokenOperand] = {}

    def add(self, value: ir.Value) -> None:
        op, self.graph.label = self.source.ops[value], self.source.labels[value]
        is_left_to_reader = isinstance(op, QuantizeTokens) or value not in self.extents  # or is inside an attention
        if not (is_left_to_reader or isinstance(op, FloatInput)):
            self.values[value] = self.lower(op, value)

    def lower(self, op: ir.Op, value: ir.Value) -> Fixed:
        graph, values, first = self.graph, self.values, op.inputs[0] if op.inputs else 0
        match op:
            case ir.MatMul() if value in self.attentions:
                return self._attention(self.attentions[value])
            case ir.Dense():
                return self._dense(op)
            case ir.Conv():
                return self._hadamard(op) or self._convolution(op)
            case Normalize():
                return normalized(graph, values.widest(first), op.eps, op.centred)
            case ir.Constant():
                step, bound = choose_steps(self.extents[value].peak, self.extents[value].typical, FINE, 1)
                constant = ir.Constant((), integers(op.values / step).clip(-bound, bound))
                return Fixed.plain(graph.add(constant), np.full(op.values.shape[2], step))
            case ir.Gather() if op.index.min() >= 0:
                return replace(values[first], value=graph.add(replace(op, inputs=(values[first].value,))))
            case ir.Gather():  # it places patches among tokens, where the stream that every block adds to begins
                step, bound = values.steps(first, FINEST)
                x = values.in_steps([values[first]], step, -bound, bound)
                return replace(x, value=graph.add(replace(op, inputs=(x.value,))))
            case ir.Sum() if len(op.inputs) == 1:
                is_raw = graph.ranges[values[first].value].magnitude >= ir.OUTPUT_LIMIT
                x = values.operand(first) if is_raw else values[first]
                return fixed_point.spread(graph, x, len(op.bias)).times(op.gains[0], op.bias)
            case ir.Sum():
                spread = (fixed_point.spread(graph, values[x], len(op.bias)) for x in op.inputs)
                head, *rest = (x.times(gain) for gain, x in zip(op.gains, spread, strict=True))
                return values.narrowed(value, [head.times(1, op.bias), *rest])
            case ir.Product():
                a, b = map(values.operand, op.inputs)
                product, bits = wide_product(graph, a.value, b.value, graph.product)
                return Fixed.plain(product, a.scale * b.scale * 2.0**bits)
            case Activation() if not op.is_relu:
                step, typical = values.steps(value)[0], self.extents[value].typical
                if lines := straight_lines(graph, values.operand(first), op.function, step, typical):
                    return lines
        return super().lower(op, value)

    def _token_operand(self, value: ir.Value) -> TokenOperand:
        if value not in self._operands:
            is_bytes = isinstance(op := self.source.ops[value], QuantizeTokens)
            source, limit = (op.inputs[0], BYTE) if is_bytes else (value, WIDE)
            step, bound = self.values.steps(source, FINE_FOR_BYTES * (limit + 1) / (BYTE + 1))
            x = self.values.in_steps([self.values[source]], step, -bound, bound)
            self._operands[value] = TokenOperand(*with_inverse(self.graph, x, limit))
        return self._operands[value]

    def _dense(self, op: ir.Dense) -> Fixed:
        graph, (x, factor) = self.graph, self._token_operand(op.inputs[0])
        if isinstance(op, TrainedDense):
            weights, scales = op.integers, op.scales * op.integers.any(axis=1)
        else:
            scales = whole_scales(row_peaks(op.weight) / WIDE)
            weights = integers(op.weight / scales[:, None])
        sums = self._with_row_scales(*fixed_point.matrix_product(graph, x.value, weights), scales)
        room = PRODUCT_LIMIT / graph.ranges[factor].magnitude - 1
        sums = fixed_point.shift(graph, sums, int(shift_to_fit(graph.ranges[sums.value].magnitude, room)))
        return replace(sums, value=graph.product(sums.value, factor)).times(x.scale[0], op.bias)

    def _with_row_scales(self, sums: ir.Value, dropped: int, scales: np.ndarray) -> Fixed:
        graph, unit = self.graph, row_unit(scales) if scales.any() else 1
        bits = int(shift_to_fit(graph.ranges[sums].magnitude + 1, 0.95 * ir.SUM_LIMIT / MOST_ROW_GAIN))
        gained = graph.sum([(scales / unit, graph.requantize(sums, bits))])
        return Fixed.plain(gained, np.full(len(scales), unit * 2.0 ** (bits + dropped)))

    def _hadamard(self, op: ir.Conv) -> Fixed | None:
        """The gains before it are whole numbers, so nothing is rounded until after it."""
        graph, (source,), size = self.graph, op.inputs, op.weight.shape[1]
        if op.window != ir.POINTWISE or not np.array_equal(op.weight, np.tile(hadamard(size)[0], (op.groups, 1))):
            return None
        if multiples := self.values.whole_multiples(x := self.values[source]):
            gains, unit = multiples
            x = Fixed.plain(graph.sum([(gains, x.value)], x.offset / unit), np.full_like(x.scale, unit))
        else:
            x = self.values.operand(source)
        reach = (graph.ranges[x.value].magnitudes + 1).reshape(-1, size).sum(axis=1).max()
        x = fixed_point.shift(graph, x, int(shift_to_fit(reach, 0.95 * ir.SUM_LIMIT)))
        rotated = ir.Conv((x.value,), integers(op.weight), np.zeros(len(op.bias), np.int64), op.window, op.groups)
        return replace(x, value=graph.add(rotated)).times(1, op.bias)

    def _convolution(self, op: ir.Conv) -> Fixed:
        """Such as the patch embedding, whose errors every layer after it magnifies."""
        x = self.values.operand(op.inputs[0])
        scales = whole_scales(row_peaks(op.weight) / WIDE_KERNEL)
        sums = fixed_point.matrix_product(self.graph, x.value, integers(op.weight / scales[:, None]), op)
        return self._with_row_scales(*sums, scales).times(x.scale[0], op.bias)

    def _attention(self, found: PlainAttention) -> Fixed:
        """Scores can be hundreds of nats that nearly cancel, so the gains on their way are exact where they can be."""
        graph, heads, wide_keys = self.graph, len(found.gains), self._int16(found.keys)
        # The queries' mean needs no rounding: its products with the keys are one bias for each key.
        worth = found.gains[:, None] * wide_keys.scale[0] / SCORE_STEP
        centre = self.extents[found.queries].mean.reshape(heads, -1) * worth
        bias_step = power_above(np.abs(centre).max() / MOST_CENTRE)
        centre = integers(centre / bias_step)
        wide_queries = self._int16(found.queries, (centre * bias_step / worth).ravel())
        queries, query_scales = with_inverse(graph, wide_queries, BYTE, MOST_KEY_SCALE)
        keys, key_scales = with_inverse(graph, wide_keys, BYTE, MOST_KEY_SCALE)
        values, units, scale = value_bytes(graph, self._int16(found.values))

        early = int(shift_to_fit(BYTE**2 * centre.shape[1] * MOST_KEY_SCALE, PRODUCT_LIMIT / MOST_QUERY_GAIN - 1))
        gains = found.gains * queries.scale[0] * keys.scale[0] * 2.0**early / SCORE_STEP
        late = min(int(np.floor(np.log2(MOST_HEAD_GAIN / gains.max()) + 1e-9)), MOST_LATE_SHIFT)
        if late < 0:
            raise InputError(f"the scores of {graph.label} are too large for its softmax to be computed in integers")
        query_gains = graph.requantize(graph.sum([(gains * 2.0 ** (late + GAIN_BITS), query_scales)]), GAIN_BITS)

        sums, dropped = fixed_point.matrix_product(graph, wide_keys.value, scipy.linalg.block_diag(*centre))
        shared, bound = Fixed.plain(sums, np.full(heads, bias_step * 2.0**dropped)), PRODUCT_LIMIT // 2
        biases = self.values.in_steps([shared], 2.0**-late, -bound, bound).value
        key_biases = graph.sum([(1, biases), (1, values.by_gain(graph, unit_offsets(values) * 2**late))])
        operands = queries.value, query_gains, keys.value, key_scales, key_biases, values.value, units
        return Fixed.plain(Attention(*operands, heads, early, late).build(graph.add, graph.ranges), scale)

    def _int16(self, value: ir.Value, centre: np.ndarray | float = 0) -> Fixed:
        extent = self.extents[value]
        peak = np.maximum(extent.most - centre, centre - extent.least).max()
        step, bound = choose_steps(peak, 0, 0, ATTENTION_HEADROOM)
        return self.values.in_steps([self.values[value].times(1, -centre)], step, -bound, bound)


def _input_plan(op: FloatInput, extent: Extent) -> InputPlan:
    step = 1 if op.is_pixels else power_above(HEADROOM / 2 * (extent.peak or 1) / WIDE_INPUT)
    low, high = (0, 255) if op.is_pixels else (-WIDE_INPUT, WIDE_INPUT)
    lows, highs, scale = np.full(op.channels, low), np.full(op.channels, high), np.full(op.channels, step, np.float32)
    form = InputFormat(scale, lows, highs, (lows * step).astype(np.float32), (highs * step).astype(np.float32), 0)
    return InputPlan(form, (high - low).bit_length(), frozenset())
