"""Building a network: arithmetic on drives, and layers that wait for their slowest source."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Literal, TypeAlias

import numpy as np
from scipy import sparse

from hcompile.compiler import ir
from hcompile.compiler.ir.ranges import signed_bits
from hcompile.targets.lava.bundle.network import Drive, Input, Kind, Layer, Strips, Synapses

Matrix: TypeAlias = "np.ndarray | sparse.sparray"
Shape = tuple[int, int, int]
Span = tuple[int, int]


def matrix(weights: Matrix) -> sparse.csr_array:
    converted = sparse.csr_array(weights, dtype=np.int64, copy=True)
    converted.eliminate_zeros()
    return converted


@cache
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
    inputs: list[Input] = field(default_factory=list)
    relays: dict[Layer, Layer] = field(default_factory=dict)
    timers: dict[int, Layer] = field(default_factory=dict)

    def add(self, layer: Layer) -> Layer:
        self.layers.append(layer)
        return layer

    def port(self, name: str, shape: Shape, magnitude: int, code: np.ndarray | None = None, low: int = 0) -> Drive:
        layer, flag = (
            self.add(Layer("port", *each, 0, self.value, name=name, one_bit=code is not None))
            for each in ((shape, magnitude), ((1, 1, 1), 1))
        )
        self.inputs.append(Input(layer, flag, code, low))
        return spikes_of(layer)

    def flags(self) -> list[Drive]:
        return [spikes_of(port.flag) for port in self.inputs if port.flag]

    @cached_property
    def constant(self) -> Layer:
        always = Drive((), 1, np.ones((1, 1), np.int64))
        return self.add(Layer("constant", (1, 1, 1), 1, 0, self.value, (always,), one_bit=True))

    def clock(self, kind: Kind, pattern: np.ndarray, latency: int) -> Drive:
        """Sends pattern[strip, cell] with each image. Its timer hands the image's flag on from cell to cell."""
        steps, ready = self.strips.steps, max(latency - 2, 0)
        if ready not in self.timers:
            self.neurons("gate", 1, mixed(self.flags()[0], "cells", sparse.eye(steps, 1)), ready=ready)
            timer = self.timers[ready] = self.layers[-1]
            timer.drives = (total([*timer.drives, mixed(spikes_of(timer), "cells", sparse.eye(steps, k=-1))]),)
        return self.neurons(kind, int(np.abs(pattern).max()), mixed(spikes_of(self.timers[ready]), "cells", pattern.T))

    def neurons(self, kind: Kind, magnitude: int, *drives: Drive, span: Span | None = None, ready: int = 0) -> Drive:
        """A layer that fires as soon as all its drives can arrive, and not before `ready`. Early ones wait in relays.

        `span` holds its sums, where the magnitude of its spikes does not say.
        """
        ready = max(ready, ready_at(*drives))
        aligned = [
            replace(drive, synapses=_merged(self._delayed(each, ready - each.ready) for each in drive.synapses))
            for drive in drives
        ]
        if not any(drive.synapses for drive in aligned):
            # Lava runs only one piece of a network that falls apart, so a connection without synapses joins this on.
            (empty,) = spread(self.flags()[0], drives[0].shape).synapses
            aligned[0] = replace(aligned[0], synapses=(replace(empty, wires=matrix(empty.wires * 0)),))
        layer = Layer(kind, drives[0].shape, magnitude, ready + 1, self.value, tuple(aligned), one_bit=kind == "gate")
        layer.bits = signed_bits(*span or (-magnitude, magnitude))
        layer.constant = self.constant if layer.is_biased else None
        return spikes_of(self.add(layer))

    def _delayed(self, synapses: Synapses, steps: int) -> Synapses:
        layer = synapses.source
        for _ in range(steps):
            if layer not in self.relays:
                kind: Kind = "gate" if layer.one_bit else "linear"
                relay = Layer(kind, layer.shape, layer.magnitude, layer.latency + 1, layer.value, (spikes_of(layer),))
                relay.one_bit = layer.one_bit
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
