"""Runs a network's integer graph against the float one, so that a broken one is never handed over."""

from collections.abc import Callable

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir import interpreter
from hcompile.compiler.ir.floatgraph import FloatGraph, rms_errors
from hcompile.errors import InputError
from hcompile.quantize.calibration import PROBED_IMAGES, Calibration, arrays_of
from hcompile.quantize.check import CHOSEN_MARGIN, remedy
from hcompile.quantize.network.sensitivity import output_spreads
from hcompile.settings import Settings

BROKEN_SHARE = 0.25  # of an output's spread


def checked_errors(
    graph: FloatGraph, calibration: Calibration, integer: ir.Graph, fake: Callable[[], FloatGraph], settings: Settings
) -> dict[str, float]:
    """Each output's root mean square error. It is refused if large, beyond what the widths that the user chose cost."""
    images, spreads = (
        [each[:PROBED_IMAGES] for each in arrays_of(calibration.images)],
        output_spreads(graph, calibration),
    )

    def shares(outputs: interpreter.Outputs) -> list[float]:
        errors = ((a - b) / spread for a, b, spread in zip(outputs, exact, spreads.values(), strict=True))
        return [float(np.sqrt(np.mean(each**2))) for each in errors]

    exact, found = graph(images), interpreter.run(integer, *images)
    is_chosen = settings.weight_bits < 8 or settings.activation_bits
    for name, share, own in zip(spreads, shares(found), shares(fake()(images) if is_chosen else exact), strict=True):
        if not share <= np.hypot(BROKEN_SHARE, CHOSEN_MARGIN * own):
            raise InputError(f"in integers its {name} would be off by {share:.0%} of its spread; {remedy(settings)}")
    return {name: float(f"{error:.3g}") for name, error in zip(spreads, rms_errors(exact, found), strict=True)}
