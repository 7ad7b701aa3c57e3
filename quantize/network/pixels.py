"""Finds the 256 levels of an input that was made from an image's bytes, so that it is not rounded again."""

import numpy as np

from hcompile.quantize.network.epilogue import half_up
from hcompile.quantize.plan import Rounding

FEWEST_LEVELS = 32
TOLERANCE = 0.15  # of a step; float16 keeps a normalised pixel within this
TIE_MARGIN, MOST_FINER_BITS = 0.02, 2


def pixel_levels(images: np.ndarray, least: np.ndarray, most: np.ndarray) -> np.ndarray | None:
    """[channels, 256], if `images` [N, C, H, W] and each channel's calibrated ends lie on such levels."""
    rows = []
    for channel, ends in zip(images.swapaxes(0, 1), zip(least, most, strict=True), strict=True):
        if (levels := _levels(np.union1d(channel, ends).astype(float))) is None:
            return None
        rows.append(levels)
    return np.array(rows)


def _levels(seen: np.ndarray) -> np.ndarray | None:
    if not FEWEST_LEVELS <= len(seen) <= 256:
        return None
    gaps = np.diff(seen)
    counts = np.append(0, np.cumsum(np.rint(gaps / np.median(gaps[gaps < 1.5 * gaps.min()]))))
    step, start = np.polyfit(counts, seen, 1)
    if counts[-1] > 255 or np.abs(start + step * counts - seen).max() > TOLERANCE * step:
        return None
    # The images may lack the darkest or the brightest pixels. Levels start at 0 if they can; else both ends get room.
    spare, above_zero = 255 - counts[-1], start / step
    missing = round(above_zero) if -TOLERANCE < above_zero < spare + TOLERANCE else spare // 2
    return start + step * (np.arange(256) - missing)


def pixel_rounding(levels: np.ndarray, finer: int = 0) -> Rounding:
    """In steps that are so many bits finer than the levels' own. Halves go up."""
    scale = (levels[:, -1] - levels[:, 0]) / 255 / 2**finer
    low, high = half_up(levels[:, [0, -1]].T / scale).astype(np.int64)
    return Rounding(8 + finer, scale, low, high)


def bits_against_ties(levels: np.ndarray) -> int:
    """The host rounds halves to even, which would merge levels such as k - 127.5. Finer steps keep them apart."""
    starts = levels[:, 0] / pixel_rounding(levels).scale
    for bits in range(MOST_FINER_BITS + 1):
        tie = 0.5 - bool(bits) / 2 ** (bits + 1)  # the fraction at which a level is rounded either way
        if (np.abs(starts % 1 - tie) > TIE_MARGIN).all():
            return bits
    return 0
