"""A network as Lava's stock processes take it: groups of like neurons, joined by connections of 8-bit weights."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy import sparse

from .network import Drive, Layer, Network, Synapses

LARGEST_WEIGHT = 127


@dataclass(eq=False)
class Group:
    name: str
    kind: str
    starts: dict[Layer, int] = field(default_factory=dict)
    size: int = 0

    def split(self, message: np.ndarray) -> dict[Layer, np.ndarray]:
        return {layer: message[at : at + layer.size].reshape(layer.shape) for layer, at in self.starts.items()}


class Block(NamedTuple):
    """The weights kron(*factors) * 2^exponent into one of a layer's dendrites. `sign` is Lava's sign mode."""

    source: Layer
    target: Layer
    dendrite: int
    exponent: int
    sign: str
    factors: Sequence[sparse.csr_array]

    @property
    def synapses(self) -> int:
        return math.prod(factor.nnz for factor in self.factors)


class Route(NamedTuple):
    """What the blocks of one connection have in common. Blocks that would add up past 8 bits differ in `copy`."""

    source: Group
    target: Group
    dendrite: int
    exponent: int
    sign: str
    copy: int


def group_layers(network: Network) -> dict[Layer, Group]:
    groups: dict[str, Group] = {}
    homes = {}
    for layer in network.layers:
        name = layer.name or f"{layer.kind}{layer.group}"
        group = groups.setdefault(name, Group(name, layer.kind))
        group.starts[layer], homes[layer] = group.size, group
        group.size += layer.size
    return homes


def blocks_into(layer: Layer) -> Iterator[Block]:
    for dendrite, drive in enumerate(layer.drives):
        by_sign = _could_wrap(drive)
        for synapses in (*drive.synapses, *(_bias_synapses(drive, layer.constant) if layer.constant else ())):
            for part in _eight_bit_parts(synapses, by_sign):
                yield Block(synapses.source, layer, dendrite, *part)


def connections_into(group: Group, homes: dict[Layer, Group]) -> dict[Route, list[Block]]:
    connections: dict[Route, list[Block]] = {}
    for layer in group.starts:
        placed: list[tuple[Route, Block]] = []
        for block in blocks_into(layer):
            route = Route(homes[block.source], group, block.dendrite, block.exponent, block.sign, 0)
            while any(_overlap(block, other) for taken, other in placed if taken == route):
                route = route._replace(copy=route.copy + 1)
            placed.append((route, block))
            connections.setdefault(route, []).append(block)
    return connections


def expand(route: Route, blocks: list[Block]) -> sparse.csr_matrix:
    """A connection's whole matrix."""
    count = sum(block.synapses for block in blocks)
    (rows, columns), weights = np.empty((2, count), np.int32), np.empty(count, np.int16)
    done = 0
    for block in (block for block in blocks if block.synapses):
        wires, cells, channels = (factor.tocoo() for factor in block.factors)
        outer, part = sparse.kron(wires, cells, "coo"), slice(done, done + block.synapses)
        first_row = route.target.starts[block.target] + outer.row * channels.shape[0]
        first_column = route.source.starts[block.source] + outer.col * channels.shape[1]
        np.add.outer(first_row, channels.row, out=rows[part].reshape(-1, channels.nnz))
        np.add.outer(first_column, channels.col, out=columns[part].reshape(-1, channels.nnz))
        np.multiply.outer(outer.data, channels.data, out=weights[part].reshape(-1, channels.nnz))
        done = part.stop
    return sparse.csr_matrix((weights, (rows, columns)), (route.target.size, route.source.size))


def _bias_synapses(drive: Drive, constant: Layer) -> Iterator[Synapses]:
    """A product for each distinct row of the bias, or for each distinct column if those are fewer."""
    rows, columns = (list({line.tobytes(): line for line in each}.values()) for each in (drive.bias, drive.bias.T))
    if len(rows) <= len(columns):
        products = [((drive.bias == row).all(axis=1), row) for row in rows]
    else:
        products = [(column, (column == drive.bias.T).all(axis=1)) for column in columns]
    for wires, channels in products:
        if wires.any() and channels.any():
            yield Synapses(constant, _column(wires), _column(np.ones(drive.cells)), _column(channels))


def _column(weights: np.ndarray) -> sparse.csr_array:
    entries, ends = weights[weights != 0].astype(np.int64), np.cumsum(np.append(0, weights != 0))
    return sparse.csr_array((entries, np.zeros_like(entries), ends), (len(weights), 1))


def _overlap(first: Block, second: Block) -> bool:
    pairs = zip(first.factors, second.factors, strict=True)
    return first.source is second.source and all(a.multiply(b).nnz for a, b in pairs)


def _could_wrap(drive: Drive) -> bool:
    """Mixed-sign weights are stored doubled, so their sums wrap from 2^30. Other sums are right modulo 2^32."""
    return sum(synapses.reach for synapses in drive.synapses) >= 2**30


def _eight_bit_parts(synapses: Synapses, by_sign: bool) -> Iterator[tuple[int, str, Sequence[sparse.csr_array]]]:
    if synapses.shift or not all(factor.nnz for factor in synapses.factors):
        yield -synapses.shift, "EXCITATORY", synapses.factors
        return
    for exponent, factors in _narrow_products(synapses.factors, LARGEST_WEIGHT):
        if exponent or not by_sign:
            yield exponent, "MIXED", factors
            continue
        for positive, halves in _signed_products(factors):
            yield 0, "EXCITATORY" if positive else "INHIBITORY", halves


def _narrow_products(factors: Sequence[sparse.csr_array], room: int) -> Iterator[tuple[int, list[sparse.csr_array]]]:
    """kron(*factors) as a sum of such products, each with an exponent, and with weights within `room`."""
    if not factors:
        yield 0, []
        return
    *outer, last = factors
    sizes, bits = np.abs(last.data), (room + 1).bit_length() - 1
    peak = int(sizes.max(initial=0))
    for exponent in range(0, peak.bit_length() if peak > room else 1, bits):
        digits = (sizes >> exponent) % 2**bits if peak > room else sizes
        if digits.any():
            narrow = _refilled(last, np.sign(last.data) * digits) if peak > room else last
            for more, parts in _narrow_products(outer, room // int(digits.max())):
                yield exponent + more, [*parts, narrow]


def _signed_products(factors: Sequence[sparse.csr_array]) -> Iterator[tuple[bool, list[sparse.csr_array]]]:
    """kron(*factors) as a sum of such products, each all positive or all negative."""
    if not factors:
        yield True, []
        return
    *outer, last = factors
    for positive in np.unique(last.data > 0):
        for others_positive, parts in _signed_products(outer):
            yield positive == others_positive, [*parts, _refilled(last, last.data * ((last.data > 0) == positive))]


def _refilled(matrix: sparse.csr_array, weights: np.ndarray) -> sparse.csr_array:
    refilled = sparse.csr_array((weights, matrix.indices, matrix.indptr), matrix.shape, copy=True)
    refilled.eliminate_zeros()
    return refilled
