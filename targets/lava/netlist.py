"""Building a network: arithmetic on drives, and the layers that they feed."""

from collections.abc import Sequence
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

    @cached_property
    def timer(self) -> Drive:
        """Cell k fires with an image's strip k, since each cell hands the flag on to the next."""
        steps = self.strips.steps
        cells = self.neurons("gate", 1, mixed(self.flags()[0], "cells", sparse.eye(steps, 1)))
        layer = self.layers[-1]
        layer.drives = (total([*layer.drives, mixed(cells, "cells", sparse.eye(steps, k=-1))]),)
        return cells

    def clock(self, kind: Kind, pattern: np.ndarray) -> Drive:
        """Sends pattern[strip, cell] with each image."""
        return self.neurons(kind, int(np.abs(pattern).max()), mixed(self.timer, "cells", pattern.T))

    def neurons(self, kind: Kind, magnitude: int, *drives: Drive, span: Span | None = None, name: str = "") -> Drive:
        """`span` holds the layer's sums, where the magnitude of its spikes does not say.

        Until it is scheduled, a layer has the least latency that it could have.
        """
        if not any(drive.synapses for drive in drives):
            # Lava runs only one piece of a network that falls apart, so a connection without synapses joins this on.
            (empty,) = spread(self.flags()[0], drives[0].shape).synapses
            drives = (replace(drives[0], synapses=(replace(empty, wires=matrix(empty.wires * 0)),)), *drives[1:])
        layer = Layer(kind, drives[0].shape, magnitude, ready_at(*drives) + 1, self.value, drives, name, kind == "gate")
        layer.bits = signed_bits(*span or (-magnitude, magnitude))
        layer.constant = self.constant if layer.is_biased else None
        return spikes_of(self.add(layer))


def ready_at(*drives: Drive) -> int:
    return max([0, *(each.ready for drive in drives for each in drive.synapses)])
