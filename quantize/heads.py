"""Lowers a head. One that is a plain stack of convolutions may keep bytes between its layers, as a network does."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from msgspec import structs

from hcompile.compiler import ir
from hcompile.compiler.ir import interpreter
from hcompile.compiler.ir.floatgraph import Activation, FloatGraph, FloatInput, Trained, rms_errors
from hcompile.compiler.ir.ranges import InvalidGraph
from hcompile.quantize import fake
from hcompile.quantize.lowering import lower
from hcompile.quantize.network.fake import fake_quantized
from hcompile.quantize.network.lowering import NetworkLowering
from hcompile.quantize.network.planner import NetworkPlanner
from hcompile.quantize.plan import Plan
from hcompile.quantize.planner import BYTE_ERROR, CHANCE, Planner

PLAIN_OPS = FloatInput, ir.Dense, ir.Conv, ir.Sum, ir.Select, ir.Concat, ir.MaxPool, Activation


class LoweredHead(NamedTuple):
    graph: ir.Graph
    fake_quantized: FloatGraph
    plan: Plan


def lowered_head(planner: Planner, plan: Plan) -> LoweredHead:
    """Afterwards `planner.roundings` are those of the plan that was kept."""
    wide = LoweredHead(lower(planner.graph, plan), fake.fake_quantized(planner, plan), plan)
    if _may_keep_bytes(planner, plan):
        with suppress(InvalidGraph):
            narrow = _in_bytes(planner, plan)
            if (_squared_errors(planner, narrow) <= _squared_errors(planner, wide) * CHANCE + BYTE_ERROR**2).all():
                planner.roundings = dict(narrow.plan.roundings)
                return narrow
    return wide


def _may_keep_bytes(planner: Planner, plan: Plan) -> bool:
    ops, settings = planner.graph.ops, planner.settings
    is_plain = all(isinstance(op, PLAIN_OPS) and not isinstance(op, Trained) for op in ops)
    is_stack = is_plain and any(isinstance(op, ir.Conv) for op in ops) and not plan.more_inputs
    is_chosen = settings.activation_bits or settings.fine_tune or settings.decisions or settings.matrices == "shared"
    in_bytes = plan.calibrated and {plan.input.bits, *planner.matrices.bits.values()} == {8}
    return is_stack and in_bytes and not is_chosen


def _in_bytes(planner: Planner, plan: Plan) -> LoweredHead:
    """With the same input and the same accumulators."""
    assert planner.calibration
    settings = structs.replace(planner.settings, accumulator_bits=plan.accumulator_bits)
    network = NetworkPlanner(planner.tile, planner.calibration, settings, replace(plan.input, shared_scale=frozenset()))
    on_tile, scales = network.lowered(progress=False, paired=True)
    whole = NetworkLowering(planner.graph, on_tile.plan)
    for value in range(len(planner.graph.ops)):
        whole.add(value)
    simulated = fake_quantized(planner.graph, whole.plan, scales, network.term_roundings())
    return LoweredHead(whole.finish(), simulated, whole.plan)


def _squared_errors(planner: Planner, head: LoweredHead) -> np.ndarray:
    found = interpreter.run(planner.tiling.of_integers(head.graph), planner.probe)
    return np.square(rms_errors(planner.tile(planner.probe), found))
