"""What the float head's values look like on calibration features."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from brevitas.core.stats import NegativePercentileOrZero

from hcompile.compiler import ir
from hcompile.compiler.ir.floatgraph import FloatGraph, noise
from hcompile.compiler.ir.host import evenly_spaced
from hcompile.compiler.ir.interpreter import Images
from hcompile.errors import InputError
from hcompile.terminal import counted

SAMPLED_LOCATIONS = 12_000
SAMPLED_FLOATS, NETWORK_FLOATS = 2**27, 3 * 2**25  # of all values together
FEW_LOCATIONS = 1024  # enough for a channel's deviation, or for a depthwise convolution's few weights
SAMPLED_IMAGES, PROBED_IMAGES = 4, 2
LOSSLESS_BITS = 8
KEPT_EXTREMES = 9

Batch = Any  # maps [N, C, H, W], or a tuple of them where there are several inputs


class Overflow(InputError):
    pass


@dataclass(frozen=True)
class Calibration:
    """Lists run over the float graph's values."""

    count: int
    images: Batch  # a few whole ones
    samples: list[torch.Tensor]  # [locations, channels]
    patches: dict[ir.Value, torch.Tensor]  # what each Conv reads, as [locations, groups, weights of a row]
    least: list[np.ndarray]
    most: list[np.ndarray]
    extremes: list[np.ndarray]  # [2, a few, channels]: the images' greatest values of -x and of x, largest first
    peak_energy: list[float]  # the largest sum of squares at a location

    def operand(self, value: ir.Value, op: ir.Op, scale: np.ndarray) -> torch.Tensor:
        """Samples of what a Dense or a Conv reads, in steps of `scale`, as [locations, groups, weights of a row]."""
        if isinstance(op, ir.Conv):
            return self.patches[value] / torch.tensor(scale[op.read_channels]).float()
        return self.samples[op.inputs[0]][:, None] / torch.tensor(scale).float()

    def span(self, value: ir.Value, bits: int) -> tuple[np.ndarray, np.ndarray]:
        """The range, for each channel, that `bits` are best spent on. It holds 0."""
        if bits >= LOSSLESS_BITS:
            margin = 1 + 0.5 / self.count
            return self.least[value] * margin, self.most[value] * margin
        # About the share of a bell curve that a least-squares quantizer of this width clips at each end.
        tail = NegativePercentileOrZero(75 * 3.3**-bits, stats_reduce_dim=0)
        return tail(self.samples[value]).double().numpy(), -tail(-self.samples[value]).double().numpy()


def calibrate(graph: FloatGraph, images: Images, progress: bool = False, is_network: bool = False) -> Calibration:
    """One image at a time, and each value is freed once it has been read.

    A network has too many values to sample them all alike, so only what its matrices read is sampled in full.
    """
    refuse_empty(images)
    read = {op.inputs[0] for op in graph.ops if isinstance(op, ir.Dense)} if is_network else range(len(graph.ops))
    widths = sum(graph.shapes[value].channels for value in read) + sum(map(_patch_size, graph.ops))
    locations = min(SAMPLED_LOCATIONS, (NETWORK_FLOATS if is_network else SAMPLED_FLOATS) // max(widths, 1))
    observers = [
        _Observer(
            op,
            locations if value in read else FEW_LOCATIONS,
            FEW_LOCATIONS if is_depthwise(op) else locations,
            len(images),
        )
        for value, op in enumerate(graph.ops)
    ]
    for index in counted("calibrate", range(len(images)), progress):
        features = list(map(torch.from_numpy, finite_image(images, index)))
        with torch.no_grad():
            graph.evaluate(features, dict(enumerate(observers)), outputs_only=True)
    if not all(np.isfinite(each.energy) for each in observers):
        raise Overflow("the float head overflows on the calibration data")
    if not all(observers[value].energy for value in graph.inputs):
        raise InputError("the calibration features are all zero")
    extremes = [each.extremes.double().numpy() for each in observers]
    return Calibration(
        len(images),
        batch_of(images, evenly_spaced(len(images), SAMPLED_IMAGES)),
        [each.samples.rows for each in observers],
        {value: each.patches.rows for value, each in enumerate(observers) if isinstance(each.op, ir.Conv)},
        [-each[0, 0].clip(0) for each in extremes],
        [each[1, 0].clip(0) for each in extremes],
        extremes,
        [each.energy for each in observers],
    )


def refuse_empty(images: Images) -> None:
    if not len(images):
        raise InputError("the calibration set is empty")


def finite_image(images: Images, index: int) -> tuple[np.ndarray, ...]:
    """A batch of one for each input."""
    arrays = arrays_of(batch_of(images, [index]))
    if not all(np.isfinite(x).all() for x in arrays):
        raise InputError(f"calibration sample {index} holds NaN or infinity")
    return arrays


def batch_of(images: Images, indices: Iterable[int]) -> Batch:
    chosen = [images[index] for index in indices]
    if isinstance(chosen[0], tuple):
        return tuple(np.array(each, np.float32) for each in zip(*chosen, strict=True))
    return np.array(chosen, np.float32)


def arrays_of(batch: Batch) -> tuple[np.ndarray, ...]:
    return batch if isinstance(batch, tuple) else (batch,)


def scaled_by(batch: Batch, gain: float) -> Batch:
    return each_of(batch, lambda x: x * gain)


def each_of(batch: Batch, function: Callable[[np.ndarray], np.ndarray]) -> Batch:
    return tuple(map(function, batch)) if isinstance(batch, tuple) else function(batch)


def _patch_size(op: ir.Op) -> int:
    return op.weight.shape[1] * op.groups if isinstance(op, ir.Conv) and not is_depthwise(op) else 0


def is_depthwise(op: ir.Op) -> bool:
    """Whether each output reads one channel of several."""
    return isinstance(op, ir.Conv) and op.groups > 1 and op.weight.shape[1] == op.window.size


class _Samples:
    """The same number of locations from each image."""

    def __init__(self, locations: int, images: int) -> None:
        self.per_image, self.images, self.seen, self.rows = -(-locations // images), images, 0, torch.empty(0)

    def chosen(self, count: int) -> np.ndarray:
        return np.random.default_rng(self.seen).choice(count, min(self.per_image, count), replace=False)

    def add(self, rows: torch.Tensor) -> None:
        if not self.seen:
            self.rows = torch.empty(self.images * len(rows), *rows.shape[1:])
        self.rows[self.seen * len(rows) :][: len(rows)] = rows
        self.seen += 1


class _Observer:
    """A change to the float graph that changes nothing."""

    def __init__(self, op: ir.Op, locations: int, patches: int, images: int) -> None:
        self.op, self.extremes, self.energy = op, torch.empty(0), 0.0
        self.samples = _Samples(locations, images)
        self.patches = _Samples(patches, images)

    def __call__(self, y: torch.Tensor, inputs: list[torch.Tensor]) -> torch.Tensor:
        x = y.flatten(0, 2)
        ends = torch.cat([self.extremes, torch.stack([-x.amin(0), x.amax(0)])[:, None]], dim=1)
        self.extremes = ends.sort(dim=1, descending=True).values[:, :KEPT_EXTREMES]
        self.energy = float(np.maximum(self.energy, torch.linalg.vector_norm(x, dim=1).max().item() ** 2))
        self.samples.add(x[self.samples.chosen(len(x))])
        if isinstance(self.op, ir.Conv):
            self.patches.add(patches_at(self.op, inputs[0][0], np.divmod(self.patches.chosen(len(x)), y.shape[2])))
        return y


def patches_at(op: ir.Conv, x: torch.Tensor, places: tuple[np.ndarray, np.ndarray]) -> torch.Tensor:
    """What the outputs at these rows and columns read."""
    height, width = x.shape[:2]
    rows, columns = (taps[:, at].T for taps, at in zip(op.window.taps((height, width)), places, strict=True))
    rows, columns = rows[:, :, None], columns[:, None]
    inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    taps = x[rows.clip(0, height - 1), columns.clip(0, width - 1)] * torch.tensor(inside)[..., None]
    return taps.view(len(taps), op.window.size, op.groups, -1).transpose(1, 2).flatten(2)


def probe_images(graph: FloatGraph, calibration: Calibration | None = None, count: int = PROBED_IMAGES) -> Batch:
    """For measuring what a rounding does to the outputs. Without calibration, it is one image of noise."""
    return each_of(calibration.images, lambda x: x[:count]) if calibration else noise(graph)
