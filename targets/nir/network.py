"""A NIR graph under construction. A node's output is [channels, locations], and the edges into a node add up."""

from typing import NamedTuple

import nir
import numpy as np
from numpy.typing import ArrayLike

from hcompile.errors import InputError

MOST_NUMBERS = 2**28  # a gibibyte of float32


class Node(NamedTuple):
    name: str
    shape: tuple[int, ...]


class Network:
    def __init__(self, shape: tuple[int, ...], parent: "Network | None" = None) -> None:
        self.nodes: dict[str, nir.NIRNode] = {}
        self.edges: list[tuple[str, str]] = []
        self.root: Network = parent.root if parent else self
        self.scope, self.numbers = "", 0
        self.input = self.add(nir.Input(np.array(shape)), [], shape)

    def add(self, node: nir.NIRNode, sources: list[Node], shape: tuple[int, ...]) -> Node:
        # Files list nodes by name, and NIRTorch wires them fastest in the order of their use.
        name = f"n{len(self.nodes):04}_{self.scope}{type(node).__name__.lower()}"
        self.nodes[name] = node
        self.edges += [(source.name, name) for source in sources]
        return Node(name, shape)

    def finish(self, last: Node) -> nir.NIRGraph:
        self.add(nir.Output(np.array(last.shape)), [last], last.shape)
        return nir.NIRGraph(self.nodes, self.edges)

    def check_room(self, count: int) -> None:
        if self.root.numbers + count > MOST_NUMBERS:
            raise InputError("the graph would hold more than 2^28 numbers; use a smaller grid or fewer bits")

    def numbers_of(self, values: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
        """`values` on the leading axes of `shape`, in float32 if that holds them."""
        self.check_room(count := int(np.prod(shape)))
        self.root.numbers += count
        exact = np.asarray(values, np.float64)
        short = exact.astype(np.float32)
        padded = (short if (short == exact).all() else exact).reshape(exact.shape + (1,) * (len(shape) - exact.ndim))
        return np.broadcast_to(padded, shape)

    def threshold(self, sources: list[Node], thresholds: ArrayLike) -> Node:
        """H(x - threshold) of whole numbers. NIR fires above its threshold, and a half below is right for >= too."""
        shape = sources[0].shape
        return self.add(nir.Threshold(self.numbers_of(np.subtract(thresholds, 0.5), shape)), sources, shape)

    def scale(self, sources: list[Node], gains: ArrayLike) -> Node:
        shape = sources[0].shape
        return self.add(nir.Scale(self.numbers_of(gains, shape)), sources, shape)

    def convolve(
        self, sources: list[Node], weight: np.ndarray, bias: ArrayLike = 0, stride: int = 1, gap: int = 1, pad: int = 0
    ) -> Node:
        """`weight` is [outputs, channels], or [outputs, channels, taps] with the taps `gap` apart."""
        _, *sides = sources[0].shape
        taps = weight.shape[2] if weight.ndim == 3 else 1
        kernel = self.numbers_of(weight, (*weight.shape[:2], *(taps for _ in sides)))
        biases = self.numbers_of(bias, weight.shape[:1])
        if len(sides) == 2:
            return self.add(nir.Conv2d(tuple(sides), kernel, 1, 0, 1, 1, biases), sources, (len(weight), *sides))
        length = (sides[0] + 2 * pad - gap * (taps - 1) - 1) // stride + 1
        return self.add(nir.Conv1d(sides[0], kernel, stride, pad, gap, 1, biases), sources, (len(weight), length))

    def requantize(self, sources: list[Node], shift: int, low: np.ndarray, high: np.ndarray, bias: np.ndarray) -> Node:
        """A subgraph for Requantize(x + bias) - low: each layer of gates halves what is left of the range."""
        inner = Network(sources[0].shape, self)
        origin = (low << shift) - ((1 << shift) >> 1) - bias
        left, taken = high - low, list[Node]()
        while left.any() or not taken:
            place = (left + 1) // 2
            gates = inner.threshold([inner.input, *taken], origin + (place << shift))
            taken.append(inner.scale([gates], -place << shift))
            left = left - place
        return self.add(inner.finish(inner.scale(taken, -(2.0**-shift))), sources, inner.input.shape)
