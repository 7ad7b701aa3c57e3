"""Chooses the width and the range of hidden values, and the height of each activation's steps."""

import numpy as np
import torch

from hcompile.compiler import ir
from hcompile.compiler.ir.expression import COMPARISONS
from hcompile.compiler.ir.floatgraph import Activation, FloatGraph, worst_error
from hcompile.quantize.calibration import Batch, Calibration, Overflow, calibrate, each_of, probe_images, scaled_by
from hcompile.quantize.inputs import UNKNOWN_RANGE
from hcompile.quantize.lowering import final_values
from hcompile.quantize.lowering.activations import STEP_HEIGHT
from hcompile.quantize.lowering.values import HIDDEN_BITS
from hcompile.quantize.plan import InputPlan, Span

HEADROOM = 1.5  # where there are bits to spare
NOISE_HEADROOM, LEAST_RANGE, MOST_AMPLITUDE = 8.0, 64, 256  # without calibration data
TRAINED_HEADROOM = 2
CHECKED_AMPLITUDES = (1, 4)  # of noise; backbones' features have a deviation of about 2
TOLERATED_ERROR, AIMED_ERROR = 0.01, 0.005  # in any output, from one staircase
LEAST_HEIGHT = STEP_HEIGHT / 64
SCORE_HEIGHT = 2.0**-16  # a decoder keeps scores as low as 0.001, and takes their roots


def range_from_training(largest_value: float | None) -> float | None:
    """For the features and for every hidden value. None if it would say no more than noise does."""
    if largest_value is None or TRAINED_HEADROOM * largest_value > UNKNOWN_RANGE:
        return None
    return max(TRAINED_HEADROOM * largest_value, LEAST_RANGE)


def hidden_bits(chosen: int | None, first: InputPlan, calibration: Calibration | None) -> int | None:
    return chosen or (None if calibration is None else HIDDEN_BITS if first.bits <= 8 else 16)


def expected_spans(
    graph: FloatGraph,
    first: InputPlan,
    calibration: Calibration | None,
    bits: int | None,
    value_range: float | None = None,
) -> dict[ir.Value, Span]:
    if calibration and bits:
        return {value: _calibrated_span(calibration, value, bits) for value in range(len(graph.ops))}
    amplitude, headroom = min(first.format.ceiling.max() / 16, MOST_AMPLITUDE), NOISE_HEADROOM
    if value_range:  # the noise is then only what the head will be checked on
        amplitude, headroom = max(CHECKED_AMPLITUDES), HEADROOM
    try:
        noise = scaled_by(probe_images(graph), amplitude)
        observed = calibrate(graph, [each_of(noise, lambda x: x[0])])
    except Overflow:
        return {}
    least = value_range or LEAST_RANGE
    peaks = (max(headroom * np.abs(observed.span(x, 16)).max(), least) for x in range(len(graph.ops)))
    return {value: (np.array(-peak), np.array(peak)) for value, peak in enumerate(peaks)}


def _calibrated_span(calibration: Calibration, value: ir.Value, bits: int) -> Span:
    low, high = calibration.span(value, bits)
    if bits <= 8:
        return low, high
    low, high = low * HEADROOM, high * HEADROOM
    reserve = np.median(np.maximum(-low, high)) / 2  # a channel that calibration left still may not stay so
    return np.minimum(low, -reserve), np.maximum(high, reserve)


def step_heights(graph: FloatGraph, probe: Batch) -> dict[ir.Value, float]:
    """What follows an activation may magnify its steps, which then have to be lower."""
    curves = [value for value, op in enumerate(graph.ops) if isinstance(op, Activation) and not op.is_relu]
    exact = graph(probe) if curves else ()

    final = final_values(graph)

    def height(value: ir.Value) -> float:
        op = graph.ops[value]
        assert isinstance(op, Activation)
        if value in final and op.function.op == "sigmoid":
            return SCORE_HEIGHT
        if op.function.op in COMPARISONS:  # its one step is then exact
            return STEP_HEIGHT
        random = torch.Generator().manual_seed(0)
        rough = graph(probe, {value: lambda y, _: y + (torch.rand(y.shape, generator=random) - 0.5) * LEAST_HEIGHT})
        error = worst_error(exact, rough) * (STEP_HEIGHT / LEAST_HEIGHT)
        return max(STEP_HEIGHT * AIMED_ERROR / error, LEAST_HEIGHT) if error > TOLERATED_ERROR else STEP_HEIGHT

    return {value: height(value) for value in curves}
