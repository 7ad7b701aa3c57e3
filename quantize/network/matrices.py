"""Rounds a network's matrices, to scales that make each layer's gains whole numbers."""

from typing import NamedTuple

import numpy as np
import torch

from hcompile.compiler import ir
from hcompile.quantize.calibration import is_depthwise
from hcompile.quantize.matrices import mean_error
from hcompile.quantize.network.epilogue import LEAST_SHIFT, MOST_SHIFT, half_up, usual_shift
from hcompile.quantize.plan import Weights
from hcompile.quantize.weights import DEPTHWISE_BITS, integers_and_scales, rounded_depthwise, rounded_layer, row_peaks
from hcompile.settings import Settings

USUAL_GAIN = 12  # at least; rounding a smaller one up would waste much of a row's range
LEAST_SPREAD_BITS, MARGIN = 2, 1.4  # of the gains in a narrow accumulator; a row's may come out larger than planned
COPY_RUN = 4  # channels; byte products take so many at a time
MOST_COPIES = 1 / 8  # of the channels
PEAK_POWER = 8


class ResultSteps(NamedTuple):
    """The steps that a matrix's rows are rounded to afterwards, and their width."""

    scale: np.ndarray
    bits: int


def rounded_matrix(
    op: ir.Dense | ir.Conv,
    weight: np.ndarray,
    samples: torch.Tensor,
    result: ResultSteps | None,
    settings: Settings,
    paired: bool,
) -> Weights:
    """`weight` and `samples` are for the input's integers. The mean error goes into the bias."""
    peaks, bits = row_peaks(weight), DEPTHWISE_BITS if is_depthwise(op) else settings.weight_bits
    finest = peaks / (2 ** (bits - 1) - 1)
    unit = result and _unit(finest, result, settings.accumulator_bits)
    if is_depthwise(op):
        integers, scale = rounded_depthwise(weight, None if settings.rounding == "nearest" else samples, unit)
    else:
        rows, centred = weight / peaks[:, None], samples - samples.mean(0)
        layer = rounded_layer(rows, bits, paired, centred, settings.rounding, None if unit is None else unit / peaks)
        integers, scale = integers_and_scales(layer)
        scale = scale * peaks
    scale = scale if unit is None else np.where(integers.any(axis=1), scale, unit)
    return Weights(integers, scale, mean_error(weight - integers * scale[:, None], samples))


def _unit(finest: np.ndarray, result: ResultSteps, accumulator_bits: int | None) -> np.ndarray:
    """What each row's scale is a whole multiple of: a gain of 1, at the shift that the layer will have."""
    gains = finest / result.scale
    needed = int(np.ceil(np.log2(USUAL_GAIN / np.median(gains))))
    spare = (accumulator_bits or 31) - 1 - result.bits - LEAST_SPREAD_BITS
    if not accumulator_bits or spare < LEAST_SHIFT:
        return result.scale / 2 ** int(np.clip(needed, usual_shift(result.bits), MOST_SHIFT))
    # One clip before the gain keeps all rows within a narrow accumulator only if their gains are alike.
    shift = int(np.clip(needed, LEAST_SHIFT, min(spare, MOST_SHIFT)))
    least = np.ceil(MARGIN * gains.max() * 2**shift / 2 ** (spare + LEAST_SPREAD_BITS - shift))
    return result.scale / 2**shift * np.where(gains * 2**shift < least, least, 1)


def with_input_error(weights: Weights, samples: torch.Tensor) -> Weights:
    """Normalised pixels all lie the same fraction of a step from their integers, which the bias makes up for."""
    lost = samples - torch.from_numpy(half_up(samples.numpy()))
    return weights._replace(bias=weights.bias + mean_error(weights.integers * weights.scale[:, None], lost))


def with_copies(sizes: np.ndarray, harms: np.ndarray) -> list[tuple[np.ndarray, float]]:
    """Channels to read, some several times, and the share of the squared error that is left then. The fewest first.

    `sizes` [rows, channels] are the largest weights. One that is far larger than the rest sets every row's scale,
    unless copies of it share its weights. `harms` says what each row's squared scale costs.
    """
    channels, options = sizes.shape[1], []
    counts, before = np.ones(channels, np.int64), harms @ sizes.max(axis=1) ** 2
    for added in range(1, max(int(channels * MOST_COPIES), COPY_RUN) + 1):
        peaks = row_peaks(shares := sizes / counts)
        counts[((harms * peaks**2) @ (shares / peaks[:, None]) ** PEAK_POWER).argmax()] += 1
        if (channels + added) % COPY_RUN == 0:
            read = np.append(np.arange(channels), np.arange(channels).repeat(counts - 1))
            options.append((read, harms @ (sizes / counts).max(axis=1) ** 2 / before))
    return options


def copied(columns: np.ndarray, channels: np.ndarray, taps: int) -> np.ndarray:
    """From [..., taps x channels] to the same for the channels that are read."""
    return columns.reshape(*columns.shape[:-1], taps, -1)[..., channels].reshape(*columns.shape[:-1], -1)
