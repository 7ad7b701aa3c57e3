"""Lowers a network, whose plan fixes every rounding. What lies between those is lowered as in a head."""

from dataclasses import replace

from hcompile.compiler import ir
from hcompile.compiler.ir import fixed_point
from hcompile.compiler.ir.fixed_point import Fixed
from hcompile.compiler.ir.floatgraph import Activation, FloatGraph, GroupNormalize, Normalize, Softmax
from hcompile.quantize.lowering import Lowering, arithmetic
from hcompile.quantize.lowering.groupnorm import normalized
from hcompile.quantize.lowering.softmax import softmax
from hcompile.quantize.network import epilogue, tables
from hcompile.quantize.network.layers import Layers, clip_top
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
        if isinstance(op, ir.Sum):
            first, *others = (
                fixed_point.spread(self.graph, x, len(op.bias)).times(gain)
                for gain, source in zip(op.gains, op.inputs, strict=True)
                for x in self.terms_of(source)
            )
            return [first.times(1, op.bias), *others]
        if clip_top(op):
            return self.terms_of(op.inputs[0])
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
            case Activation() if given.bits == tables.GATED_BITS:
                return tables.gated(graph, epilogue.rounded(graph, terms, given), op.function)
            case Activation():
                x = epilogue.from_lowest(graph, terms, given)
                return tables.short_table(graph, x, op.function, given, self.plan.roundings[value])
            case Softmax():  # no offset changes it
                return softmax(
                    graph, Fixed.plain(epilogue.from_lowest(graph, terms, given).value, given.scale), op.groups
                )
        assert isinstance(op, Normalize | GroupNormalize)
        return normalized(graph, epilogue.rounded(graph, terms, given), op)

    def matrix(self, value: ir.Value) -> Fixed:
        op, weights = self.source.ops[value], self.plan.weights[value]
        x = self.values.operand(op.inputs[0])
        read, conv = x.value, replace(op, weight=weights.integers) if isinstance(op, ir.Conv) else None
        if weights.channels is not None:
            read = self.graph.concat([read, self.graph.select(read, weights.channels[len(x.scale) :])])
        sums, dropped = fixed_point.matrix_product(self.graph, read, weights.integers, conv)
        return Fixed(sums, weights.scale * 2**dropped, weights.bias)
