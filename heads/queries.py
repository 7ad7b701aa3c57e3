"""Heads with queries: a fixed number of tokens, each of which attends to the patches and gives one box."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hcompile.compiler import ir
from hcompile.compiler.detector import Band
from hcompile.heads.base import CERTAIN, Layout, Outputs, logit
from hcompile.heads.tokens import SMALL_GAIN, AttentionBlock, TokenHead, cell_centres, encoded, leads, normed_linear
from hcompile.heads.towers import LOW_RATE
from hcompile.settings import FRAME_LOGITS, Settings

CORNERS = (-1, -1), (1, -1), (-1, 1), (1, 1)  # from a query's point, towards which each attention head first looks
SPREAD = 0.04  # of the frame: how far away it looks, and how widely
FIRST_SIZE = 0.08  # of a box, as a share of the frame
CENTRE_GAIN = 0.4  # a box's centre must move less than the logit of its size does
FADE = 0.5  # a query that makes a cut by less than this, in logits, counts in proportion


class Patches(NamedTuple):
    tokens: Tensor  # [N, patches, width]
    places: Tensor  # [patches, 2], as the logits of shares of the frame
    prior: Tensor  # [1, heads, queries, patches], which is added to attention's scores


class QueryHead(TokenHead):
    """Each query attends around its own point of a square lattice. Its box lies near where it looks."""

    BOX_FORM = FRAME_LOGITS  # so it learns by set matching
    QUERIES, DEPTH, RATE = 100, 2, LOW_RATE

    def __init__(self, layout: Layout, channels: int, classes: int, settings: Settings) -> None:
        super().__init__(layout, channels, classes, settings)
        self.queries = nn.Parameter(encoded(self.points(), self.width) * SMALL_GAIN)
        self.blocks = nn.ModuleList(AttentionBlock(self.width) for _ in range(self.DEPTH))

    @classmethod
    def bands(cls, layout: Layout, grid: ir.Grid) -> list[Band]:
        return [Band(1, 1, cls.QUERIES)]

    def points(self) -> Tensor:
        return cell_centres(*[math.isqrt(self.QUERIES)] * 2)

    def start(self, features: Tensor) -> tuple[Tensor, Patches]:
        """The queries, and what they attend to. The prior is the log of a Gaussian, at least half a cell wide."""
        cells, spread = cell_centres(*features.shape[2:]), max(SPREAD, 0.5 / min(features.shape[2:]))
        targets = self.points() + spread * torch.tensor(CORNERS)[:, None]
        squares = targets.square().sum(2, keepdim=True) + cells.square().sum(1) - 2 * targets @ cells.T
        places, prior = (each.to(features.device) for each in (cells.logit(), squares[None] / (-2 * spread**2)))
        return self.queries.expand(len(features), -1, -1), Patches(self.placed_patches(features), places, prior)

    def look(self, block: nn.Module, x: Tensor, patches: Patches, is_residual: bool = True) -> tuple[Tensor, Tensor]:
        """The queries after a block, and the mean of the places that each attended to."""
        assert isinstance(block, AttentionBlock)
        queries, keys, values = block.split(x, patches.tokens)
        values = torch.cat([values, patches.places.expand(*values.shape[:3], 2)], 3)
        mixed = F.scaled_dot_product_attention(queries, keys, values, patches.prior)
        return block.finish(x if is_residual else 0, mixed[..., :-2], self.activate), mixed[..., -2:].mean(1)

    def detect(self, x: Tensor, centres: Tensor) -> Outputs:
        classes, boxes, centerness = self.predict(x)
        centres, sizes = centres + boxes[..., :2] * CENTRE_GAIN, boxes[..., 2:] + logit(FIRST_SIZE)
        return classes, torch.cat([centres, sizes], 2), centerness


class SparseQuery(QueryHead):
    """Learned queries, and two blocks of attention to the patches."""

    LAYOUT = Layout(bands=1, norm=False, hidden=256, variant="sparse_query")

    def forward(self, features: Tensor) -> Outputs:
        x, patches = self.start(features)
        for block in self.blocks:
            x, centres = self.look(block, x, patches)
        return self.detect(x, centres)


class AdaptiveQuery(QueryHead):
    """A query is only what attention pools from the patches for it. The queries then attend to one another."""

    LAYOUT = Layout(bands=1, norm=False, hidden=192, variant="adaptive_query")

    def forward(self, features: Tensor) -> Outputs:
        pooling, mixing = self.blocks
        x, centres = self.look(pooling, *self.start(features), is_residual=False)
        return self.detect(mixing(x, self.activate), centres)


class CascadePool(QueryHead):
    """After each block but the last, only the best queries go on. The others stay as they are, and cannot detect."""

    LAYOUT = Layout(bands=1, norm=False, hidden=256, variant="cascade_pool")
    QUERIES, DEPTH, CUTS = 400, 3, (100, 50)

    def __init__(self, layout: Layout, channels: int, classes: int, settings: Settings) -> None:
        super().__init__(layout, channels, classes, settings)
        self.judges = nn.ModuleList(normed_linear(self.width, 1) for _ in self.CUTS)

    def forward(self, features: Tensor) -> Outputs:
        (x, patches), (first, *later) = self.start(features), self.blocks
        x, centres = self.look(first, x, patches)
        scores, kept = x.new_zeros(()), x.new_ones(())
        for block, judge, count in zip(later, self.judges, self.CUTS, strict=True):
            scores = scores + kept * judge(x)
            kept = kept * (leads(scores[..., 0], count)[..., None] / FADE).clamp(max=1)
            x, centres = (
                old.lerp(new, kept) for old, new in zip((x, centres), self.look(block, x, patches), strict=True)
            )
        classes, boxes, centerness = self.detect(x, centres)
        # The scores are part of the centerness, so that the loss teaches the judges.
        centerness = (scores + centerness[..., None]).clamp(max=CERTAIN / 2) + CERTAIN * (kept - 1)
        return classes, boxes, centerness[..., 0]


HEADS = [AdaptiveQuery, CascadePool, SparseQuery]
