"""The cofiber family: a fixed function of the features, then one of each location."""

import math
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hcompile.heads.base import CERTAIN, CLASS_PRIOR, BuiltInHead, Layout, Outputs, as_rows, logit, sides_of
from hcompile.heads.cofiber import Layer, Layers, predict, split
from hcompile.settings import Settings

SMOOTHING_WINDOWS = (1, 3, 5)  # over a grid already pooled by 2, so pools of 2, 6 and 10


def window_mean(grid: Tensor, size: int) -> Tensor:
    return F.avg_pool2d(F.pad(grid, (size // 2,) * 4, mode="replicate"), size, stride=1) if size > 1 else grid


class CofiberHead(BuiltInHead):
    """Its state dict has the names of the published heads. It is its own forward pass's `Ops`."""

    ACTIVATION, BLOCKS = "gelu", ()
    WIDE = ("cls_", "ctr_", "reg_weight", "reg_hidden.", "project.")

    def __init__(self, layout: Layout, channels: int, classes: int, settings: Settings) -> None:
        super().__init__(layout, channels, classes, settings)
        width = layout.bottleneck or channels
        gains = layout.bands if layout.norm else 0
        self.scale_norms = nn.ModuleList(nn.LayerNorm(channels) for _ in range(gains))
        if layout.bottleneck:
            self.project = nn.Linear(channels, width, bias=False)
        self.cls_weight, self.cls_bias = _parameters(classes, width, logit(CLASS_PRIOR))
        self.ctr_weight, self.ctr_bias = _parameters(1, width, 0)
        # Boxes start at two strides in every direction, or four where one band has to serve every size.
        units = [settings.stride * 2**band if settings.box_units == "pixels" else 1 for band in range(layout.bands)]
        logs = torch.tensor(units).mul(2 if layout.bands > 1 else 4).log()
        if layout.hidden:
            self.reg_hidden, self.reg_out = nn.Linear(width, layout.hidden), nn.Linear(layout.hidden, 4)
            self.reg_out.weight, self.reg_out.bias = _parameters(4, layout.hidden, float(logs[0]))
        else:
            self.reg_weight, self.reg_bias = _parameters(4, width, float(logs[0]))
        self.scale_params = nn.Parameter(logs / logs[0]) if layout.bands > 1 else None

    def forward(self, features: Tensor) -> Outputs:
        return self.predict(self.inputs(features))

    def inputs(self, features: Tensor) -> list[Tensor]:
        """For each band, [N, locations, width]. No parameter takes part, so training computes this once."""
        return [self.normalized(as_rows(band)) for band in split(self, features, self.layout.bands)]

    def normalized(self, rows: Tensor) -> Tensor:
        return F.layer_norm(rows, rows.shape[-1:], eps=self.settings.norm_eps) if self.layout.norm else rows

    def predict(self, inputs: Sequence[Tensor]) -> Outputs:
        """From any of each band's locations."""
        classes, boxes, centerness = (torch.cat(x, 1) for x in zip(*predict(self, inputs, self.layers), strict=True))
        return classes, boxes, centerness[..., 0]

    @property
    def layers(self) -> Layers:
        def layer(stem: str) -> Layer:
            return Layer(stem, *attrgetter(f"{stem}weight", f"{stem}bias")(self))

        boxes, hidden = (layer("reg_out."), layer("reg_hidden.")) if self.layout.hidden else (layer("reg_"), None)
        project = layer("project.") if self.layout.bottleneck else None
        norms = [layer(f"scale_norms.{band}.") for band in range(len(self.scale_norms))]
        return Layers(layer("cls_"), boxes, layer("ctr_"), hidden, project, norms, self.scale_params)

    def pool(self, x: Tensor) -> Tensor:
        return F.avg_pool2d(x, 2)

    def subtract_upsampled(self, x: Tensor, coarse: Tensor) -> Tensor:
        return x - F.interpolate(coarse, x.shape[2:], mode="bilinear", align_corners=False)

    def linear(self, *layers: Layer) -> Callable[[Tensor, Layer | None], Iterator[Tensor]]:
        """One product for all. W (g x + b) = (W g) x + W b needs no gradient for the rows: a third less work."""
        _, weights, biases = zip(*layers, strict=True)
        weight, bias = (torch.cat(weights), torch.cat(biases)) if len(layers) > 1 else layers[0][1:]

        def results(x: Tensor, norm: Layer | None) -> Iterator[Tensor]:
            folded = (weight * norm.weight, F.linear(norm.bias, weight, bias)) if norm else (weight, bias)
            joint = F.linear(x, *folded)
            return iter(joint.split([len(each) for each in weights], -1) if len(layers) > 1 else [joint])

        return results

    def finish_boxes(self, x: Tensor, scale: Tensor | None) -> Tensor:
        return x if scale is None else x * scale


class Adaptive(CofiberHead):
    """Each band subtracts a learned mixture of three pool sizes."""

    LAYOUT = Layout(variant="adaptive")

    def __init__(self, layout: Layout, channels: int, classes: int, settings: Settings) -> None:
        super().__init__(layout, channels, classes, settings)
        self.pool_logits = nn.Parameter(torch.zeros(layout.bands - 1, len(SMOOTHING_WINDOWS)))

    def forward(self, features: Tensor) -> Outputs:
        def smooth(coarse: Tensor, band: int) -> Tensor:
            return self.mixed([window_mean(coarse, size) for size in SMOOTHING_WINDOWS], band)

        bands = split(self, features, self.layout.bands, smooth)
        return super().predict([self.normalized(as_rows(band)) for band in bands])

    def inputs(self, features: Tensor) -> list[Tensor]:
        """Side by side, the band that each pool size would give. The shares add up to 1, so these mix alike."""

        def bands(size: int) -> Iterator[Tensor]:
            return split(self, features, self.layout.bands, lambda coarse, _: window_mean(coarse, size))

        *mixable, last = zip(*map(bands, SMOOTHING_WINDOWS), strict=True)
        return [*(torch.cat([as_rows(each) for each in band], 2) for band in mixable), as_rows(last[0])]

    def predict(self, inputs: Sequence[Tensor]) -> Outputs:
        mixed = [self.mixed(rows.chunk(len(SMOOTHING_WINDOWS), 2), band) for band, rows in enumerate(inputs[:-1])]
        return super().predict([self.normalized(rows) for rows in (*mixed, inputs[-1])])

    def mixed(self, terms: Sequence[Tensor], band: int) -> Tensor:
        shares = self.pool_logits[band].softmax(0)
        return sum((term * shares[k] for k, term in enumerate(terms[1:], start=1)), terms[0] * shares[0])


class CenterNet(CofiberHead):
    """A heatmap, the log of a box's width and height, and the logit of where the location lies across each."""

    LAYOUT, LOSS = Layout(variant="centernet"), "heatmap"

    def __init__(self, layout: Layout, channels: int, classes: int, settings: Settings) -> None:
        super().__init__(layout, channels, classes, settings)
        for name, value in (("ctr_weight", torch.zeros(1, channels)), ("ctr_bias", torch.full((1,), CERTAIN))):
            delattr(self, name)
            self.register_buffer(name, value, persistent=False)
        self.reg_bias.data[:2] += math.log(2)
        self.reg_bias.data[2:] = 0

    def finish_boxes(self, x: Tensor, scale: Tensor | None) -> Tensor:
        return sides_of(super().finish_boxes(x[..., :2], scale), x[..., 2:])


def _parameters(rows: int, columns: int, bias: float) -> tuple[nn.Parameter, nn.Parameter]:
    return nn.Parameter(torch.randn(rows, columns) * 0.1 / columns**0.5), nn.Parameter(torch.full((rows,), float(bias)))
