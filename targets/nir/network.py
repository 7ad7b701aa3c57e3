"""A NIR graph under construction. A node's output is [channels, locations], and the edges into a node add up."""

from typing import NamedTuple

import nir
import numpy as np
from numpy.typing import ArrayLike

from hcompile.errors import InputError

MOST_NUMBERS = 2**29  # two gibibytes of float32
TIME_STEP = 1e-4  # seconds. NIR has none, and snnTorch's importer always takes this one
NEURON = {"tau": float(np.float32(TIME_STEP)), "r": 1, "v_leak": 0, "v_reset": 0}
MOST_TERMS = 4  # that a gate adds up
MOST_FLAT = 1200  # nodes. The time that NIRTorch takes to wire a graph grows with their cube


class Node(NamedTuple):
    name: str
    shape: tuple[int, ...]


class Network:
    def __init__(self, shape: tuple[int, ...]) -> None:
        self.nodes: dict[str, nir.NIRNode] = {}
        self.edges: list[tuple[str, str]] = []
        self.searches: list[tuple[Node, list[str]]] = []
        self.scope, self.numbers = "", 0
        self.input = self.add(nir.Input(np.array(shape)), [], shape)

    def add(self, node: nir.NIRNode, sources: list[Node], shape: tuple[int, ...], kind: str = "") -> Node:
        # Files list nodes by name, and NIRTorch wires them fastest in the order of their use.
        name = f"n{len(self.nodes):05}_{self.scope}{kind or type(node).__name__.lower()}"
        self.nodes[name] = node
        self.edges += [(source.name, name) for source in sources]
        return Node(name, shape)

    def use_neurons(self) -> bool:
        """Makes each gate a LIF neuron that forgets its voltage in one time step, if there is room for that."""
        gates = {name: node.threshold for name, node in self.nodes.items() if isinstance(node, nir.Threshold)}
        if self.numbers + len(NEURON) * sum(each.size for each in gates.values()) > MOST_NUMBERS:
            return False
        for name, threshold in gates.items():
            constants = {key: self.numbers_of(value, threshold.shape) for key, value in NEURON.items()}
            self.nodes[name] = nir.LIF(v_threshold=threshold, **constants)
        return True

    def finish(self, last: Node) -> nir.NIRGraph:
        self.add(nir.Output(np.array(last.shape)), [last], last.shape)
        for search in self.searches if len(self.nodes) > MOST_FLAT else ():
            self.nest(*search)
        return nir.NIRGraph(self.nodes, self.edges)

    def nest(self, x: Node, names: list[str]) -> None:
        """Nodes that read only x and one another, as a subgraph in the place of the last."""
        ends = {"input": nir.Input(np.array(x.shape)), "output": nir.Output(np.array(x.shape))}
        nodes = {name: self.nodes.pop(name) for name in names}
        edges = [(source if source in nodes else "input", reader) for source, reader in self.edges if reader in nodes]
        self.edges = [*(edge for edge in self.edges if edge[1] not in nodes), (x.name, names[-1])]
        self.nodes[names[-1]] = nir.NIRGraph(ends | nodes, [*edges, (names[-1], "output")])

    def check_room(self, count: int) -> None:
        if self.numbers + count > MOST_NUMBERS:
            raise InputError("the graph would hold more than 2^29 numbers; use a smaller grid or fewer bits")

    def numbers_of(self, values: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
        """`values` on the leading axes of `shape`, in float32 if that holds them."""
        self.check_room(count := int(np.prod(shape)))
        self.numbers += count
        exact = np.asarray(values, np.float64)
        short = exact.astype(np.float32)
        padded = (short if (short == exact).all() else exact).reshape(exact.shape + (1,) * (len(shape) - exact.ndim))
        return np.broadcast_to(padded, shape)

    def gate(self, terms: list[Node]) -> Node:
        """1 where their sum is 1 or more. snnTorch takes one threshold a node, and at 1/2, > and >= agree."""
        return self.add(nir.Threshold(self.numbers_of(0.5, terms[0].shape)), terms, terms[0].shape, "gate")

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

    def requantize(self, x: Node, shift: int, low: np.ndarray, high: np.ndarray) -> Node:
        """A binary search. `margin` adds up to x less the next threshold, and each layer of gates moves that.

        Only a margin far outside the clip can pass 2^24, and no rounding then changes its sign.
        """
        places, moves = list[np.ndarray](), list[Node]()
        left, identity, first = high - low, np.eye(len(low)), len(self.nodes)
        while left.any() or not places:
            places.append((left + 1) // 2)
            left = left - places[-1]
        margin = [self.convolve([x], identity, 1 + (1 << shift >> 1) - ((low + places[0]) << shift))]
        for place, following in zip(places, [*places[1:], 0], strict=True):
            margin += moves[-1:]
            if len(margin) > MOST_TERMS:
                margin = [self.convolve(margin, identity)]
            moves.append(self.convolve([self.gate(margin)], np.diag(-place << shift), (place - following) << shift))
        result = self.convolve(moves, identity * -(2.0**-shift), low + places[0])
        self.searches.append((x, list(self.nodes)[first:]))
        return result
