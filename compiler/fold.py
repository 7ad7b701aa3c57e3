"""Rewrites of the float graph that leave fewer, larger matrices to quantize. Each keeps the function the same."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.floatgraph import FloatBand, FloatBuilder, FloatGraph

Rule = Callable[[FloatBuilder, ir.Op, ir.Value], ir.Value | None]


def fold(graph: FloatGraph) -> FloatGraph:
    return merge_sibling_matrices(fold_gains_into_matrices(graph))


def fold_gains_into_matrices(graph: FloatGraph) -> FloatGraph:
    """W (g x + b) + c = (W g) x + (W b + c)"""

    def rule(new: FloatBuilder, op: ir.Op, value: ir.Value) -> ir.Value | None:
        if not isinstance(op, ir.Dense):
            return None
        while isinstance(source := new.ops[op.inputs[0]], ir.Sum) and len(source.inputs) == 1:
            op = ir.Dense(source.inputs, op.weight * source.gains[0], op.weight @ source.bias + op.bias)
        return new.add(op, graph.labels[value])

    return _rewrite(graph, rule)


def merge_sibling_matrices(graph: FloatGraph) -> FloatGraph:
    """A x, B x = the two parts of [A; B] x"""
    siblings: dict[tuple[ir.Value, ...], dict[ir.Value, ir.Dense]] = {}
    for value, op in enumerate(graph.ops):
        if isinstance(op, ir.Dense):
            siblings.setdefault(op.inputs, {})[value] = op
    parts: dict[ir.Value, ir.Select] = {}

    def rule(new: FloatBuilder, op: ir.Op, value: ir.Value) -> ir.Value | None:
        if not isinstance(op, ir.Dense) or len(group := siblings[graph.ops[value].inputs]) == 1:
            return None
        if value not in parts:
            weight = np.concatenate([each.weight for each in group.values()])
            bias = np.concatenate([each.bias for each in group.values()])
            merged = new.add(ir.Dense(op.inputs, weight, bias), _joint_label([graph.labels[v] for v in group]))
            rows = np.split(np.arange(len(bias)), np.cumsum([len(each.bias) for each in group.values()])[:-1])
            parts.update({member: ir.Select((merged,), own) for member, own in zip(group, rows, strict=True)})
        return new.add(parts[value], graph.labels[value])

    return _rewrite(graph, rule)


def _joint_label(labels: list[str]) -> str:
    scope = labels[0].rpartition("/")[0] + "/"
    return "+".join([labels[0], *(label.removeprefix(scope) for label in labels[1:])])


def _rewrite(graph: FloatGraph, rule: Rule) -> FloatGraph:
    new = FloatBuilder(graph.input)
    moved = [0]
    for value, old in enumerate(graph.ops[1:], start=1):
        op = replace(old, inputs=tuple(moved[source] for source in old.inputs))
        rewritten = rule(new, op, value)
        moved.append(new.add(op, graph.labels[value]) if rewritten is None else rewritten)
    return new.finish([FloatBand(band.reduction, tuple(moved[v] for v in band.outputs)) for band in graph.bands])
