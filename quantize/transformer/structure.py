"""The parts of a transformer, found by how its ops are joined."""

from typing import NamedTuple

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.dataflow import users
from hcompile.compiler.ir.floatgraph import FloatBuilder, FloatGraph
from hcompile.compiler.passes.fold import rewrite
from hcompile.quantize.lowering.attention import is_attention


class PlainAttention(NamedTuple):
    """Its scores are a gain for each head times the products of queries and keys. Nothing else reads `inner`."""

    queries: ir.Value
    keys: ir.Value
    values: ir.Value
    gains: np.ndarray
    inner: tuple[ir.Value, ...]  # from the products to the softmax

    @property
    def operands(self) -> tuple[ir.Value, ir.Value, ir.Value]:
        return self.queries, self.keys, self.values


def has_attention(graph: FloatGraph) -> bool:
    return any(is_attention(graph, value) for value in range(len(graph.ops)))


def plain_attentions(graph: FloatGraph) -> dict[ir.Value, PlainAttention]:
    """By their results."""
    found, readers = {}, users(graph.ops, graph.output_values)
    for value, op in enumerate(graph.ops):
        if not (isinstance(op, ir.MatMul) and is_attention(graph, value)):
            continue
        inner, gains = [graph.ops[op.inputs[0]].inputs[0], op.inputs[0]], np.ones((op.heads, 1))
        if isinstance(scaling := graph.ops[inner[0]], ir.Sum) and len(scaling.inputs) == 1 and not scaling.bias.any():
            inner, gains = [scaling.inputs[0], *inner], scaling.gains.reshape(op.heads, -1)
        products = graph.ops[inner[0]]
        is_product = isinstance(products, ir.MatMul) and (products.heads, products.over) == (op.heads, "channels")
        is_private = all(len(readers[x]) == 1 for x in inner)
        if is_product and is_private and gains.min() > 0 and not np.ptp(gains, axis=1).any():
            queries, keys = products.inputs
            found[value] = PlainAttention(queries, keys, op.inputs[1], gains[:, 0], tuple(inner))
    return found


def split_matrices(graph: FloatGraph) -> FloatGraph:
    """The two parts of [A; B] x = A x, B x. Each then takes its own basis and its own scales."""
    readers = users(graph.ops, graph.output_values)
    parts: dict[ir.Value, list[tuple[np.ndarray, ir.Value]]] = {}

    def rule(new: FloatBuilder, op: ir.Op, value: ir.Value) -> ir.Value | None:
        if not isinstance(op, ir.Select) or not isinstance(whole := new.ops[op.inputs[0]], ir.Dense):
            return None
        if not all(isinstance(each, ir.Select) for each in readers[graph.ops[value].inputs[0]]):
            return None
        made, new.label = parts.setdefault(op.inputs[0], []), new.labels[op.inputs[0]]
        if not any(np.isin(op.channels, rows).all() for rows, _ in made):  # rotary positions read a part twice
            rows = np.unique(op.channels)
            made.append((rows, new.add(ir.Dense(whole.inputs, whole.weight[rows], whole.bias[rows]))))
        rows, part = next(each for each in made if np.isin(op.channels, each[0]).all())
        return new.select(part, np.searchsorted(rows, op.channels))

    return rewrite(graph, rule)
