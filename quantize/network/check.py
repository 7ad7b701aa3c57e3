"""Runs a network's integer graph against the float one, so that a broken one is never handed over."""

import numpy as np

from hcompile.compiler.ir import interpreter
from hcompile.compiler.ir.floatgraph import FloatGraph, rms_errors
from hcompile.errors import InputError
from hcompile.quantize.calibration import Batch, arrays_of
from hcompile.quantize.check import CHOSEN_MARGIN, remedy
from hcompile.quantize.network.result import QuantizedNetwork
from hcompile.quantize.network.sensitivity import error_shares
from hcompile.settings import Settings

BROKEN_SHARE = 0.25  # of an output's spread


def checked_errors(graph: FloatGraph, network: QuantizedNetwork, batch: Batch, settings: Settings) -> dict[str, float]:
    """Each output's root mean square error. It is refused if large, beyond what the widths that the user chose cost."""
    exact, found = graph(batch), interpreter.run(network.graph, *arrays_of(batch))
    is_narrowed = settings.weight_bits < 8 or (settings.activation_bits or 16) <= 8
    chosen = network.fake_quantized()(batch) if is_narrowed else exact
    shares = (error_shares(graph, exact, each) for each in (found, chosen))
    for name, share, own in zip(graph.outputs, *shares, strict=True):
        if not share <= np.hypot(BROKEN_SHARE, CHOSEN_MARGIN * own):
            raise InputError(f"in integers its {name} would be off by {share:.0%} of its spread; {remedy(settings)}")
    return {name: float(f"{error:.3g}") for name, error in zip(graph.outputs, rms_errors(exact, found), strict=True)}
