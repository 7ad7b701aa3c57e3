"""Keeps the products of bytes and int8 weights from saturating.

On x86 without VNNI, the runtime adds the products of two neighbouring channels in 16 bits. Weights of uint8 are safe
from that, but take almost three times as long.
"""

import numpy as np

from hcompile.compiler import ir
from hcompile.targets.onnx_int8 import channels
from hcompile.targets.onnx_int8.nodes import Nodes, Selection

QUAD = 4  # the runtime's fastest convolution reads this many channels at once


def is_safe(kernels: np.ndarray) -> bool:
    """The last axis holds the channels."""
    return ir.largest_pair(kernels.reshape(-1, kernels.shape[-1])) <= ir.BYTE_PAIR_LIMIT


def halves(kernels: np.ndarray) -> list[np.ndarray]:
    """Two that are safe, and add up to them."""
    return [kernels // 2, kernels - kernels // 2]


def cheapest(nodes: Nodes, kernels: np.ndarray, x: Selection, stride: int) -> Selection:
    """x where it lies, or copied so that `kernels` take fewer products. They meet one location in `stride`."""

    def products(layout: Selection, is_copied: bool) -> float:
        spread = layout.scattered(kernels)
        copying = x.width * layout.width + channels.PASS if is_copied else 0
        return copying + (spread.size if is_safe(spread) else 2 * spread.size + channels.PASS) / stride

    compact = channels.packed(nodes, x)
    choices = {products(compact, compact.name != x.name): compact}
    if x.is_distinct and x.width % QUAD == 0:
        choices[products(x, False)] = x
    if kernels.size > stride * len(x.channels) * x.width and not is_safe(compact.scattered(kernels)):
        reordered = channels.picked(nodes, x, _safe_places(kernels))
        choices[products(reordered, True)] = reordered
    return choices[min(choices)]


def _safe_places(kernels: np.ndarray) -> np.ndarray:
    """A place for each channel, beside one whose weights are never large together with its own, or else alone."""
    weight, limit = kernels.reshape(-1, kernels.shape[-1]), ir.BYTE_PAIR_LIMIT
    large = (weight[np.abs(column) > limit // 2] for column in weight.T)  # a clash needs one of these
    clashes = np.array([(np.abs(rows + rows[:, [c]]) > limit).any(axis=0) for c, rows in enumerate(large)])
    clashes |= clashes.T
    waiting, places, start = np.argsort(-clashes.sum(axis=1), kind="stable"), np.zeros(len(clashes), np.int64), 0
    while len(waiting):
        first, others = waiting[:1], waiting[1:]
        pair = np.append(first, others[~clashes[first[0], others]][:1])
        places[pair], start = start + np.arange(len(pair)), start + 2
        waiting = waiting[~np.isin(waiting, pair)]
    return places
