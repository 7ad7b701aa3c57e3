"""Chooses the fixed part of an expanded head: its random matrices, and the channels that it multiplies."""

import math

import torch

from hcompile.heads.base import Layout
from hcompile.heads.cofiber_family import CofiberHead
from hcompile.heads.expanded import Expanded
from hcompile.train.examples import Examples
from hcompile.train.ridge import RIDGE, gather, penalised, solve, spread

GAIN = 0.25  # of the channels' deviation. Smaller inputs need larger weights, so the ridge holds them back more


@torch.no_grad()
def prepare(head: Expanded, examples: Examples, seed: int, progress: bool) -> None:
    """Products and Fourier features take a pass over the images, in which a plain head is fitted."""
    layout, random = head.layout, torch.Generator().manual_seed(seed)
    if layout.projections:
        head.projection.normal_(0, examples.channels**-0.5, generator=random)
    if not (layout.products or layout.fourier):
        return
    plain = CofiberHead(Layout(layout.bands, layout.norm), examples.channels, head.classes, head.settings)
    positives, background = gather(plain, examples, seed, progress)
    solve(plain, positives, background, RIDGE)
    means, covariance = spread(positives.sums()[0])
    variances = penalised(covariance, RIDGE).diagonal()  # none is 0
    head.gain.fill_(GAIN * variances.mean().sqrt())
    if layout.products:
        effects = plain.reg_weight.square().sum(0) * variances
        head.chosen.copy_(effects.topk(layout.products).indices.sort().values)
        head.means.copy_(means[head.chosen])
        head.deviations.copy_(variances[head.chosen].sqrt())
    if layout.fourier:
        # Each angle varies by about one radian. Half a turn of phases will do, since a weight can take either sign.
        head.frequencies.normal_(0, float(variances.sum()) ** -0.5, generator=random)
        head.phases.uniform_(-math.pi / 2, math.pi / 2, generator=random).sub_(head.frequencies @ means.float())
