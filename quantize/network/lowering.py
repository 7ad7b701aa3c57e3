"""Lowers a network, whose plan fixes every rounding. What lies between those is lowered as in a head."""

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir import fixed_point
from hcompile.compiler.ir.fixed_point import Fixed
from hcompile.compiler.ir.floatgraph import Activation, FloatGraph, GroupNormalize, Normalize, Softmax
from hcompile.quantize.lowering import Lowering, MatrixOperand, arithmetic, layernorm
from hcompile.quantize.lowering.groupnorm import group_normalized
from hcompile.quantize.lowering.softmax import softmax
from hcompile.quantize.network import epilogue, tables
from hcompile.quantize.network.layers import Layers
from hcompile.quantize.plan import Plan

MEAN_BITS = 7  # below its input's steps, that an average keeps until it is rounded


class NetworkLowering(Lowering):
    def __init__(self, source: FloatGraph, plan: Plan) -> None:
        super().__init__(source, plan)
        self.layers = Layers(source)
        self.unrounded: dict[ir.Value, list[Fixed]] = {}  # each fused value, as terms to be added
        for value in source.inputs.keys() & plan.roundings.keys():
            self.values[value] = epilogue.rounded(self.graph, [self.values[value]], plan.roundings[value])

    def add(self, value: ir.Value) -> None:
        if value in self.values:
            return
        op, self.graph.label = self.source.ops[value], self.source.labels[value]
        if value in self.layers.fused:
            self.unrounded[value] = self.terms(op, value)
        elif rounding := self.plan.roundings.get(value):
            self.values[value] = epilogue.rounded(self.graph, self.terms(op, value), rounding)
        else:
            self.values[value] = self.lower(op, value)

    def terms(self, op: ir.Op, value: ir.Value) -> list[Fixed]:
        given = self.plan.operand_roundings.get(value)
        if isinstance(op, ir.Sum):
            first, *others = (
                fixed_point.spread(self.graph, x, len(op.bias)).times(gain)
                for gain, source in zip(op.gains, op.inputs, strict=True)
                for x in self.terms_of(source)
            )
            return [first.times(1, op.bias), *others]
        if isinstance(op, Activation) and not given:  # a clip
            return self.terms_of(op.inputs[0])
        if isinstance(op, Activation) and given and given.bits == tables.LINE_BITS:
            x = epilogue.rounded(self.graph, self.terms_of(op.inputs[0]), given)
            return tables.lines_and_bump(self.graph, x, op.function, given)
        return [self.lower(op, value)]

    def terms_of(self, value: ir.Value) -> list[Fixed]:
        return self.unrounded.get(value) or [self.values[value]]

    def lower(self, op: ir.Op, value: ir.Value) -> Fixed:
        graph = self.graph
        if isinstance(op, ir.Resample) and not op.is_copy:
            return arithmetic.resample(graph, op, self.values.operand(op.inputs[0]), False, MEAN_BITS)
        if not (given := self.plan.operand_roundings.get(value)):
            return super().lower(op, value)
        terms = self.terms_of(op.inputs[0])
        match op:
            case Activation() if given.bits == tables.TABLE_BITS:
                return tables.long_table(graph, epilogue.from_lowest(graph, terms, given), op.function, given)
            case Activation():
                x = epilogue.from_lowest(graph, terms, given)
                return tables.short_table(graph, x, op.function, given, self.plan.roundings[value])
            case Softmax():  # no offset changes it
                return softmax(
                    graph, Fixed.plain(epilogue.from_lowest(graph, terms, given).value, given.scale), op.groups
                )
            case GroupNormalize():
                return group_normalized(graph, epilogue.rounded(graph, terms, given), op)
        assert isinstance(op, Normalize)
        x = epilogue.rounded(graph, terms, given)
        operand = layernorm.scaled_operand(graph, x, x.scale[0], op.eps, self.plan.norm_bits, None, op.centred)
        return layernorm.normalized(graph, operand, op.centred, None)

    def fused_norm(self, value: ir.Value) -> None:
        """A norm's result is rounded like any other, so that each channel has its own scale."""

    def matrix_operand(self, value: ir.Value, scales: np.ndarray | None) -> tuple[Fixed, MatrixOperand]:
        """A matrix's scales are whole multiples of what a gain of 1 stands for, so its gains need no rounding."""
        x, operand = super().matrix_operand(value, scales)
        op, (end, gain) = self.source.ops[value], self.layers.end(value)
        assert isinstance(op, ir.Dense | ir.Conv)
        rounding, unit = self.plan.operand_roundings.get(end) or self.plan.roundings.get(end), None
        if rounding and len(rounding.scale) == len(op.bias):
            wider = max(self.graph.ranges[x.value].span.bit_length() - 8, 0)
            shift = min(epilogue.usual_shift(rounding.bits) + wider, epilogue.MOST_SHIFT)
            unit = rounding.scale / np.where(gain, np.abs(gain), 1) / 2**shift
        return x, MatrixOperand(operand.scale, is_bytes=False, unit=unit)
