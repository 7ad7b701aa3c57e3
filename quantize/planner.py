"""Makes the plan, from calibration and from Brevitas's rounding."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from msgspec import structs

from hcompile.compiler import ir
from hcompile.compiler.ir import interpreter
from hcompile.compiler.ir.floatgraph import FloatGraph, Normalize
from hcompile.compiler.ir.interpreter import Images
from hcompile.compiler.ir.ranges import InvalidGraph
from hcompile.compiler.passes.tiling import Tiling
from hcompile.errors import InputError
from hcompile.quantize.bias_correction import BiasCorrection
from hcompile.quantize.calibration import arrays_of, calibrate, probe_images, scaled_by
from hcompile.quantize.distillation import NARROW_BITS, default_steps, distil
from hcompile.quantize.hidden import CHECKED_AMPLITUDES, expected_spans, hidden_bits, range_from_training, step_heights
from hcompile.quantize.inputs import MOST_EXPONENT, plan_input
from hcompile.quantize.lowering import Lowering
from hcompile.quantize.lowering.values import FEWEST_BITS
from hcompile.quantize.matrices import Matrices
from hcompile.quantize.objective import Objective
from hcompile.quantize.plan import Plan, Weights
from hcompile.quantize.tuning.rounding import WeightedRounding
from hcompile.settings import Settings

WIDE_NORM_BITS, BOUNDED_BITS = 11, 13
NARROW_SUM_ERROR, BYTE_ERROR, BYTE_NORM_ERROR = 0.01, 0.02, 0.025  # that each may add to any output
CHANCE = 1.2  # two roundings that are as good differ by this in their squared errors
AMPLITUDES = (1, 0.01, 200)  # of noise; backbones' features have a deviation of about 2


class Planner:
    """`matrices.bits` may be changed between plans; what has been rounded once is kept."""

    def __init__(
        self,
        graph: FloatGraph,
        images: Images | None,
        settings: Settings,
        objective: Objective,
        largest_value: float | None = None,
    ) -> None:
        """`largest_value` is what training recorded."""
        if settings.fine_tune and images is None:
            raise InputError("--fine-tune needs --calib, the features to tune on")
        self.graph, self.tiling, self.settings, self.objective = graph, Tiling(graph), settings, objective
        # All that runs on data runs on tiles. Only the proofs need the whole grid.
        self.tile = graph = self.tiling.graph
        self.images = images = None if images is None else self.tiling.of_images(images)
        self.calibration = calibration = None if images is None else calibrate(graph, images)
        self.probe = probe_images(graph, calibration)
        self.matrices = Matrices(graph, calibration, settings)
        self.weighted = WeightedRounding(graph, self.matrices.owner, images, settings, objective)
        self.matrices.weighted = self.weighted
        self.value_range = None if calibration else range_from_training(largest_value)
        inputs = {x: plan_input(graph, x, calibration, settings, self.value_range) for x in graph.inputs}
        first = inputs.pop(0)
        bits = hidden_bits(settings.activation_bits, first, calibration)
        widest = Plan(
            input=first,
            more_inputs=inputs,
            weights={},
            calibrated=calibration is not None,
            hidden_bits=bits,
            spans=expected_spans(graph, first, calibration, bits, self.value_range),
            step_heights=step_heights(graph, probe_images(graph, calibration, 1)),
            norm_bits=WIDE_NORM_BITS if (settings.accumulator_bits or ir.NARROW_BITS) >= ir.NARROW_BITS else 8,
            accumulator_bits=settings.accumulator_bits,
        )
        self._without_weights = self._narrowest(widest)

    def plan(self, progress: bool = False) -> Plan:
        plan, steps = self.untuned_plan(), self._fine_tuning_steps()
        if not (steps and self.images is not None and self.matrices.bits):
            return plan
        distil(self.tile, plan.input, self.matrices, self.roundings, self.images, self.objective, steps, progress)
        return self.untuned_plan()

    def untuned_plan(self) -> Plan:
        """Afterwards `roundings` says how each hidden value will be rounded."""
        proof = _with_weights(self.graph, self._without_weights, self.matrices, self._bias_correction())
        self.roundings = proof.values.roundings
        return proof.plan

    def _fine_tuning_steps(self) -> int:
        return default_steps(self.matrices) if self.settings.fine_tune is None else self.settings.fine_tune

    def _bias_correction(self) -> BiasCorrection | None:
        """Fine-tuning sees the rounding of narrow values, and corrects their biases itself."""
        is_tuned = self._fine_tuning_steps() and (self._without_weights.hidden_bits or 0) <= NARROW_BITS
        if is_tuned or not self.calibration:
            return None
        return BiasCorrection(self.tiling, self.calibration, self.matrices)

    def _narrowest(self, plan: Plan) -> Plan:
        """Each narrowing that the user left open is kept if it adds little error on a probe."""
        settings, probe = self.settings, probe_images(self.tile, self.calibration, 1)
        is_normed = plan.input.format.max_exponent == MOST_EXPONENT
        trials: list[tuple[dict[str, Any], float]] = []
        if self.value_range and not plan.hidden_bits:
            trials.append(({"hidden_bits": FEWEST_BITS}, NARROW_SUM_ERROR))
        if not settings.accumulator_bits:
            # One range for all values leaves few steps to the small ones, about as a byte does.
            trials.append(({"accumulator_bits": ir.NARROW_BITS}, BYTE_ERROR if self.value_range else NARROW_SUM_ERROR))
        if not (settings.activation_bits or plan.calibrated) and any(isinstance(x, Normalize) for x in self.graph.ops):
            trials.append(({"norm_bits": 8}, BYTE_NORM_ERROR))
            # After a norm the proven ranges are close, so hidden values need few bits to spare.
            if is_normed:
                trials.append(({"hidden_bits": BOUNDED_BITS}, NARROW_SUM_ERROR))
        on_noise = CHECKED_AMPLITUDES if self.value_range else AMPLITUDES
        amplitudes = (1,) if plan.calibrated or is_normed else on_noise
        exact = [self.tile(scaled_by(probe, amplitude)) for amplitude in amplitudes if trials]

        def squared_errors(candidate: Plan) -> np.ndarray:
            """Of each output at each amplitude. Where outputs grow with the features, their errors may too."""
            matrices = Matrices(self.graph, None, structs.replace(settings, weight_bits=8))
            graph = self.tiling.of_integers(_with_weights(self.graph, candidate, matrices).finish())
            found = [interpreter.run(graph, *arrays_of(scaled_by(probe, amplitude))) for amplitude in amplitudes]
            return np.array(
                [
                    np.mean((a - b) ** 2, dtype=float) / max(a.var(dtype=float) / max(usual.var(), 1), 1)
                    for outputs in zip(exact, found, strict=True)
                    for a, b, usual in zip(*outputs, exact[0], strict=True)
                ]
            )

        before = np.array(np.inf)
        with suppress(InvalidGraph):  # the widest plan may not fit the accumulators that were asked for
            before = squared_errors(plan) if trials else before
        for change, tolerated in trials:
            with suppress(InvalidGraph):
                after = squared_errors(candidate := replace(plan, **change))
                if (after <= before * CHANCE + tolerated**2).all():
                    plan, before = candidate, after
        return plan


def _with_weights(
    graph: FloatGraph, plan: Plan, matrices: Matrices, correction: BiasCorrection | None = None
) -> Lowering:
    """Layer by layer, since the scales that a matrix meets follow from the ranges proven for those before it."""
    weights: dict[ir.Value, Weights] = {}
    corrections: dict[ir.Value, np.ndarray] = {}
    proof = Lowering(graph, replace(plan, weights=weights, bias_corrections=corrections))
    for value, op in enumerate(graph.ops[1:], start=1):
        if isinstance(op, ir.Dense | ir.Conv):
            _, operand = proof.matrix_operand(value, matrices.required_scale(value))
            weights[value] = matrices.rounded(value, operand)
        proof.add(value)
        if correction and correction.is_needed(proof, value):
            corrections[value] = correction.measure(proof, value)
            proof.correct_bias(value)
    return proof
