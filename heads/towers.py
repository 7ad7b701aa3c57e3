"""What the larger heads are made of: a stem that reads the features, towers, and the prediction layer."""

import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hcompile.heads.base import CLASS_PRIOR, BuiltInHead, Layout, Outputs, as_rows, logit
from hcompile.heads.folding import Standardised, normalised
from hcompile.settings import Settings

GROUPS = 32  # of a group norm, as in FCOS
FEWEST_IN_GROUP = 4  # channels, so that a group still has a deviation on a band of one location
LOW_RATE = 0.05  # of the learning rate that suits the small heads. At 0.25, deep towers barely learn classes

Activation = Callable[[Tensor], Tensor]


class StemmedHead(BuiltInHead):
    """Its `stem`, a 1 x 1 convolution to `layout.hidden` channels, learns on standardised features."""

    RATE = LOW_RATE

    def __init__(self, layout: Layout, channels: int, classes: int, settings: Settings) -> None:
        super().__init__(layout, channels, classes, settings)
        self.stem = nn.Conv2d(channels, self.width, 1)

    def training_form(self, features: Tensor) -> AbstractContextManager[None]:
        return normalised(self, {"stem": Standardised(self.stem, features)})


class Tower(nn.ModuleList):
    """Layers of a convolution, a group norm and the activation, which `forward` is given."""

    def __init__(self, width: int, depth: int, kernel: int = 3) -> None:
        super().__init__(normed(nn.Conv2d(width, width, kernel, padding=kernel // 2, bias=False)) for _ in range(depth))

    def forward(self, x: Tensor, activate: Activation) -> Tensor:
        for layer in self:
            x = activate(layer(x))
        return x


class Predictor(nn.Module):
    """FCOS's head, shared by all bands: a tower for the classes, and one for the boxes and centerness."""

    def __init__(self, head: BuiltInHead, width: int, depth: int, kernel: int = 1) -> None:
        super().__init__()
        self.class_tower, self.box_tower = Tower(width, depth), Tower(width, depth)
        self.classify: nn.Module = last_layer(width, head.classes, logit(CLASS_PRIOR), kernel)
        self.boxes, self.centerness = last_layer(width, 4, 0, kernel), last_layer(width, 1, 0, kernel)
        self.box_starts = nn.Parameter(box_starts(head))

    def forward(self, bands: Iterable[Tensor], activate: Activation) -> Outputs:
        def predict(band: Tensor, start: Tensor) -> Outputs:
            what, where = self.class_tower(band, activate), self.box_tower(band, activate)
            return self.classify(what), self.boxes(where) + start, self.centerness(where)

        return joined(predict(band, self.box_starts[k]) for k, band in enumerate(bands))


def pooled(x: Tensor, count: int) -> list[Tensor]:
    """The simplest pyramid of so many bands."""
    return [F.avg_pool2d(x, 2**band) if band else x for band in range(count)]


def normed(conv: nn.Conv2d) -> nn.Sequential:
    return nn.Sequential(conv, group_norm(conv.out_channels))


def group_norm(width: int) -> nn.GroupNorm:
    return nn.GroupNorm(math.gcd(GROUPS, width, max(width // FEWEST_IN_GROUP, 1)), width)


def last_layer(inputs: int, outputs: int, bias: float, kernel: int = 1) -> nn.Conv2d:
    """A convolution that starts by giving little but `bias`."""
    conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2)
    conv.weight.data *= 0.1
    conv.get_parameter("bias").data.fill_(bias)
    return conv


def box_starts(head: BuiltInHead) -> Tensor:
    """For each band, the log of two of its strides, which is how far a box first reaches."""
    settings = head.settings
    assert settings.grid
    strides = torch.tensor([settings.stride * band.reduction for band in head.bands(head.layout, settings.grid)])
    return (2.0 * (strides if settings.box_units == "pixels" else torch.ones_like(strides))).log()


def joined(bands: Iterable[Outputs]) -> Outputs:
    """From each band's maps [N, K, H, W], [N, 4, H, W] and [N, 1, H, W]."""
    classes, boxes, centerness = (torch.cat([as_rows(x) for x in maps], 1) for maps in zip(*bands, strict=True))
    return classes, boxes, centerness[..., 0]
