"""How each value of a network would be rounded, at a given width."""

import math
from typing import NamedTuple

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.floatgraph import Activation, FloatGraph, Softmax
from hcompile.compiler.ir.host import InputFormat
from hcompile.quantize.calibration import Calibration, arrays_of
from hcompile.quantize.lowering.softmax import LOGIT_STEP
from hcompile.quantize.network import pixels, tables
from hcompile.quantize.network.layers import Layers, clip_top, is_curve, needs_one_scale, unsigned_values
from hcompile.quantize.network.ranges import deviations, expected_span, like_other_channels, spanning, spanning_all
from hcompile.quantize.plan import InputPlan, Rounding, Span

BYTE, WIDE_BITS, NORM_INPUT_BITS, FINAL_BITS = 8, 12, 13, 16
LEAST_DERIVED_RANGE = 1 / 32  # of the median channel's


class OpRoundings(NamedTuple):
    """How one op rounds."""

    operand: Rounding | None
    result: Rounding | None


class Roundings:
    def __init__(self, graph: FloatGraph, calibration: Calibration) -> None:
        self.graph, self.calibration, self.layers = graph, calibration, Layers(graph)
        self.levels, self.unsigned = self._pixel_levels(), unsigned_values(graph)

    def of_terms(self) -> dict[ir.Value, Rounding]:
        """Bytes for the matrices that a sum or a curve takes unrounded. Other runtimes have no kernel for that."""
        ops, layers = self.graph.ops, self.layers
        return {
            value: spanning(*self._span(value, BYTE), BYTE)
            for value in layers.fused & layers.body
            if isinstance(ops[value], ir.MATRICES) and not clip_top(ops[layers.readers[value][0]])
        }

    def _span(self, value: ir.Value, bits: int) -> Span:
        least, most = expected_span(self.graph, self.calibration, value, bits)
        spare = 0 if value in self.layers.body else (most - least) / 2  # an output has bits enough for twice its range
        return (least - spare) * (value not in self.unsigned), most + spare

    def around_zero(self, value: ir.Value) -> Span:
        least, most = self._span(value, FINAL_BITS)
        return np.minimum(least, 0), np.maximum(most, 0)

    def _pixel_levels(self) -> dict[ir.Value, np.ndarray]:
        """Of the inputs that are pixels, and of what only moves or normalises them."""
        levels = {}
        for (value, first), images in zip(self.graph.inputs.items(), arrays_of(self.calibration.images), strict=True):
            negated_least, most = self.calibration.extremes[value][:, 0]
            whole = np.tile(np.arange(256.0), (first.channels, 1))
            if (found := whole if first.is_pixels else pixels.pixel_levels(images, -negated_least, most)) is not None:
                levels[value] = found
        for value, op in enumerate(self.graph.ops):
            if len(op.inputs) != 1 or (given := levels.get(op.inputs[0])) is None:
                continue
            if isinstance(op, ir.Sum) and (op.gains > 0).all():
                levels[value] = given * op.gains.T + op.bias[:, None]
            elif isinstance(op, ir.Select):
                levels[value] = given[op.channels]
        return levels

    def choice(self, value: ir.Value, bits: int) -> OpRoundings:
        op = self.graph.ops[value]
        bits = bits if value in self.layers.body else FINAL_BITS
        operand = self._operand(op, value, bits) if needs_one_scale(op) else None
        if value not in self.layers.rounded and value not in self.graph.inputs:
            return OpRoundings(operand, None)
        return OpRoundings(operand, self.result(value, operand, bits))

    def result(self, value: ir.Value, operand: Rounding | None, bits: int) -> Rounding:
        op = self.graph.ops[value]
        if value in self.levels:
            return pixels.pixel_rounding(self.levels[value])
        if isinstance(op, Softmax):  # as in a focal box, whose expectation a byte would move by a fraction of a pixel
            return spanning_all(0, 1, max(bits, WIDE_BITS), self.graph.shapes[value].channels)
        if isinstance(op, Activation) and operand and operand.bits <= BYTE:
            return tables.table_output(op.function, operand)
        if top := clip_top(op):
            # A channel that calibration never saw fire may do so yet.
            most = np.maximum(self._span(op.inputs[0], bits)[1], deviations(self.calibration, op.inputs[0]))
            return spanning(np.zeros_like(most), np.minimum(most, top), bits)
        if isinstance(op, Activation):
            return spanning(*tables.reach(op.function, *self._span(op.inputs[0], bits)), bits, LEAST_DERIVED_RANGE)
        least, most = self._span(value, bits)
        if isinstance(op, ir.Product | ir.Resample):  # steps far below those of its operands would only overflow
            maps = [x for x in (*op.inputs, value) if not self._is_global(x)]
            if 0 < len(maps) <= len(op.inputs):  # a global mean, or maps times a gate
                least, most = like_other_channels((least, most), self._span(maps[0], bits))
            return spanning(least, most, bits, LEAST_DERIVED_RANGE)
        return spanning(least, most, bits)

    def _is_global(self, value: ir.Value) -> bool:
        """Whether it is one location, or copies of one."""
        op = self.graph.ops[value]
        return self.graph.shapes[value].grid == (1, 1) or (
            isinstance(op, ir.Resample) and self._is_global(op.inputs[0])
        )

    def _operand(self, op: ir.Op, value: ir.Value, bits: int) -> Rounding:
        channels, is_short = self.graph.shapes[value].channels, bits <= BYTE and is_curve(op)
        spans = self._span(op.inputs[0], bits if is_short else NORM_INPUT_BITS)
        least, most = float(spans[0].min()), float(spans[1].max())
        if isinstance(op, Activation):
            if not is_short and tables.is_gated(op.function):
                return spanning(*spans, tables.GATED_BITS)
            return tables.table_input(op.function, least, most, bits if is_short else tables.TABLE_BITS, channels)
        if isinstance(op, Softmax):
            needed = math.ceil(math.log2((max(most, 0) - min(least, 0)) / LOGIT_STEP + 2))
            low = np.full(channels, math.floor(min(least, 0) / LOGIT_STEP))
            if needed <= FINAL_BITS:
                return Rounding(needed, np.full(channels, LOGIT_STEP), low, low + 2**needed - 1)
        return spanning_all(least, most, FINAL_BITS if isinstance(op, Softmax) else NORM_INPUT_BITS, channels)

    def input(self, value: ir.Value, rounding: Rounding | None) -> InputPlan:
        assert rounding
        if value in self.levels:
            rounding = pixels.pixel_rounding(self.levels[value], pixels.bits_against_ties(self.levels[value]))
        low, high = np.minimum(rounding.low, 0), np.maximum(rounding.high, 0)
        floor = np.minimum(self.calibration.least[value], low * rounding.scale)
        ceiling = np.maximum(self.calibration.most[value], high * rounding.scale)
        scale, floor, ceiling = (each.astype(np.float32) for each in (rounding.scale, floor, ceiling))
        return InputPlan(InputFormat(scale, low, high, floor, ceiling, 0), rounding.bits, frozenset())
