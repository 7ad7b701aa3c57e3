"""Makes a network's plan: first every rounding, then the weights to suit them."""

import numpy as np
import torch

from hcompile.compiler import ir
from hcompile.compiler.ir.fixed_point import by_weight
from hcompile.compiler.ir.floatgraph import FloatGraph
from hcompile.quantize.calibration import Calibration
from hcompile.quantize.network.layers import clip_top
from hcompile.quantize.network.lowering import NetworkLowering
from hcompile.quantize.network.matrices import ResultSteps, copied, rounded_matrix, with_input_error
from hcompile.quantize.network.ranges import no_finer_than
from hcompile.quantize.network.roundings import BYTE, FINAL_BITS, OpRoundings, Roundings
from hcompile.quantize.network.widening import Widening
from hcompile.quantize.plan import InputPlan, Plan, Rounding, Weights
from hcompile.settings import Settings
from hcompile.terminal import counted


class NetworkPlanner:
    def __init__(
        self, graph: FloatGraph, calibration: Calibration, settings: Settings, head: InputPlan | None = None
    ) -> None:
        """A `head` keeps its own input."""
        self.graph, self.calibration, self.settings, self.head = graph, calibration, settings, head
        self.roundings, bits = Roundings(graph, calibration), settings.activation_bits or BYTE
        self.choices = {value: self.roundings.choice(value, bits) for value in range(len(graph.ops))}
        if head:
            form = head.format
            self.choices[0] = OpRoundings(None, Rounding(head.bits, form.scale.astype(float), form.low, form.high))
        self.widening = Widening(self.roundings, self.choices)
        if not settings.activation_bits:
            self.widening.widen(self.roundings.layers.body - ({0} if head else set()))

    def lowered(self, progress: bool, paired: bool = False) -> tuple[NetworkLowering, dict[ir.Value, np.ndarray]]:
        """With the whole plan, and the scales of each matrix's input. Those follow from lowering the layers before.

        If `paired`, the weights keep to BYTE_PAIR_LIMIT.
        """
        weights: dict[ir.Value, Weights] = {}
        results = {value: each.result for value, each in self.choices.items() if each.result}
        lowering, scales, deep = NetworkLowering(self.graph, self._plan(weights, results)), {}, set[ir.Value]()
        for value in counted("round", range(len(self.graph.ops)), progress, "layer"):
            op = self.graph.ops[value]
            if isinstance(op, ir.MATRICES):
                scales[value] = lowering.values.operand(op.inputs[0]).scale
                weights[value] = self._weights(value, op, scales[value], results, op.inputs[0] not in deep, paired)
            if value in weights or not deep.isdisjoint(op.inputs):
                deep.add(value)
            lowering.add(value)
        return lowering, scales

    def term_roundings(self) -> dict[ir.Value, Rounding]:
        return self.roundings.of_terms() if (self.settings.activation_bits or BYTE) <= BYTE else {}

    def _plan(self, weights: dict[ir.Value, Weights], results: dict[ir.Value, Rounding]) -> Plan:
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
            roundings=results,
            operand_roundings={value: each.operand for value, each in self.choices.items() if each.operand},
        )

    def _weights(
        self,
        value: ir.Value,
        op: ir.Dense | ir.Conv,
        scale: np.ndarray,
        results: dict[ir.Value, Rounding],
        reads_input: bool,
        paired: bool,
    ) -> Weights:
        """It may make the steps of its layer's result coarser."""
        weight, samples = op.weight * by_weight(op, scale), self.calibration.operand(value, op, scale)
        may_copy = not reads_input and samples.shape[1] == 1 and self.settings.weight_bits == BYTE
        channels = self.widening.copies(value, weight, samples) if may_copy else None
        if channels is not None:
            taps = weight.shape[1] // len(scale)
            weight = copied(weight / np.tile(np.bincount(channels), taps), channels, taps)
            samples = torch.from_numpy(copied(samples.numpy(), channels, taps))
        end, gain = self.roundings.layers.end(value)
        rounding, result = self.choices[end].operand or results.get(end), None
        if rounding and len(rounding.scale) == len(weight):
            if not self.choices[end].operand:
                input_steps = np.abs(weight).max(axis=1) * np.abs(gain)
                rounding = results[end] = no_finer_than(rounding, input_steps, clip_top(self.graph.ops[end]))
            result = ResultSteps(rounding.scale / np.where(gain, np.abs(gain), 1), rounding.bits)
        weights = rounded_matrix(op, weight, samples, result, self.settings, paired)
        weights = weights._replace(channels=channels)
        return with_input_error(weights, samples) if reads_input else weights
