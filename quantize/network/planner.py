"""Makes a network's plan: first every rounding, then the weights to suit them.

Values and weights are bytes. An exception is made where it takes much more off the error than it adds to the work.
"""

import math

import numpy as np
import torch

from hcompile.compiler import ir
from hcompile.compiler.ir.fixed_point import by_weight
from hcompile.compiler.ir.floatgraph import FloatGraph
from hcompile.quantize.calibration import Calibration
from hcompile.quantize.network.layers import MATRICES, clip_top, is_curve, only_moves
from hcompile.quantize.network.lowering import NetworkLowering
from hcompile.quantize.network.matrices import Target, copied, rounded_matrix, with_copies, with_input_error
from hcompile.quantize.network.roundings import BYTE, FINAL_BITS, WIDE_BITS, Choice, Roundings
from hcompile.quantize.network.sensitivity import error_shares, sensitivities
from hcompile.quantize.plan import InputPlan, Plan, Rounding, Weights
from hcompile.settings import Settings
from hcompile.terminal import counted

WORTH = 8  # an exception has to take this many times as much off the squared error as it adds to the work
LEAST_SHARE = 0.04  # and this much of the squared error, since each exception slows some target
AIMED_ERROR = 0.12  # of the outputs' spread. Above it, values are widened whatever that costs
MEASUREMENTS = 3
ELEMENT_WORK = 16  # in multiply-adds: storing a value, or one more step of its epilogue
GROUPED_WORK = 4  # of one product in a grouped convolution
CORRECTED_SHARE = 0.5  # of the nearest weights' squared error: about what GPTQ leaves


class NetworkPlanner:
    def __init__(
        self, graph: FloatGraph, calibration: Calibration, settings: Settings, head: InputPlan | None = None
    ) -> None:
        """A `head` keeps its own input, and the limit on pairs of weights that its fastest kernels need."""
        self.graph, self.calibration, self.settings, self.head = graph, calibration, settings, head
        self.roundings = roundings = Roundings(graph, calibration)
        self.layers, self.sensitivities = roundings.layers, sensitivities(graph, calibration)
        self.work = sum(map(self._work, range(len(graph.ops))))
        self.choices = {
            value: roundings.choice(value, settings.activation_bits or BYTE) for value in range(len(graph.ops))
        }
        if head:
            form = head.format
            self.choices[0] = Choice(None, Rounding(head.bits, form.scale.astype(float), form.low, form.high))
        self.error = sum(self._squared_error(*each) for each in self.choices.items()) or 1e-30
        if not settings.activation_bits:
            self._widen()

    def lowered(self, progress: bool) -> tuple[NetworkLowering, dict[ir.Value, np.ndarray]]:
        """With the whole plan, and the scales of each matrix's input. Those follow from lowering the layers before."""
        weights: dict[ir.Value, Weights] = {}
        lowering, scales, deep = NetworkLowering(self.graph, self._plan(weights)), {}, set()
        for value in counted("round", range(len(self.graph.ops)), progress, "layer"):
            op = self.graph.ops[value]
            if isinstance(op, MATRICES):
                scales[value] = lowering.values.operand(op.inputs[0]).scale
                weights[value] = self._weights(value, op, scales[value], op.inputs[0] not in deep)
            if value in weights or not deep.isdisjoint(op.inputs):
                deep.add(value)
            lowering.add(value)
        return lowering, scales

    def term_roundings(self) -> dict[ir.Value, Rounding]:
        return self.roundings.of_terms() if (self.settings.activation_bits or BYTE) <= BYTE else {}

    def _plan(self, weights: dict[ir.Value, Weights]) -> Plan:
        inputs = {value: self.roundings.input(value, self.choices[value].result) for value in self.graph.inputs}
        return Plan(
            input=self.head or inputs[0],
            more_inputs={value: each for value, each in inputs.items() if value},
            weights=weights,
            calibrated=True,
            hidden_bits=FINAL_BITS,
            spans={value: self.roundings.around_zero(value) for value in self.choices},
            step_heights={},
            norm_bits=FINAL_BITS,
            accumulator_bits=self.settings.accumulator_bits,
            roundings={value: each.result for value, each in self.choices.items() if each.result},
            operand_roundings={value: each.operand for value, each in self.choices.items() if each.operand},
        )

    def _weights(self, value: ir.Value, op: ir.Dense | ir.Conv, scale: np.ndarray, reads_input: bool) -> Weights:
        weight, samples = op.weight * by_weight(op, scale), self.calibration.operand(value, op, scale)
        channels = None if reads_input else self._copies(value, weight, samples)
        if channels is not None:
            taps = weight.shape[1] // len(scale)
            weight = copied(weight / np.tile(np.bincount(channels), taps), channels, taps)
            samples = torch.from_numpy(copied(samples.numpy(), channels, taps))
        end, gain = self.layers.end(value)
        rounding, target = self.choices[end].operand or self.choices[end].result, None
        if rounding and len(rounding.scale) == len(weight):
            target = Target(rounding.scale / np.where(gain, np.abs(gain), 1), rounding.bits)
        weights = rounded_matrix(op, weight, samples, target, self.settings, bool(self.head))._replace(
            channels=channels
        )
        return with_input_error(weights, samples) if reads_input else weights

    def _copies(self, value: ir.Value, weight: np.ndarray, samples: torch.Tensor) -> np.ndarray | None:
        """The channels to read, if some are worth reading more than once."""
        if samples.shape[1] > 1 or self.settings.weight_bits < BYTE:
            return None
        grid, channels = self.graph.shapes[self.graph.ops[value].inputs[0]]
        sizes = np.abs(weight).reshape(len(weight), -1, channels).max(axis=1)
        harms = self.sensitivities[value] * (float(samples.var(0, correction=0).sum()) * CORRECTED_SHARE / 12 / 127**2)
        share, best, most = harms @ sizes.max(axis=1) ** 2 / self.error, None, 0.0
        for read, left in with_copies(sizes, harms) if share > LEAST_SHARE else ():
            added = self._work(value) * (len(read) / channels - 1) + ELEMENT_WORK * math.prod(grid) * channels
            if left < 0.5 and (gain := share * (1 - left) - max(WORTH * added / self.work, LEAST_SHARE)) > most:
                best, most = read, gain
        return best

    def _widen(self) -> None:
        """The estimate misses some errors, such as those at a ReLU's bend, so a measurement corrects its aim."""
        exact, aim = self.graph(self.calibration.images), AIMED_ERROR**2
        for _ in range(MEASUREMENTS):
            self._widen_to(aim)
            operands = {self.graph.ops[x].inputs[0]: each.operand for x, each in self.choices.items() if each.operand}
            results = {
                x: each.result for x, each in self.choices.items() if each.result and x not in self.roundings.levels
            }
            measured = np.mean(
                np.square(error_shares(self.graph, exact, self.graph(self.calibration.images, operands | results)))
            )
            if not measured > AIMED_ERROR**2:
                return
            aim = self.error * max(AIMED_ERROR**2 / measured, 0.5)
        self._widen_to(aim)

    def _widen_to(self, aim: float) -> None:
        """The values that are worth more than a byte, best first, and then any more that this squared error needs."""
        values = [x for x in sorted(self.layers.body) if x or not self.head]
        options = {
            (value, index): (choice, self._squared_error(value, choice), self._added_work(value, choice))
            for value in values
            if self._squared_error(value, self.choices[value])
            for index, choice in enumerate(self._wider(value))
        }
        errors = {value: self._squared_error(value, self.choices[value]) for value, _ in options}
        while options:
            value, index = max(options, key=lambda key: (errors[key[0]] - options[key][1]) / options[key][2])
            choice, left, added = options.pop((value, index))
            share = (errors[value] - left) / self.error
            if share > (LEAST_SHARE**2 if self.error > aim else max(WORTH * added / self.work, LEAST_SHARE)):
                self.choices[value], errors[value], self.error = choice, left, self.error * (1 - share)

    def _wider(self, value: ir.Value) -> list[Choice]:
        """A curve may keep a byte for its result, with a scale for each channel."""
        wide = self.roundings.choice(value, WIDE_BITS)
        if is_curve(self.graph.ops[value]):
            return [Choice(wide.operand, self.roundings.result(value, wide.operand, BYTE)), wide]
        return [wide]

    def _squared_error(self, value: ir.Value, choice: Choice) -> float:
        op, error = self.graph.ops[value], 0.0
        if choice.operand:
            error += self.sensitivities[op.inputs[0]] @ choice.operand.scale**2 / 12
        if choice.result and value not in self.roundings.levels:  # pixels are exact, and so are a ReLU's zeros
            error += self.sensitivities[op.inputs[0] if clip_top(op) else value] @ choice.result.scale**2 / 12
        return error

    def _work(self, value: ir.Value) -> float:
        op, (grid, channels), products = self.graph.ops[value], self.graph.shapes[value], 0
        if isinstance(op, MATRICES):
            products = op.weight.shape[1] * (GROUPED_WORK if getattr(op, "groups", 1) > 1 else 1)
        return math.prod(grid) * channels * (products + ELEMENT_WORK * (not only_moves(op)))

    def _added_work(self, value: ir.Value, choice: Choice) -> float:
        """What reads more than a byte takes about twice as long."""
        grid, channels = self.graph.shapes[value]
        own = 2 * ELEMENT_WORK * math.prod(grid) * channels
        if not choice.result or choice.result.bits <= BYTE:
            return own
        return own + sum(self._work(x) for each in self.layers.holders(value) for x in self.layers.readers[each])
