"""Roundings as changes to the float graph, to measure them and to tune through them."""

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.floatgraph import FloatGraph
from hcompile.quantize.plan import InputPlan, Rounding


def input_roundings(graph: FloatGraph, plan: InputPlan, images: np.ndarray) -> dict[ir.Value, Rounding]:
    form = plan.format
    scale = np.ldexp(form.scale, form.quantize(images)[1][:, None, None, None]) if form.max_exponent else form.scale
    half = 2 ** (plan.bits + bool(form.max_exponent) - 1)
    return {
        value: Rounding(plan.bits, scale, *((-half, half - 1) if isinstance(graph.ops[value], ir.Sum) else form[1:3]))
        for value in plan.shared_scale
    }
