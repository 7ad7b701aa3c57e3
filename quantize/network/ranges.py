"""Chooses each channel's range, by weighing the error of coarse steps against that of clipping on new images."""

from dataclasses import replace

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.builder import integers
from hcompile.compiler.ir.floatgraph import FloatGraph
from hcompile.quantize.calibration import LOSSLESS_BITS, Calibration
from hcompile.quantize.plan import Rounding, Span

CLIPPING_HARM = 16  # an image's largest value has neighbours like it, and they lie where its objects are
LEAST_TAIL = 0.1  # of a channel's range, from one image: few images show too little of a tail
LEAST_RANGE = 2.0**-12  # of the median channel's
SHARE_HEADROOM = 4  # times the share of its source's range that the median channel fills
MOST_GAIN = 16  # steps of a byte that one step of its input may make


def expected_span(graph: FloatGraph, calibration: Calibration, value: ir.Value, bits: int) -> Span:
    """It need not hold 0.

    An image's largest value exceeds t with a chance of about share * exp((start - t) / tail), fitted to the images
    that reach furthest. The squared errors of clipping at t and of steps of t / 2^bits have their least sum at the
    t below.
    """
    if bits < LOSSLESS_BITS:
        return calibration.span(value, bits)
    extremes, locations = calibration.extremes[value], np.prod(graph.shapes[value].grid)
    start, beyond = extremes[:, -1], max(extremes.shape[1] - 1, 1)
    width = np.maximum(extremes[:, 0].clip(0).sum(axis=0), 1e-30)
    tail, sizes = (extremes - start[:, None]).sum(axis=1) / beyond, deviations(calibration, value).clip(1e-30)
    # One channel's tail is fitted to a handful of values, so half of it comes from the other channels'.
    tail = (tail + np.median(tail / sizes, axis=1, keepdims=True) * sizes) / 2
    tail = np.maximum(tail, LEAST_TAIL * width / calibration.count)
    odds = 12 * 4.0**bits * CLIPPING_HARM * beyond / calibration.count * tail / width / locations
    least, most = start + tail * np.log(np.maximum(odds, 1))
    return -least, most


def like_other_channels(span: Span, source: Span) -> Span:
    """For what turns on one number an image, so that a few images can leave a channel all but unused.

    Each channel gets the median one's range, unless its `source` is too small ever to fill that.
    """
    ends, given = (np.stack([-least, most]).clip(0) for least, most in (span, source))
    usual, share = (np.median(each, axis=1, keepdims=True) for each in (ends, ends / given.clip(1e-30)))
    least, most = np.maximum(ends, np.minimum(usual, SHARE_HEADROOM * share * given))
    return -least, most


def deviations(calibration: Calibration, value: ir.Value) -> np.ndarray:
    return calibration.samples[value].std(dim=0, correction=0).double().numpy()


def spanning(least: np.ndarray, most: np.ndarray, bits: int, least_range: float = LEAST_RANGE) -> Rounding:
    """A scale and a zero point for each channel. 0 is always one of the levels."""
    least, most, top = np.minimum(least, 0), np.maximum(most, 0), 2**bits - 1
    widths = most - least
    scale = np.maximum(widths, least_range * np.median(widths[widths > 0]) if widths.any() else 1) / top
    low = integers(least / scale)
    return Rounding(bits, scale, low, low + top)


def spanning_all(least: float, most: float, bits: int, channels: int) -> Rounding:
    """One scale and one zero point."""
    return spanning(np.full(channels, least), np.full(channels, most), bits)


def no_finer_than(rounding: Rounding, input_steps: np.ndarray, top: float | None) -> Rounding:
    """A dead channel's range can lie far below one step of its input. Its gain would then dwarf the others'.

    `input_steps` are the most that one such step moves each channel. No range may pass `top`.
    """
    least = input_steps / MOST_GAIN / 2 ** max(rounding.bits - LOSSLESS_BITS, 0)
    return replace(
        rounding, scale=np.maximum(rounding.scale, np.minimum(least, (top or np.inf) / (2**rounding.bits - 1)))
    )
