"""What a network does on real features, by NeuroBench's definitions."""

from dataclasses import dataclass

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.interpreter import Images
from hcompile.targets.lava.building import build_network
from hcompile.targets.lava.bundle.dynamics import relays_of
from hcompile.targets.lava.bundle.network import Network
from hcompile.targets.lava.bundle.wiring import blocks_into
from hcompile.targets.lava.playback import play

# Of the first Loihi.
JOULES_AN_OPERATION = 27.1e-12
JOULES_AN_UPDATE = 81e-12


@dataclass(frozen=True)
class Activity:
    """Means for one image, with the pipeline full. An operation is a spike meeting a weight that is not zero."""

    images: int
    input_spikes: float  # all that the host sends
    spikes: float  # the inputs' included
    accumulates: float  # operations on one-bit spikes
    multiply_accumulates: float  # on graded ones
    neuron_updates: int
    activation_sparsity: float  # the share of neuron updates that send nothing

    @property
    def synaptic_operations(self) -> float:
        return self.accumulates + self.multiply_accumulates

    @property
    def joules(self) -> float:
        return self.synaptic_operations * JOULES_AN_OPERATION + self.neuron_updates * JOULES_AN_UPDATE


def measure(network: Network, features: Images) -> Activity:
    count, steps = len(features), network.strips.steps
    relays = {relay: source for relay, source in relays_of(network).items() if relay.latency == source.latency + 1}
    fired = {layer: np.zeros(layer.shape, np.int32) for layer in network.layers if layer not in relays}
    duration = count * steps + max(layer.latency for layer in network.layers)
    for step, spikes in zip(range(duration), play(network, (features[k] for k in range(count))), strict=False):
        for layer, counts in fired.items():
            if 0 <= step - layer.latency < count * steps:
                counts += spikes[layer] != 0
    sent = {layer: int(counts.sum(dtype=np.int64)) / count for layer, counts in fired.items()}
    operations = {True: 0, False: 0}
    blocks = [block for layer in fired for block in blocks_into(layer)]
    for relay, source in relays.items():  # most layers of a deep network. Each spike that one hears is one operation
        fired[relay], sent[relay] = fired[source], sent[source]
        operations[source.one_bit] += round(sent[source] * count)
    for block in blocks:
        wires, cells, channels = (np.bincount(each.indices, minlength=each.shape[1]) for each in block.factors)
        operations[block.source.one_bit] += int(wires @ np.einsum("wlc,c->wl", fired[block.source], channels) @ cells)
    updates = steps * sum(layer.size for layer in network.layers if layer.drives)
    return Activity(
        images=count,
        input_spikes=sum(sent[layer] for layer in network.layers if not layer.drives),
        spikes=sum(sent.values()),
        accumulates=operations[True] / count,
        multiply_accumulates=operations[False] / count,
        neuron_updates=updates,
        activation_sparsity=1 - sum(sent[layer] for layer in network.layers if layer.drives) / updates,
    )


def synaptic_operations(graph: ir.Graph, features: Images) -> float:
    """Effective operations an image, of the network that takes a row of the grid in each time step."""
    return measure(build_network(graph, steps=graph.input.grid[0]), features).synaptic_operations
