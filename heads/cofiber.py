"""The cofiber head's forward pass, over any `Ops`: torch's to train it, and the float graph's to compile it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

T = TypeVar("T")


class Layer(NamedTuple):
    name: str
    weight: Any  # an array or a parameter
    bias: Any


@dataclass(frozen=True)
class Layers:
    classes: Layer
    boxes: Layer
    centerness: Layer
    hidden: Layer | None
    project: Layer | None
    norms: list[Layer]  # each band's gains and shifts
    box_scales: Any  # one a band, or None

    @property
    def channels(self) -> int:
        return (self.project or self.classes).weight.shape[1]

    def __iter__(self) -> Iterator[Layer]:
        return filter(None, (self.classes, self.boxes, self.centerness, self.hidden, self.project, *self.norms))


class Ops(Protocol[T]):
    def pool(self, x: T) -> T: ...
    def subtract_upsampled(self, x: T, coarse: T) -> T: ...
    def activate(self, x: T) -> T: ...
    def finish_boxes(self, x: T, scale: Any) -> T: ...

    def linear(self, *layers: Layer) -> Callable[[T, Layer | None], Iterator[T]]:
        """Each layer's result in turn, given their input and the norm's gains and shifts that come before them."""


def split(ops: Ops[T], x: T, count: int, smooth: Callable[[T, int], T] = lambda coarse, _: coarse) -> Iterator[T]:
    """The bands. `smooth` changes what is subtracted from one, given the pooled grid and the band's number."""
    for band in range(count - 1):
        coarse = ops.pool(x)
        yield ops.subtract_upsampled(x, smooth(coarse, band))
        x = coarse
    yield x


def predict(ops: Ops[T], bands: Iterable[T], layers: Layers) -> Iterator[tuple[T, T, T]]:
    """Each normalized band's classes, boxes and centerness. The activation follows the last layer before the boxes'."""
    project = ops.linear(layers.project) if layers.project else None
    branches = ops.linear(layers.classes, layers.hidden or layers.boxes, layers.centerness)
    after_hidden = ops.linear(layers.boxes) if layers.hidden else None
    for band, x in enumerate(bands):
        norm = layers.norms[band] if layers.norms else None
        if project:
            x, norm = next(project(x, norm)), None
            x = x if after_hidden else ops.activate(x)
        results = branches(x, norm)
        classes, boxes = next(results), next(results)
        if after_hidden:
            boxes = next(after_hidden(ops.activate(boxes), None))
        scale = None if layers.box_scales is None else layers.box_scales[band]
        yield classes, ops.finish_boxes(boxes, scale), next(results)
