"""From a threshold graph to a network, in as few time steps an image as fit a chip."""

import math
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.ranges import prove
from hcompile.errors import InputError, reading
from hcompile.targets.lava.binary import BinaryMapper
from hcompile.targets.lava.bundle.network import NETWORK, QUICK_NETWORK, Network, Strips, load
from hcompile.targets.lava.bundle.wiring import blocks_into
from hcompile.targets.lava.loihi import CORES_A_CHIP, Layout, lay_out
from hcompile.targets.lava.mapping import Mapper

WORK_A_STEP = 40_000_000  # in synapses. A step costs the simulator a fixed time, and each synapse memory.
NEURON_COST = 8
BINARY_COST = 20
LONGEST_JUMP = 8  # of the search, so that it passes near the smallest layout of a head that cannot fit


class GradedLink(NamedTuple):
    """Synapses that carry graded spikes from the neurons of one value of the graph to those of another."""

    source: ir.Value
    target: ir.Value
    synapses: int


def build_network(graph: ir.Graph, spikes: str = "graded", steps: int | None = None) -> Network:
    if not steps:
        return fit_network(graph, spikes)[0]
    return (BinaryMapper if spikes == "binary" else Mapper)(graph, make_strips(graph, steps)).run()


def fit_network(graph: ir.Graph, spikes: str, chips: int = 1) -> tuple[Network, Layout]:
    """The network that fits with the fewest steps. If none does, the smallest that the search came to."""
    steps = _even_steps(graph, max(quick_steps(graph, spikes) // chips, 1))
    tried: list[tuple[Network, Layout]] = []
    while True:
        network = build_network(graph, spikes, steps)
        layout = lay_out(network, chips)
        is_hopeless = bool(tried) and _fixed_cores(tried[-1][1], layout) > max(chips * CORES_A_CHIP, layout.cores / 2)
        tried.append((network, layout))
        if layout.chips <= chips or is_hopeless or steps == math.prod(graph.input.grid):
            return min(tried, key=lambda each: each[1].chips)
        # Twice the steps save half the cores at most.
        steps = _even_steps(graph, math.ceil(steps * min(layout.cores / (chips * CORES_A_CHIP), LONGEST_JUMP)))


def _fixed_cores(fewer: Layout, more: Layout) -> float:
    """What no number of steps saves, such as the relays that rows wait in, if cores = fixed + the rest / steps."""
    return (more.cores * more.steps - fewer.cores * fewer.steps) / (more.steps - fewer.steps)


def read_network(folder: Path, quick: bool = False) -> Network:
    path = folder / (QUICK_NETWORK if quick and (folder / QUICK_NETWORK.name).exists() else NETWORK).name
    with reading(path, LookupError, TypeError, BadZipFile):
        return load(path)


def make_strips(graph: ir.Graph, steps: int) -> Strips:
    rows, columns = graph.input.grid
    if steps > rows * columns or (steps > rows and steps % rows):
        raise InputError(
            f"--time-steps must be at most the grid's {rows} rows, or a multiple of them up to {rows * columns}, "
            f"not {steps}"
        )
    return Strips(min(steps, rows), max(steps // rows, 1))


def quick_steps(graph: ir.Graph, spikes: str) -> int:
    """The fewest steps an image whose strips fit the simulator's budget."""
    work = 0
    for op, proven in zip(graph.ops, prove(graph), strict=True):
        gates = op.steps.size if isinstance(op, ir.Threshold) else 0
        synapses = int(np.count_nonzero(op.weight)) if isinstance(op, ir.Dense) else 0
        work += proven.locations * (synapses + NEURON_COST * proven.channels * (1 + gates))
    return _even_steps(graph, -(-work * (BINARY_COST if spikes == "binary" else 1) // WORK_A_STEP))


def _even_steps(graph: ir.Graph, fewest: int) -> int:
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
