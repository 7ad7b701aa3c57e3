"""The graph as the C target runs it: with ops of its own for the parts of a convolution, and for the outputs."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import hadamard

from hcompile.compiler import ir
from hcompile.compiler.ir.ranges import Range, prove
from hcompile.targets.c.attention import Attend, PackKeys, fusable

BLOCK = 16  # channels; every vector path computes and stores whole blocks
BUTTERFLY_SIZES = (16, 32, 64)


@dataclass(frozen=True, eq=False)
class Patches(ir.Op):
    """For each of `groups` runs of x's channels: that run at every tap of the window, padded to whole words.

    Beyond the image, x is `padding`.
    """

    window: ir.Window
    groups: int
    padding: np.ndarray

    def channels(self, count: int) -> np.ndarray:
        """Which of x's channels each of y's is."""
        runs = np.tile(np.arange(count).reshape(self.groups, -1), self.window.size)
        return np.pad(runs, ((0, 0), (0, -runs.shape[1] % 4))).ravel()


@dataclass(frozen=True, eq=False)
class GroupedDense(ir.Dense):
    """The g-th run of the outputs, a whole number of blocks, reads the g-th run of x."""

    groups: int


@dataclass(frozen=True, eq=False)
class Butterflies(ir.Op):
    """The Hadamard transform of each run of `size` channels."""

    size: int


@dataclass(frozen=True, eq=False)
class Magnitude(ir.Op):
    """y = |x|"""


@dataclass(frozen=True, eq=False)
class Deliver(ir.Op):
    """Hands x to the caller, as that part of that output, which begins at the location `first`."""

    output: int
    part: int
    first: int


def rewritten(graph: ir.Graph) -> tuple[list[ir.Op], list[Range]]:
    """Only depthwise convolutions stay a Conv."""
    ops, ranges, moved = list[ir.Op](), list[Range](), list[ir.Value]()

    def add(op: ir.Op, proven: Range) -> ir.Value:
        ops.append(op)
        ranges.append(proven)
        return len(ops) - 1

    def product(op: ir.Conv, proven: Range) -> ir.Op:
        (source,), before, (weight, groups) = op.inputs, ops[op.inputs[0]], _merged_groups(op)
        added = np.zeros_like(ranges[source].low)
        if isinstance(before, ir.Sum) and only_adds(before) and _is_input(ops[before.inputs[0]], len(added)):
            (source,), added = before.inputs, before.bias  # its zero point, which would cost a copy
        x, patches = ranges[source], Patches((source,), op.window, groups, -added)
        taken = patches.channels(x.channels)
        bias = op.bias + (weight.reshape(groups, -1, weight.shape[1]) @ added[taken].reshape(groups, -1, 1)).ravel()
        copied = add(patches, Range(proven.grid, x.low[taken], x.high[taken], x.reach))
        return GroupedDense((copied,), weight, bias, groups)

    known = prove(graph)
    for value, (old, proven) in enumerate(zip(graph.ops, known, strict=True)):
        op = old.renumbered(moved)
        if fused := fusable(graph.ops, known, value):
            found, packing = fused
            keys = add(PackKeys(tuple(moved[x] for x in found.by_key), packing, found.late), known[found.keys])
            op = Attend((*(moved[x] for x in found.by_query), keys), packing, found.early, found.late)
        elif (signed := _largest_magnitude_of(ops, op)) is not None:
            x = ranges[signed]
            op = ir.ReduceMax((add(Magnitude((signed,)), replace(x, low=0 * x.low, high=x.magnitudes)),), 1)
        elif isinstance(op, ir.Conv) and not op.groups == proven.channels == ranges[op.inputs[0]].channels:
            op = Butterflies(op.inputs, op.weight.shape[1]) if _is_hadamard(op) else product(op, proven)
        moved.append(add(op, proven))
    for number, output in enumerate(graph.outputs.values()):
        first = 0
        for part, source in enumerate(moved[each.value] for each in output):
            add(Deliver((source,), number, part, first), ranges[source])
            first += ranges[source].locations
    return ops, ranges


def only_adds(op: ir.Sum) -> bool:
    return len(op.inputs) == 1 and bool((op.gains == 1).all())


def _largest_magnitude_of(ops: list[ir.Op], op: ir.Op) -> ir.Value | None:
    """x, for max(max(x), max(-x))."""
    if not (isinstance(op, ir.ReduceMax) and op.groups == 1 and isinstance(both := ops[op.inputs[0]], ir.Concat)):
        return None
    maxima = [each for x in both.inputs if isinstance(each := ops[x], ir.ReduceMax) and each.groups == 1]
    if not len(both.inputs) == len(maxima) == 2 or not isinstance(negated := ops[maxima[1].inputs[0]], ir.Sum):
        return None
    is_negation = negated.inputs == maxima[0].inputs and (negated.gains == -1).all() and not negated.bias.any()
    return negated.inputs[0] if is_negation else None


def _is_input(op: ir.Op, channels: int) -> bool:
    return isinstance(op, ir.Input) and len(op.scale) == channels


def _is_hadamard(op: ir.Conv) -> bool:
    size = op.weight.shape[1]
    if op.window != ir.POINTWISE or size not in BUTTERFLY_SIZES or len(op.bias) != size * op.groups:
        return False
    return not op.bias.any() and bool((op.weight.reshape(-1, size, size) == hadamard(size)).all())


def _merged_groups(op: ir.Conv) -> tuple[np.ndarray, int]:
    """Neighbouring groups become one, with zeros between them, until its outputs fill whole blocks."""
    outputs = len(op.bias) // op.groups
    merged = BLOCK // math.gcd(outputs, BLOCK)
    merged = op.groups if op.groups % merged else merged
    by_tap = op.weight.reshape(len(op.bias), op.window.size, -1)
    weight = np.zeros((len(op.bias), op.window.size, merged, by_tap.shape[2]), op.weight.dtype)
    rows = np.arange(len(op.bias))
    weight[rows, :, rows // outputs % merged] = by_tap
    weight = weight.reshape(len(op.bias), -1)
    return np.pad(weight, ((0, 0), (0, -weight.shape[1] % 4))), op.groups // merged
