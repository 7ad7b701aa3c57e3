"""Cuts a network into layers: each is a sum of products, which is rounded once, at its end."""

import math

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.expression import X
from hcompile.compiler.ir.floatgraph import Activation, FloatGraph, GroupNormalize, Normalize, Softmax


def clip_top(op: ir.Op) -> float | None:
    """If the op clips to 0 and this, as ReLU and ReLU6 do. A rounding's own limits can then do its work."""
    match (op.function.op, *op.function.arguments) if isinstance(op, Activation) else ():
        case ("relu", x) | ("clamp_min", x, 0) | ("clamp" | "clip", x, 0, None) if x == X:
            return math.inf
        case ("relu6", x) if x == X:
            return 6
        case ("clamp" | "clip" | "hardtanh", x, 0, int() | float() as top) if x == X and top > 0:
            return top
    return None


def is_curve(op: ir.Op) -> bool:
    return isinstance(op, Activation) and clip_top(op) is None


def needs_one_scale(op: ir.Op) -> bool:
    return is_curve(op) or isinstance(op, Softmax | Normalize | GroupNormalize)


def only_moves(op: ir.Op) -> bool:
    """Whether its results are some of its inputs' integers, with their scales."""
    is_copy = isinstance(op, ir.Resample) and op.is_copy
    return is_copy or isinstance(op, ir.Select | ir.Concat | ir.MaxPool | ir.Gather)


def unsigned_values(graph: FloatGraph) -> set[ir.Value]:
    """Those that are never negative, whatever the input."""
    found: set[ir.Value] = set()
    for value, op in enumerate(graph.ops):
        keeps_sign = only_moves(op) or isinstance(op, ir.Product)
        if isinstance(op, ir.Sum | ir.Resample):
            constants = (op.gains, op.bias) if isinstance(op, ir.Sum) else (op.row_weight, op.column_weight)
            keeps_sign = all(each.min() >= 0 for each in constants)
        if clip_top(op) or (keeps_sign and found.issuperset(op.inputs)):
            found.add(value)
    return found


class Layers:
    def __init__(self, graph: FloatGraph) -> None:
        self.graph = graph
        self.readers: list[list[ir.Value]] = [[] for _ in graph.ops]
        self.body: set[ir.Value] = set()  # what a matrix depends on. The rest, on the way to the outputs, stays wide
        for value, op in reversed(list(enumerate(graph.ops))):
            for source in op.inputs:
                self.readers[source].append(value)
            if value in self.body or isinstance(op, ir.MATRICES):
                self.body.update(op.inputs)
        self.fused: set[ir.Value] = set()  # terms that their one reader takes unrounded
        self.rounded: set[ir.Value] = set()
        outputs = set(graph.output_values)
        for value, op in reversed(list(enumerate(graph.ops))):
            if not op.inputs or only_moves(op):
                continue
            is_term = not isinstance(op, Activation) and value not in outputs and len(self.readers[value]) == 1
            if is_term and self._takes_terms(self.readers[value][0]):
                self.fused.add(value)
            elif value in self.body or clip_top(op) or (isinstance(op, ir.Sum) and len(op.inputs) > 1):
                self.rounded.add(value)

    def _takes_terms(self, value: ir.Value) -> bool:
        op = self.graph.ops[value]
        if isinstance(op, ir.Sum):
            return value in self.fused or value in self.rounded
        return isinstance(op, Activation) or needs_one_scale(op)

    def end(self, value: ir.Value) -> tuple[ir.Value, np.ndarray]:
        """The op that rounds this value's layer, and the gain on the way there."""
        gain = np.ones(1)
        while value in self.fused:
            op = self.graph.ops[reader := self.readers[value][0]]
            if not isinstance(op, ir.Sum):
                return reader, gain
            value, gain = reader, gain * op.gains[op.inputs.index(value)]
        return value, gain

    def holders(self, value: ir.Value) -> set[ir.Value]:
        """The value, and those that its integers move into."""
        found = {value}
        for later, op in enumerate(self.graph.ops[value:], start=value):
            if only_moves(op) and not found.isdisjoint(op.inputs):
                found.add(later)
        return found
