"""Building a network: arithmetic on drives, and layers that wait for their slowest source."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from hcompile.compiler import ir
from hcompile.targets.lava.bundle.network import Drive, Kind, Layer, Strips, Synapses
from hcompile.targets.lava.bundle.wiring import sources

Matrix: TypeAlias = "np.ndarray | sparse.sparray"


def matrix(weights: Matrix) -> sparse.csr_array:
    converted = sparse.csr_array(weights, dtype=np.int64, copy=True)
    converted.eliminate_zeros()
    return converted


def identity(size: int) -> sparse.csr_array:
    return matrix(sparse.identity(size))


def spikes_of(layer: Layer) -> Drive:
    wires, cells, channels = layer.shape
    return Drive((Synapses(layer, *map(identity, layer.shape)),), cells, np.zeros((wires, channels), np.int64))


def mixed(drive: Drive, axis: Literal["wires", "cells", "channels"], weights: Matrix) -> Drive:
    """A matrix applied along one axis. Along cells, the bias stays as it is."""
    weights = matrix(weights)
    synapses = (replace(each, **{axis: matrix(weights @ getattr(each, axis))}) for each in drive.synapses)
    drive = replace(drive, synapses=tuple(each for each in synapses if getattr(each, axis).nnz))
    if axis == "cells":
        return replace(drive, cells=weights.shape[0])
    return replace(drive, bias=weights @ drive.bias if axis == "wires" else (weights @ drive.bias.T).T)


def plus(drive: Drive, bias: np.ndarray | int) -> Drive:
    return replace(drive, bias=drive.bias + bias)


def scaled(drive: Drive, gain: int) -> Drive:
    return mixed(drive, "wires", identity(drive.shape[0]) * gain)


def spread(drive: Drive, shape: Sequence[int]) -> Drive:
    """A single wire, cell or channel, repeated."""
    for axis, size, wanted in zip(("wires", "cells", "channels"), drive.shape, shape, strict=True):
        if size != wanted:
            drive = mixed(drive, axis, np.ones((wanted, 1)))  # type: ignore[arg-type]
    return drive


def total(drives: Sequence[Drive]) -> Drive:
    synapses = tuple(each for drive in drives for each in drive.synapses)
    return Drive(synapses, drives[0].cells, np.sum([drive.bias for drive in drives], axis=0))


def is_binary(drive: Drive) -> bool:
    return all(each.source.one_bit for each in drive.synapses)


@dataclass
class Netlist:
    strips: Strips
    value: ir.Value = 0  # that new layers belong to
    layers: list[Layer] = field(default_factory=list)
    relays: dict[Layer, Layer] = field(default_factory=dict)

    def add(self, layer: Layer) -> Layer:
        self.layers.append(layer)
        return layer

    def port(self, name: str, shape: tuple[int, int, int], magnitude: int) -> Layer:
        return self.add(Layer("port", shape, magnitude, 0, self.value, name=name))

    def clock(self, pattern: np.ndarray, latency: int) -> Drive:
        """Sends pattern[strip, cell] with each image."""
        shape, peak = (1, pattern.shape[1], 1), int(np.abs(pattern).max())
        return spikes_of(self.add(Layer("clock", shape, peak, latency, self.value, pattern=pattern.astype(np.int32))))

    def neurons(self, kind: Kind, magnitude: int, *drives: Drive) -> Drive:
        """A layer that fires as soon as all its drives can arrive. Early ones wait in relays."""
        ready = ready_at(*drives)
        aligned = tuple(
            replace(drive, synapses=_merged(self._delayed(each, ready - each.ready) for each in drive.synapses))
            for drive in drives
        )
        return spikes_of(self.add(Layer(kind, drives[0].shape, magnitude, ready + 1, self.value, aligned)))

    def connect(self) -> None:
        """Lava runs only one piece of a network that falls apart, so connections with no synapses join the pieces."""
        numbers, links = {layer: k for k, layer in enumerate(self.layers)}, sparse.dok_array((len(self.layers),) * 2)
        for layer in self.layers:
            for source in sources(layer):
                links[numbers[source], numbers[layer]] = 1
        count, pieces = connected_components(links.tocsr(), directed=False)
        for piece in range(count):
            last = self.layers[np.flatnonzero(pieces == piece)[-1]]
            if piece != pieces[0]:
                source, target = (self.layers[0], last) if last.drives else (last, self.layers[-1])
                cells, channels = (matrix(sparse.eye(target.shape[axis], source.shape[axis])) for axis in (1, 2))
                empty = Synapses(source, matrix(np.zeros((target.shape[0], source.shape[0]))), cells, channels)
                first, *others = target.drives
                target.drives = (replace(first, synapses=(*first.synapses, empty)), *others)

    def _delayed(self, synapses: Synapses, steps: int) -> Synapses:
        layer = synapses.source
        for _ in range(steps):
            if layer not in self.relays:
                kind: Kind = "gate" if layer.one_bit else "linear"
                relay = Layer(kind, layer.shape, layer.magnitude, layer.latency + 1, layer.value, (spikes_of(layer),))
                self.relays[layer] = self.add(relay)
            layer = self.relays[layer]
        return replace(synapses, source=layer, ahead=0)


def ready_at(*drives: Drive) -> int:
    return max([0, *(each.ready for drive in drives for each in drive.synapses)])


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
    return tuple(each for each in kept if all(factor.nnz for factor in each.factors))


def _differ(first: Synapses, second: Synapses, axis: str) -> bool:
    return bool((getattr(first, axis) != getattr(second, axis)).nnz)
