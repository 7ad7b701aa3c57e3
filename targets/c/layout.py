"""Cuts a graph into stages, and chooses which values are stored and how. The others live in registers only.

A stage works on one tile: a run of locations, row by row, with the channels of each together. It ends in a band's
outputs, or in one value that other stages read from a ring of its latest locations.
"""

from dataclasses import dataclass, field

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.ranges import Range, prove
from hcompile.compiler.passes.patterns import aligned_parts, squared_operand

LINE = 64  # bytes in a cache line, and in the widest vector
FEATURE_TILE, MATRIX_TILE, PLAIN_TILE = 48, 24, 8  # locations; each divides the first
MOST_SQUARE_ROWS = 4
# Counted in vector operations: what is worth computing again for each reader, and the longest loop body.
CHEAP, CHEAP_IN_SLICES, LONGEST = 3, 8, 40


@dataclass(eq=False)
class Buffer:
    """Holds value - offset: unsigned in 8 bits, signed in 16 or 32."""

    bits: int
    offset: np.ndarray
    stride: int  # elements from one location to the next
    is_ring: bool
    capacity: int = 0  # locations
    at: int = 0  # bytes into the workspace

    @property
    def size(self) -> int:
        return round_up(self.capacity * self.stride * self.bits // 8, LINE)


@dataclass(eq=False)
class Stage:
    locations: int
    band: int | None = None
    members: list[ir.Value] = field(default_factory=list)  # in order; without a band, the last is the ring's
    tile: int = PLAIN_TILE


class Layout:
    def __init__(self, graph: ir.Graph) -> None:
        self.graph, self.ops, self.ranges = graph, graph.ops, prove(graph)
        self.parts = aligned_parts(graph)
        self.readers: list[list[ir.Value]] = [[] for _ in self.ops]
        self.stages, rings = self._cut()
        self.buffers = {value: self._buffer(value, value in rings) for value in sorted(self._stored(rings))}

    def sources(self, value: ir.Value) -> tuple[ir.Value, ...]:
        squared = self.squared(value)
        return self.ops[value].inputs if squared is None else (squared,)

    def squared(self, value: ir.Value) -> ir.Value | None:
        """For a weighted sum of squares, what is squared. The squares themselves are then never stored."""
        return squared_operand(self.ops, self.ops[value]) if self.ranges[value].channels <= MOST_SQUARE_ROWS else None

    def leaves(self, value: ir.Value) -> set[ir.Value]:
        """The stored values that computing `value` reads."""
        return {leaf for x in set(self.sources(value)) for leaf in ({x} if x in self.buffers else self.leaves(x))}

    def outputs(self, stage: Stage) -> list[ir.Value]:
        return [] if stage.band is None else [part.value for part in self.parts[stage.band].values()]

    def _cut(self) -> tuple[list[Stage], set[ir.Value]]:
        first = next(iter(self.graph.outputs.values()))
        bands = [Stage(self.ranges[part.value].locations, k) for k, part in enumerate(first)]
        wanted_by: list[set[Stage]] = [set() for _ in self.ops]
        for stage in bands:
            for value in self.outputs(stage):
                wanted_by[value].add(stage)
        rings: dict[ir.Value, Stage] = {}
        for value, proven in reversed(list(enumerate(self.ranges))):
            if value and not wanted_by[value]:
                continue
            read_elsewhere = any(
                isinstance(self.ops[reader], ir.Resample) or self.ranges[reader].grid != proven.grid
                for reader in self.readers[value]
            )
            if value == 0 or read_elsewhere or len(wanted_by[value]) > 1:
                rings[value] = Stage(proven.locations)
            stage = rings.get(value) or wanted_by[value].pop()
            stage.members.insert(0, value)
            if isinstance(self.ops[value], ir.Dense):
                stage.tile = MATRIX_TILE
            for source in set(self.sources(value)):
                wanted_by[source].add(stage)
                self.readers[source].append(value)
        rings[0].tile = FEATURE_TILE
        return [*reversed(rings.values()), *bands], set(rings)

    def _stored(self, rings: set[ir.Value]) -> set[ir.Value]:
        stored = rings | set(self.graph.output_values)
        cost: dict[ir.Value, int] = {}
        for value in sorted(value for stage in self.stages for value in stage.members):
            op, readers = self.ops[value], [self.ops[reader] for reader in self.readers[value]]
            own = 5 if isinstance(op, ir.Resample | ir.Threshold) else 1
            cost[value] = own + sum(cost[x] for x in set(self.sources(value)) - stored)
            cheap = CHEAP_IN_SLICES if all(isinstance(reader, ir.Select) for reader in readers) else CHEAP
            repeated = self.ranges[value].channels == 1 and any(
                self.ranges[r].channels > 1 for r in self.readers[value]
            )
            if (
                isinstance(op, ir.Concat)
                or any(isinstance(each, ir.Dense) or is_shuffle(each) for each in (op, *readers))
                or repeated
                or cost[value] > (cheap if len(readers) > 1 else LONGEST)
            ):
                stored.add(value)
        return stored

    def _buffer(self, value: ir.Value, is_ring: bool) -> Buffer:
        op, proven = self.ops[value], self.ranges[value]
        matrices = [
            reader.weight
            for each in self.readers[value]
            if isinstance(reader := self.ops[each], ir.Dense) and self.squared(each) is None
        ]
        # Bytes cost a widening at each read, so they are for the input and for byte products.
        least = max(map(_operand_bits, matrices), default=8 if value == 0 else 16)
        if isinstance(op, ir.Dense) or value in self.graph.output_values:
            least = 32
        bits = next(bits for bits in (8, 16, 32) if bits >= least and proven.span < 2**bits)
        # Loops write whole vectors, and the last part of a Concat can begin anywhere in one.
        ragged = isinstance(op, ir.Concat) and any(self.ranges[x].channels % 32 for x in op.inputs[:-1])
        size = round_up((proven.channels + 32 * ragged) * bits // 8, LINE)
        size += LINE * (size % 1024 == 0)  # or a tile's locations would compete for a few sets of the cache
        stride = 1 if value and proven.channels == 1 else size * 8 // bits
        return Buffer(bits, _offset(proven, bits), stride, is_ring)


def is_shuffle(op: ir.Op) -> bool:
    return isinstance(op, ir.Select) and not op.is_slice


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def _operand_bits(weight: np.ndarray) -> int:
    if weight.max() < 128 and ir.largest_pair(weight) <= ir.BYTE_PAIR_LIMIT:
        return 8
    return 16 if np.abs(weight).max() < 2**15 else 32


def _offset(proven: Range, bits: int) -> np.ndarray:
    """None if that will do, else one for all channels, else one each."""
    least = 0 if bits == 8 else -(2 ** (bits - 1))
    choices = (np.zeros_like(proven.low), np.full_like(proven.low, proven.low.min() - least), proven.low - least)
    return next(
        each for each in choices if (proven.low - each).min() >= least and (proven.high - each).max() < least + 2**bits
    )
