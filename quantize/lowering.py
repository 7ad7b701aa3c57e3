"""Turns a folded float graph into a threshold graph, op by op."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.builder import Builder
from hcompile.compiler.ir.floatgraph import Activation, FloatGraph, Maximum, Normalize, Quantize
from hcompile.compiler.ir.interpreter import Outputs
from hcompile.quantize import arithmetic, fixed
from hcompile.quantize.activations import activate, fineness, is_relu
from hcompile.quantize.calibration import probe_images
from hcompile.quantize.decisions import from_the_input, gated_outputs
from hcompile.quantize.fixed import Fixed
from hcompile.quantize.inputs import InputPlan
from hcompile.quantize.layernorm import normalized_narrow, normalized_wide
from hcompile.quantize.matrices import Matrices, Reading
from hcompile.quantize.values import Values
from hcompile.settings import Settings


class Lowering:
    """`run` once. After that, `values.roundings` holds how hidden values were rounded, in the float graph's terms."""

    def __init__(self, source: FloatGraph, plan: InputPlan, matrices: Matrices, settings: Settings) -> None:
        self.source, self.plan, self.matrices, self.settings = source, plan, matrices, settings
        # The published circuit has three layers: pool, subtract, gate.
        self.shallow = bool(settings.decisions) and not any(isinstance(op, Normalize) for op in source.ops)
        self.graph = Builder(settings.accumulator_bits)
        self.values = Values(self.graph, source, plan, matrices.calibration, settings.activation_bits)

    def run(self) -> ir.Graph:
        for value, op in enumerate(self.source.ops[1:], start=1):
            self.graph.label = self.source.labels[value]
            # A norm is lowered with the matrix that reads it, where one does.
            for source in () if isinstance(op, ir.Dense) else op.inputs:
                self.lower_norm(source)
            if not isinstance(op, Normalize):
                self.values[value] = self.lower(op, value)
        bands = []
        for band in self.source.bands:
            results, outputs = [], []
            for value in band.outputs:
                self.graph.label = self.source.labels[value]
                self.lower_norm(value)
                results.append(self.values.settled(self.values[value], ir.OUTPUT_LIMIT // 2))
                outputs.append(fixed.to_output(self.graph, results[-1]))
            if self.settings.decisions:
                self.graph.label += "/decision"
                outputs = gated_outputs(self.graph, results[0], outputs, self.settings)
            bands.append(ir.Band(band.reduction, tuple(outputs)))
        return self.graph.finish(bands)

    def lower(self, op: ir.Op, value: ir.Value) -> Fixed:
        graph, values, first = self.graph, self.values, op.inputs[0]
        match op:
            case ir.Dense():
                norm = self.source.ops[first]
                result = self.normalized(norm, value) if isinstance(norm, Normalize) else self.dense(first, value)
                return result.times(1, op.bias)
            case ir.Resample() if self.shallow and value in self.plan.tied:
                op = from_the_input(self.source, op)
                return arithmetic.resample(graph, op, values[op.inputs[0]], keep_scale=True)
            case ir.Resample() if value in self.plan.tied:
                return arithmetic.resample(graph, op, values[first], keep_scale=True)
            case ir.Resample():
                x = values.operand(first)
                return arithmetic.resample(graph, op, x if op.is_copy else values.refined(x), keep_scale=False)
            case ir.Sum() if value in self.plan.tied:
                return arithmetic.difference(graph, values[first], values[op.inputs[1]], self.shallow)
            case ir.Sum() if len(op.inputs) == 1:
                return values[first].times(op.gains[0], op.bias)
            case ir.Sum():
                operands = [fixed.spread(graph, x, len(op.bias)) for x in values.operands(op.inputs)]
                if exact := arithmetic.integer_sum(graph, operands, op.gains):
                    return exact.times(1, op.bias)
                scaled = [values.settled(x).times(gain) for gain, x in zip(op.gains, operands, strict=True)]
                return values.narrowed(value, [scaled[0].times(1, op.bias), *scaled[1:]])
            case ir.Product():
                a, b = (values.settled(x) for x in values.operands(op.inputs))
                return arithmetic.product(graph, a, b)
            case Maximum():
                return arithmetic.maximum(graph, values.comparable(op.inputs))
            case ir.Select():
                x, channels = values[first], op.channels
                return Fixed(graph.select(x.value, channels), x.scale[channels], x.offset[channels], x.by_image)
            case ir.Concat():
                parts = values.balanced(op.inputs)
                scale = np.concatenate([x.scale for x in parts])
                return Fixed(graph.concat([x.value for x in parts]), scale, np.zeros_like(scale), parts[0].by_image)
            case Quantize():
                before = self.source.ops[first]
                clips_itself = op.low == 0 and isinstance(before, Activation) and is_relu(before.function)
                x = values.settled(values[before.inputs[0] if clips_itself else first])
                return fixed.rescale(graph, [x], np.full_like(x.scale, op.step), op.low, op.high)
            case Activation() if is_relu(op.function):
                return values.narrowed(value, [values[first]], rectified=True)
            case Activation():
                x = values.settled(values.operand(first, 1, by_image=False))
                return activate(graph, values.refined(x), op.function, fineness(self.source, value, *self.probed))
        raise TypeError(f"there is no lowering for {type(op).__name__}")

    @cached_property
    def probed(self) -> tuple[np.ndarray, Outputs]:
        probe = probe_images(self.source, self.matrices.calibration)[:1]
        return probe, self.source(probe)

    def reading(self, x: Fixed, may_centre: bool = False) -> Reading:
        # Targets split an input that is scaled for each image into two bytes.
        return Reading(x.scale, self.graph.ranges[x.value].span < 256 or x.by_image, may_centre)

    def dense(self, source: ir.Value, value: ir.Value) -> Fixed:
        x = self.values.operand(source, self.matrices.required_steps(value))
        gains = np.ones_like(x.scale)
        if source not in self.plan.tied and not (self.settings.activation_bits or self.settings.accumulator_bits):
            room = self.graph.value_limit / 4 / (self.graph.ranges[x.value].magnitudes + 1)
            gains = self.matrices.levelling(value, x.scale, room)
            x = replace(x, value=self.graph.sum([(gains, x.value)]), scale=x.scale / gains)
        rounded = self.matrices.rounded(value, self.reading(x)._replace(gains=gains))
        sums, dropped = fixed.matrix_product(self.graph, x.value, rounded.integers)
        bias = rounded.bias - self.drift(source) * rounded.integers.sum(axis=1) * rounded.scale
        return Fixed(sums, rounded.scale * 2**dropped, bias, x.by_image)

    def drift(self, source: ir.Value) -> float:
        """It is worth correcting only where steps are coarse."""
        coarse = source in self.plan.tied and self.plan.bits <= 8 and not self.values[source].by_image
        return arithmetic.drift(self.graph, self.values[source].value) if coarse else 0

    def lower_norm(self, value: ir.Value) -> None:
        if isinstance(norm := self.source.ops[value], Normalize) and value not in self.values:
            self.values[value] = self.normalized(norm, None)

    def normalized(self, norm: Normalize, dense: ir.Value | None) -> Fixed:
        """The norm, and then the matrix of `dense` if there is one."""
        source, plan = norm.inputs[0], self.plan
        self.lower_norm(source)
        if dense and norm.centred and source in plan.tied and plan.unit:
            x, calibration = self.values.operand(source), self.matrices.calibration
            assert calibration is not None
            roomy = plan.bits > 8 or 2 * calibration.peak_energy[source] / plan.unit**2 > ir.FLOAT32_LIMIT
            rounded = self.matrices.rounded(dense, self.reading(x, may_centre=True))
            ceiling = ir.SUM_LIMIT // 2 if roomy else ir.FLOAT32_LIMIT
            return normalized_narrow(self.graph, x, plan.unit, norm.eps, rounded, ceiling)
        x = self.values.refined(self.values.operand(source, 1))
        matrix = self.matrices.rounded(dense, Reading(np.ones_like(x.scale), bytes=False)) if dense else None
        return normalized_wide(self.graph, x, norm.eps, matrix, self.values.exponent, norm.centred)
