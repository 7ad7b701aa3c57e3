"""Linear heads that read more than a location's own channels. `fit` solves for them."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hcompile.heads.base import Layout, as_rows
from hcompile.heads.cofiber import split
from hcompile.heads.cofiber_family import CofiberHead
from hcompile.settings import Settings

NEIGHBOURS = {"mean": 1, "differences": 2}  # and how many inputs each adds for each channel
# Clipping gives products and cosines a range, so that they compile without calibration.
LARGEST_FACTOR, LARGEST_ANGLE = 4.0, 1.5 * math.pi


class Expanded(CofiberHead):
    """Its inputs, in order: the channels or their projections, the neighbours of those, products, Fourier features."""

    projection: Tensor  # [projections, channels]
    chosen: Tensor  # the channels that are multiplied
    means: Tensor  # theirs
    deviations: Tensor
    frequencies: Tensor  # [Fourier features, channels]
    phases: Tensor
    gain: Tensor  # of products and Fourier features

    def __init__(self, layout: Layout, channels: int, classes: int, settings: Settings) -> None:
        linear = (layout.projections or channels) * (1 + sum(NEIGHBOURS[name] for name in layout.neighbours))
        super().__init__(layout, linear + math.comb(layout.products + 1, 2) + layout.fourier, classes, settings)
        self.scale_norms = torch.nn.ModuleList()
        buffers = {
            "projection": torch.zeros(layout.projections, channels),
            "chosen": torch.arange(layout.products),
            "means": torch.zeros(layout.products),
            "deviations": torch.ones(layout.products),
            "frequencies": torch.zeros(layout.fourier, channels),
            "phases": torch.zeros(layout.fourier),
            "gain": torch.ones(int(bool(layout.products or layout.fourier))),
        }
        for name, tensor in buffers.items():
            if len(tensor):
                self.register_buffer(name, tensor)

    def inputs(self, features: Tensor) -> list[Tensor]:
        inputs = []
        for band in split(self, features, self.layout.bands):
            own = self.normalized(band.permute(0, 2, 3, 1))
            linear = (F.linear(own, self.projection) if self.layout.projections else own).permute(0, 3, 1, 2)
            curved = [(each * self.gain).permute(0, 3, 1, 2) for each in self.nonlinear(own)]
            inputs.append(as_rows(torch.cat([linear, *self.neighbours(linear), *curved], 1)))
        return inputs

    def neighbours(self, grid: Tensor) -> list[Tensor]:
        """The mean of each 3 x 3 window, and below minus above and right minus left. Edges repeat."""
        parts, padded = [], F.pad(grid, (1, 1, 1, 1), mode="replicate")
        if "mean" in self.layout.neighbours:
            parts.append(F.avg_pool2d(padded, 3, stride=1))
        if "differences" in self.layout.neighbours:
            parts.append(padded[:, :, 2:, 1:-1] - padded[:, :, :-2, 1:-1])
            parts.append(padded[:, :, 1:-1, 2:] - padded[:, :, 1:-1, :-2])
        return parts

    def nonlinear(self, rows: Tensor) -> list[Tensor]:
        parts = []
        if count := self.layout.products:
            factors = ((rows[..., self.chosen] - self.means) / self.deviations).clamp(-LARGEST_FACTOR, LARGEST_FACTOR)
            first, second = np.triu_indices(count)
            parts.append(factors[..., first] * factors[..., second])
        if self.layout.fourier:
            parts.append(F.linear(rows, self.frequencies, self.phases).clamp(-LARGEST_ANGLE, LARGEST_ANGLE).cos())
        return parts
