"""How an image becomes a model's input, and how its outputs become boxes. The manifest holds both."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct

from hcompile.settings import ChannelOrder, ImageSide, Letterbox, Resize

Length = Annotated[float, Meta(gt=0, le=1e6)]
Count = Annotated[int, Meta(ge=1, le=2**28)]
Index = Annotated[int, Meta(ge=0)]
Field = Literal["classes", "boxes", "objectness", "sizes", "offsets"]
BoxCoding = Literal[
    "logs", "distances", "distribution", "deltas", "offsets", "yolov5", "fastestdet", "centres", "corners", "function"
]
Candidates = Literal["all", "best class", "peaks", "by level"]
Clipping = Literal["before NMS", "after NMS", "none"]


class Preprocessing(Struct, frozen=True, kw_only=True):
    """A float input is (pixel / pixel_scale - mean) / deviation. A uint8 one is the pixels themselves."""

    size: tuple[ImageSide, ImageSide]  # width, height
    resize: Resize = "letterbox"
    letterbox: Letterbox = "top-left"
    fill: Annotated[int, Meta(ge=0, le=255)] = 0
    channel_order: ChannelOrder | Literal["grey"] = "rgb"
    pixel_scale: Length = 1
    mean: tuple[float, ...] = (0,)
    deviation: tuple[Length, ...] = (1,)
    channels_first: bool = False
    dtype: Literal["float32", "float16", "float64", "uint8"] = "uint8"

    @property
    def shape(self) -> tuple[int, int, int]:
        channels, sides = 1 if self.channel_order == "grey" else 3, self.size[::-1]
        return (channels, *sides) if self.channels_first else (*sides, channels)

    def pixels_of(self, maps: np.ndarray) -> np.ndarray:
        """What would have given these inputs [..., C, H, W]. They are whole numbers if an image did."""
        mean, deviation = (np.reshape(each, (-1, 1, 1)) for each in (self.mean, self.deviation))
        return (maps * deviation + mean) * self.pixel_scale

    def could_give(self, maps: np.ndarray) -> bool:
        pixels = self.pixels_of(maps)
        return bool(np.abs(pixels - np.rint(pixels).clip(0, 255)).max() < 0.2)


class Source(Struct, frozen=True):
    """Part of a field: an output in `shape`, its `axes` reordered, and the columns `start` to `stop` of its last."""

    output: Index
    shape: tuple[Count, Count, Count]
    axes: tuple[Index, Index, Index]
    start: Index
    stop: Count

    def fits(self, sizes: Sequence[int]) -> bool:
        is_ordered = self.output < len(sizes) and sorted(self.axes) == [0, 1, 2]
        return is_ordered and math.prod(self.shape) == sizes[self.output] and self.stop <= self.shape[self.axes[2]]


class Level(Struct, frozen=True):
    """Pairs other than the grid are a width and a height. Boxes count anchors, so one without any has a unit here."""

    grid: tuple[Count, Count]
    stride: tuple[Length, Length]
    anchors: Annotated[list[tuple[Length, Length]], Meta(min_length=1)]


class Decoding(Struct, frozen=True, kw_only=True):
    class_count: Count
    frame: tuple[Count, Count]  # width, height
    box_coding: BoxCoding
    levels: list[Level] = []
    fields: dict[Field, list[Source]] = {}
    logits: list[Field] = []  # the fields that need a sigmoid
    powers: tuple[float, float] = (1, 1)  # a score is class ** first * objectness ** second
    centre: float = 0.5  # of a location, in strides from its corner
    candidates: Candidates = "all"
    clipping: Clipping = "before NMS"  # of boxes to the image

    def fits(self, sizes: Sequence[int]) -> bool:
        """Whether it reads outputs with so many values for an image."""
        rows = sum(math.prod(level.grid) * len(level.anchors) for level in self.levels)
        widths = {"classes": self.class_count, "boxes": 4, "objectness": 1, "sizes": 2, "offsets": 2}
        for name, sources in self.fields.items():
            if not sources or not all(x.fits(sizes) for x in sources):
                return False
            width = sources[0].stop - sources[0].start
            wanted = max(width // 4 * 4, 4) if (name, self.box_coding) == ("boxes", "distribution") else widths[name]
            found = sum(math.prod(x.shape) // x.shape[x.axes[2]] for x in sources)
            if found != rows or any(x.stop - x.start != wanted for x in sources):
                return False
        is_whole = self.fields.keys() >= {"classes", *self.logits} and bool(self.fields.keys() & {"boxes", "sizes"})
        return is_whole or self.box_coding == "function"
