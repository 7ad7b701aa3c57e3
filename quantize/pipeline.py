"""Fold, calibrate, choose widths, lower."""

from typing import NamedTuple

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.floatgraph import FloatGraph
from hcompile.compiler.fold import fold
from hcompile.quantize.calibration import Images, calibrate
from hcompile.quantize.costs import rounding_costs
from hcompile.quantize.inputs import plan_input
from hcompile.quantize.lowering import Lowering, Widths
from hcompile.settings import RoundingCost, Settings


class Quantized(NamedTuple):
    graph: ir.Graph
    costs: list[RoundingCost]


def quantize(head: FloatGraph, images: Images | None, settings: Settings) -> Quantized:
    folded = fold(head)
    calibration = None if images is None else calibrate(folded, images)
    plan = plan_input(folded, calibration, settings.activation_bits)
    hidden = settings.activation_bits or (None if calibration is None else 12 if plan.bits <= 8 else 16)
    lowering = Lowering(folded, calibration, plan, Widths(settings.weight_bits, hidden))
    graph = lowering.run()
    probe = calibration.images[:2] if calibration else _noise(folded)
    return Quantized(graph, rounding_costs(folded, plan, lowering.roundings, probe))


def _noise(head: FloatGraph) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((1, head.input.channels, *head.input.grid), np.float32)
