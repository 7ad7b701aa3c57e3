"""Chooses the nodes for each value of a threshold graph."""

import copy
import math
from dataclasses import replace
from typing import cast

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.host import InputFormat
from hcompile.compiler.ir.ranges import Range, exact_type
from hcompile.compiler.passes.patterns import Matcher, squared_operand
from hcompile.targets.onnx_builder import ints
from hcompile.targets.onnx_int8 import (
    arithmetic,
    attention,
    bytewise,
    channels,
    convolution,
    inputs,
    layers,
    rounding,
    runs,
    spatial,
)
from hcompile.targets.onnx_int8.encoding import Encoded, Wanted, as_bytes, real, with_offset, with_step
from hcompile.targets.onnx_int8.nodes import F32, U8, Nodes
from hcompile.targets.onnx_int8.staircase import Tables, look_up
from hcompile.targets.onnx_interface import Interface


class Rules:
    """Where one rule does the work of several ops, the nodes of the earlier ones go unused."""

    def __init__(self, graph: ir.Graph, interface: Interface, scopes: list[str]) -> None:
        self.graph, self.matcher, self.interface, self.scopes = graph, Matcher(graph), interface, scopes
        self.ranges, self.readers, self.nodes = self.matcher.ranges, self.matcher.readers, Nodes(interface.names)
        self.tables, self.scores = Tables(self.matcher), attention.scores(self.matcher)
        self.tensors: dict[ir.Value, Encoded] = {}
        self.whole, self.queries = self, range(0)  # these differ in a copy that works on some of attention's queries

    def tensor(self, value: ir.Value) -> Encoded:
        if value not in self.tensors:
            scope, self.nodes.scope = self.nodes.scope, self.scopes[value]
            self.tensors[value], self.nodes.scope = self.encode(value), scope
        return self.tensors[value]

    def encode(self, value: ir.Value) -> Encoded:
        if self.queries and value not in self.scores:
            return attention.some(self.nodes, self.whole.tensor(value), self.queries, self.ranges[value])
        wanted = self.wanted(value)
        return self.table(value) or self.fused(value, wanted) or self.layer(value) or self.emit(value, wanted)

    def wanted(self, value: ir.Value) -> Wanted:
        first, *others = self.readers[value] or [None]
        return rounding.wanted_by(first) if isinstance(first, ir.Requantize) and not others else Wanted()

    def emit(self, value: ir.Value, wanted: Wanted) -> Encoded:
        op, result = self.graph.ops[value], self.ranges[value]
        nodes, given = self.nodes, [self.tensor(x) for x in op.inputs]
        match op:
            case ir.Input():
                if self.interface.specs[op.name].dtype == "uint8" and self.graph.format_of(value).keeps_bytes():
                    return Encoded.of(self.interface.read(nodes, op.name, False, "uint8"), U8, result)
                return inputs.quantize(nodes, *self.input(value), result)
            case ir.Exponent():
                return Encoded.of(inputs.exponent(nodes, *self.input(value - 1)), F32, result)
            case ir.Constant():
                dtype = exact_type(result.magnitude)
                return Encoded.of(self.interface.for_each_image(nodes, op.values.astype(dtype)), dtype, result)
            case ir.Conv():
                return convolution.convolve(nodes, op, given[0], result, wanted)
            case ir.MaxPool():
                return convolution.max_pool(nodes, op, given[0], result)
            case ir.ReduceMax():
                return convolution.reduce_max(nodes, op, given[0], result)
            case ir.MatMul():
                return attention.matmul(nodes, op, given[0], self.whole.tensor(op.inputs[1]), result)
            case ir.Gather():
                return spatial.gather(nodes, op.index[..., None], given[0], result)
            case ir.Dense():
                return arithmetic.dense(nodes, op, given[0], result, wanted)
            case ir.Resample():
                return spatial.resample(nodes, op, given[0], result, wanted)
            case ir.Sum():
                return arithmetic.weighted_sum(nodes, op, given, result, wanted)
            case ir.Product():
                return arithmetic.product(nodes, given, result, wanted)
            case ir.Requantize():
                return rounding.requantize(nodes, op, given[0], result)
            case ir.Threshold():
                return look_up(nodes, op, given[0], result)
            case ir.Select():
                return self.select(op, given[0], result)
            case ir.Concat():
                return self.concat(given, result)
        raise TypeError(f"there is no ONNX rule for {type(op).__name__}")

    def fused(self, value: ir.Value, wanted: Wanted) -> Encoded | None:
        """Its op together with the ops that feed it, if there is a faster form for them."""
        op, result = self.graph.ops[value], self.ranges[value]
        if result.channels == 1 and (source := self.matcher.peak_of(value)) is not None:
            return arithmetic.peak(self.nodes, self.tensor(source), result)
        if pair := self.matcher.larger(value):
            dtype = exact_type(max(self.ranges[x].magnitude for x in pair))
            larger = self.nodes("Max", *(real(self.nodes, self.tensor(x), dtype) for x in pair))
            return Encoded.of(larger, dtype, result)
        if (digits := self.matcher.low_digit(value)) and digits[2] == 256:
            return rounding.low_byte(self.nodes, self.tensor(digits[0]), result)
        if (wide := self.matcher.product_by_digits(value)) and wide[0] in self.graph.inputs:
            return inputs.product(self.nodes, *self.input(wide[0]), *wide[1:], result)
        if isinstance(op, ir.MatMul) and op.over == "locations" and op.inputs[0] in self.scores:
            return self.in_pieces(op, result)
        nodes, feeders = self.nodes, [self.graph.ops[x] for x in op.inputs]
        given = [self.tensor(x) for feeder in feeders for x in feeder.inputs]
        one_source = len({x for feeder in feeders for x in feeder.inputs}) == 1
        match op, feeders:
            case ir.Requantize() as clip, [ir.Sum() as total]:
                return bytewise.clipped_sum(nodes, total, given, clip, result)
            case ir.Requantize() as shift, [ir.Resample() as taps]:
                return bytewise.rounded_average(nodes, taps, given[0], shift, result)
            case ir.Requantize() as shift, [ir.Product() as product]:
                factors = [self.graph.ops[x] for x in product.inputs]
                return rounding.rounded_product(nodes, factors, given, shift, result)
            case ir.Dense() as matrix, _ if squared_operand(self.graph.ops, matrix) is not None:
                if self.tensor(0).dtype != U8:  # tensors of floats have filled the cache already
                    return None
                return arithmetic.sum_of_squares(nodes, matrix, given[0], result, wanted)
            case ir.Product() | ir.Sum(), [_, ir.Select() as spread]:
                return runs.broadcast(nodes, op, self.tensor(op.inputs[0]), spread, given[-1], result, wanted)
            case ir.Concat(), _ if one_source and all(isinstance(x, ir.Resample) and x.is_copy for x in feeders):
                return spatial.copies(nodes, cast(list[ir.Resample], feeders), given[0], result)
        return None

    def table(self, value: ir.Value) -> Encoded | None:
        if (source := self.tables.sources.get(value)) is None:
            return None
        return self.tables.emit(self.nodes, value, self.tensor(source), self.ranges[value])

    def in_pieces(self, op: ir.MatMul, result: Range) -> Encoded | None:
        """All of attention for a few queries at a time, so that its scores never take much memory."""
        count = min(math.ceil(result.locations * self.scores[op.inputs[0]] / attention.MOST_SCORES), result.locations)
        if count == 1 or not result.grid:
            return None
        parts = []
        for queries in np.array_split(np.arange(result.locations), count):
            piece, grid = copy.copy(self), (1, len(queries))
            piece.tensors, piece.queries = {}, range(queries[0], queries[-1] + 1)
            piece.ranges = [replace(x, grid=grid) if x.grid == result.grid else x for x in self.ranges]
            left, right = piece.tensor(op.inputs[0]), self.tensor(op.inputs[1])
            parts.append(attention.matmul(self.nodes, op, left, right, replace(result, grid=grid)))
        row = self.nodes("Concat", *(x.name for x in parts), axis=2)
        return replace(parts[0], name=self.nodes("Reshape", row, ints(-1, *result.grid, result.channels)), range=result)

    def layer(self, value: ir.Value) -> Encoded | None:
        if not (chain := self.matcher.layer(value)):
            return None
        ops = [self.graph.ops[x] for x in chain]
        return layers.layer(self.nodes, ops, self.tensor(ops[0].inputs[0]), self.ranges[chain[0]], self.ranges[value])

    def input(self, value: ir.Value) -> tuple[str, InputFormat]:
        return self.interface.read(self.nodes, self.graph.inputs[value].name), self.graph.format_of(value)

    def select(self, op: ir.Select, x: Encoded, result: Range) -> Encoded:
        if x.dtype == U8 and len(op.channels) <= channels.MOST_PICKED:
            source = channels.origin(self.nodes, x)
            name = channels.alone(self.nodes, source._replace(channels=source.channels[op.channels]))
            return replace(x, name=name, range=result, offset=x.offset[op.channels])
        taken = op.channels
        parts = [each.channels for each in self.readers[op.inputs[0]] if isinstance(each, ir.Select)]
        cuts = sorted({0, x.range.channels, *(int(end) for part in parts for end in (part[0], part[-1] + 1))})
        if not op.is_slice:
            name = self.nodes("Gather", x.name, taken, axis=3)
        elif len(parts) > 1 and cuts[(place := cuts.index(taken[0])) + 1] == taken[-1] + 1:
            name = self.nodes.add("Split", x.name, np.diff(cuts), axis=3, outputs=len(cuts) - 1)[place]
        else:
            name = self.nodes("Slice", x.name, taken[:1], taken[-1:] + 1, ints(3))
        return replace(x, name=name, range=result, offset=x.offset[taken])

    def concat(self, parts: list[Encoded], result: Range) -> Encoded:
        narrow = [y for x in parts if (y := as_bytes(self.nodes, x))]
        if len(narrow) == len(parts) and any(x.dtype == U8 for x in parts):
            return channels.concat(self.nodes, narrow, result)
        if len({(x.dtype, x.step) for x in parts}) > 1:
            parts = [with_step(self.nodes, with_offset(self.nodes, x, exact_type(result.magnitude))) for x in parts]
        name = self.nodes("Concat", *(x.name for x in parts), axis=3)
        return replace(parts[0], name=name, range=result, offset=np.concatenate([x.offset for x in parts]))
