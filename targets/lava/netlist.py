"""Groups of neurons and the synapses between them, for images that stream through a strip of rows at a time.

A layer holds one strip of one value: cells (slot, column) by channels, flattened in that order. Every connection
takes one time step, so a layer's `latency` is the step at which it holds the first strip of the first image.
"""

from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
from scipy import sparse

from hcompile.compiler import ir
from hcompile.targets.lava.bundle.streams import strip_layout

Kind = Literal["port", "source", "linear", "relu", "gate", "product"]


@dataclass(eq=False)
class Layer:
    kind: Kind
    cells: int
    channels: int
    magnitude: int
    latency: int
    drives: tuple["Drive", ...] = ()
    name: str = ""  # of the head's port, if it is one
    pattern: np.ndarray | None = None  # a source's values [strip, cell]
    relay: "Layer | None" = None

    @property
    def size(self) -> int:
        return self.cells * self.channels


@dataclass(frozen=True, eq=False)
class Synapses:
    """kron(across_cells, across_channels) @ source >> shift, read `ahead` strips later than the one being made."""

    source: Layer
    across_cells: sparse.csr_array
    across_channels: sparse.csr_array
    ahead: int = 0
    shift: int = 0

    @property
    def ready(self) -> int:
        return self.source.latency + self.ahead


@dataclass(frozen=True, eq=False)
class Drive:
    """What arrives at a layer: a sum of synapses, and a bias a channel. A `costly` one must not be repeated."""

    synapses: tuple[Synapses, ...]
    cells: int
    bias: np.ndarray
    costly: bool = False

    @classmethod
    def of(cls, layer: Layer) -> "Drive":
        whole = Synapses(layer, identity(layer.cells), identity(layer.channels))
        return cls((whole,), layer.cells, np.zeros(layer.channels, np.int64))

    @property
    def channels(self) -> int:
        return len(self.bias)

    @property
    def is_view(self) -> bool:
        """Whether each channel is just one neuron of an existing layer."""
        weights = self.synapses[0].across_channels
        single = (np.diff(weights.indptr) == 1).all() and (weights.data == 1).all()
        return len(self.synapses) == 1 and not self.costly and not self.bias.any() and bool(single)

    def mixed(self, weights: np.ndarray | sparse.sparray, bias: np.ndarray | int = 0) -> "Drive":
        matrix = sparse.csr_array(weights, dtype=np.int64)
        synapses = tuple(replace(each, across_channels=matrix @ each.across_channels) for each in self.synapses)
        return replace(self, synapses=synapses, bias=matrix @ self.bias + bias)

    def plus(self, bias: np.ndarray | int) -> "Drive":
        return replace(self, bias=self.bias + bias)

    def spread(self, cells: int, channels: int) -> "Drive":
        """A single cell or channel, repeated."""
        drive = self if self.channels == channels else self.mixed(np.ones((channels, 1)))
        if self.cells == cells:
            return drive
        fan_out = sparse.csr_array(np.ones((cells, 1), np.int64))
        synapses = tuple(replace(each, across_cells=fan_out @ each.across_cells) for each in drive.synapses)
        return replace(drive, synapses=synapses, cells=cells)


def identity(size: int) -> sparse.csr_array:
    return sparse.csr_array(sparse.identity(size, np.int64))


def total(drives: list[Drive]) -> Drive:
    synapses = tuple(each for drive in drives for each in drive.synapses)
    return Drive(synapses, drives[0].cells, np.sum([drive.bias for drive in drives], axis=0))


@dataclass
class Netlist:
    steps: int  # an image
    layers: list[Layer] = field(default_factory=list)

    def cells(self, grid: ir.Grid | None) -> int:
        return (int(strip_layout(grid[0], self.steps)[1].max()) + 1) * grid[1] if grid else 1

    def add(self, layer: Layer) -> Layer:
        self.layers.append(layer)
        return layer

    def neurons(self, kind: Kind, magnitude: int, *drives: Drive, not_before: int = 0) -> Layer:
        """A layer that fires as soon as all its drives can arrive. Early ones wait in relays."""
        ready = max(not_before - 1, *(each.ready for drive in drives for each in drive.synapses))
        aligned = tuple(
            replace(drive, synapses=tuple(self._delayed(each, ready - each.ready) for each in drive.synapses))
            for drive in drives
        )
        return self.add(Layer(kind, drives[0].cells, drives[0].channels, magnitude, ready + 1, aligned))

    def _delayed(self, synapses: Synapses, steps: int) -> Synapses:
        layer = synapses.source
        for _ in range(steps):
            if layer.relay is None:
                layer.relay = self.add(
                    Layer("linear", layer.cells, layer.channels, layer.magnitude, layer.latency + 1, (Drive.of(layer),))
                )
            layer = layer.relay
        return replace(synapses, source=layer)
