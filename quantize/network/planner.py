"""Makes a network's plan: first every rounding, then the weights to suit them."""

import math
from typing import NamedTuple

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.floatgraph import Activation, FloatGraph, Softmax
from hcompile.compiler.ir.host import InputFormat
from hcompile.quantize.calibration import Calibration, arrays_of
from hcompile.quantize.lowering.softmax import LOGIT_STEP
from hcompile.quantize.network import pixels, tables
from hcompile.quantize.network.layers import MATRICES, Layers, clip_top, is_curve, needs_one_scale, only_moves
from hcompile.quantize.network.ranges import deviations, expected_span, spanning, spanning_all
from hcompile.quantize.network.sensitivity import sensitivities
from hcompile.quantize.plan import InputPlan, Plan, Rounding, Span
from hcompile.settings import Settings

BYTE, WIDE_BITS, FINAL_BITS = 8, 12, 16
NORM_INPUT_BITS, NORM_BITS = 14, 11
WORTH = 8  # a value is widened if that takes this many times as much off the squared error as it adds to the work
AIMED_ERROR = 0.1  # of the outputs' spread. Above it, values are widened whatever that costs
LEAST_SHARE = 0.02  # of the squared error; widening is not worth less, since each exception slows some target
LEAST_DERIVED_RANGE = 1 / 16  # of the median channel's
ELEMENT_WORK = 16  # in multiply-adds: storing a value, or one more step of its epilogue


class Choice(NamedTuple):
    """How one op rounds."""

    operand: Rounding | None
    result: Rounding | None


class NetworkPlanner:
    def __init__(self, graph: FloatGraph, calibration: Calibration, settings: Settings) -> None:
        self.graph, self.calibration, self.settings, self.layers = graph, calibration, settings, Layers(graph)
        self.levels = self._pixel_levels()

    def plan(self) -> Plan:
        """Without its weights."""
        graph, chosen = self.graph, self.settings.activation_bits
        choices = {value: self._choice(value, chosen or BYTE) for value in range(len(graph.ops))}
        if not chosen:
            choices |= self._widened(choices)
        first, *others = (self._input(value, choices[value].result) for value in graph.inputs)
        return Plan(
            input=first,
            more_inputs=dict(zip(list(graph.inputs)[1:], others, strict=True)),
            weights={},
            calibrated=True,
            hidden_bits=FINAL_BITS,
            spans={value: self._around_zero(value) for value in range(len(graph.ops))},
            step_heights={},
            norm_bits=NORM_BITS if (self.settings.accumulator_bits or ir.NARROW_BITS) >= ir.NARROW_BITS else BYTE,
            accumulator_bits=self.settings.accumulator_bits,
            roundings={value: each.result for value, each in choices.items() if each.result},
            operand_roundings={value: each.operand for value, each in choices.items() if each.operand},
        )

    def term_roundings(self) -> dict[ir.Value, Rounding]:
        """Bytes for the matrices that a sum or a curve takes unrounded. Other runtimes have no kernel for that."""
        ops, layers = self.graph.ops, self.layers
        return {
            value: spanning(*self._span(value, BYTE), BYTE)
            for value in layers.fused & layers.body
            if isinstance(ops[value], MATRICES)
            and not clip_top(ops[layers.readers[value][0]])
            and (self.settings.activation_bits or BYTE) <= BYTE
        }

    def _span(self, value: ir.Value, bits: int) -> Span:
        return expected_span(self.graph, self.calibration, value, bits)

    def _around_zero(self, value: ir.Value) -> Span:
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

    def _choice(self, value: ir.Value, bits: int) -> Choice:
        op = self.graph.ops[value]
        bits = bits if value in self.layers.body else FINAL_BITS
        operand = self._operand(op, value, bits) if needs_one_scale(op) else None
        if value not in self.layers.rounded and value not in self.graph.inputs:
            return Choice(operand, None)
        return Choice(operand, self._result(value, operand, bits))

    def _result(self, value: ir.Value, operand: Rounding | None, bits: int) -> Rounding:
        op = self.graph.ops[value]
        if value in self.levels:
            return pixels.pixel_rounding(self.levels[value])
        if isinstance(op, Activation) and operand and operand.bits <= BYTE:
            return tables.table_output(op.function, operand)
        if top := clip_top(op):
            # A channel that calibration never saw fire may do so yet.
            most = np.maximum(self._span(op.inputs[0], bits)[1], deviations(self.calibration, op.inputs[0]))
            return spanning(np.zeros_like(most), np.minimum(most, top), bits)
        least, most = self._span(value, bits)
        if isinstance(op, Activation) and operand:  # its channels go no further than the function does
            lowest, highest = tables.reach(op.function, operand)
            least, most = np.maximum(least, lowest), np.minimum(np.maximum(most, most.max() / 128), highest)
        if isinstance(op, ir.Product | ir.Resample):  # steps far below those of its operands would only overflow
            return spanning(least, most, bits, LEAST_DERIVED_RANGE)
        return spanning(least, most, bits)

    def _operand(self, op: ir.Op, value: ir.Value, bits: int) -> Rounding:
        channels, is_short = self.graph.shapes[value].channels, bits <= BYTE and is_curve(op)
        least, most = self._span(op.inputs[0], bits if is_short else NORM_INPUT_BITS)
        least, most = float(least.min()), float(most.max())
        if isinstance(op, Activation):
            lines = not is_short and value in self.layers.body and tables.line_input(op.function, least, most, channels)
            return lines or tables.table_input(
                op.function, least, most, bits if is_short else tables.TABLE_BITS, channels
            )
        if isinstance(op, Softmax):
            needed = math.ceil(math.log2((max(most, 0) - min(least, 0)) / LOGIT_STEP + 2))
            low = np.full(channels, math.floor(min(least, 0) / LOGIT_STEP))
            if needed <= FINAL_BITS:
                return Rounding(needed, np.full(channels, LOGIT_STEP), low, low + 2**needed - 1)
        return spanning_all(least, most, FINAL_BITS if isinstance(op, Softmax) else NORM_INPUT_BITS, channels)

    def _widened(self, choices: dict[ir.Value, Choice]) -> dict[ir.Value, Choice]:
        """The few values that are worth more than a byte, best first."""
        weights = sensitivities(self.graph, self.calibration)
        errors = {value: self._squared_error(value, each, weights) for value, each in choices.items()}
        wider = {value: self._wider(value) for value in errors if errors[value] and value in self.layers.body}
        options = [
            (errors[value] - self._squared_error(value, each, weights), self._added_work(value, each), value, each)
            for value, own in wider.items()
            for each in own
        ]
        total, work = sum(errors.values()), sum(map(self._work, range(len(self.graph.ops))))
        chosen: dict[ir.Value, Choice] = {}
        self.debug = total, work, options
        for _, added, value, choice in sorted(options, key=lambda each: -each[0] / each[1]):
            saved = errors[value] - (left := self._squared_error(value, choice, weights))
            is_needed = total > AIMED_ERROR**2 and saved > LEAST_SHARE**2 * total
            if is_needed or saved / total > max(WORTH * added / work, LEAST_SHARE):
                chosen[value], errors[value], total = choice, left, total - saved
        return chosen

    def _wider(self, value: ir.Value) -> list[Choice]:
        """A curve may keep a byte for its result, with a scale for each channel."""
        wide = self._choice(value, WIDE_BITS)
        if is_curve(self.graph.ops[value]) and wide.operand:
            return [Choice(wide.operand, self._result(value, wide.operand, BYTE)), wide]
        return [wide]

    def _squared_error(self, value: ir.Value, choice: Choice, weights: list[np.ndarray]) -> float:
        op, error = self.graph.ops[value], 0.0
        if choice.operand:
            error += weights[op.inputs[0]] @ choice.operand.scale**2 / 12
        if choice.result and value not in self.levels:  # a ReLU's zeros are exact, and so are pixels
            error += weights[op.inputs[0] if clip_top(op) else value] @ choice.result.scale**2 / 12
        return error

    def _work(self, value: ir.Value) -> float:
        op, (grid, channels) = self.graph.ops[value], self.graph.shapes[value]
        products = op.weight.shape[1] * (1 + 3 * (getattr(op, "groups", 1) > 1)) if isinstance(op, MATRICES) else 0
        return math.prod(grid) * channels * (products + ELEMENT_WORK * (not only_moves(op)))

    def _added_work(self, value: ir.Value, choice: Choice) -> float:
        """What reads more than a byte takes about twice as long."""
        grid, channels = self.graph.shapes[value]
        own = 2 * ELEMENT_WORK * math.prod(grid) * channels
        if not choice.result or choice.result.bits <= BYTE:
            return own
        return own + sum(self._work(x) for each in self.layers.holders(value) for x in self.layers.readers[each])

    def _input(self, value: ir.Value, rounding: Rounding | None) -> InputPlan:
        assert rounding
        if value in self.levels:
            rounding = pixels.pixel_rounding(self.levels[value], pixels.bits_against_ties(self.levels[value]))
        low, high = np.minimum(rounding.low, 0), np.maximum(rounding.high, 0)
        floor = np.minimum(self.calibration.least[value], low * rounding.scale)
        ceiling = np.maximum(self.calibration.most[value], high * rounding.scale)
        scale, floor, ceiling = (each.astype(np.float32) for each in (rounding.scale, floor, ceiling))
        return InputPlan(InputFormat(scale, low, high, floor, ceiling, 0), rounding.bits, frozenset())
