"""Heads that differ in how they make a pyramid of bands, and then predict as FCOS does."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hcompile.compiler import ir
from hcompile.compiler.detector import Band
from hcompile.errors import InputError
from hcompile.heads.base import BuiltInHead, Layout, Outputs
from hcompile.heads.folding import Standardised, normalised
from hcompile.heads.towers import LOW_RATE, Predictor, StemmedHead, Tower, group_norm, last_layer, normed, pooled
from hcompile.settings import Settings

HAAR = [[1, 1, 1, 1], [1, -1, 1, -1], [1, 1, -1, -1], [1, -1, -1, 1]]  # of a 2 x 2 block: its mean, and three details


class SlimFcos(BuiltInHead):
    """Three bands, each straight from the features: by a transposed, a 1 x 1 and a strided convolution."""

    LAYOUT = Layout(bands=3, norm=False, hidden=128, variant="slim_fcos")
    RATE, DEPTH = LOW_RATE, 2

    def __init__(self, layout: Layout, channels: int, classes: int, settings: Settings) -> None:
        super().__init__(layout, channels, classes, settings)
        self.entries = nn.ModuleList(self.make_entries(channels))
        self.smooth = nn.ModuleList(Tower(self.width, 1) for _ in self.entries)
        self.coarser = nn.ModuleList(_halving(self.width, self.width) for _ in range(len(self.entries), layout.bands))
        self.predict = Predictor(self, self.width, self.DEPTH, 3)

    def make_entries(self, channels: int) -> list[nn.Module]:
        width = self.width
        return [_doubling(channels, width), normed(nn.Conv2d(channels, width, 1)), normed(_halving(channels, width))]

    @classmethod
    def bands(cls, layout: Layout, grid: ir.Grid) -> list[Band]:
        """The first is twice as fine as the grid. A padded convolution rounds the others' sizes up."""
        if min(grid) < (least := 2 ** (layout.bands - 2)):
            raise InputError(f"{layout.variant} needs a grid of at least {least} a side, not {grid[0]}x{grid[1]}")
        reductions = [2 ** (band - 1) for band in range(layout.bands)]
        return [Band(each, math.ceil(grid[0] / each), math.ceil(grid[1] / each)) for each in reductions]

    def forward(self, features: Tensor) -> Outputs:
        bands = [self.activate(entry(features)) for entry in self.entries]
        bands = [smooth(band, self.activate) for smooth, band in zip(self.smooth, bands, strict=True)]
        for halve in self.coarser:
            bands.append(self.activate(halve(bands[-1])))
        return self.predict(bands, self.activate)


class BaselineFcos(SlimFcos):
    """ViTDet's simple pyramid, which resamples at the features' own width, and FCOS's two further bands."""

    LAYOUT = Layout(bands=5, norm=False, hidden=256, variant="baseline_fcos")
    DEPTH = 4

    def make_entries(self, channels: int) -> list[nn.Module]:
        finer, coarser = [_doubling(channels, channels), nn.GELU()], [normed(_halving(channels, channels)), nn.GELU()]
        return [nn.Sequential(*each, normed(nn.Conv2d(channels, self.width, 1))) for each in (finer, [], coarser)]


class HookFcos(BuiltInHead):
    """A feature pyramid over depth: a band adds its block to all the deeper ones, and deeper bands are coarser."""

    LAYOUT = Layout(bands=4, norm=False, hidden=208, variant="hook_fcos")
    BLOCKS, RATE = (0.25, 0.5, 0.75, 1), LOW_RATE

    def __init__(self, layout: Layout, channels: int, classes: int, settings: Settings) -> None:
        super().__init__(layout, channels, classes, settings)
        self.laterals = nn.ModuleList(nn.Conv2d(channels // len(self.BLOCKS), self.width, 1) for _ in self.BLOCKS)
        self.predict = Predictor(self, self.width, 2, 3)

    def forward(self, features: Tensor) -> Outputs:
        laterals = [lateral(block) for lateral, block in self._blocks(features)]
        sums = list(accumulate(laterals[::-1]))[::-1]
        bands = (self.activate(F.avg_pool2d(x, 2**k) if k else x) for k, x in enumerate(sums))
        return self.predict(bands, self.activate)

    def _blocks(self, features: Tensor) -> Iterator[tuple[nn.Conv2d, Tensor]]:
        return zip(self.laterals, features.chunk(len(self.BLOCKS), 1), strict=True)  # type: ignore[arg-type]

    def training_form(self, features: Tensor) -> AbstractContextManager[None]:
        pairs = enumerate(self._blocks(features))
        return normalised(self, {f"laterals.{k}": Standardised(*pair) for k, pair in pairs})


class Wavelet(StemmedHead):
    """A Haar step splits a band into a mean and three details. Those are mixed, and the mean is split again."""

    LAYOUT = Layout(bands=3, norm=False, hidden=192, variant="wavelet")

    def __init__(self, layout: Layout, channels: int, classes: int, settings: Settings) -> None:
        super().__init__(layout, channels, classes, settings)
        self.mix = nn.Conv2d(len(HAAR) * self.width, self.width, 1)
        self.predict = Predictor(self, self.width, 1)

    def forward(self, features: Tensor) -> Outputs:
        bands = [x := self.activate(self.stem(features))]
        for _ in range(1, self.layout.bands):
            x, *details = haar_step(x)
            bands.append(self.activate(self.mix(torch.cat([x, *details], 1))))
        return self.predict(bands, self.activate)


class DepthFusion(StemmedHead):
    """The stem fuses a shallow and a deep block. One number a location, its depth, then scales and shifts them."""

    LAYOUT = Layout(bands=3, norm=False, hidden=128, variant="depth_fusion")
    BLOCKS = 0.25, 1

    def __init__(self, layout: Layout, channels: int, classes: int, settings: Settings) -> None:
        super().__init__(layout, channels, classes, settings)
        self.norm = group_norm(self.width)  # it bounds the product below, which then compiles without calibration
        self.depth_tower, self.depth = Tower(self.width, 1), last_layer(self.width, 1, 0)
        self.gain, self.shift = last_layer(1, self.width, 1), last_layer(1, self.width, 0)
        self.predict = Predictor(self, self.width, 2, 3)

    def forward(self, features: Tensor) -> Outputs:
        fused = self.activate(self.norm(self.stem(features)))
        depth = self.depth(self.depth_tower(fused, self.activate)).tanh()
        return self.predict(pooled(fused * self.gain(depth) + self.shift(depth), self.layout.bands), self.activate)


def haar_step(x: Tensor) -> list[Tensor]:
    """An odd last row or column is dropped, as in pooling."""
    kernels = x.new_tensor(HAAR).view(-1, 1, 1, 2, 2).repeat(1, x.shape[1], 1, 1, 1) / 4
    return [F.conv2d(x, each, stride=2, groups=x.shape[1]) for each in kernels]


def _doubling(inputs: int, outputs: int) -> nn.Module:
    """A 2 x 2 transposed convolution and a norm, written so that its weight has a row for each output."""
    return nn.Sequential(nn.Conv2d(inputs, 4 * outputs, 1), nn.PixelShuffle(2), group_norm(outputs))


def _halving(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, 2, 1)


HEADS = [Wavelet, DepthFusion, HookFcos, SlimFcos, BaselineFcos]
