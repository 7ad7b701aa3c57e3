"""Fake quantization of a network: the float graph with the plan's integer weights and its roundings."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.fixed_point import by_weight
from hcompile.compiler.ir.floatgraph import FloatBuilder, FloatGraph, Quantize, TrainedConv, TrainedDense, renumbered
from hcompile.quantize.plan import Plan, Rounding, Weights


def fake_quantized(
    graph: FloatGraph, plan: Plan, scales: Mapping[ir.Value, np.ndarray], more: Mapping[ir.Value, Rounding]
) -> FloatGraph:
    """`scales` are those of each matrix's input, and `more` adds roundings. Values wider than a byte stay in float."""
    new, moved = FloatBuilder(graph.input), dict[ir.Value, ir.Value]()
    for value, (old, new.label) in enumerate(zip(graph.ops, graph.labels, strict=True)):
        op = old.renumbered(moved)
        if isinstance(op, ir.Dense | ir.Conv):
            weights, scale, (x,) = plan.weights[value], scales[value], op.inputs
            if weights.channels is not None:
                x, scale = new.concat([x, new.select(x, weights.channels[len(scale) :])]), scale[weights.channels]
            op = _with_integers(replace(op, inputs=(x,), weight=weights.integers), weights, scale)
        moved[value] = new.add(op) if value else 0
        if (rounding := plan.roundings.get(value, more.get(value))) and rounding.bits <= 8:
            moved[value] = new.add(Quantize((moved[value],), rounding.scale, rounding.low, rounding.high))
    return new.finish(renumbered(graph.outputs, moved))


def _with_integers(op: ir.Dense | ir.Conv, weights: Weights, input_scale: np.ndarray) -> ir.Op:
    weight, bias = weights.integers * weights.scale[:, None] / by_weight(op, input_scale), op.bias + weights.bias
    if isinstance(op, ir.Conv):
        return TrainedConv(op.inputs, weight, bias, op.window, op.groups, weights.integers)
    return TrainedDense(op.inputs, weight, bias, weights.integers)
