"""The host's part: floats to integers before the graph, and integers to floats after it. Needs only numpy."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

# Calibration never sees the very largest values, so a little clipping is usual. These are in half-widths of a range.
USUAL_EXCESS = 0.25
MOST_EXCESS = 3
MOST_CLIPPED = 0.01
LEAST_USE = 1 / 16
# With a scale for each image. The compiler chooses the finest scale so that these hold.
FEWEST_STEPS = 64  # that an image's largest feature has to take
SLIGHT_DETAIL = 2**11  # in finest steps: features that differ by less hardly move the outputs
COARSEST = 0.25  # a step, as a share of how much features differ
SAMPLED_CHANNELS, SAMPLED_LOCATIONS = 48, 256
CALIBRATE = "compile with --calib on features like these"


class TensorSpec(NamedTuple):
    """How callers hold an input or an output: one image's [locations, channels], or its transpose, in `shape`.

    Images are joined along the first axis.
    """

    name: str  # any text, so never for generated code
    shape: tuple[int, ...]
    channels_first: bool
    dtype: Literal["float32", "float16", "float64", "uint8"] = "float32"
    batch: int | str = "images"  # the first axis, as an ONNX file declares it

    def to_maps(self, x: np.ndarray, grid: tuple[int, int]) -> np.ndarray:
        """As [N, C, H, W]."""
        channels = math.prod(self.shape) // math.prod(grid)
        if self.channels_first:
            return x.reshape(-1, channels, *grid)
        return x.reshape(-1, *grid, channels).transpose(0, 3, 1, 2)

    def from_rows(self, y: np.ndarray) -> np.ndarray:
        """From [N, locations, channels], or [N, locations]."""
        ordered = y.swapaxes(1, -1) if self.channels_first else y
        return ordered.reshape(-1, *self.shape[1:]).astype(self.dtype, copy=False)


class InputFormat(NamedTuple):
    """Arrays hold one value a channel. `max_exponent` is 0 for a calibrated head."""

    scale: np.ndarray
    low: np.ndarray
    high: np.ndarray
    floor: np.ndarray
    ceiling: np.ndarray
    max_exponent: int

    def exponent_limits(self) -> np.ndarray:
        """An image takes one exponent more for each of these that its largest magnitude exceeds."""
        return np.ldexp((self.scale * self.high.astype(np.float32)).min(), np.arange(self.max_exponent))

    def has_exact_reciprocals(self) -> bool:
        """Whether every divisor is a power of two whose reciprocal float32 holds, so that a product gives the same."""
        mantissas, exponents = np.frexp(self.scale)
        return bool((mantissas == 0.5).all() and exponents.min() > -120 and exponents.max() + self.max_exponent < 120)

    def keeps_bytes(self) -> bool:
        """Whether an input of bytes is its own integers."""
        return not self.max_exponent and bool(((self.scale == 1) & (self.low == 0) & (self.high == 255)).all())

    def quantize(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Float features [N, C, H, W] to int32 features [N, H, W, C] and int32 exponents [N]."""
        features = np.asarray(features, np.float32)
        exponents = np.zeros(len(features), np.int32)
        if self.max_exponent:
            peaks = np.abs(features).max(axis=(1, 2, 3))
            exponents += (peaks[:, None] > self.exponent_limits()).sum(axis=1, dtype=np.int32)
        with np.errstate(over="ignore"):
            steps = np.divide(
                features.transpose(0, 2, 3, 1), np.ldexp(self.scale, exponents[:, None, None, None]), order="C"
            )
        np.clip(np.rint(steps, out=steps), self.low.astype(np.float32), self.high.astype(np.float32), out=steps)
        return steps.astype(np.int32), exponents

    def usual_peaks(self) -> tuple[np.ndarray, np.ndarray]:
        """Bounds on -least and most, as [2, C]. An image that passes no upper one, and some lower one, is in range."""
        half_width = (self.ceiling - self.floor) / 2
        return 2 * LEAST_USE * half_width, np.stack([-self.floor, self.ceiling]) + 0.99 * USUAL_EXCESS * half_width

    def objection(self, features: np.ndarray, extremes: np.ndarray | None = None) -> str | None:
        """Why one image's features [C, H, W] would give a wrong result, if they would. `extremes` is [2, C]."""
        least, most = (features.min(axis=(1, 2)), features.max(axis=(1, 2))) if extremes is None else extremes
        peaks = np.maximum(-least, most)
        if not np.isfinite(peaks).all():
            return "hold NaN or infinity"
        if self.max_exponent:
            if peaks.max() > self.ceiling[0]:
                return f"reach {peaks.max():.4g}, beyond this head's range of +-{self.ceiling[0]:.4g}; {CALIBRATE}"
            return self._resolution_violation(features, peaks.max())
        half_width = (self.ceiling - self.floor) / 2
        excess = np.maximum(self.floor - least, most - self.ceiling) / half_width
        clipped = sum(
            np.count_nonzero((features[c] < self.floor[c]) | (features[c] > self.ceiling[c]))
            for c in np.flatnonzero(excess > USUAL_EXCESS)
        )
        # Eight bits are sized to the calibration data; each further bit is room for smaller features.
        use = peaks / half_width * max(1, (self.high - self.low).max() / 255)
        if excess.max() > MOST_EXCESS or clipped > MOST_CLIPPED * features.size:
            channel, fault = excess.argmax(), "far outside"
        elif 0 < use.max() < LEAST_USE:
            channel, fault = use.argmax(), "far smaller than"
        else:
            return None
        return (
            f"span {least[channel]:.4g} to {most[channel]:.4g} in channel {channel}, {fault} its calibrated range of "
            f"{self.floor[channel]:.4g} to {self.ceiling[channel]:.4g}"
        )

    def _resolution_violation(self, features: np.ndarray, peak: float) -> str | None:
        """An image has one scale, which its largest feature sets. That may leave too few steps for the others."""
        finest = float(self.scale.max())
        if 0 < peak < FEWEST_STEPS * finest:
            return f"reach only {peak:.4g}, too little for this head's steps of {finest:.4g}; {CALIBRATE}"
        step = finest * 2.0 ** np.count_nonzero(peak > self.exponent_limits())
        flat = features.reshape(len(features), -1)
        channels, locations = (
            np.array(evenly_spaced(size, most))
            for size, most in zip(flat.shape, (SAMPLED_CHANNELS, SAMPLED_LOCATIONS), strict=True)
        )
        here, beside = (flat[np.ix_(channels, at)].astype(float) for at in (locations, locations - 1))
        # Differences between channels and between neighbours, neither of which an offset or a few outliers move.
        details = np.sort(np.abs([here - np.roll(here, 1, axis=0), here - beside]), axis=1)[:, 2 * len(channels) // 3]
        shares = np.minimum(step / np.hypot(details, SLIGHT_DETAIL * finest), 1) * (details > 0)
        if np.sqrt(np.mean(shares**2, axis=1)).max() <= COARSEST:
            return None
        return (
            f"reach {peak:.4g}, so this head's {int(self.high.max()).bit_length() + 1} bits take steps of {step:.4g}, "
            f"too coarse for differences of {np.quantile(details[details > 0], 0.1):.2g} between them; {CALIBRATE}"
        )


def dequantize(integers: Sequence[np.ndarray], scales: Sequence[np.ndarray]) -> np.ndarray:
    """One output, from each of its parts' integers [N, H, W, C] and scales."""
    parts = (
        part.reshape(len(part), part.shape[1] * part.shape[2], *scale.shape).astype(np.float32) * scale
        for part, scale in zip(integers, scales, strict=True)
    )
    return np.concatenate(list(parts), axis=1)


def evenly_spaced(count: int, most: int) -> list[int]:
    """Indices from the first to the last of `count`."""
    return np.unique(np.linspace(0, count - 1, most, dtype=int)).tolist()
