"""Heads that relate each patch to others at fixed steps from it. That takes no attention, so Lava can run them."""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hcompile.heads.base import Layout, Outputs
from hcompile.heads.tokens import SMALL_GAIN, FeedForward, ScaledLinear, TokenHead, leads, normed_linear
from hcompile.heads.towers import Activation, box_starts
from hcompile.settings import Settings

Steps = Sequence[tuple[int, int]]  # across and down, in cells

STAR = [(x * far, y * far) for far in (1, 2, 4) for x, y in itertools.product((-1, 0, 1), repeat=2) if x or y]
HALF_SIZES = [(x, y) for x, y in itertools.product((0, 1, 2, 4, 8), repeat=2)]
NARROWING = 8  # how many times narrower than a token is what it shows to others
NEAREST = 8
AGREEMENT = 1.0  # cells, across plus down, within which two votes are for one centre
MARGIN_LOGS = -2, 3  # of the cells by which a box at least reaches past a patch that votes for it


def around(x: Tensor, steps: Steps) -> Tensor:
    """For x [N, H, W, C], the channels of the patch at each step in turn. Beyond the edge they are 0."""
    reach, (_, rows, columns, _) = max(abs(each) for step in steps for each in step), x.shape
    padded = F.pad(x.permute(0, 3, 1, 2), (reach,) * 4).permute(0, 2, 3, 1)
    return torch.cat(
        [padded.narrow(1, reach + down, rows).narrow(2, reach + across, columns) for across, down in steps], 3
    )


def by_step(x: Tensor, steps: Steps) -> Tensor:
    """[N, H, W, steps, C]"""
    return x.unflatten(3, (len(steps), -1))


def weighted_sum(x: Tensor, weights: Tensor) -> Tensor:
    """Of what `around` gives, with a weight for each step."""
    steps = weights.shape[3]
    return (x * weights.repeat_interleave(x.shape[3] // steps, 3)).unflatten(3, (steps, -1)).sum(3)


class MessagePassing(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.send, self.gate = normed_linear(width, width // NARROWING), normed_linear(width, width)
        self.receive, self.feed_forward = nn.Linear(width // NARROWING + len(STAR), width), FeedForward(width)

    def forward(self, x: Tensor, edges: Tensor, activate: Activation) -> Tensor:
        # The edges themselves show which way an object extends.
        received = self.receive(torch.cat([weighted_sum(around(self.send(x), STAR), edges), edges], 3))
        return self.feed_forward(x + self.gate(x).sigmoid() * received, activate)


class FeatureGraph(TokenHead):
    """Of the patches on a star around it, each takes messages from those most like it, through a gate."""

    LAYOUT = Layout(bands=1, norm=False, hidden=256, variant="feature_graph")
    ROUNDS = 4

    def __init__(self, layout: Layout, channels: int, classes: int, settings: Settings) -> None:
        super().__init__(layout, channels, classes, settings)
        self.embed = nn.Linear(self.width, self.width // NARROWING)
        self.rounds = nn.ModuleList(MessagePassing(self.width) for _ in range(self.ROUNDS))
        self.boxes.bias.data += box_starts(self) / SMALL_GAIN

    def forward(self, features: Tensor) -> Outputs:
        x = self.patches(features)
        directions = F.normalize(self.embed(x), dim=3)
        cosines = by_step(around(directions, STAR) * directions.repeat(1, 1, 1, len(STAR)), STAR).sum(4)
        edges = leads(cosines, NEAREST)
        for each in self.rounds:
            x = each(x, edges, self.activate)
        return self.predict(x)


class PatchAssembly(TokenHead):
    """A patch's group is those on a star around it whose votes agree with its own. Their mean is its box's centre."""

    LAYOUT = Layout(bands=1, norm=False, hidden=400, variant="patch_assembly")
    GROUP, DEPTH = [(0, 0), *STAR], 2

    def __init__(self, layout: Layout, channels: int, classes: int, settings: Settings) -> None:
        super().__init__(layout, channels, classes, settings, box_outputs=2)
        width, narrow = self.width, self.width // NARROWING
        self.before, self.after = (nn.ModuleList(FeedForward(width) for _ in range(self.DEPTH)) for _ in range(2))
        self.vote = nn.Sequential(nn.LayerNorm(width), ScaledLinear(width, 2))  # in cells, from the patch
        self.send, self.receive = normed_linear(width, narrow), nn.Linear(narrow + len(self.GROUP), width)
        self.unit = float(box_starts(self).exp()) / 2  # a cell, in the boxes' units

    def forward(self, features: Tensor) -> Outputs:
        x = self.patches(features)
        for block in self.before:
            x = block(x, self.activate)
        own = self.vote(x)
        votes = around(own, self.GROUP) + torch.tensor(self.GROUP, device=x.device).flatten()
        members = (
            1 - by_step((votes - own.repeat(1, 1, 1, len(self.GROUP))).abs(), self.GROUP).sum(4) / AGREEMENT
        ).relu()
        shares = members / members.sum(3, keepdim=True).clamp(min=1)
        x = x + self.receive(torch.cat([weighted_sum(around(self.send(x), self.GROUP), shares), members], 3))
        for block in self.after:
            x = block(x, self.activate)
        classes, margins, centerness = self.predict(x)
        centres, margins = weighted_sum(votes, shares).flatten(1, 2), margins.clamp(*MARGIN_LOGS).exp()
        sides = torch.cat([margins + 2 * (-centres).relu(), margins + 2 * centres.relu()], 2)
        return classes, (sides * self.unit).log(), centerness


class RelationalCorners(TokenHead):
    """Each patch weighs the pairs of a top left and a bottom right patch that it lies midway between."""

    LAYOUT = Layout(bands=1, norm=False, hidden=288, variant="relational_corners")
    DEPTH = 4

    def __init__(self, layout: Layout, channels: int, classes: int, settings: Settings) -> None:
        super().__init__(layout, channels, classes, settings)
        width, rank = self.width, self.width // NARROWING
        self.blocks = nn.ModuleList(FeedForward(width) for _ in range(self.DEPTH))
        self.top_left, self.bottom_right = normed_linear(width, rank), normed_linear(width, rank)
        self.middle, self.receive = normed_linear(width, len(HALF_SIZES)), nn.Linear(rank, width)
        self.start = float(box_starts(self))

    def forward(self, features: Tensor) -> Outputs:
        x = self.patches(features)
        for block in self.blocks:
            x = block(x, self.activate)
        pairs = around(self.top_left(x), [(-a, -b) for a, b in HALF_SIZES]) * around(self.bottom_right(x), HALF_SIZES)
        scores = by_step(pairs, HALF_SIZES).mean(4) + self.middle(x)
        shares = scores.softmax(3)
        classes, boxes, centerness = self.predict(x + self.receive(weighted_sum(pairs, shares)))
        # A pair's box reaches to its patches' far edges. `start` is the log of two cells.
        logs = ((torch.tensor(HALF_SIZES, device=x.device) + 0.5) / 2).log().repeat(1, 2) + self.start
        return classes, boxes + (shares @ logs).flatten(1, 2), centerness + scores.amax(3).flatten(1)


HEADS = [FeatureGraph, PatchAssembly, RelationalCorners]
