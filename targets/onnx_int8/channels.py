"""Channels of bytes that are picked or joined. Where they lie is noted, so that a convolution reads them in place."""

from dataclasses import replace
from typing import Any

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.ranges import Range
from hcompile.targets.onnx_builder import ints
from hcompile.targets.onnx_int8.encoding import Encoded
from hcompile.targets.onnx_int8.nodes import F32, I32, ONE, REFUSAL, ZERO, Nodes, Selection

LANES = 16  # the runtime's fastest convolutions make a multiple of this many channels
QUAD = 4  # and they read this many at once
PASS = 4096  # a convolution spends as long at each location as on this many products
MOST_PICKED = 1024  # up to here, a matrix of ones and zeros picks channels sooner than Gather does


def whole_lanes(channels: int) -> int:
    return -(-channels // LANES) * LANES


def origin(nodes: Nodes, x: Encoded) -> Selection:
    return nodes.selections.get(x.name) or Selection.of(x.name, x.range.channels)


def packed(nodes: Nodes, source: Selection) -> Selection:
    """The same channels, each in a place of its own, in a tensor that is not much wider."""
    count = len(source.channels)
    is_tight = source.width == count or (source.width % LANES == 0 and source.width <= whole_lanes(count * 4 // 3))
    if is_tight and source.is_distinct:
        return source
    if source.is_slice or source.width > MOST_PICKED:
        return Selection.of(_copied(nodes, source), count)
    return picked(nodes, source)


def for_matrix(nodes: Nodes, source: Selection, weights: int) -> Selection:
    """Where they lie, or packed if that saves products. Each channel meets so many `weights` at each location."""
    compact = packed(nodes, source)
    saved = (source.width - compact.width) * weights - source.width * compact.width - PASS
    return source if saved < 0 and source.is_distinct and source.width % QUAD == 0 else compact


def picked(nodes: Nodes, source: Selection) -> Selection:
    """The channels in their order, at the start of a new tensor."""
    return linear_convolution(nodes, source.name, source.scattered(np.eye(len(source.channels)))[:, None, None])


def alone(nodes: Nodes, source: Selection) -> str:
    """A tensor of just these channels. It goes unused if every reader takes the selection."""
    name = _copied(nodes, source if source.is_slice or source.width > MOST_PICKED else picked(nodes, source))
    if name != source.name:
        nodes.selections[name] = source
    return name


def concat(nodes: Nodes, parts: list[Encoded], result: Range) -> Encoded:
    """Channels that are not wanted come along, where a matrix would skip them sooner than another picks the rest."""
    sources = [origin(nodes, x) for x in parts]
    sources = [packed(nodes, x) if (x.width - len(x.channels)) * result.channels > PASS else x for x in sources]
    widths = {x.name: x.width for x in sources}
    starts = dict(zip(widths, np.cumsum([0, *widths.values()]), strict=False))
    channels = np.concatenate([x.channels + starts[x.name] for x in sources])
    joined = Selection(nodes("Concat", *widths, axis=3), sum(widths.values()), channels)
    return replace(parts[0], name=alone(nodes, joined), range=result, offset=np.concatenate([x.offset for x in parts]))


def linear_convolution(
    nodes: Nodes, x: str, kernels: np.ndarray, bias: Any = 0, scale: Any = 1, zero: int = 0, **attributes: Any
) -> Selection:
    """rint((kernels . (x - zero) + bias) * scale) in bytes, for kernels [outputs, rows, columns, channels]."""
    count, groups, depth = len(kernels), attributes.get("group", 1), kernels.shape[3]
    rows = np.arange(whole_lanes(count) if groups == 1 else count) % count
    weight = kernels[rows].transpose(0, 3, 1, 2).astype(np.int8)
    scales, biases = np.resize(scale, count)[rows].astype(F32), np.resize(bias, count)[rows].astype(I32)

    def convolved(maps: str) -> str:
        constants = ONE, np.uint8(zero), weight, scales, np.int8(0), ONE, ZERO, biases
        y = nodes("QLinearConv", maps, *constants, note=f": {REFUSAL}", **attributes)  # OpenVINO stops at its scales
        is_depthwise = groups == len(rows) and depth == 1  # those kernels widen their bytes first
        if not is_depthwise and ir.largest_pair(kernels.reshape(count, -1)) > ir.BYTE_PAIR_LIMIT:
            nodes.saturating.add(y)
        return y

    return Selection(nodes.channels_first(x, convolved), len(rows), np.arange(count))


def _copied(nodes: Nodes, source: Selection) -> str:
    if not source.is_slice:
        return nodes("Gather", source.name, source.channels, axis=3)
    if len(source.channels) == source.width:
        return source.name
    return nodes("Slice", source.name, source.channels[:1], source.channels[-1:] + 1, ints(3))
