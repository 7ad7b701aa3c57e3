"""A network against Loihi 2's published limits. docs/loihi.md gives the sources, and says what is assumed."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hcompile.targets.lava.bundle.network import Layer, Network
from hcompile.targets.lava.bundle.wiring import blocks_into

CORES_A_CHIP = 120  # as Lava's mapper has it
NEURONS_A_CORE = 8192
BYTES_A_CORE = 192 * 1024
# The published 120 million synapses a chip never bind: at these assumed sizes, memory runs out at 7.9 million.
SYNAPSE_BYTES = 3  # an 8-bit weight and its neuron's address
DENDRITE_BYTES = 8  # a neuron that multiplies has two
LARGEST_PARTITION = 64 * CORES_A_CHIP


class Core(NamedTuple):
    """It holds the next `neurons` of the network's, in order, with the synapses into them."""

    neurons: int
    synapses: int
    bytes: int


@dataclass(frozen=True)
class Layout:
    """One choice between copying weights over locations and streaming locations through them."""

    steps: int
    latency: int
    copies: int  # of the weights that read the input's grid
    neurons: int
    synapses: int
    bytes: int
    largest_fan_in: int
    from_host: int  # numbers a step
    to_host: int
    partition: list[Core] | None  # None if a neuron is too large for a core, or far too many cores are needed

    @property
    def cores(self) -> int:
        """Without a partition, a lower bound."""
        return len(self.partition) if self.partition else _fewest_cores(self.neurons, self.bytes)

    @property
    def chips(self) -> int:
        return math.ceil(self.cores / CORES_A_CHIP)

    def violation(self, chips: int) -> str | None:
        """Why it does not fit so many chips, if it does not."""
        if _is_too_large(self.largest_fan_in):
            return f"a neuron has {self.largest_fan_in:,} synapses, and a core holds {BYTES_A_CORE // SYNAPSE_BYTES:,}"
        if self.partition and self.chips <= chips:
            return None
        if self.neurons / NEURONS_A_CORE > self.bytes / BYTES_A_CORE:
            load = f"{self.neurons:,} neurons"
        else:
            load = f"{self.bytes / 2**20:,.1f} MiB of synapses and neurons"
        return (
            f"at --time-steps {self.steps}, {load} take {'' if self.partition else 'at least '}{self.cores:,} cores, "
            f"which is {self.chips:,} chips, and there are {chips * CORES_A_CHIP:,} cores"
        )


def lay_out(network: Network, chips: int = 1) -> Layout:
    layers = {layer: _FanIn(layer) for layer in network.layers if layer.drives}
    neurons, synapses = sum(layer.size for layer in layers), sum(each.total for each in layers.values())
    memory = synapses * SYNAPSE_BYTES + sum(layer.size * _state_bytes(layer) for layer in layers)
    largest = max(each.largest for each in layers.values())
    in_reach = _fewest_cores(neurons, memory) <= max(LARGEST_PARTITION, chips * CORES_A_CHIP)
    partition = _partition(layers) if in_reach and not _is_too_large(largest) else None
    # In format 1, biases have no constant to come from.
    from_host = sum(x.size for x in network.layers if not x.drives or (x.is_biased and not x.constant))
    to_host = sum(layer.size for layer in layers if layer.name)
    steps, copies = network.strips.steps, network.strips.cells(network.grid)
    return Layout(steps, network.latency, copies, neurons, synapses, memory, largest, from_host, to_host, partition)


class _FanIn:
    """The synapses into each of a layer's neurons: rows[wire and cell] @ channels."""

    def __init__(self, layer: Layer) -> None:
        counts = [[np.diff(factor.indptr).astype(float) for factor in block.factors] for block in blocks_into(layer)]
        wires, cells, channels = layer.shape
        self.rows = np.array([np.outer(each[0], each[1]) for each in counts]).reshape(len(counts), wires * cells).T
        self.channels = np.array([each[2] for each in counts]).reshape(len(counts), channels)
        self.total = int(self.rows.sum(axis=0) @ self.channels.sum(axis=1))
        distinct = {row.tobytes(): row for row in self.rows}
        self.largest = int((np.array(list(distinct.values())) @ self.channels).max())

    def by_neuron(self) -> np.ndarray:
        return (self.rows @ self.channels).astype(np.int64).ravel()


def _partition(layers: dict[Layer, _FanIn]) -> list[Core]:
    """Each core is filled until the next neuron would break one of its limits."""
    cores = [Core(0, 0, 0)]
    for layer, fan_in in layers.items():
        synapses = np.concatenate([[0], np.cumsum(fan_in.by_neuron())])
        memory = synapses * SYNAPSE_BYTES + np.arange(layer.size + 1) * _state_bytes(layer)
        start = 0
        while start < layer.size:
            core = cores[-1]
            by_memory = int(np.searchsorted(memory, memory[start] + BYTES_A_CORE - core.bytes, side="right")) - 1
            stop = min(by_memory, start + NEURONS_A_CORE - core.neurons)
            added = (stop - start, int(synapses[stop] - synapses[start]), int(memory[stop] - memory[start]))
            cores[-1] = Core(*(held + more for held, more in zip(core, added, strict=True)))
            if stop < layer.size:
                cores.append(Core(0, 0, 0))
            start = stop
    return cores


def _state_bytes(layer: Layer) -> int:
    return DENDRITE_BYTES * len(layer.drives)


def _is_too_large(fan_in: int) -> bool:
    return fan_in * SYNAPSE_BYTES + 2 * DENDRITE_BYTES > BYTES_A_CORE


def _fewest_cores(neurons: int, memory: int) -> int:
    return math.ceil(max(neurons / NEURONS_A_CORE, memory / BYTES_A_CORE))
