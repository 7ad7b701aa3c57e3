"""A threshold graph as a NIR graph with one input and one output, which is what NIR's consumers take."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import nir
import numpy as np
from numpy.typing import ArrayLike

from hcompile.compiler import ir
from hcompile.compiler.ir.ranges import Range, prove, reachable_steps
from hcompile.compiler.passes.patterns import aligned_parts
from hcompile.errors import InputError, prefixed
from hcompile.targets.nir import rearranging
from hcompile.targets.nir.network import Network, Node
from hcompile.terminal import plain


@dataclass(frozen=True, eq=False)
class LinearForm:
    """bias + the sum of matrix @ node. Sums and rearrangements of channels gather here, and cost no node each."""

    terms: dict[Node, np.ndarray]
    bias: np.ndarray

    @classmethod
    def of(cls, node: Node) -> "LinearForm":
        return cls({node: np.eye(node.shape[0])}, np.zeros(node.shape[0], np.int64))

    def through(self, matrix: np.ndarray, bias: np.ndarray | int = 0) -> "LinearForm":
        terms = {node: matrix @ each for node, each in self.terms.items()}
        return LinearForm(terms, matrix.astype(np.int64) @ self.bias + bias)

    def __add__(self, other: "LinearForm") -> "LinearForm":
        terms = {node: self.terms.get(node, 0) + other.terms.get(node, 0) for node in self.terms | other.terms}
        return LinearForm(terms, self.bias + other.bias)  # type: ignore[arg-type]


def _stacked(parts: Sequence[LinearForm]) -> LinearForm:
    terms = {
        node: np.vstack([part.terms.get(node, np.zeros((len(part.bias), node.shape[0]))) for part in parts])
        for node in dict.fromkeys(node for part in parts for node in part.terms)
    }
    return LinearForm(terms, np.concatenate([part.bias for part in parts]))


class Lowering:
    def __init__(self, graph: ir.Graph) -> None:
        self.graph, self.ranges, self.parts = graph, prove(graph), [[*x.values()] for x in aligned_parts(graph)]
        first, planes = self.ranges[0], self.ranges[0].channels + bool(graph.input_format.max_exponent)
        # More consumers have Conv2d than Conv1d, but it cannot rearrange locations.
        flat = len(self.parts) > 1 or any(isinstance(op, ir.Resample) for op in graph.ops)
        self.network = Network((planes, first.locations) if flat else (planes, *graph.input.grid))
        self.ends: dict[Node, np.ndarray] = {}  # the least and the greatest value of each channel
        self.reach = 0.0  # of any sum on the way
        own = self.ranges[: planes - first.channels + 1]
        self.planes = self.within(self.network.input, np.hstack([x.low for x in own]), np.hstack([x.high for x in own]))
        self.forms: dict[tuple[ir.Value, ir.Grid], LinearForm] = {}
        self.gates: dict[tuple[ir.Value, ir.Grid], Node] = {}

    def run(self) -> tuple[nir.NIRGraph, bool]:
        """The graph, and whether its gates are neurons."""
        graph, network = self.graph, self.network
        # What has no grid is computed on each grid where it is read, so that every node has one shape.
        grids: list[dict[ir.Grid, None]] = [dict.fromkeys([known.grid] if known.grid else []) for known in self.ranges]
        for value, op in reversed(list(enumerate(graph.ops))):
            for source in op.inputs:
                grids[source] |= {} if self.ranges[source].grid else grids[value]
        for value, label in enumerate(graph.labels):
            network.scope = f"v{value}_"
            with prefixed(f"NIR cannot express the layer {plain(label)}"):
                self.forms |= {(value, grid): self.lower(value, grid) for grid in grids[value]}
        network.scope, placed = "", []
        sizes = [self.ranges[parts[0].value].locations for parts in self.parts]
        for number, parts in enumerate(self.parts):
            outputs = [self.forms[output.value, grid] for output in parts for grid in grids[output.value]]
            node = self.materialized(_stacked(outputs))
            placed.append(rearranging.place(network, node, sum(sizes[:number]), sum(sizes[number + 1 :])))
        last = network.convolve(placed, np.eye(placed[0].shape[0])) if len(placed) > 1 else placed[0]
        # Simulators of neurons work in float32. Where that would round, they are left with gates that they refuse.
        has_neurons = self.reach <= ir.FLOAT32_LIMIT and network.use_neurons()
        return network.finish(last), has_neurons

    def lower(self, value: ir.Value, grid: ir.Grid) -> LinearForm:
        op, result = self.graph.ops[value], self.ranges[value]
        inputs = [self.forms[source, self.ranges[source].grid or grid] for source in op.inputs]
        match op:
            case ir.Input():
                return self.planes.through(np.eye(result.channels, len(self.planes.bias)))
            case ir.Exponent():
                return self.exponent(grid)
            case ir.Dense():
                x = inputs[0]
                if np.count_nonzero(np.hstack(list(x.terms.values())), axis=1).max() > 1:
                    x = LinearForm.of(self.materialized(x))  # two matrices stay two
                return x.through(op.weight, op.bias)
            case ir.Resample():
                return self.resampled(inputs[0], self.ranges[op.inputs[0]].grid or grid, op, result)
            case ir.Sum():
                terms = [x.through(_diagonal(gain, x)) for x, gain in zip(inputs, op.gains, strict=True)]
                total = sum(terms[1:], terms[0])
                return replace(total, bias=total.bias + op.bias)
            case ir.Threshold():
                return self.threshold(inputs[0], op, value, grid)
            case ir.Requantize():
                return self.requantized(inputs[0], op.shift, result.low, result.high)
            case ir.Product():
                return self.product(op, inputs, grid)
            case ir.Select():
                return inputs[0].through(np.eye(len(inputs[0].bias))[op.channels])
            case ir.Concat():
                return _stacked(inputs)
        raise TypeError(f"there is no NIR rule for {type(op).__name__}")

    def within(self, node: Node, low: ArrayLike, high: ArrayLike, reach: float = 0) -> LinearForm:
        """Records what is known of a new node."""
        self.ends[node] = np.stack([np.broadcast_to(end, node.shape[0]) for end in (low, high)])
        self.reach = max(self.reach, reach)
        return LinearForm.of(node)

    def materialized(self, x: LinearForm) -> Node:
        """x as one node."""
        convolve, identity = self.network.convolve, np.eye(len(x.bias))
        (node, matrix), *others = x.terms.items()
        if others:
            terms = [y if np.array_equal(each, identity) else convolve([y], each) for y, each in x.terms.items()]
            node = convolve(terms, identity, x.bias)
        elif x.bias.any() or not np.array_equal(matrix, identity):
            node = convolve([node], matrix, x.bias)
        least, most = np.sort(np.dstack([each * self.ends[y][:, None] for y, each in x.terms.items()]), axis=0)
        reach = np.maximum(-least.clip(max=0).sum(axis=1), most.clip(0).sum(axis=1)) + np.abs(x.bias)
        self.within(node, least.sum(axis=1) + x.bias, most.sum(axis=1) + x.bias, reach.max())
        return node

    def resampled(self, x: LinearForm, grid: ir.Grid, op: ir.Resample, result: Range) -> LinearForm:
        node = rearranging.resample(self.network, self.materialized(x), grid, op)
        return self.within(node, result.low, result.high, result.reach)

    def requantized(self, x: LinearForm, shift: int, low: np.ndarray, high: np.ndarray) -> LinearForm:
        node = self.network.requantize(self.materialized(x), shift, low, high)
        return self.within(node, low, high, (int(np.max([-low, high, high - low])) + 1) << shift)

    def exponent(self, grid: ir.Grid) -> LinearForm:
        """The input's last channel."""
        plane, own_grid = self.planes.through(np.eye(len(self.planes.bias))[-1:]), self.graph.input.grid
        if grid == own_grid:
            return plane
        taps = [fill((side, 1), np.int64) for side in grid for fill in (np.zeros, np.ones)]
        return self.resampled(plane, own_grid, ir.Resample((), *taps), self.ranges[1])

    def threshold(self, x: LinearForm, op: ir.Threshold, value: ir.Value, grid: ir.Grid) -> LinearForm:
        """One gate for each channel and step."""
        thresholds, levels = reachable_steps(op, self.ranges[op.inputs[0]])
        identity = np.eye(len(x.bias))
        if not thresholds.size:
            return x.through(0 * identity, levels[0])
        self.network.check_room(identity.size * len(thresholds))
        copies, offsets = np.tile(identity, (len(thresholds), 1)), np.repeat(1 - thresholds, len(identity))
        gates = self.gates[value, grid] = self.network.gate(
            [self.network.convolve([self.materialized(x)], copies, offsets)]
        )
        self.within(gates, 0, 1, np.abs(offsets).max())
        return LinearForm({gates: np.kron(np.diff(levels), identity)}, np.full(len(x.bias), levels[0]))

    def product(self, op: ir.Product, inputs: list[LinearForm], grid: ir.Grid) -> LinearForm:
        """By a staircase, step by step. With x in low..high, g * x = clip(x - high + (high - low) * g) + low * g."""
        for side in range(2):
            factor, other = op.inputs[side], op.inputs[1 - side]
            if (factor, grid) in self.gates and self.ranges[factor].channels == 1:
                x, gates, known = inputs[1 - side], self.gates[factor, grid], self.ranges[other]
                steps, base = inputs[side].terms[gates][0], int(inputs[side].bias[0])
                self.network.check_room((len(steps) * known.channels) ** 2)
                low, high = np.tile(known.low, len(steps)), np.tile(known.high, len(steps))
                each, identity = np.eye(len(steps)).repeat(known.channels, axis=0), np.eye(known.channels)
                lifted = _stacked([x] * len(steps)) + LinearForm({gates: each * (high - low)[:, None]}, -high)
                gated = self.requantized(lifted, 0, 0 * low, high - low) + LinearForm(
                    {gates: each * low[:, None]}, 0 * low
                )
                passed = self.within(self.materialized(gated), np.minimum(low, 0), np.maximum(high, 0))
                return x.through(base * identity) + passed.through(np.kron(steps, identity))
        raise InputError("NIR has no product of two values, which a LayerNorm needs; qonnx and verilog take this head")


def _diagonal(gains: np.ndarray, x: LinearForm) -> np.ndarray:
    """A single channel is repeated."""
    return np.diag(gains) if len(x.bias) > 1 else gains[:, None]
