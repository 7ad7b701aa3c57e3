"""Compares a network's outputs with the float model's, channel by channel, whatever they mean."""

from collections.abc import Sequence

import numpy as np

from hcompile.compiler.ir.host import TensorSpec
from hcompile.verify.report import OutputError

FEWEST_LOCATIONS = 16  # with fewer, a channel's spread says too little, and the output counts as one channel
LEAST_SPREAD = 0.01  # of probabilities, whose last digits do not matter


def channel_sums(found: Sequence[np.ndarray], exact: Sequence[np.ndarray], specs: Sequence[TensorSpec]) -> list[bytes]:
    """For one image, and each output: its channels' mean squared error, and the float model's mean and mean square."""
    sums = []
    for ours, theirs, spec in zip(found, exact, specs, strict=True):
        ours, theirs = (_by_channel(np.asarray(each, float), spec) for each in (ours, theirs))
        sums.append(np.stack([np.square(ours - theirs).mean(1), theirs.mean(1), np.square(theirs).mean(1)]).tobytes())
    return sums


def _by_channel(y: np.ndarray, spec: TensorSpec) -> np.ndarray:
    rows = y.reshape(len(y), -1) if spec.channels_first else y.reshape(-1, y.shape[-1]).T
    return rows if rows.shape[1] >= FEWEST_LOCATIONS else y.reshape(1, -1)


def output_errors(by_image: Sequence[Sequence[bytes]], specs: Sequence[TensorSpec]) -> list[OutputError]:
    """Channels may differ in units, as pixels and probabilities do, so each is measured by its own spread.

    One that hardly varies on these images, as a rare class does, is measured by the others'.
    """
    errors = []
    for spec, sums in zip(specs, zip(*by_image, strict=True), strict=True):
        squared_error, mean, square = np.frombuffer(b"".join(sums)).reshape(len(sums), 3, -1).mean(axis=0)
        spread = np.sqrt(np.maximum(square - mean**2, 0))
        is_share = (mean >= 0) & (square <= mean)  # as whatever lies from 0 to 1 is
        usual_share = max(np.sqrt(np.sum(spread[is_share] ** 2) / max(is_share.sum(), 1)), LEAST_SPREAD)
        least = np.maximum(np.median(spread), np.where(is_share, usual_share, 1e-3 * np.sqrt(square.mean()) + 1e-30))
        relative = np.sqrt(squared_error) / np.maximum(spread, least)
        figures = np.sqrt(squared_error.mean()), np.sqrt(np.mean(relative**2)), relative.max()
        errors.append(OutputError(spec.name, *np.nan_to_num(figures, nan=1e30, posinf=1e30).tolist()))
    return errors
