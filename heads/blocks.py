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
MOST_WAVES = 8  # across the frame, in an encoded position


class TokenHead(StemmedHead):
    """It works on tokens, which have their channels last. A norm at each end bounds all that lies between."""

    RATE = 0.15

    def __init__(self, layout: Layout, channels: int, classes: int, settings: Settings, box_outputs: int = 4) -> None:
        super().__init__(layout, channels, classes, settings)
        self.first_norm, self.last_norm = nn.LayerNorm(self.width), nn.LayerNorm(self.width)
        self.classify = quiet_linear(self.width, classes, logit(CLASS_PRIOR))
        self.boxes, self.centerness = quiet_linear(self.width, box_outputs), quiet_linear(self.width, 1)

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
        self.down = quiet_linear(EXPANSION * width, width)

    def forward(self, x: Tensor, activate: Activation) -> Tensor:
        return x + self.down(activate(self.up(self.norm(x))))


class AttentionBlock(nn.Module):
    """Attention and then a feed-forward block. Without a `memory`, the tokens attend to one another."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.out, self.feed_forward = nn.LayerNorm(width), quiet_linear(width, width), FeedForward(width)
        self.query, self.key, self.value = (nn.Linear(width, width) for _ in range(3))

    def attend(self, x: Tensor, memory: Tensor | None = None, prior: Tensor | None = None) -> Tensor:
        """`prior` is added to the scores, which are [heads, tokens, keys]."""
        x = self.norm(x)
        memory = x if memory is None else memory
        parts = self.query(x), self.key(memory), self.value(memory)
        q, k, v = (each.unflatten(2, (ATTENTION_HEADS, -1)).transpose(1, 2) for each in parts)
        return self.out(F.scaled_dot_product_attention(q, k, v, prior).transpose(1, 2).flatten(2))

    def forward(
        self, x: Tensor, activate: Activation, memory: Tensor | None = None, prior: Tensor | None = None
    ) -> Tensor:
        return self.feed_forward(x + self.attend(x, memory, prior), activate)


def quiet_linear(inputs: int, outputs: int, bias: float = 0) -> nn.Linear:
    """One that starts by giving little but `bias`."""
    layer = nn.Linear(inputs, outputs)
    layer.weight.data *= 0.2
    layer.bias.data.fill_(bias)
    return layer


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
