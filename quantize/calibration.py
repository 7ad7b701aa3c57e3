"""What the float head's values look like on calibration features."""

from dataclasses import dataclass

import numpy as np
import torch
from brevitas.core.stats import NegativeMinOrZero, NegativePercentileOrZero

from hcompile.compiler import ir
from hcompile.compiler.ir.floatgraph import FloatGraph, noise
from hcompile.compiler.ir.interpreter import Images
from hcompile.errors import InputError

SAMPLED_LOCATIONS = 12_000
SAMPLED_FLOATS = 2**27  # of all values together
SAMPLED_IMAGES, PROBED_IMAGES = 4, 2
LOSSLESS_BITS = 8


class Overflow(InputError):
    pass


@dataclass(frozen=True)
class Calibration:
    """Lists run over the float graph's values."""

    count: int
    images: np.ndarray  # a few whole ones
    samples: list[torch.Tensor]  # [locations, channels]; values on one grid share their locations
    least: list[np.ndarray]
    most: list[np.ndarray]
    peak_energy: list[float]  # the largest sum of squares at a location

    def span(self, value: ir.Value, bits: int) -> tuple[np.ndarray, np.ndarray]:
        """The range, for each channel, that `bits` are best spent on. It holds 0."""
        if bits >= LOSSLESS_BITS:
            margin = 1 + 0.5 / self.count
            return self.least[value] * margin, self.most[value] * margin
        # About the share of a bell curve that a least-squares quantizer of this width clips at each end.
        tail = NegativePercentileOrZero(75 * 3.3**-bits, stats_reduce_dim=0)
        return tail(self.samples[value]).double().numpy(), -tail(-self.samples[value]).double().numpy()


def calibrate(graph: FloatGraph, images: Images) -> Calibration:
    if not len(images):
        raise InputError("the calibration set is empty")
    lowest = NegativeMinOrZero(stats_reduce_dim=0)
    least: list[torch.Tensor] = []
    negated_most: list[torch.Tensor] = []
    energy = [0.0] * len(graph.ops)
    samples: list[list[torch.Tensor]] = [[] for _ in graph.ops]
    for index in range(len(images)):
        features = torch.tensor(images[index], dtype=torch.float32)
        if not features.isfinite().all():
            raise InputError(f"calibration sample {index} holds NaN or infinity")
        with torch.no_grad():
            values = [value.flatten(0, 2) for value in graph.evaluate(features[None])]
        locations = min(SAMPLED_LOCATIONS, SAMPLED_FLOATS // sum(x.shape[1] for x in values))
        per_image = -(-locations // len(images))
        # amin and amax first: they are several times as fast as the min that Brevitas calls.
        ends = [torch.stack([x.amin(0), x.amax(0)]) for x in values]
        least = [lowest(torch.vstack([x, *least[v : v + 1]])) for v, x in enumerate(ends)]
        negated_most = [lowest(torch.vstack([-x, *negated_most[v : v + 1]])) for v, x in enumerate(ends)]
        for value, x in enumerate(values):
            energy[value] = max(energy[value], float(torch.linalg.vector_norm(x, dim=1).max()) ** 2)
            samples[value].append(x[np.random.default_rng(index).permutation(len(x))[:per_image]])
    if not all(np.isfinite(energy)):
        raise Overflow("the float head overflows on the calibration data")
    if not energy[0]:
        raise InputError("the calibration features are all zero")
    chosen = np.unique(np.linspace(0, len(images) - 1, SAMPLED_IMAGES).astype(int))
    return Calibration(
        len(images),
        np.stack([images[int(index)] for index in chosen]).astype(np.float32),
        [torch.cat(samples.pop(0)) for _ in graph.ops],
        [x.double().numpy() for x in least],
        [-x.double().numpy() for x in negated_most],
        energy,
    )


def probe_images(graph: FloatGraph, calibration: Calibration | None) -> np.ndarray:
    """For measuring what a rounding does to the outputs."""
    return calibration.images[:PROBED_IMAGES] if calibration else noise(graph)
