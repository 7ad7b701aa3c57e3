"""The size of a decision circuit: of all that its gates depend on."""

from typing import NamedTuple

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.dataflow import live_ops
from hcompile.compiler.ir.ranges import prove
from hcompile.compiler.passes.decompose import decompose

LAYERS = (ir.Threshold, ir.Requantize, ir.Product, ir.MatMul)  # weighted sums are the wiring between these


class CircuitSize(NamedTuple):
    depth: int
    gates: int  # a unit that rounds or multiplies counts once, and a staircase once a step
    fan_in: int

    def __str__(self) -> str:
        return f"depth {self.depth}, {self.gates:,} gates, fan-in {self.fan_in:,}"


def measure_circuit(graph: ir.Graph) -> CircuitSize | None:
    """None unless some outputs are gates."""
    if not _gates(graph):
        return None
    graph = decompose(graph)
    ranges, outputs = prove(graph), _gates(graph)
    depth, wires = [0] * len(graph.ops), [1] * len(graph.ops)
    gates = fan_in = 0
    for value in live_ops(graph.ops, outputs)[1]:
        op, units = graph.ops[value], ranges[value].locations * ranges[value].channels
        depth[value] = max((depth[x] for x in op.inputs), default=0) + isinstance(op, LAYERS)
        incoming = [wires[x] for x in op.inputs]
        match op:
            case ir.Dense():
                wires[value] = int(np.count_nonzero(op.weight, axis=1).max()) * incoming[0]
            case ir.Resample():
                wires[value] = op.row_index.shape[1] * op.column_index.shape[1] * incoming[0]
            case ir.Sum():
                wires[value] = sum(incoming)
            case ir.Select() | ir.Concat() | ir.Gather():
                wires[value] = max(incoming)
            case _ if isinstance(op, LAYERS):
                gates += units * (op.steps.size if isinstance(op, ir.Threshold) else 1)
                fan_in = max(fan_in, sum(incoming))
    return CircuitSize(max(depth), gates, fan_in)


def _gates(graph: ir.Graph) -> list[ir.Value]:
    ops = {x: op for x in graph.output_values if isinstance(op := graph.ops[x], ir.Threshold)}
    return [x for x, op in ops.items() if np.abs(op.levels).max() <= 1]
