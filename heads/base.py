"""What training, saving and pruning ask of every built-in head."""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hcompile.compiler import ir
from hcompile.compiler.detector import Band
from hcompile.compiler.ir.expression import ACTIVATIONS
from hcompile.errors import InputError
from hcompile.settings import Settings

Outputs = tuple[Tensor, Tensor, Tensor]  # class logits, box logs, centerness logits

CLASS_PRIOR = 0.01
CERTAIN = 8.0  # the centerness logit of a head that has no use for one


@dataclass(frozen=True)
class Layout:
    """With the numbers of channels and classes, all that it takes to build a head. Checkpoints record it."""

    bands: int = 3
    norm: bool = True
    bottleneck: int | None = None
    hidden: int | None = None
    variant: str | None = None  # chooses the class of module
    neighbours: tuple[str, ...] = ()
    projections: int = 0
    products: int = 0
    fourier: int = 0
    blocks: int = 1  # of the backbone, stacked in the features

    @property
    def is_standard(self) -> bool:
        """Whether its tensors alone tell the compiler what it computes."""
        return not (self.variant or self.neighbours or self.projections or self.products or self.fourier)


class BuiltInHead(nn.Module):
    """Takes features [N, C, H, W], and gives `Outputs` with a row for each location of each band."""

    LAYOUT: Layout  # of a variant, whose name is the head's
    ACTIVATION = "relu"  # of its hidden layers, unless the settings name another
    LOSS: str | None = None  # one of the trainer's `OBJECTIVES`, where the recipe's own does not suit it
    BOX_FORM = "logs"
    BLOCKS: tuple[float, ...] = (1,)  # those that it reads, as shares of the backbone's depth; if none, all it is given
    RATE = 1.0  # its share of the aligned recipe's learning rate
    WIDE: tuple[str, ...] = ()  # how the names start of the matrices that read all the features with no norm after them
    ANY_GRID = False  # whether its forward pass never reads a size, so that one trace serves every grid

    def __init__(self, layout: Layout, channels: int, classes: int, settings: Settings) -> None:
        super().__init__()
        self.layout, self.classes, self.settings = layout, classes, settings
        self.width = layout.hidden or 0
        self.register_forward_pre_hook(lambda head, inputs: head.own_blocks(*inputs))

    @classmethod
    def choose_blocks(cls, count: int) -> list[int]:
        """The positions of those that it reads, among so many."""
        return [math.ceil(share * count) - 1 for share in cls.BLOCKS] or list(range(count))

    def own_blocks(self, features: Tensor) -> Tensor:
        """What `forward` is given."""
        if len(chosen := self.choose_blocks(self.layout.blocks)) == self.layout.blocks:
            return features
        blocks = features.chunk(self.layout.blocks, 1)
        return torch.cat([blocks[position] for position in chosen], 1)

    @classmethod
    def bands(cls, layout: Layout, grid: ir.Grid) -> list[Band]:
        """Each is half as fine as the last."""
        if min(grid) < (least := 2 ** (layout.bands - 1)):
            raise InputError(f"{layout.bands} bands need a grid of at least {least} a side, not {grid[0]}x{grid[1]}")
        return [Band(2**band, grid[0] >> band, grid[1] >> band) for band in range(layout.bands)]

    def activate(self, x: Tensor) -> Tensor:
        name = self.settings.activation or (self.ACTIVATION if self.layout.hidden else "none")
        return ACTIVATIONS[name](x) if name in ACTIVATIONS else x

    def training_form(self, features: Tensor) -> AbstractContextManager[None]:
        """Within this it may have layers that only help it learn. `features` are a sample of what it will see."""
        return nullcontext()

    def matrices(self) -> dict[str, nn.Parameter]:
        """The weights that are pruned and rounded. A convolution's has a row for each output, once flattened."""
        return {name: each for name, each in self.named_parameters() if name.endswith("weight") and each.ndim > 1}


def as_rows(band: Tensor) -> Tensor:
    return band.flatten(2).transpose(1, 2)


def logit(probability: float) -> float:
    return math.log(probability / (1 - probability))


def sides_of(size: Tensor, offset: Tensor) -> Tensor:
    """Box logs, from the logs of width and height and the logits of where the location lies across each."""
    return torch.cat([size + F.logsigmoid(offset), size + F.logsigmoid(-offset)], 2)
