"""Channels of bytes that are picked or joined. Where they lie is noted, so that a convolution reads them in place."""

from dataclasses import replace
from typing import Any

import numpy as np

from hcompile.compiler.ir.ranges import Range
from hcompile.targets.onnx_builder import ints
from hcompile.targets.onnx_int8.encoding import Encoded
from hcompile.targets.onnx_int8.nodes import ONE, ZERO, Nodes, Selection

LANES = 16  # the runtime's fastest convolutions make a multiple of this many channels
PASS = 4096  # a convolution spends as long at each location as on this many products
MOST_PICKED = 1024  # up to here, a matrix of ones and zeros picks channels sooner than Gather does


def whole_lanes(channels: int) -> int:
    return -(-channels // LANES) * LANES


def origin(nodes: Nodes, x: Encoded) -> Selection:
    return nodes.selections.get(x.name) or Selection.of(x.name, x.range.channels)


def packed(nodes: Nodes, source: Selection) -> Selection:
    """The same channels, each in a place of its own, in a tensor that is not much wider."""
    count = len(source.channels)
    if source.width <= max(whole_lanes(count), count * 4 // 3) and source.is_distinct:
        return source
    if source.is_slice or source.width > MOST_PICKED:
        return Selection.of(_copied(nodes, source), count)
    return picked(nodes, source)


def picked(nodes: Nodes, source: Selection, places: np.ndarray | None = None) -> Selection:
    """The channels in a new tensor: at these places, or else in their order."""
    places = np.arange(len(source.channels)) if places is None else places
    ones = np.zeros((places.max() + 1, 1, 1, source.width), np.int8)
    ones[places, 0, 0, source.channels] = 1
    return linear_convolution(nodes, source.name, ones)._replace(channels=places)


def alone(nodes: Nodes, source: Selection) -> str:
    """A tensor of just these channels. It goes unused if every reader takes the selection."""
    name = _copied(nodes, source if source.is_slice or source.width > MOST_PICKED else picked(nodes, source))
    if name != source.name:
        nodes.selections[name] = source
    return name


def concat(nodes: Nodes, parts: list[Encoded], result: Range) -> Encoded:
    """Channels that are not wanted come along, where a matrix would skip them sooner than another picks the rest."""
    sources = [origin(nodes, x) for x in parts]
    sources = [
        packed(nodes, x) if x.is_slice or (x.width - len(x.channels)) * result.channels > PASS else x for x in sources
    ]
    widths = {x.name: x.width for x in sources}
    starts = dict(zip(widths, np.cumsum([0, *widths.values()]), strict=False))
    channels = np.concatenate([x.channels + starts[x.name] for x in sources])
    joined = Selection(nodes("Concat", *widths, axis=3), sum(widths.values()), channels)
    return replace(parts[0], name=alone(nodes, joined), range=result, offset=np.concatenate([x.offset for x in parts]))


def linear_convolution(
    nodes: Nodes, x: str, kernels: np.ndarray, bias: Any = 0, scale: Any = 1, zero: int = 0, **attributes: Any
) -> Selection:
    """rint((kernels . (x - zero) + bias) * scale) as bytes. `kernels` is [outputs, rows, columns, channels of a group].

    Kernels of uint8 stand for 128 less.
    """
    count = len(kernels)
    width = whole_lanes(count) if attributes.get("group", 1) == 1 else count
    more = np.arange(width) % count
    constants = (
        *(ONE, np.uint8(zero)),
        kernels[more].transpose(0, 3, 1, 2),
        np.broadcast_to(np.float32(scale), count)[more],
        np.uint8(128) if kernels.dtype == np.uint8 else np.int8(0),
        *(ONE, ZERO),
        np.broadcast_to(bias, count).astype(np.int32)[more],
    )
    y = nodes.channels_first(x, lambda maps: nodes("QLinearConv", maps, *constants, **attributes))
    return Selection(y, width, np.arange(count))


def _copied(nodes: Nodes, source: Selection) -> str:
    if not source.is_slice:
        return nodes("Gather", source.name, source.channels, axis=3)
    if len(source.channels) == source.width:
        return source.name
    return nodes("Slice", source.name, source.channels[:1], source.channels[-1:] + 1, ints(3))
