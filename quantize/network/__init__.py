"""Quantizes a whole network, such as an ONNX file or a backbone: always calibrated, with bytes between layers."""

from dataclasses import replace
from functools import partial

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.floatgraph import FloatGraph
from hcompile.compiler.ir.interpreter import Images
from hcompile.compiler.passes.fold_network import fold_network
from hcompile.errors import refuse_unused
from hcompile.quantize.calibration import calibrate
from hcompile.quantize.matrices import Matrices, mean_error
from hcompile.quantize.network.check import checked_errors
from hcompile.quantize.network.fake import fake_quantized
from hcompile.quantize.network.joining import join
from hcompile.quantize.network.lowering import NetworkLowering
from hcompile.quantize.network.planner import NetworkPlanner
from hcompile.quantize.network.result import QuantizedNetwork
from hcompile.quantize.plan import Plan, Weights, describe_plan
from hcompile.settings import Settings
from hcompile.terminal import counted

__all__ = ["QuantizedNetwork", "join", "quantize_network"]


def quantize_network(graph: FloatGraph, images: Images, settings: Settings, progress: bool = False) -> QuantizedNetwork:
    """An image is its maps [C, H, W], or a tuple of them where there are several inputs."""
    for name in ("fine_tune", "extra_bits"):
        if getattr(settings, name):
            refuse_unused(name, "it is for a head, and this is a whole network")
    graph = fold_network(graph, settings.weight_bits)
    calibration = calibrate(graph, images, progress)
    planner = NetworkPlanner(graph, calibration, settings)
    lowering, scales = _with_weights(graph, planner.plan(), Matrices(graph, calibration, settings), progress)
    integer, fake = lowering.finish(), partial(fake_quantized, graph, lowering.plan, scales, planner.term_roundings())
    errors = checked_errors(graph, calibration, integer, fake, settings)
    return QuantizedNetwork(integer, fake, describe_plan(graph, lowering.plan), errors)


def _with_weights(
    graph: FloatGraph, plan: Plan, matrices: Matrices, progress: bool
) -> tuple[NetworkLowering, dict[ir.Value, np.ndarray]]:
    """And the scales of each matrix's input."""
    weights: dict[ir.Value, Weights] = {}
    lowering, scales, deep = NetworkLowering(graph, replace(plan, weights=weights)), {}, set()
    for value in counted("round", range(len(graph.ops)), progress, "layer"):
        op = graph.ops[value]
        if isinstance(op, ir.Dense | ir.Conv):
            _, operand = lowering.matrix_operand(value, matrices.required_scale(value))
            own, scales[value] = matrices.rounded(value, operand), operand.scale
            if op.inputs[0] not in deep and (steps := matrices.samples(value, operand.scale)) is not None:
                # Normalised pixels all lie the same fraction of a step from their integers.
                lost = mean_error(own.integers * own.scale[:, None], steps - (steps + 0.501).floor())
                own = own._replace(bias=own.bias + lost)
            weights[value] = own
        if value in weights or not deep.isdisjoint(op.inputs):
            deep.add(value)
        lowering.add(value)
    return lowering, scales
