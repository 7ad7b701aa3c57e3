"""Runs the integer graph against the float one, so that a broken one is never handed over."""

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir import interpreter
from hcompile.errors import InputError
from hcompile.quantize.lowering.values import HIDDEN_BITS
from hcompile.quantize.planner import Planner

LOUDNESSES = (1, 4)  # of noise; backbones' features have a deviation of about 2
BROKEN_SHARE, BROKEN_ERROR = 0.1, 0.1  # of an output's spread, and in its own units


def check_error(planner: Planner, graph: ir.Graph) -> None:
    settings, matrices, probe = planner.settings, planner.matrices, planner.probe
    bits, ranges_are_known = settings.activation_bits, planner.calibration is not None or not planner.roundings
    if settings.accumulator_bits or (bits is not None and bits < HIDDEN_BITS and ranges_are_known):
        return
    narrow = [owner for owner, bits in matrices.bits.items() if bits < 8]
    weights = {k: v for owner in narrow for k, v in matrices.in_float_graph(owner).items()}
    for images in [probe] if planner.calibration else [probe * loudness for loudness in LOUDNESSES]:
        wanted, given = planner.graph(images, weights), interpreter.run(graph, images)
        for name, exact, found in zip(graph.outputs, wanted, given, strict=True):
            error = np.sqrt(np.mean((found - exact) ** 2))
            if not error <= max(BROKEN_SHARE * exact.std(), BROKEN_ERROR):
                raise InputError(f"in integers its {name} would be off by {error:.2g}; {_remedy(planner)}")


def _remedy(planner: Planner) -> str:
    if planner.calibration is None:
        return "give --calib, so that its ranges are known"
    return "no width holds it" if planner.settings.activation_bits == 16 else "try --activation-bits 16"
