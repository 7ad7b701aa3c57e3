"""Gives each layer its time step. A value that is ready before a reader waits in a chain of relay neurons."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from scipy import optimize, sparse

from hcompile.targets.lava.bundle.network import Kind, Layer, Synapses
from hcompile.targets.lava.netlist import matrix, spikes_of


def schedule(layers: Sequence[Layer]) -> tuple[Layer, ...]:
    """The layers, each at its latency, and their relays."""
    _choose_latencies(layers)
    placed: list[Layer] = []
    relays: dict[Layer, Layer] = {}

    def delayed(synapses: Synapses, steps: int) -> Synapses:
        layer = synapses.source
        for _ in range(steps):
            if layer not in relays:
                kind: Kind = "gate" if layer.one_bit else "linear"
                relay = Layer(kind, layer.shape, layer.magnitude, layer.latency + 1, layer.value, (spikes_of(layer),))
                relay.one_bit, relays[layer] = layer.one_bit, relay
                placed.append(relay)
            layer = relays[layer]
        return replace(synapses, source=layer, ahead=0)

    for layer in layers:
        layer.drives = tuple(
            replace(drive, synapses=_merged(delayed(each, layer.latency - 1 - each.ready) for each in drive.synapses))
            for drive in layer.drives
        )
        placed.append(layer)
    return tuple(placed)


def _choose_latencies(layers: Sequence[Layer]) -> None:
    """For the fewest relay neurons, with the in-ports at 0 and the out-ports together.

    This is a linear program in each layer's latency and that of its last relay. Every constraint bounds a difference,
    so its optimum is in whole numbers.
    """
    outputs = [layer for layer in layers if layer.name and layer.drives]
    own, count = {layer: k for k, layer in enumerate(layers)}, len(layers)
    limits = [(k, k + count, 0) for k in range(count)]  # x[first] - x[second] <= third
    limits += [(own[a], own[b], 0) for a, b in zip(outputs, outputs[1:] + outputs[:1], strict=True)]
    for layer in layers:
        for each in (each for drive in layer.drives for each in drive.synapses if each.source is not layer):
            source = own[each.source]
            limits += [(source, own[layer], -1 - each.ahead), (own[layer], source + count, 1 + each.ahead)]
    first, second, most = np.array(limits).T
    picks, sizes = sparse.identity(2 * count, format="csr"), np.array([layer.size for layer in layers])
    bounds = [(0, 0) if layer.kind in ("port", "constant") else (1, None) for layer in layers] + [(0, None)] * count
    costs = np.concatenate([1 - sizes, sizes])  # the 1 makes a layer as early as it can be for nothing
    best = optimize.linprog(costs, picks[first] - picks[second], most, bounds=bounds, method="highs-ds").x
    for layer, latency in zip(layers, best, strict=False):
        layer.latency = round(latency)


def _merged(synapses: Iterable[Synapses]) -> tuple[Synapses, ...]:
    """Synapses from one source that differ in one factor alone add up in that factor."""
    kept: list[Synapses] = []
    for new in synapses:
        for place, old in enumerate(kept):
            if old.source is new.source:
                differing = [axis for axis in ("wires", "cells", "channels") if _differ(old, new, axis)]
                if len(differing) <= 1:
                    axis = (differing or ["wires"])[0]
                    kept[place] = replace(old, **{axis: matrix(getattr(old, axis) + getattr(new, axis))})
                    break
        else:
            kept.append(new)
    return tuple(kept)


def _differ(first: Synapses, second: Synapses, axis: str) -> bool:
    return bool((getattr(first, axis) != getattr(second, axis)).nnz)
