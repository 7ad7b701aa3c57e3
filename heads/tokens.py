"""What the heads that work on tokens are made of: a transformer's blocks, positions, and a choice of the best few."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hcompile.heads.base import CLASS_PRIOR, Layout, Outputs, logit
from hcompile.heads.towers import Activation, StemmedHead
from hcompile.settings import Settings

ATTENTION_HEADS = 4
EXPANSION = 4  # of the hidden layer in a feed-forward block
SMALL_GAIN = 0.25  # the gain of a layer that would otherwise change too much with each step of training
MOST_WAVES = 8  # across the frame, in an encoded position


class ScaledLinear(nn.Linear):
    """It starts by giving little, and learns slowly. Its gain compiles to nothing."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) * SMALL_GAIN


class TokenHead(StemmedHead):
    """It works on tokens, which have their channels last. A norm at each end bounds all that lies between."""

    RATE = 0.15

    def __init__(self, layout: Layout, channels: int, classes: int, settings: Settings, box_outputs: int = 4) -> None:
        super().__init__(layout, channels, classes, settings)
        self.first_norm, self.last_norm = nn.LayerNorm(self.width), nn.LayerNorm(self.width)
        self.classify, self.centerness = nn.Linear(self.width, classes), ScaledLinear(self.width, 1)
        self.boxes = ScaledLinear(self.width, box_outputs)
        self.classify.weight.data *= SMALL_GAIN
        self.classify.bias.data.fill_(logit(CLASS_PRIOR))

    def patches(self, features: Tensor) -> Tensor:
        """[N, H, W, width]"""
        return self.first_norm(self.stem(features).permute(0, 2, 3, 1))

    def placed_patches(self, features: Tensor) -> Tensor:
        """[N, H W, width], each with its position added."""
        positions = encoded(cell_centres(*features.shape[2:]), self.width)
        return self.patches(features).flatten(1, 2) + positions.to(features.device)

    def predict(self, tokens: Tensor) -> Outputs:
        x = self.last_norm(tokens).flatten(1, -2)
        return self.classify(x), self.boxes(x), self.centerness(x)[..., 0]


class FeedForward(nn.Module):
    """Adds a hidden layer's result to each token."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.up = nn.LayerNorm(width), nn.Linear(width, EXPANSION * width)
        self.down = ScaledLinear(EXPANSION * width, width)

    def forward(self, x: Tensor, activate: Activation) -> Tensor:
        return x + self.down(activate(self.up(self.norm(x))))


class AttentionBlock(nn.Module):
    """Attention and then a feed-forward block. By itself, it makes the tokens attend to one another."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.query, self.key = nn.LayerNorm(width), ScaledLinear(width, width), nn.Linear(width, width)
        self.value, self.out, self.feed_forward = (
            nn.Linear(width, width),
            ScaledLinear(width, width),
            FeedForward(width),
        )

    def split(self, x: Tensor, memory: Tensor | None = None) -> list[Tensor]:
        """Queries, keys and values, as [N, heads, tokens, channels]."""
        x = self.norm(x)
        memory = x if memory is None else memory
        parts = self.query(x), self.key(memory), self.value(memory)
        return [each.unflatten(2, (ATTENTION_HEADS, -1)).transpose(1, 2) for each in parts]

    def finish(self, x: Tensor | int, mixed: Tensor, activate: Activation) -> Tensor:
        """`mixed` is what attention made of the values."""
        return self.feed_forward(x + self.out(mixed.transpose(1, 2).flatten(2)), activate)

    def forward(self, x: Tensor, activate: Activation) -> Tensor:
        queries, keys, values = self.split(x)
        return self.finish(x, F.scaled_dot_product_attention(queries, keys, values), activate)


def normed_linear(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.LayerNorm(inputs), nn.Linear(inputs, outputs))


def cell_centres(rows: int, columns: int) -> Tensor:
    """x and y of each cell of a grid, as shares of the frame."""
    down, across = torch.meshgrid(*((torch.arange(side) + 0.5) / side for side in (rows, columns)), indexing="ij")
    return torch.stack([across.flatten(), down.flatten()], 1)


def encoded(points: Tensor, width: int) -> Tensor:
    """Sines and cosines of x and y."""
    angles = (points[..., None] * (math.pi * (2 * MOST_WAVES) ** torch.linspace(0, 1, width // 4))).flatten(-2)
    return torch.cat([angles.sin(), angles.cos()], -1)


def leads(scores: Tensor, count: int) -> Tensor:
    """How far each of the best `count` scores, along the last axis, lies above the best of the rest. The rest get 0.

    A rank is a sum of comparisons, so this compiles to thresholds. Where two scores all but tie for the last place,
    both lead by next to nothing, so it matters little which of them rounding prefers.
    """
    ranks = (scores[..., None, :] >= scores[..., None]).sum(-1)
    heights = scores - scores.amin(-1, keepdim=True)
    return (heights - (heights * (ranks > count)).amax(-1, keepdim=True)).relu()
