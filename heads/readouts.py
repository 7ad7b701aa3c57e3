"""Heads that differ in how they read classes or boxes out of a tower of convolutions."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hcompile.heads.base import CERTAIN, CLASS_PRIOR, BuiltInHead, Layout, Outputs, as_rows, logit, sides_of
from hcompile.heads.towers import LOW_RATE, Predictor, StemmedHead, Tower, box_starts, last_layer, normed, pooled
from hcompile.settings import Settings

SHARPNESS = 20  # logits, for a cosine of 1
SCALE_BINS = 8  # an octave apart, from half a stride


class Cosine(nn.Module):
    """Class logits from the cosine between a location's embedding and each class's prototype."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.embed, self.prototypes = nn.Conv2d(width, width, 1), last_layer(width, classes, logit(CLASS_PRIOR))

    def forward(self, x: Tensor) -> Tensor:
        prototypes = SHARPNESS * F.normalize(self.prototypes.weight)
        return F.conv2d(F.normalize(self.embed(x)), prototypes, self.prototypes.bias)


class PrototypeContrastive(StemmedHead):
    LAYOUT = Layout(bands=3, norm=False, hidden=256, variant="prototype_contrastive")

    def __init__(self, layout: Layout, channels: int, classes: int, settings: Settings) -> None:
        super().__init__(layout, channels, classes, settings)
        self.predict = Predictor(self, self.width, 1)
        self.predict.classify = Cosine(self.width, classes)

    def forward(self, features: Tensor) -> Outputs:
        return self.predict(pooled(self.activate(self.stem(features)), self.layout.bands), self.activate)


class Stride16CenterNet(BuiltInHead):
    """Two convolutions, then a heatmap, a size and an offset, as in `CenterNet`."""

    LAYOUT = Layout(bands=1, norm=False, hidden=256, variant="stride16_centernet")
    LOSS, RATE = "heatmap", LOW_RATE

    def __init__(self, layout: Layout, channels: int, classes: int, settings: Settings) -> None:
        super().__init__(layout, channels, classes, settings)
        self.stem, self.tower = normed(nn.Conv2d(channels, self.width, 3, 1, 1, bias=False)), Tower(self.width, 1)
        self.heatmap, self.offset = last_layer(self.width, classes, logit(CLASS_PRIOR)), last_layer(self.width, 2, 0)
        self.size = last_layer(self.width, 2, float(box_starts(self)) + math.log(2))

    def forward(self, features: Tensor) -> Outputs:
        x = self.tower(self.activate(self.stem(features)), self.activate)
        heatmap, size, offset = (as_rows(layer(x)) for layer in (self.heatmap, self.size, self.offset))
        return heatmap, sides_of(size, offset), 0 * size[..., 0] + CERTAIN


class ScaleClassify(StemmedHead):
    """A box's scale comes from a softmax over bins. Only its aspect and its offset are regressed."""

    LAYOUT = Layout(bands=1, norm=False, hidden=192, variant="scale_classify")

    def __init__(self, layout: Layout, channels: int, classes: int, settings: Settings) -> None:
        super().__init__(layout, channels, classes, settings)
        self.class_tower, self.box_tower = Tower(self.width, 2), Tower(self.width, 2)
        self.classify = last_layer(self.width, classes, logit(CLASS_PRIOR), 3)
        self.boxes = last_layer(self.width, SCALE_BINS + 4, 0, 3)
        self.first_bin = float(box_starts(self)) - math.log(4)

    def forward(self, features: Tensor) -> Outputs:
        x = self.activate(self.stem(features))
        classes = as_rows(self.classify(self.class_tower(x, self.activate)))
        where = as_rows(self.boxes(self.box_tower(x, self.activate)))
        bins, aspect, offset, centerness = where.split([SCALE_BINS, 1, 2, 1], 2)
        octaves = F.linear(bins.softmax(2), torch.arange(SCALE_BINS).to(bins)[None])
        scale = self.first_bin + math.log(2) * octaves
        return classes, sides_of(torch.cat([scale + aspect, scale - aspect], 2), offset), centerness[..., 0]


HEADS = [PrototypeContrastive, Stride16CenterNet, ScaleClassify]
