"""Heads as small as `prototype`, which compare the normalized features with each class in other ways."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hcompile.heads.base import CLASS_PRIOR, BuiltInHead, Layout, Outputs, logit
from hcompile.heads.cofiber_family import window_mean
from hcompile.heads.towers import box_starts, joined, last_layer
from hcompile.settings import Settings

LARGEST_FEATURE = 3  # about, of a location's normalized features
OFFSET_GAIN = 20  # a max-plus weight must move by whole units, where a product's moves by hundredths
SHARPNESS = 2  # of the soft maximum that gives the gradients
FILTER_START = 3  # a hard sigmoid then passes all above the image's mean, and none two deviations below it


class PrototypeHead(BuiltInHead):
    """A LayerNorm without weights, linear boxes and centerness, and `classify`."""

    WIDE = ("prototypes.", "boxes.", "centerness.")

    def __init__(self, layout: Layout, channels: int, classes: int, settings: Settings) -> None:
        super().__init__(layout, channels, classes, settings)
        self.boxes, self.centerness = last_layer(channels, 4, float(box_starts(self))), last_layer(channels, 1, 0)

    def forward(self, features: Tensor) -> Outputs:
        x = F.layer_norm(features.movedim(1, 3), features.shape[1:2], eps=self.settings.norm_eps).movedim(3, 1)
        return joined([(self.classify(x), self.boxes(x), self.centerness(x))])

    def classify(self, x: Tensor) -> Tensor:
        raise NotImplementedError


class OptimalTransport(PrototypeHead):
    """A diagonal Gaussian a class, by its natural parameters: -p (x - m)^2 / 2 = (p m) x - p x^2 / 2 + a constant."""

    LAYOUT = Layout(bands=1, variant="optimal_transport")

    def __init__(self, layout: Layout, channels: int, classes: int, settings: Settings) -> None:
        super().__init__(layout, channels, classes, settings)
        self.prototypes = last_layer(channels, classes, logit(CLASS_PRIOR))
        self.precision_weight = nn.Parameter(torch.ones(classes, channels, 1, 1))

    def classify(self, x: Tensor) -> Tensor:
        return self.prototypes(x) - F.conv2d(x.square(), self.precision_weight.abs() / (2 * x.shape[1]))


class Tropical(PrototypeHead):
    """A class's logit is the largest of x + w over the channels."""

    LAYOUT = Layout(bands=1, variant="tropical")

    def __init__(self, layout: Layout, channels: int, classes: int, settings: Settings) -> None:
        super().__init__(layout, channels, classes, settings)
        self.offsets = nn.Parameter(torch.zeros(classes, channels))

    def classify(self, x: Tensor) -> Tensor:
        x, weight = x.movedim(1, 3), OFFSET_GAIN * self.offsets + logit(CLASS_PRIOR) - LARGEST_FEATURE
        logits = torch.stack([(x + row).amax(3) for row in weight.detach()], 3)
        if self.training:  # the maximum's own gradient would reach one channel alone
            soft = F.linear((SHARPNESS * x.double()).exp(), (SHARPNESS * weight.double()).exp()).log() / SHARPNESS
            logits = logits + (soft - soft.detach()).float()
        return logits.movedim(3, 1)


class GatedHead(PrototypeHead):
    """Prototypes whose products are multiplied by a `gate`, a function of one number a location."""

    def __init__(self, layout: Layout, channels: int, classes: int, settings: Settings) -> None:
        super().__init__(layout, channels, classes, settings)
        self.prototypes = nn.Conv2d(channels, classes, 1, bias=False)
        self.prototypes.weight.data *= 0.1
        self.class_bias = nn.Parameter(torch.full((classes, 1, 1), logit(CLASS_PRIOR)))
        self.standardise = nn.GroupNorm(1, 1)

    def classify(self, x: Tensor) -> Tensor:
        return self.prototypes(x) * self.gate(x) + self.class_bias

    def distance(self, x: Tensor, expected: Tensor) -> Tensor:
        """Squared, and standardised over the image, so that any backbone's features give a like range."""
        return self.standardise((x - expected).square().mean(1, keepdim=True))

    def gate(self, x: Tensor) -> Tensor:
        raise NotImplementedError


class Compression(GatedHead):
    """A location's surprise is its distance from the image's mean. Below a learned threshold it meets no prototype."""

    LAYOUT = Layout(bands=1, variant="compression")

    def gate(self, x: Tensor) -> Tensor:
        return F.hardsigmoid(FILTER_START * (self.distance(x, x.mean((2, 3), keepdim=True)) + 1))


class Curvature(GatedHead):
    """Curvature is the size of the Laplacian: how far a location is from the mean of its 3 x 3 window."""

    LAYOUT = Layout(bands=1, variant="curvature")

    def __init__(self, layout: Layout, channels: int, classes: int, settings: Settings) -> None:
        super().__init__(layout, channels, classes, settings)
        self.modulate = last_layer(1, classes, 0)

    def gate(self, x: Tensor) -> Tensor:
        return 2 * self.modulate(self.distance(x, window_mean(x, 3))).sigmoid()


HEADS = [OptimalTransport, Tropical, Compression, Curvature]
