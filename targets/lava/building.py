"""From a threshold graph to a network, with graded or binary spikes."""

from typing import NamedTuple

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.ranges import prove
from hcompile.errors import InputError
from hcompile.targets.lava.binary import BinaryMapper
from hcompile.targets.lava.bundle.network import Network, Strips
from hcompile.targets.lava.bundle.wiring import blocks_into
from hcompile.targets.lava.mapping import Mapper

WORK_A_STEP = 40_000_000  # in synapses. A step costs the simulator a fixed time, and each synapse memory.
NEURON_COST = 8
BINARY_COST = 20


class GradedLink(NamedTuple):
    """Synapses that carry graded spikes from the neurons of one value of the graph to those of another."""

    source: ir.Value
    target: ir.Value
    synapses: int


def build_network(graph: ir.Graph, spikes: str = "graded", steps: int | None = None) -> Network:
    strips = make_strips(graph, steps or choose_steps(graph, spikes))
    return (BinaryMapper if spikes == "binary" else Mapper)(graph, strips).run()


def make_strips(graph: ir.Graph, steps: int) -> Strips:
    rows, columns = graph.input.grid
    if steps > rows * columns or (steps > rows and steps % rows):
        raise InputError(
            f"--time-steps must be at most the grid's {rows} rows, or a multiple of them up to {rows * columns}, "
            f"not {steps}"
        )
    return Strips(min(steps, rows), max(steps // rows, 1))


def choose_steps(graph: ir.Graph, spikes: str) -> int:
    """The fewest steps an image whose strips fit the simulator's budget."""
    work = 0
    for op, proven in zip(graph.ops, prove(graph), strict=True):
        gates = op.steps.size if isinstance(op, ir.Threshold) else 0
        synapses = int(np.count_nonzero(op.weight)) if isinstance(op, ir.Dense) else 0
        work += proven.locations * (synapses + NEURON_COST * proven.channels * (1 + gates))
    fewest = -(-work * (BINARY_COST if spikes == "binary" else 1) // WORK_A_STEP)
    rows, columns = graph.input.grid
    return _evenly(rows, fewest) * _evenly(columns, -(-fewest // rows))


def _evenly(side: int, fewest: int) -> int:
    """A number of strips that divides the side, if one is near."""
    fewest = min(fewest, side)
    return next((strips for strips in range(fewest, 2 * fewest) if side % strips == 0), -(-side // (side // fewest)))


def graded_links(network: Network) -> list[GradedLink]:
    counts: dict[tuple[int, int], int] = {}
    for block in (block for layer in network.layers for block in blocks_into(layer) if not block.source.one_bit):
        ends = (block.source.value, block.target.value)
        counts[ends] = counts.get(ends, 0) + block.synapses
    return [GradedLink(*ends, count) for ends, count in sorted(counts.items()) if count]
