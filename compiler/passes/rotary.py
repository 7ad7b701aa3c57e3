"""Rotary positions in one form, however a model spells them: x a + x[pairs] b, for constants a and b.

Models negate and join halves of the channels, and take the class token out before and put it back after.
"""

import math
from typing import NamedTuple

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.floatgraph import FloatBuilder, FloatGraph
from hcompile.compiler.passes.fold import rewrite

DEEPEST = 10  # ops between a projection and attention


class _Term(NamedTuple):
    """factors[i, c] * source[locations[i], channels[c]]"""

    source: ir.Value
    locations: np.ndarray
    channels: np.ndarray
    factors: np.ndarray


def simplify_rotary_positions(graph: FloatGraph) -> FloatGraph:
    def rule(new: FloatBuilder, op: ir.Op, value: ir.Value) -> ir.Value | None:
        if not isinstance(op, ir.MatMul) or op.over != "channels":
            return None
        inputs = tuple(_simplified(new, x) for x in op.inputs)
        return new.add(ir.MatMul(inputs, op.heads, op.over), graph.labels[value])

    return rewrite(graph, rule)


def _simplified(new: FloatBuilder, x: ir.Value) -> ir.Value:
    if not isinstance(new.ops[x], ir.Sum | ir.Select | ir.Gather):
        return x
    grid, merged = new.shapes[x].grid, dict[tuple[ir.Value, bytes], _Term]()
    for term in _terms(new, x, DEEPEST):
        stays = (term.locations == np.arange(len(term.locations))) | ~term.factors.any(axis=1)
        if new.shapes[term.source].grid != grid or not stays.all():
            return x
        key = term.source, term.channels.tobytes()
        merged[key] = term._replace(factors=term.factors + merged[key].factors) if key in merged else term
    if len(merged) != 2 or not all(np.ptp(term.factors, axis=0).any() for term in merged.values()):
        return x
    new.label = new.labels[x]
    products = [
        new.add(ir.Product((new.select(source, channels), new.add(ir.Constant((), factors.reshape(*grid, -1))))))
        for source, _, channels, factors in merged.values()
    ]
    return new.sum([(1, each) for each in products])


def _terms(new: FloatBuilder, x: ir.Value, depth: int) -> list[_Term]:
    """x is their sum."""
    op, (grid, width) = new.ops[x], new.shapes[x]

    def of(source: ir.Value) -> list[_Term]:
        return _terms(new, source, depth - 1)

    is_wide = all(new.shapes[source].channels == width for source in op.inputs)
    match op if depth else None:
        case ir.Select(channels=chosen):
            return [t._replace(channels=t.channels[chosen], factors=t.factors[:, chosen]) for t in of(op.inputs[0])]
        case ir.Gather(index=index):
            at = index.ravel()
            kept = (at >= 0)[:, None]
            return [t._replace(locations=t.locations[at], factors=t.factors[at] * kept) for t in of(op.inputs[0])]
        case ir.Sum(gains=gains, bias=bias) if is_wide and not bias.any():
            return [
                t._replace(factors=t.factors * gain) for gain, y in zip(gains, op.inputs, strict=True) for t in of(y)
            ]
        case ir.Product() if is_wide:
            for y, other in (op.inputs, op.inputs[::-1]):
                if isinstance(constant := new.ops[other], ir.Constant):
                    return [t._replace(factors=t.factors * constant.values.reshape(-1, width)) for t in of(y)]
        case ir.Concat():
            parts = [t for y in op.inputs for t in of(y)]
            if len(parts) == len(op.inputs) and len({(t.source, t.locations.tobytes()) for t in parts}) == 1:
                channels, factors = np.hstack([t.channels for t in parts]), np.hstack([t.factors for t in parts])
                return [parts[0]._replace(channels=channels, factors=factors)]
    return [_Term(x, np.arange(math.prod(grid)), np.arange(width), np.ones((math.prod(grid), width)))]
