"""Fold, calibrate, choose the input, round, fine-tune, lower."""

from typing import NamedTuple

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir import interpreter
from hcompile.compiler.ir.floatgraph import FloatGraph
from hcompile.compiler.ir.interpreter import Images
from hcompile.compiler.passes.fold import fold
from hcompile.errors import InputError
from hcompile.quantize.calibration import calibrate, probe_images
from hcompile.quantize.costs import rounding_costs
from hcompile.quantize.distillation import distil
from hcompile.quantize.inputs import plan_input
from hcompile.quantize.lowering import Lowering
from hcompile.quantize.matrices import Matrices
from hcompile.quantize.values import HIDDEN_BITS
from hcompile.settings import RoundingCost, Settings

FINE_TUNED_BITS = 3  # at this width and below, fine-tuning is the default
FINE_TUNING_STEPS = 600
LOUDNESSES = (1, 4)  # of noise; backbones' features have a deviation of about 2
BROKEN_SHARE, BROKEN_ERROR = 0.1, 0.1  # of an output's spread, and in its own units


class Quantized(NamedTuple):
    graph: ir.Graph
    costs: list[RoundingCost]


class Quantizer:
    """`matrices.bits` may be changed between calls to `lower`; what has been rounded once is kept."""

    def __init__(self, head: FloatGraph, images: Images | None, settings: Settings) -> None:
        if settings.fine_tune and images is None:
            raise InputError("--fine-tune needs --calib, the features to tune on")
        self.images, self.settings = images, settings
        self.head = fold(head, settings.weight_bits, keep_shared=settings.matrices == "shared")
        self.calibration = None if images is None else calibrate(self.head, images)
        self.plan = plan_input(self.head, self.calibration, settings.activation_bits, settings.weight_bits)
        self.matrices = Matrices(self.head, self.calibration, settings)

    def lower(self) -> ir.Graph:
        lowering = Lowering(self.head, self.plan, self.matrices, self.settings)
        graph = lowering.run()
        self.hidden = lowering.values.roundings
        return graph

    def finish(self, progress: bool = False) -> Quantized:
        graph, settings = self.lower(), self.settings
        low_bit = min(self.matrices.bits.values(), default=8) <= FINE_TUNED_BITS
        steps = FINE_TUNING_STEPS * low_bit if settings.fine_tune is None else settings.fine_tune
        if steps and self.images is not None and self.matrices.bits:
            distil(self.head, self.plan, self.matrices, self.hidden, self.images, steps, progress)
            graph = self.lower()
        probe = probe_images(self.head, self.calibration)
        if not (settings.accumulator_bits or settings.decisions or self._is_narrow_by_choice()):
            self._refuse_if_broken(graph, probe)
        return Quantized(graph, rounding_costs(self.head, self.plan, self.matrices, self.hidden, probe))

    def _is_narrow_by_choice(self) -> bool:
        """Without calibration a hidden value spends its bits on a range that nobody chose."""
        bits, ranges_are_known = self.settings.activation_bits, self.calibration is not None or not self.hidden
        return bits is not None and bits < HIDDEN_BITS and ranges_are_known

    def _refuse_if_broken(self, graph: ir.Graph, probe: np.ndarray) -> None:
        """Narrow weights cost what the user chose to pay. A head with any other large error is not handed over."""
        narrow = [leader for leader, bits in self.matrices.bits.items() if bits < 8]
        weights = {k: v for leader in narrow for k, v in self.matrices.in_float_graph(leader).items()}
        for images in [probe] if self.calibration else [probe * loudness for loudness in LOUDNESSES]:
            wanted, given = self.head(images, weights), interpreter.run(graph, images)
            for name, exact, found in zip(ir.OUTPUT_NAMES, wanted, given, strict=True):
                error = np.sqrt(np.mean((found - exact) ** 2))
                if not error <= max(BROKEN_SHARE * exact.std(), BROKEN_ERROR):
                    raise InputError(f"in integers its {name} would be off by {error:.2g}; {self._remedy()}")

    def _remedy(self) -> str:
        if self.calibration is None:
            return "give --calib, so that its ranges are known"
        return "no width holds it" if self.settings.activation_bits == 16 else "try --activation-bits 16"


def quantize(head: FloatGraph, images: Images | None, settings: Settings, progress: bool = False) -> Quantized:
    return Quantizer(head, images, settings).finish(progress)
