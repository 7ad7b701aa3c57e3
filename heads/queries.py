"""Heads with queries: a fixed number of tokens, each of which attends to the patches and gives one box."""

import math

import torch
from torch import Tensor, nn

from hcompile.compiler import ir
from hcompile.compiler.detector import Band
from hcompile.heads.base import CERTAIN, Layout, Outputs, logit
from hcompile.heads.blocks import AttentionBlock, TokenHead, cell_centres, encoded, leads, quiet_linear
from hcompile.runtime.decode import FRAME_LOGITS
from hcompile.settings import Settings

CORNERS = (-1, -1), (1, -1), (-1, 1), (1, 1)  # from a query's point, towards which each attention head first looks
NEAREST_LOOK = 0.025  # of the frame: how far that is in the first block. It doubles with each further one
FIRST_SIZE = 0.12  # of a box, as a share of the frame
CENTRE_GAIN = 0.25  # a box's centre must move far less than the logit of its size does
FADE = 0.5  # a query that makes a cut by less than this, in logits, counts in proportion


class QueryHead(TokenHead):
    """Its queries' reference points are a square lattice. Each attends around its point, and puts its box near it."""

    LOSS, BOX_FORM = "set matching", FRAME_LOGITS
    QUERIES, DEPTH = 100, 2

    def __init__(self, layout: Layout, channels: int, classes: int, settings: Settings) -> None:
        super().__init__(layout, channels, classes, settings)
        self.queries = nn.Parameter(encoded(self.points(), self.width) / 4)
        self.blocks = nn.ModuleList(AttentionBlock(self.width) for _ in range(self.DEPTH))

    @classmethod
    def bands(cls, layout: Layout, grid: ir.Grid) -> list[Band]:
        return [Band(1, 1, cls.QUERIES)]

    def points(self) -> Tensor:
        return cell_centres(*[math.isqrt(self.QUERIES)] * 2)

    def prior(self, features: Tensor, depth: int) -> Tensor:
        """[1, heads, queries, patches]: the log of a Gaussian around the place that each attention head looks at."""
        spread = NEAREST_LOOK * 2**depth
        places = (self.points() + spread * torch.tensor(CORNERS)[:, None]) / spread
        patches = cell_centres(*features.shape[2:]) / spread
        closeness = places @ patches.T - (places.square().sum(2, keepdim=True) + patches.square().sum(1)) / 2
        return closeness[None].to(features.device)

    def first_queries(self, features: Tensor) -> Tensor:
        return self.queries.expand(len(features), -1, -1)

    def predict(self, tokens: Tensor) -> Outputs:
        classes, boxes, centerness = super().predict(tokens)
        points = self.points().to(tokens.device)
        centres = boxes[..., :2] * CENTRE_GAIN + (points / (1 - points)).log()
        return classes, torch.cat([centres, boxes[..., 2:] + logit(FIRST_SIZE)], 2), centerness


class SparseQuery(QueryHead):
    """Learned queries, and two blocks of attention to the patches."""

    LAYOUT = Layout(bands=1, norm=False, hidden=256, variant="sparse_query")

    def forward(self, features: Tensor) -> Outputs:
        patches, x = self.placed_patches(features), self.first_queries(features)
        for depth, block in enumerate(self.blocks):
            x = block(x, self.activate, patches, self.prior(features, depth))
        return self.predict(x)


class AdaptiveQuery(QueryHead):
    """A query is only what a learned probe pools from the patches. The queries then attend to one another."""

    LAYOUT = Layout(bands=1, norm=False, hidden=192, variant="adaptive_query")

    def forward(self, features: Tensor) -> Outputs:
        pooling, mixing = self.get_submodule("blocks.0"), self.blocks[1]
        assert isinstance(pooling, AttentionBlock)
        x = pooling.attend(self.first_queries(features), self.placed_patches(features), self.prior(features, 0))
        return self.predict(mixing(pooling.feed_forward(x, self.activate), self.activate))


class CascadePool(QueryHead):
    """After each block but the last, only the best queries go on. The others stay as they are, and cannot detect."""

    LAYOUT = Layout(bands=1, norm=False, hidden=256, variant="cascade_pool")
    QUERIES, DEPTH, CUTS = 400, 3, (100, 50)

    def __init__(self, layout: Layout, channels: int, classes: int, settings: Settings) -> None:
        super().__init__(layout, channels, classes, settings)
        judges = (nn.Sequential(nn.LayerNorm(self.width), quiet_linear(self.width, 1)) for _ in self.CUTS)
        self.judges = nn.ModuleList(judges)

    def forward(self, features: Tensor) -> Outputs:
        patches = self.placed_patches(features)
        x = self.blocks[0](self.first_queries(features), self.activate, patches, self.prior(features, 0))
        scores, kept = 0, 1
        for depth, (count, judge) in enumerate(zip(self.CUTS, self.judges, strict=True), start=1):
            scores = scores + kept * judge(x)[..., 0]
            kept = kept * (leads(scores, count) / FADE).clamp(max=1)
            x = x.lerp(self.blocks[depth](x, self.activate, patches, self.prior(features, depth)), kept[..., None])
        classes, boxes, centerness = self.predict(x)
        # The scores are part of the centerness, so that the loss teaches the judges.
        return classes, boxes, (scores + centerness).clamp(max=CERTAIN / 2) + CERTAIN * (kept - 1)


HEADS = [AdaptiveQuery, CascadePool, SparseQuery]
