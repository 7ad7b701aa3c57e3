"""Rewrites of the float graph that leave fewer, larger matrices to quantize. Each keeps the function the same."""

from collections.abc import Callable
from dataclasses import fields, replace

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.dataflow import users
from hcompile.compiler.ir.floatgraph import (
    FloatBuilder,
    FloatGraph,
    Normalize,
    Trained,
    TrainedConv,
    TrainedDense,
    renumbered,
)

Rule = Callable[[FloatBuilder, ir.Op, ir.Value], ir.Value | None]
GRID_TOLERANCE = 1e-4  # of a step; float32 keeps an 8-bit weight well within this
SAMPLED_WEIGHTS = 16  # of a row, which rule out nearly every step before the whole row is tried
LEAST_EVIDENCE = 3  # weights, beyond the one in each row that sets its step


def fold(graph: FloatGraph, weight_bits: int = 8, keep_shared: bool = False) -> FloatGraph:
    marked = mark_trained_matrices(merge_sums(graph), weight_bits)
    folded = fold_gains_into_matrices(marked, keep_shared)
    return folded if keep_shared else merge_sibling_matrices(folded)  # apart, each can take its own width


def merge_sums(graph: FloatGraph) -> FloatGraph:
    """a (b x + c y) + d z = ab x + ac y + d z, unless something else needs the inner sum"""
    readers = users(graph.ops, graph.output_values)

    def rule(new: FloatBuilder, op: ir.Op, value: ir.Value) -> ir.Value | None:
        if not isinstance(op, ir.Sum):
            return None
        terms: dict[ir.Value, np.ndarray] = {}
        bias = op.bias
        for gain, x, old in zip(op.gains, op.inputs, graph.ops[value].inputs, strict=True):
            inner, parts = new.ops[x], [(gain, x)]
            # A plain difference of averages keeps the input's bytes, and a lone gain costs nothing after it.
            is_kept = len(readers[old]) > 1 or (len(op.inputs) == 1 and ir.is_difference(inner))
            if isinstance(inner, ir.Sum) and (len(inner.inputs) == 1 or not is_kept):
                parts, bias = list(zip(gain * inner.gains, inner.inputs, strict=True)), bias + gain * inner.bias
            for part_gain, part in parts:
                terms[part] = terms.get(part, 0) + part_gain
        gains = np.stack(list(terms.values()))
        if len(terms) == 1 and (gains == 1).all() and not bias.any():
            return next(iter(terms))
        return new.add(ir.Sum(tuple(terms), gains, bias), graph.labels[value])

    return rewrite(graph, rule)


def mark_trained_matrices(graph: FloatGraph, bits: int) -> FloatGraph:
    """W = diag(steps) Q, for integers Q of `bits` bits"""

    def rule(new: FloatBuilder, op: ir.Op, value: ir.Value) -> ir.Value | None:
        if not isinstance(op, ir.Dense | ir.Conv) or np.count_nonzero(op.weight) < len(op.weight) + LEAST_EVIDENCE:
            return None
        if (integers := as_integers(op.weight, bits)) is None:
            return None
        if isinstance(op, ir.Conv):
            return new.add(
                TrainedConv(op.inputs, op.weight, op.bias, op.window, op.groups, integers), graph.labels[value]
            )
        return new.add(TrainedDense(op.inputs, op.weight, op.bias, integers), graph.labels[value])

    return rewrite(graph, rule)


def as_integers(weight: np.ndarray, bits: int) -> np.ndarray | None:
    """The smallest integers of `bits` bits that each row is a multiple of, if there are any."""
    limit, rows = 2 ** (bits - 1), []

    def fits(multiples: np.ndarray, shares: np.ndarray) -> np.ndarray:
        whole = np.rint(tries := np.outer(multiples, shares))
        return np.asarray(((np.abs(tries - whole) <= GRID_TOLERANCE) & (whole < limit) & (whole != 0)).all(axis=1))

    multiples = np.arange(1, limit + 1)
    for row in weight:
        shares = row / (np.abs(row).max() or 1)
        used = shares[shares != 0]
        likely = multiples[fits(multiples, used[:SAMPLED_WEIGHTS])]
        if not (least := next((each for each in likely if fits(each, used)), 0)):
            return None
        rows.append(np.rint(least * shares))
    return np.array(rows, np.int64)


def fold_gains_into_matrices(graph: FloatGraph, keep_shared: bool) -> FloatGraph:
    """W (g x + b) + c = (W g) x + (W b + c). With `keep_shared`, a norm's gains stay, or each band's W would differ."""

    def rule(new: FloatBuilder, op: ir.Op, value: ir.Value) -> ir.Value | None:
        if not isinstance(op, ir.Dense) or not isinstance(source := new.ops[op.inputs[0]], ir.Sum):
            return None
        gain, label = source.gains[0], graph.labels[value]
        if len(source.inputs) > 1:
            return None
        folded = replace(op, inputs=source.inputs, weight=op.weight * gain, bias=op.weight @ source.bias + op.bias)
        keeps_integers = isinstance(op, Trained) or (keep_shared and isinstance(new.ops[source.inputs[0]], Normalize))
        if keeps_integers and np.ptp(gain):
            gained = gain_only.setdefault(op.inputs[0], len(new.ops))
            if gained == len(new.ops):
                new.add(replace(source, bias=np.zeros_like(gain)), new.labels[op.inputs[0]])
            folded = replace(folded, inputs=(gained,), weight=op.weight)
        return new.add(folded, label)

    gain_only: dict[ir.Value, ir.Value] = {}
    return rewrite(graph, rule)


def merge_sibling_matrices(graph: FloatGraph) -> FloatGraph:
    """A x, B x = the two parts of [A; B] x"""
    siblings: dict[tuple[type, ir.Value], dict[ir.Value, ir.Dense]] = {}
    for value, op in enumerate(graph.ops):
        if isinstance(op, ir.Dense):
            siblings.setdefault((type(op), op.inputs[0]), {})[value] = op
    parts: dict[ir.Value, ir.Select] = {}

    def rule(new: FloatBuilder, op: ir.Op, value: ir.Value) -> ir.Value | None:
        if not isinstance(op, ir.Dense) or len(group := siblings[type(op), graph.ops[value].inputs[0]]) == 1:
            return None
        if value not in parts:
            arrays = (np.concatenate([getattr(x, field.name) for x in group.values()]) for field in fields(op)[1:])
            whole = type(op)(op.inputs, *arrays)
            merged = new.add(whole, _joint_label([graph.labels[v] for v in group]))
            rows = np.split(np.arange(len(whole.bias)), np.cumsum([len(each.bias) for each in group.values()])[:-1])
            parts.update({member: ir.Select((merged,), own) for member, own in zip(group, rows, strict=True)})
        return new.add(parts[value], graph.labels[value])

    return rewrite(graph, rule)


def _joint_label(labels: list[str]) -> str:
    scope = labels[0].rpartition("/")[0] + "/"
    return "+".join([labels[0], *(label.removeprefix(scope) for label in labels[1:])])


def rewrite(graph: FloatGraph, rule: Rule) -> FloatGraph:
    new, moved = FloatBuilder(graph.input), {0: 0}
    for value, old in enumerate(graph.ops[1:], start=1):
        op = old.renumbered(moved)
        rewritten = rule(new, op, value)
        moved[value] = new.add(op, graph.labels[value]) if rewritten is None else rewritten
    return new.finish(renumbered(graph.outputs, moved))
