"""A transformer over the patches."""

from torch import Tensor, nn

from hcompile.heads.base import Layout, Outputs
from hcompile.heads.tokens import SMALL_GAIN, AttentionBlock, TokenHead
from hcompile.heads.towers import box_starts
from hcompile.settings import Settings

DEPTH = 6


class MutualAttention(TokenHead):
    """In each block every patch attends to all the others. Then each gives a box."""

    LAYOUT = Layout(bands=1, norm=False, hidden=256, variant="mutual_attention")

    def __init__(self, layout: Layout, channels: int, classes: int, settings: Settings) -> None:
        super().__init__(layout, channels, classes, settings)
        self.blocks = nn.ModuleList(AttentionBlock(self.width) for _ in range(DEPTH))
        self.boxes.bias.data += box_starts(self) / SMALL_GAIN

    def forward(self, features: Tensor) -> Outputs:
        x = self.placed_patches(features)
        for block in self.blocks:
            x = block(x, self.activate)
        return self.predict(x)


HEADS = [MutualAttention]
