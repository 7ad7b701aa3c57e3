"""From a threshold graph to a network, with graded or binary spikes."""

from typing import NamedTuple

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ranges import prove
from hcompile.errors import InputError
from hcompile.targets.lava.binary import BinaryMapper
from hcompile.targets.lava.bundle.network import Network, Strips
from hcompile.targets.lava.bundle.wiring import blocks_into
from hcompile.targets.lava.mapping import Mapper

WORK_A_STEP = 40_000_000  # in synapses. A step costs the simulator a fixed time, and each synapse memory.
NEURON_COST = 8
BINARY_COST = 32
MOST_STEPS = 8192  # once strips are shorter than a row, a Resample's clocks grow with this times the grid's width


class GradedLink(NamedTuple):
    """Synapses that carry graded spikes from the neurons of one value of the graph to those of another."""

    source: ir.Value
    target: ir.Value
    synapses: int


def build_network(graph: ir.Graph, spikes: str = "graded", steps: int | None = None) -> Network:
    strips = make_strips(graph, steps or choose_steps(graph, spikes))
    return (BinaryMapper if spikes == "binary" else Mapper)(graph, strips).run()


def most_steps(graph: ir.Graph) -> int:
    """One location a step, or failing that one row."""
    rows, columns = graph.features.grid
    has_clocks = any(isinstance(op, ir.Resample) for op in graph.ops)
    return rows if has_clocks and rows * columns > MOST_STEPS else rows * columns


def make_strips(graph: ir.Graph, steps: int) -> Strips:
    if steps > most_steps(graph):
        raise InputError(f"this head takes at most {most_steps(graph)} time steps an image, not {steps}")
    return Strips(steps, whole_rows=steps <= graph.features.grid[0])


def choose_steps(graph: ir.Graph, spikes: str) -> int:
    """The fewest steps an image whose strips fit the simulator's budget, and divide its rows if they can."""
    work = 0
    for op, proven in zip(graph.ops, prove(graph), strict=True):
        gates = op.steps.size if isinstance(op, ir.Threshold) else 0
        synapses = int(np.count_nonzero(op.weight)) if isinstance(op, ir.Dense) else 0
        work += proven.locations * (synapses + NEURON_COST * proven.channels * (1 + gates))
    rows = graph.features.grid[0]
    fewest = min(-(-work * (BINARY_COST if spikes == "binary" else 1) // WORK_A_STEP), rows)
    return next((steps for steps in range(fewest, 2 * fewest) if rows % steps == 0), -(-rows // (rows // fewest)))


def graded_links(network: Network) -> list[GradedLink]:
    counts: dict[tuple[int, int], int] = {}
    for block in (block for layer in network.layers for block in blocks_into(layer) if not block.source.one_bit):
        ends = (block.source.value, block.target.value)
        counts[ends] = counts.get(ends, 0) + block.synapses
    return [GradedLink(*ends, count) for ends, count in sorted(counts.items())]
