"""Turns a folded float graph and its plan into a threshold graph, op by op. It makes no choices of its own."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir import fixed_point
from hcompile.compiler.ir.builder import UNBOUNDED, Builder
from hcompile.compiler.ir.fixed_point import Fixed
from hcompile.compiler.ir.floatgraph import (
    Activation,
    FloatGraph,
    GroupNormalize,
    Maximum,
    Normalize,
    Quantize,
    Softmax,
    UnroundedResample,
)
from hcompile.quantize.lowering import arithmetic, attention, groupnorm, layernorm
from hcompile.quantize.lowering.activations import activate
from hcompile.quantize.lowering.softmax import softmax
from hcompile.quantize.lowering.values import FEWEST_BITS, FINE_STEP, Values
from hcompile.quantize.plan import Plan, Weights


def lower(source: FloatGraph, plan: Plan) -> ir.Graph:
    lowering = Lowering(source, plan)
    for value in range(1, len(source.ops)):
        lowering.add(value)
    return lowering.finish()


def final_values(source: FloatGraph) -> set[ir.Value]:
    """Those that no arithmetic reads: they are only arranged into outputs."""
    final = set(range(len(source.ops)))
    for value, op in reversed(list(enumerate(source.ops))):
        if not (value in final and isinstance(op, ir.Select | ir.Concat)):
            final.difference_update(op.inputs)
    return final


class MatrixOperand(NamedTuple):
    """What a matrix is multiplied with, as far as its rounding depends on that."""

    scale: np.ndarray  # one a channel
    is_bytes: bool
    is_centred: bool = False  # it is a norm's, which has no mean, so the rows need none either
    headroom: np.ndarray | None = None  # how much each channel can be multiplied by first


class Lowering:
    """The threshold graph so far."""

    def __init__(self, source: FloatGraph, plan: Plan) -> None:
        self.source, self.plan, self.shared_scale = source, plan, plan.shared_scale
        self.final = final_values(source)
        self.graph = Builder(plan.accumulator_bits)
        self.values = Values(self.graph, source, plan)

    def add(self, value: ir.Value) -> None:
        if value in self.values:  # an input
            return
        op, self.graph.label = self.source.ops[value], self.source.labels[value]
        # A norm is lowered with the matrix that reads it, where one does.
        for source in () if isinstance(op, ir.Dense) else op.inputs:
            self.lower_norm(source)
        if not isinstance(op, Normalize):
            self.values[value] = self.lower(op, value)
            self.correct_bias(value)

    def correct_bias(self, value: ir.Value) -> None:
        if value in self.plan.bias_corrections:
            self.values[value] = self.values[value].times(1, self.plan.bias_corrections[value])

    def finish(self) -> ir.Graph:
        # In the order of the ops, which keeps each output near the work that makes it.
        parts = {value: self.output(value) for value in sorted(self.source.output_values)}
        return self.graph.finish(
            {
                name: [parts[x]._replace(scale=parts[x].scale.squeeze()) if squeezed else parts[x] for x in values]
                for name, (values, squeezed) in self.source.outputs.items()
            }
        )

    def output(self, value: ir.Value) -> ir.Part:
        self.graph.label = self.source.labels[value]
        self.lower_norm(value)
        return fixed_point.to_output(self.graph, self.output_form(value))

    def output_form(self, value: ir.Value) -> Fixed:
        """It is clipped only where its whole range would leave float32's bits with coarse steps."""
        x, ranges = self.values[value], self.graph.ranges
        most_exponent = ranges[x.dynamic].magnitude if x.dynamic else 0
        reach = (ranges[x.value].magnitudes * np.abs(x.scale)).max() * 2.0**most_exponent
        return self.values.rescaled(x, ir.OUTPUT_LIMIT // 2 if reach > ir.OUTPUT_LIMIT * FINE_STEP else UNBOUNDED)

    def lower(self, op: ir.Op, value: ir.Value) -> Fixed:
        graph, values, first = self.graph, self.values, op.inputs[0] if op.inputs else 0
        match op:
            case ir.Dense() | ir.Conv():
                return self.matrix(value).times(1, op.bias)
            case ir.Constant():
                return arithmetic.constant(graph, op, values.bits or FEWEST_BITS)
            case ir.MaxPool() | ir.Gather():
                x = values.operand(first)
                return replace(x, value=graph.add(replace(op, inputs=(x.value,))))
            case ir.ReduceMax():
                x = values.operand(first, 1)
                scale = x.scale[: op.groups]
                return Fixed(graph.add(replace(op, inputs=(x.value,))), scale, np.zeros_like(scale), x.dynamic)
            case ir.Resample() if value in self.shared_scale:
                return arithmetic.resample(graph, op, values[first], keep_scale=True)
            case ir.Resample():
                x = values.operand(first)
                return arithmetic.resample(graph, op, x if op.is_copy else values.refined(x), keep_scale=False)
            case ir.Sum() if value in self.shared_scale:
                round_once = isinstance(self.source.ops[op.inputs[1]], UnroundedResample)
                return arithmetic.difference(graph, values[first], values[op.inputs[1]], round_once)
            case ir.Sum() if len(op.inputs) == 1:
                return values[first].times(op.gains[0], op.bias)
            case ir.Sum():
                operands = [fixed_point.spread(graph, x, len(op.bias)) for x in values.operands(op.inputs)]
                if exact := arithmetic.integer_sum(graph, operands, op.gains):
                    return exact.times(1, op.bias)
                scaled = [values.rescaled(x).times(gain) for gain, x in zip(op.gains, operands, strict=True)]
                return values.narrowed(value, [scaled[0].times(1, op.bias), *scaled[1:]])
            case ir.Product():
                a, b = (values.rescaled(x) for x in values.operands(op.inputs))
                return arithmetic.product(graph, a, b)
            case Maximum():
                terms = values.comparable(op.inputs)
                return replace(terms[0], value=graph.maximum(*(x.value for x in terms)))
            case ir.Select():
                x, channels = values[first], op.channels
                return Fixed(graph.select(x.value, channels), x.scale[channels], x.offset[channels], x.dynamic)
            case ir.Concat():
                # An output's channels may differ in size as pixels and scores do, so each keeps its own steps.
                parts = list(map(self.output_form, op.inputs)) if value in self.final else values.balanced(op.inputs)
                scale, offset = np.concatenate([(x.scale, x.offset) for x in parts], axis=1)
                return Fixed(graph.concat([x.value for x in parts]), scale, offset, parts[0].dynamic)
            case ir.MatMul():
                return attention.matmul(values, op, value)
            case Softmax():
                return softmax(graph, values.operand(first, 1, dynamic=False), op.groups)
            case GroupNormalize():
                return groupnorm.normalized(graph, values.operand(first, 1, dynamic=False), op)
            case Quantize():
                before = self.source.ops[first]
                clips_itself = op.low == 0 and isinstance(before, Activation) and before.is_relu
                x = values.rescaled(values[before.inputs[0] if clips_itself else first])
                return fixed_point.rescale(graph, [x], np.full_like(x.scale, op.step), op.low, op.high)
            case Activation() if op.is_relu:
                return values.narrowed(value, [values[first]], rectified=True)
            case Activation():
                x = values.rescaled(values.operand(first, 1, dynamic=False))
                return activate(graph, values.refined(x), op.function, self.plan.step_heights[value])
        raise TypeError(f"there is no lowering for {type(op).__name__}")

    def matrix_operand(self, value: ir.Value, scales: np.ndarray | None) -> tuple[Fixed, MatrixOperand]:
        """For a Dense or a Conv. After a norm, a Dense reads what the norm reads, and the division follows it."""
        self.graph.label = self.source.labels[value]
        (source,) = self.source.ops[value].inputs
        if norm := self.fused_norm(value):
            x, unit = self.norm_input(norm, by_channel=True)
            is_bytes = self.plan.norm_bits <= 8 or self.is_direct(x, unit)
            return x, MatrixOperand(x.scale / (unit or x.scale[0]), is_bytes, norm.centred)
        self.lower_norm(source)
        x = self.values.operand(source, scales)
        proven = self.graph.ranges[x.value]
        headroom = None if source in self.shared_scale else self.graph.value_limit / 4 / (proven.magnitudes + 1)
        # An input that is scaled for each image is split into two bytes.
        return x, MatrixOperand(x.scale, proven.span < 256 or bool(x.dynamic), headroom=headroom)

    def fused_norm(self, value: ir.Value) -> Normalize | None:
        op = self.source.ops[value]
        return (
            norm if isinstance(op, ir.Dense) and isinstance(norm := self.source.ops[op.inputs[0]], Normalize) else None
        )

    def matrix(self, value: ir.Value) -> Fixed:
        graph, weights, op = self.graph, self.plan.weights[value], self.source.ops[value]
        if norm := self.fused_norm(value):
            return self.normalized(norm, weights)
        x = self.matrix_operand(value, weights.input_scale)[0]
        equalized = graph.sum([(weights.equalization, x.value)])
        sums, dropped = fixed_point.matrix_product(
            graph, equalized, weights.integers, op if isinstance(op, ir.Conv) else None
        )
        bias = weights.bias - self.drift(op.inputs[0]) * weights.integers.sum(axis=1) * weights.scale
        return Fixed(sums, weights.scale * 2**dropped, bias, x.dynamic)

    def drift(self, source: ir.Value) -> float:
        """It is worth correcting only where steps are coarse."""
        coarse = source in self.shared_scale and self.shared_scale[source].bits <= 8 and not self.values[source].dynamic
        return arithmetic.drift(self.graph, self.values[source].value) if coarse else 0

    def norm_input(self, norm: Normalize, by_channel: bool) -> tuple[Fixed, float | None]:
        """With the input's scales and their unit where it can keep them, else with one scale."""
        (source,) = norm.inputs
        if by_channel and source in self.shared_scale and (unit := self.shared_scale[source].unit):
            return self.values.operand(source), unit
        self.lower_norm(source)
        return self.values.operand(source, 1), None

    def is_direct(self, x: Fixed, unit: float | None) -> bool:
        """Whether a norm can square it as it is."""
        return bool(unit) and self.graph.ranges[x.value].span < 256

    def normalized(self, norm: Normalize, weights: Weights | None) -> Fixed:
        graph, (x, unit) = self.graph, self.norm_input(norm, by_channel=weights is not None)
        if unit and self.is_direct(x, unit):
            operand = layernorm.direct_operand(graph, x, unit, norm.eps)
        else:
            bits, centre = self.plan.norm_bits, norm.centred and not unit
            operand = layernorm.scaled_operand(graph, x, unit or x.scale[0], norm.eps, bits, x.dynamic or None, centre)
        return layernorm.normalized(graph, operand, norm.centred, weights)

    def lower_norm(self, value: ir.Value) -> None:
        if isinstance(norm := self.source.ops[value], Normalize) and value not in self.values:
            self.values[value] = self.normalized(norm, None)
