"""What training, saving and pruning ask of every built-in head."""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from torch import Tensor, nn

from hcompile.settings import Settings

Outputs = tuple[Tensor, Tensor, Tensor]  # class logits, box logs, centerness logits

NEIGHBOURS = {"mean": 1, "differences": 2}  # and how many inputs each adds for each channel


@dataclass(frozen=True)
class Layout:
    """With the numbers of channels and classes, all that it takes to build a head. Checkpoints record it."""

    bands: int = 3
    norm: bool = True
    bottleneck: int | None = None
    hidden: int | None = None
    variant: str | None = None  # chooses the class of module
    neighbours: tuple[str, ...] = ()
    blocks: int = 1  # of the backbone, stacked in the features

    @property
    def is_standard(self) -> bool:
        """Whether its tensors alone tell the compiler what it computes."""
        return not (self.variant or self.neighbours)

    @property
    def inputs_a_channel(self) -> int:
        return 1 + sum(NEIGHBOURS[name] for name in self.neighbours)


class BuiltInHead(nn.Module):
    """Takes features [N, C, H, W], and gives `Outputs` with a row for each location of each band."""

    ACTIVATION = "gelu"  # of its hidden layers, unless the settings name another
    ANY_GRID = False  # whether its forward pass never reads a size, so that one trace serves every grid
    WIDE: tuple[str, ...] = ()  # how the names start of the matrices that read all the features with no norm after them

    def __init__(self, layout: Layout, channels: int, classes: int, settings: Settings) -> None:
        super().__init__()
        self.layout, self.classes, self.settings = layout, classes, settings

    @classmethod
    def sizes(cls, layout: Layout, shapes: dict[str, tuple[int, ...]]) -> tuple[int, int]:
        """The numbers of channels and classes of a state dict."""
        raise NotImplementedError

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
