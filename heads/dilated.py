"""The default head: linear classes, and a narrow tower of dilated convolutions that places and ranks the boxes."""

import math
from contextlib import AbstractContextManager

from torch import Tensor, nn

from hcompile.heads.base import BuiltInHead, Layout, Outputs, as_rows, logit
from hcompile.heads.folding import BatchNormed, Standardised, normalised
from hcompile.settings import Settings

DILATIONS = (1, 2, 4)
CLASS_PRIOR, QUALITY_PRIOR = 0.05, 0.25


class Block(nn.Module):
    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        self.depthwise = nn.Conv2d(width, width, 3, padding=dilation, dilation=dilation, groups=width, bias=False)
        self.pointwise = nn.Conv2d(width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.pointwise(self.depthwise(x))


class Dilated(BuiltInHead):
    """Its centerness is the quality of the box. Classes read only the deepest block, which knows what things are."""

    LAYOUT = Layout(bands=1, norm=False, hidden=64, variant="dilated")
    ANY_GRID, BLOCKS, WIDE = True, (), ("classify.",)

    def __init__(self, layout: Layout, channels: int, classes: int, settings: Settings) -> None:
        super().__init__(layout, channels, classes, settings)
        assert layout.hidden
        self.deepest = channels - channels // layout.blocks  # its first channel
        self.classify = nn.Conv2d(channels - self.deepest, classes, 1)
        self.stem = nn.Conv2d(channels, layout.hidden, 1)
        self.tower = nn.ModuleList(Block(layout.hidden, dilation) for dilation in DILATIONS)
        self.boxes, self.quality = nn.Conv2d(layout.hidden, 4, 1), nn.Conv2d(layout.hidden, 1, 1)
        reach = math.log(2 * (settings.stride if settings.box_units == "pixels" else 1))
        starts = {self.classify: logit(CLASS_PRIOR), self.boxes: reach, self.quality: logit(QUALITY_PRIOR)}
        for layer, bias in starts.items():
            layer.weight.data *= 0.1
            layer.get_parameter("bias").data.fill_(bias)

    def forward(self, features: Tensor) -> Outputs:
        x = self.activate(self.stem(features))
        for block in self.tower:
            x = x + self.activate(block(x))
        classes = self.classify(features[:, self.deepest :])
        return as_rows(classes), as_rows(self.boxes(x)), as_rows(self.quality(x))[..., 0]

    def training_form(self, features: Tensor) -> AbstractContextManager[None]:
        first: dict[str, Standardised | BatchNormed] = {
            "classify": Standardised(self.classify, features[:, self.deepest :]),
            "stem": BatchNormed(Standardised(self.stem, features)),
        }
        later = {name: BatchNormed(each) for name, each in self.named_modules() if name.endswith("pointwise")}
        return normalised(self, first | later)
