"""Runs the integer graph against the float one, so that a broken one is never handed over."""

from collections.abc import Callable

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir import interpreter
from hcompile.compiler.ir.floatgraph import Changes, FloatGraph, rms_errors, significant
from hcompile.compiler.passes.tiling import Tiling
from hcompile.errors import InputError
from hcompile.quantize.calibration import Batch, arrays_of, scaled_by
from hcompile.quantize.hidden import CHECKED_AMPLITUDES
from hcompile.quantize.plan import Plan
from hcompile.quantize.planner import Planner
from hcompile.quantize.simulation import input_roundings
from hcompile.settings import Settings

BROKEN_SHARE, BROKEN_ERROR = 0.1, 0.1  # of an output's spread, and in its own units
CHOSEN_MARGIN = 1.5  # two roundings of one width fall differently, so their errors are alike and not equal


def checked_errors(planner: Planner, plan: Plan, graph: ir.Graph | FloatGraph) -> dict[str, float]:
    """Each output's root mean square error. It is refused if large, beyond what the widths that the user chose cost."""
    worst = np.zeros(len(graph.outputs))
    tile = Tiling(graph).graph if isinstance(graph, FloatGraph) else planner.tiling.of_integers(graph)
    probes = [planner.probe] if planner.calibration else [scaled_by(planner.probe, x) for x in CHECKED_AMPLITUDES]
    for images in probes:
        exact = planner.tile(images)
        found = tile(images) if isinstance(tile, FloatGraph) else interpreter.run(tile, *arrays_of(images))
        errors, changes = rms_errors(exact, found), _chosen_roundings(planner, plan, images)
        chosen = rms_errors(exact, planner.tile(images, changes) if changes else exact)
        for name, wanted, error, own in zip(graph.outputs, exact, errors, chosen, strict=True):
            if not error <= np.hypot(max(BROKEN_SHARE * wanted.std(), BROKEN_ERROR), CHOSEN_MARGIN * own):
                advice = remedy(planner.settings, planner.calibration is not None)
                raise InputError(f"in integers its {name} would be off by {error:.2g}; {advice}")
        worst = np.maximum(worst, errors)
    return {name: significant(error) for name, error in zip(graph.outputs, worst, strict=True)}


def _chosen_roundings(planner: Planner, plan: Plan, images: Batch) -> Changes:
    """Those whose widths the user set."""
    matrices, changes = planner.matrices, dict[ir.Value, Callable]()
    changes |= matrices.all_in_float_graph(owner for owner, bits in matrices.bits.items() if bits < 8)
    # Without calibration a hidden value spends its bits on a range that nobody chose.
    if planner.settings.activation_bits and (planner.calibration or not planner.roundings):
        roundings = dict(planner.roundings)
        for first_plan, maps in zip(plan.inputs.values(), arrays_of(images), strict=True):
            roundings = input_roundings(planner.tile, first_plan, maps) | roundings
        for value, rounding in roundings.items():
            first = changes.get(value, lambda y, _: y)
            changes[value] = lambda y, inputs, first=first, then=rounding: then(first(y, inputs), inputs)
    return changes


def remedy(settings: Settings, is_calibrated: bool = True) -> str:
    if not is_calibrated:
        return "give --calib, so that its ranges are known"
    if settings.accumulator_bits:
        return f"its sums do not fit {settings.accumulator_bits} bits that closely, so leave out --accumulator-bits"
    return "no width holds it" if settings.activation_bits == 16 else "try --activation-bits 16"
