"""Steps a network in this process, without Lava, to see what its layers send."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from hcompile.targets.lava.bundle.dynamics import Dendrite, Neurons, silence
from hcompile.targets.lava.bundle.network import Drive, Layer, Network, Synapses
from hcompile.targets.lava.bundle.streams import Streams


def play(network: Network, images: Iterable[np.ndarray]) -> Iterator[dict[Layer, np.ndarray]]:
    """Every layer's spikes at each step, for images one after another, and then for blank ones."""
    streams, spikes = Streams(network), silence(network.layers)
    neurons = Neurons(network)
    clocks = {layer: layer.pattern for layer in network.layers if layer.pattern is not None}
    for image in itertools.chain(images, itertools.repeat(np.zeros(streams.feature_shape, np.uint8))):
        messages = streams.encode(image[None])
        for strip in range(streams.steps):
            given = {port.layer: messages[port.layer.name][strip, :-1] for port in network.inputs}
            given |= {port.flag: messages[port.layer.name][strip, -1:] for port in network.inputs if port.flag}
            given |= {layer: pattern[(strip - layer.latency) % streams.steps] for layer, pattern in clocks.items()}
            spikes = neurons.fire(spikes)
            spikes |= {layer: (x != 0 if layer.one_bit else x).reshape(layer.shape) for layer, x in given.items()}
            yield spikes


def probe(network: Network, features: np.ndarray) -> dict[int, np.ndarray]:
    """The values of the threshold graph that the network computes for a batch of one image."""
    streams = Streams(network)
    sums = {each: np.zeros((streams.steps, *each.drive.shape[1:]), np.int32) for each in network.probes}
    taps: list[tuple[np.ndarray, Synapses, Dendrite]] = []
    for each, total in sums.items():
        total += each.drive.bias.astype(np.int32)
        for synapses in each.drive.synapses:
            alone = Drive((synapses,), each.drive.cells, np.zeros_like(each.drive.bias))
            taps.append((total, synapses, Dendrite(alone)))
    last = max(synapses.ready for _, synapses, _ in taps) + streams.steps
    for step, spikes in zip(range(last), play(network, features), strict=False):
        for total, synapses, dendrite in taps:
            if 0 <= step - synapses.ready < streams.steps:
                total[step - synapses.ready] += dendrite(spikes)[0]
    return {each.value: streams.unstrip(total >> each.shift, each.grid) for each, total in sums.items()}
