"""Where a byte is too little. An exception is made if it takes much more off the error than it adds to the work."""

import math

import numpy as np
import torch

from hcompile.compiler import ir
from hcompile.quantize.network.layers import clip_top, is_curve, only_moves
from hcompile.quantize.network.matrices import with_copies
from hcompile.quantize.network.roundings import BYTE, WIDE_BITS, OpRoundings, Roundings
from hcompile.quantize.network.sensitivity import error_shares, sensitivities
from hcompile.quantize.plan import Rounding

WORTH = 8  # an exception has to take this many times as much off the squared error as it adds to the work
LEAST_SHARE = 0.04  # and this much of the squared error, since each exception slows some target
AIMED_ERROR = 0.12  # of the outputs' spread. Above it, values are widened whatever that costs
MEASUREMENTS = 3
ELEMENT_WORK = 16  # in multiply-adds: storing a value, or one more step of its epilogue
GROUPED_WORK = 4  # of one product in a grouped convolution
CORRECTED_SHARE = 0.5  # of the nearest weights' squared error: about what GPTQ leaves


class Widening:
    """`error` is the outputs' estimated squared error under `choices`, in spreads."""

    def __init__(self, roundings: Roundings, choices: dict[ir.Value, OpRoundings]) -> None:
        self.roundings, self.choices = roundings, choices
        self.graph, self.calibration, self.layers = roundings.graph, roundings.calibration, roundings.layers
        self.sensitivities = sensitivities(self.graph, self.calibration)
        self.work = sum(map(self._work, choices))
        self.error = sum(self._squared_error(*each) for each in choices.items()) or 1e-30

    def copies(self, value: ir.Value, weight: np.ndarray, samples: torch.Tensor) -> np.ndarray | None:
        """The channels to read, if some are worth reading more than once."""
        grid, channels = self.graph.shapes[self.graph.ops[value].inputs[0]]
        sizes = np.abs(weight).reshape(len(weight), -1, channels).max(axis=1)
        harms = self.sensitivities[value] * (float(samples.var(0, correction=0).sum()) * CORRECTED_SHARE / 12 / 127**2)
        share, best, most = harms @ sizes.max(axis=1) ** 2 / self.error, None, 0.0
        for read, left in with_copies(sizes, harms) if share > LEAST_SHARE else ():
            added = self._work(value) * (len(read) / channels - 1) + ELEMENT_WORK * math.prod(grid) * channels
            if left < 0.5 and (gain := share * (1 - left) - max(WORTH * added / self.work, LEAST_SHARE)) > most:
                best, most = read, gain
        return best

    def widen(self, values: set[ir.Value]) -> None:
        """The estimate misses some errors, such as those at a ReLU's bend, so a measurement corrects its aim."""
        exact, aim = self.graph(self.calibration.images), AIMED_ERROR**2
        for _ in range(MEASUREMENTS):
            self._widen_to(values, aim)
            found = self.graph(self.calibration.images, self._simulated())
            measured = float(np.square(error_shares(self.graph, exact, found)).mean())
            if not measured > AIMED_ERROR**2:
                return
            aim = self.error * max(AIMED_ERROR**2 / measured, 0.5)
        self._widen_to(values, aim)

    def _simulated(self) -> dict[ir.Value, Rounding]:
        changes = {self.graph.ops[x].inputs[0]: each.operand for x, each in self.choices.items() if each.operand}
        changes.update({x: each.result for x, each in self.choices.items() if each.result})
        return {value: rounding for value, rounding in changes.items() if value not in self.roundings.levels}

    def _widen_to(self, values: set[ir.Value], aim: float) -> None:
        """Those that are worth more than a byte, best first, and then any more that this squared error needs."""
        options = {
            (value, index): (choice, self._squared_error(value, choice), self._added_work(value, choice))
            for value in sorted(values)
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

    def _wider(self, value: ir.Value) -> list[OpRoundings]:
        """A curve may keep a byte for its result, with a scale for each channel."""
        wide = self.roundings.choice(value, WIDE_BITS)
        if is_curve(self.graph.ops[value]):
            return [OpRoundings(wide.operand, self.roundings.result(value, wide.operand, BYTE)), wide]
        return [wide]

    def _squared_error(self, value: ir.Value, choice: OpRoundings) -> float:
        op, error = self.graph.ops[value], 0.0
        if choice.operand:
            error += self.sensitivities[op.inputs[0]] @ choice.operand.scale**2 / 12
        if choice.result and value not in self.roundings.levels:  # pixels are exact, and so are a ReLU's zeros
            error += self.sensitivities[op.inputs[0] if clip_top(op) else value] @ choice.result.scale**2 / 12
        return error

    def _work(self, value: ir.Value) -> float:
        op, (grid, channels), products = self.graph.ops[value], self.graph.shapes[value], 0
        if isinstance(op, ir.MATRICES):
            products = op.weight.shape[1] * (GROUPED_WORK if ir.groups_of(op) > 1 else 1)
        return math.prod(grid) * channels * (products + ELEMENT_WORK * (not only_moves(op)))

    def _added_work(self, value: ir.Value, choice: OpRoundings) -> float:
        """What reads more than a byte takes about twice as long."""
        grid, channels = self.graph.shapes[value]
        own = 2 * ELEMENT_WORK * math.prod(grid) * channels
        if not choice.result or choice.result.bits <= BYTE:
            return own
        return own + sum(self._work(x) for each in self.layers.holders(value) for x in self.layers.readers[each])
