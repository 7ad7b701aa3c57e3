"""Normalisation that helps a convolution learn, and is then folded into its weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LEAST_DEVIATION = 0.1  # of the median one, so that a channel that is nearly constant in the sample is not blown up


def convolve(conv: nn.Conv2d, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # Dilating a 1 x 1 kernel changes nothing, but makes torch use oneDNN even on one thread, at twice the speed.
    dilation = 2 if conv.kernel_size == (1, 1) else conv.dilation
    return F.conv2d(x, weight, bias, conv.stride, conv.padding, dilation, conv.groups)


class Standardised(nn.Module):
    """A 1 x 1 convolution whose weights count deviations from the mean of `sample`, so any backbone learns alike."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, conv: nn.Conv2d, sample: Tensor) -> None:
        super().__init__()
        deviation, mean = torch.std_mean(sample, (0, 2, 3), correction=0)
        self.conv = conv
        self.register_buffer("mean", mean)
        self.register_buffer("deviation", deviation.clamp(min=LEAST_DEVIATION * float(deviation.median()) or 1))

    def folded(self) -> tuple[Tensor, Tensor]:
        weight = self.conv.weight / self.deviation[:, None, None]
        return weight, -F.linear(self.mean, weight.flatten(1)) + (0 if self.conv.bias is None else self.conv.bias)

    def forward(self, x: Tensor) -> Tensor:
        return convolve(self.conv, x, *self.folded())


class BatchNormed(nn.Module):
    """A convolution, or a standardised one, and a batch norm after it."""

    def __init__(self, layer: "nn.Conv2d | Standardised") -> None:
        super().__init__()
        self.layer = layer
        self.norm = nn.BatchNorm2d(self.conv.out_channels, device=self.conv.weight.device)

    @property
    def conv(self) -> nn.Conv2d:
        return self.layer.conv if isinstance(self.layer, Standardised) else self.layer

    def _weights(self) -> tuple[Tensor, Tensor | None]:
        return self.layer.folded() if isinstance(self.layer, Standardised) else (self.layer.weight, self.layer.bias)

    def folded(self) -> tuple[Tensor, Tensor]:
        norm = self.norm
        assert norm.running_mean is not None and norm.running_var is not None
        (weight, bias), mean, variance = self._weights(), norm.running_mean, norm.running_var
        return nn.utils.fuse_conv_bn_weights(weight, bias, mean, variance, norm.eps, norm.weight, norm.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(convolve(self.conv, x, *self._weights()))


@contextmanager
def normalised(head: nn.Module, layers: Mapping[str, Standardised | BatchNormed]) -> Iterator[None]:
    """Each layer stands in for the convolution of that name, which afterwards computes the same by itself."""
    for name, layer in layers.items():
        head.set_submodule(name, layer)
    yield
    with torch.no_grad():
        for name, layer in layers.items():
            layer.conv.weight, layer.conv.bias = (nn.Parameter(each.detach()) for each in layer.folded())
            head.set_submodule(name, layer.conv)
