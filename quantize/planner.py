"""Makes the plan, from calibration and from Brevitas's rounding."""

from dataclasses import replace

from hcompile.compiler import ir
from hcompile.compiler.ir.floatgraph import FloatGraph, Normalize
from hcompile.compiler.ir.interpreter import Images
from hcompile.errors import InputError
from hcompile.quantize.calibration import calibrate, probe_images
from hcompile.quantize.distillation import Objective, distil
from hcompile.quantize.hidden import expected_spans, hidden_bits, step_heights
from hcompile.quantize.inputs import plan_input
from hcompile.quantize.lowering import Lowering
from hcompile.quantize.matrices import Matrices
from hcompile.quantize.plan import Plan, Weights
from hcompile.quantize.tiling import Tiling
from hcompile.settings import Settings

FINE_TUNED_BITS = 3  # at this width and below, fine-tuning is the default
FINE_TUNING_STEPS = 600


class Planner:
    """`matrices.bits` may be changed between plans; what has been rounded once is kept."""

    def __init__(self, graph: FloatGraph, images: Images | None, settings: Settings, objective: Objective) -> None:
        if settings.fine_tune and images is None:
            raise InputError("--fine-tune needs --calib, the features to tune on")
        self.graph, self.tiling, self.settings, self.objective = graph, Tiling(graph), settings, objective
        # All that runs on data runs on tiles. Only the proofs need the whole grid.
        self.tile = graph = self.tiling.graph
        self.images = images = None if images is None else self.tiling.of_images(images)
        self.calibration = calibration = None if images is None else calibrate(graph, images)
        self.probe = probe_images(graph, calibration)
        self.matrices = Matrices(graph, calibration, settings)
        first = plan_input(graph, calibration, settings.activation_bits, settings.weight_bits)
        bits = hidden_bits(settings.activation_bits, first, calibration)
        normalized = [op.inputs[0] for op in graph.ops if isinstance(op, Normalize)]
        self._without_weights = Plan(
            input=first,
            weights={},
            calibrated=calibration is not None,
            hidden_bits=bits,
            spans=expected_spans(graph, first, calibration, bits),
            peak_energies={x: calibration.peak_energy[x] for x in normalized} if calibration else {},
            step_heights=step_heights(graph, self.probe[:1]),
            accumulator_bits=settings.accumulator_bits,
        )

    def plan(self, progress: bool = False) -> Plan:
        plan, settings = self.untuned_plan(), self.settings
        low_bit = min(self.matrices.bits.values(), default=8) <= FINE_TUNED_BITS
        steps = FINE_TUNING_STEPS * low_bit if settings.fine_tune is None else settings.fine_tune
        if not (steps and self.images is not None and self.matrices.bits):
            return plan
        distil(self.tile, plan.input, self.matrices, self.roundings, self.images, self.objective, steps, progress)
        return self.untuned_plan()

    def untuned_plan(self) -> Plan:
        """Layer by layer, since the scales that a matrix meets follow from the ranges proven for those before it.

        Afterwards `roundings` says how each hidden value will be rounded.
        """
        weights: dict[ir.Value, Weights] = {}
        plan = replace(self._without_weights, weights=weights)
        proof = Lowering(self.graph, plan)
        for value, op in enumerate(self.graph.ops[1:], start=1):
            if isinstance(op, ir.Dense):
                _, operand = proof.matrix_operand(value, self.matrices.required_scale(value))
                weights[value] = self.matrices.rounded(value, operand)
            proof.add(value)
        self.roundings = proof.values.roundings
        return plan
