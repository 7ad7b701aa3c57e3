"""Fake quantization: the float graph with the plan's integer weights, and each matrix's input rounded to a byte."""

import numpy as np
import torch

from hcompile.compiler import ir
from hcompile.compiler.ir.fixed_point import by_weight
from hcompile.compiler.ir.floatgraph import FloatBuilder, FloatGraph, Quantize, TrainedConv, TrainedDense
from hcompile.compiler.passes.fold import rewrite
from hcompile.quantize.calibration import is_depthwise
from hcompile.quantize.plan import Plan
from hcompile.quantize.planner import Planner

MOST_NOISE = 0.1  # of the spread of a matrix's outputs; an input that a byte would blur more stays in float


@torch.no_grad()
def fake_quantized(planner: Planner, plan: Plan) -> FloatGraph:
    """Some runtimes take only one scale and no zero point, so each channel is centred and scaled in float first."""
    source, matrices, calibration = planner.graph, planner.matrices, planner.calibration

    def rule(new: FloatBuilder, op: ir.Op, value: ir.Value) -> ir.Value | None:
        if not isinstance(op, ir.Dense | ir.Conv):
            return None
        (x,), (before,), label = op.inputs, source.ops[value].inputs, source.labels[value]
        weight, bias, scales = op.weight, op.bias, np.ones(source.shapes[before].channels)
        integers = plan.weights[value].integers
        if is_depthwise(op):
            return None
        if (owner := matrices.owner.get(value)) is not None:
            rounded, scales = matrices.in_float_graph(owner)[value], matrices.matrix(owner).input_scale
            weight, bias, scales = (
                rounded.weight.double().numpy(),
                rounded.bias.double().numpy(),
                scales / scales.mean(),
            )
        centre, step = np.zeros_like(scales), 0.0
        if calibration and not isinstance(source.ops[before], Quantize):
            low, high = calibration.span(before, 8)
            if isinstance(op, ir.Conv):  # padding has to stay 0
                low, high = np.minimum(low, -high), np.maximum(-low, high)
            step = float(((high - low) / scales).max() / 255)
            noise = step * np.sqrt(np.mean(np.sum((weight * by_weight(op, scales)) ** 2, axis=1)) / 12)
            step *= bool(noise <= MOST_NOISE * calibration.samples[value].var(dim=0).mean().sqrt())
            centre = (low + high) / 2 * bool(step)
        x = new.add(ir.Sum((x,), 1 / scales[None], -centre / scales), label)
        x = new.add(Quantize((x,), step, -128, 127), label) if step else x
        if isinstance(op, ir.Conv):
            scaled = weight * by_weight(op, scales)
            return new.add(TrainedConv((x,), scaled, bias, op.window, op.groups, integers=integers), label)
        return new.add(TrainedDense((x,), weight * scales, bias + weight @ centre, integers=integers), label)

    return rewrite(source, rule)
