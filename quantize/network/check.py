"""Runs a network's integer graph against the float one, so that a broken one is never handed over."""

import numpy as np

from hcompile.compiler.ir import interpreter
from hcompile.compiler.ir.floatgraph import FloatGraph, rms_errors, significant
from hcompile.errors import InputError
from hcompile.quantize.calibration import Batch, arrays_of
from hcompile.quantize.check import CHOSEN_MARGIN, remedy
from hcompile.quantize.network.sensitivity import error_shares
from hcompile.quantize.result import QuantizedNetwork
from hcompile.settings import Settings

BROKEN_SHARE = 0.25  # of an output's spread


def is_broken(error: float, expected: float, spread: float = 1) -> bool:
    """Whether an output's error is large beside its spread, beyond what was expected."""
    return not error <= np.hypot(BROKEN_SHARE * spread, CHOSEN_MARGIN * expected)


def checked_errors(graph: FloatGraph, network: QuantizedNetwork, batch: Batch, settings: Settings) -> dict[str, float]:
    """Each output's root mean square error. It is refused if large, beyond what the widths that the user chose cost."""
    exact, found = graph(batch), interpreter.run(network.graph, *arrays_of(batch))
    is_narrowed = settings.weight_bits < 8 or (settings.activation_bits or 16) <= 8
    chosen = network.fake_quantized()(batch) if is_narrowed else exact
    shares = (error_shares(graph, exact, each) for each in (found, chosen))
    for name, share, own in zip(graph.outputs, *shares, strict=True):
        if is_broken(share, own):
            raise InputError(f"in integers its {name} would be off by {share:.0%} of its spread; {remedy(settings)}")
    return {name: significant(error) for name, error in zip(graph.outputs, rms_errors(exact, found), strict=True)}
