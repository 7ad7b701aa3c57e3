"""Cuts a graph into stages, and chooses which values are stored and how. The others live in registers only.

A stage is the ops on one grid that lie equally many windows before the outputs. It works on one tile: a run of
locations, row by row, with the channels of each together. A phase is the stages that run between two barriers. Within
a phase, each thread hands values on through rings of their latest locations; later phases read them whole.
"""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Literal

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.passes.patterns import squared_operand
from hcompile.targets.c.attention import QUERY_TILE, Attend, PackKeys
from hcompile.targets.c.interface import takes_bytes
from hcompile.targets.c.ops import BLOCK, Butterflies, Deliver, GroupedDense, Patches, only_adds, rewritten

LINE = 64  # bytes in a cache line, and in the widest vector
FEATURE_TILE, MATRIX_TILE, PLAIN_TILE = 48, 24, 8  # locations; each divides the first
# A network's tile should fit the first cache, unless its weights come from so far that they must serve a long one.
TILE_BYTES, LONG_TILE, FAR_WEIGHTS = 24 * 1024, 192, 2**17
RING_BYTES, DEEPEST_PHASE = 2**18, 4  # smaller values stay in the second cache whole, and deep rings repeat much work
MOST_SQUARE_ROWS = 4
TOTAL_COST = 4  # of adding up a vector's lanes, in products
# Counted in vector operations: what is worth computing again for each reader, and the longest loop body.
CHEAP, CHEAP_IN_SLICES, LONGEST = 3, 8, 40

WINDOWS = (ir.Conv, ir.MaxPool, Patches)  # these read whole rows
READ_ELSEWHERE = (
    *WINDOWS,
    ir.Resample,
    ir.Gather,
    ir.MatMul,
    Attend,
)  # their last input, at other locations than their own
OWN_KERNELS = (ir.Dense, ir.MatMul, Patches, PackKeys, Attend)  # these read and write stored values
FUSED = (ir.Dense, Butterflies)  # these are computed once: in the one loop that reads them, or else stored

Part = tuple[ir.Value, int]  # what one loop stores: a value, or that input of a Concat


@dataclass(eq=False)
class Buffer:
    """Holds value - offset: unsigned in 8 bits, signed in 16 or 32."""

    bits: int
    offset: np.ndarray
    stride: int  # elements from one location to the next
    extent: Literal["tile", "ring", "whole"] = "tile"
    capacity: int = 0  # locations
    at: int = 0  # bytes into a thread's own memory, or for a whole one into the shared memory

    @property
    def pitch(self) -> int:
        return self.stride * self.bits // 8

    @property
    def size(self) -> int:
        return round_up(self.capacity * self.pitch, LINE)


@dataclass(eq=False)
class Stage:
    grid: ir.Grid
    depth: int
    members: list[ir.Value] = field(default_factory=list)  # in order
    tile: int = PLAIN_TILE
    most_left_over: int = 0  # so few locations join the tile before them

    @property
    def locations(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def tiles(self) -> int:
        return max(-(-(self.locations - self.most_left_over) // self.tile), 1)

    @property
    def counts(self) -> set[int]:
        """How many locations its tiles have."""
        last = self.locations - (self.tiles - 1) * self.tile
        return {last, self.tile} if self.tiles > 1 else {last}


class Layout:
    def __init__(self, graph: ir.Graph) -> None:
        self.graph, (self.ops, self.ranges) = graph, rewritten(graph)
        self.inputs = [value for value, op in enumerate(self.ops) if isinstance(op, ir.Input)]
        self.is_deep = any(isinstance(op, READ_ELSEWHERE) and not isinstance(op, ir.Resample) for op in self.ops)
        self.weights = sum(op.weight.size for op in self.ops if isinstance(op, ir.Dense))
        self._cut({})
        self._cut(self._early_products())
        self.handed_on = {x for x, own in self.stage_of.items() if self.reading_stages(x) - {own}} | {*self.inputs}
        self.stored = self._stored()
        self.buffers: dict[ir.Value, Buffer] = {}
        for value in sorted(self.stored):
            self.buffers[value] = self._buffer(value)
        self.phases = self._phases()
        for phase in self.phases:
            for value in (x for stage in phase for x in stage.members if x in self.handed_on):
                self.buffers[value].extent = "ring" if self.reading_stages(value) <= {*phase} else "whole"
        for stage in self.stages:
            stage.tile = self._tile(stage)
            has_ring = any(self.buffers[x].extent == "ring" for x in stage.members if x in self.stored)
            if not (has_ring or self.reads_ring(stage) or stage.members[0] in self.inputs):
                stage.most_left_over = stage.tile // 8

    def original(self, value: ir.Value) -> ir.Value:
        """The graph's own number for an input."""
        return list(self.graph.inputs)[self.inputs.index(value)]

    def sources(self, value: ir.Value) -> tuple[ir.Value, ...]:
        squared = self.squared(value)
        return self.ops[value].inputs if squared is None else (squared,)

    def squared(self, value: ir.Value) -> ir.Value | None:
        """For a weighted sum of squares, what is squared. The squares themselves are then never stored."""
        return squared_operand(self.ops, self.ops[value]) if self.ranges[value].channels <= MOST_SQUARE_ROWS else None

    def reading_stages(self, value: ir.Value) -> set[Stage]:
        return {self.stage_of[reader] for reader in self.readers[value]}

    def inlined(self, *values: ir.Value) -> set[ir.Value]:
        """Those of the values that are not stored, and all that lies between them and stored ones."""
        found, left = set(), list(values)
        while left:
            if (value := left.pop()) not in self.stored and value not in found:
                found.add(value)
                left += self.sources(value)
        return found

    def leaves(self, value: ir.Value) -> set[ir.Value]:
        """The stored values that computing `value` reads."""
        return {x for each in (value, *self.inlined(*self.sources(value))) for x in self.sources(each)} & self.stored

    def computed(self, part: Part) -> set[ir.Value]:
        """The ops of one loop."""
        value, op = part[0], self.ops[part[0]]
        return self.inlined(op.inputs[part[1]]) if isinstance(op, ir.Concat) else {value, *self.inlined(*op.inputs)}

    def is_shuffle(self, value: ir.Value) -> bool:
        op = self.ops[value]
        return isinstance(op, ir.Select) and not op.is_slice and self.ranges[op.inputs[0]].channels > 1

    def outputs_in_blocks(self, value: ir.Value, bits: int) -> int:
        """Of a Dense. A few outputs left over would waste most of a block's lanes."""
        op = self.ops[value]
        assert isinstance(op, ir.Dense)
        outputs, words = len(op.bias), -(-op.weight.shape[1] * bits // 32)
        left = outputs % BLOCK
        cost = left * (-(-words // BLOCK) + TOTAL_COST) + self.is_deep * outputs // 4  # the sums are then stored
        return outputs - left if outputs == 1 or cost < words else outputs

    def _early_products(self) -> dict[ir.Value, int]:
        """Sums that are smaller than the input they read are better kept than it is. Gives the depth for each."""
        depths = {}
        for value in (x for x in self.stage_of if self.is_deep and isinstance(self.ops[x], ir.Dense)):
            (source,) = self.ops[value].inputs
            source = self.ops[source].inputs[0] if isinstance(self.ops[source], ir.Select) else source
            if source in self.inputs and 4 * self.ranges[value].channels < self.ranges[source].channels:
                depths[value] = self.stage_of[source].depth - 1
        return depths

    def _cut(self, least_depths: dict[ir.Value, int]) -> None:
        """Each op runs as late as it can. An input is a stage of its own."""
        self.readers: list[list[ir.Value]] = [[] for _ in self.ops]
        self.stage_of: dict[ir.Value, Stage] = {}
        stages: dict[object, Stage] = {}
        for value in reversed(range(len(self.ops))):
            op, grid = self.ops[value], self.ranges[value].grid
            if not (self.readers[value] or isinstance(op, ir.Input | Deliver)):
                continue
            depth = least_depths.get(value, int(isinstance(op, ir.Input)))
            for each in self.readers[value]:
                is_elsewhere = isinstance(self.ops[each], READ_ELSEWHERE) and self.ops[each].inputs[-1] == value
                is_apart = is_elsewhere or isinstance(op, ir.Input) or self.ranges[each].grid != grid
                depth = max(depth, self.stage_of[each].depth + is_apart)
            key = value if isinstance(op, ir.Input) else (depth, grid)
            self.stage_of[value] = stages.setdefault(key, Stage(grid or (1, 1), depth))
            self.stage_of[value].members.insert(0, value)
            for source in set(self.sources(value)):
                self.readers[source].append(value)
        self.stages = sorted(stages.values(), key=lambda stage: (-stage.depth, stage.members[0]))

    def _must_store(self, value: ir.Value) -> bool:
        op, readers = self.ops[value], self.readers[value]
        if value in self.handed_on or isinstance(op, ir.Concat | ir.ReduceMax | Deliver):
            return True
        if isinstance(op, ir.Dense):
            if self.squared(value) is not None or self.outputs_in_blocks(value, 8) < len(op.bias):
                return True
        elif isinstance(op, OWN_KERNELS):
            return True
        if self.is_shuffle(value) and not (len(readers) == 1 and isinstance(self.ops[readers[0]], ir.Concat)):
            return True
        return any(
            isinstance(reader := self.ops[each], OWN_KERNELS)
            or self.is_shuffle(each)
            or (isinstance(reader, ir.ReduceMax) and reader.groups > 1)
            or self.ranges[value].channels == 1 < self.ranges[each].channels
            for each in readers
        )

    def _stored(self) -> set[ir.Value]:
        live = sorted(self.stage_of)
        self.stored = {value for value in live if self._must_store(value)}
        cost, optional = dict[ir.Value, int](), set[ir.Value]()
        for value in live:
            op, readers = self.ops[value], [self.ops[reader] for reader in self.readers[value]]
            own = 9 if isinstance(op, WINDOWS) else 5 if isinstance(op, ir.Resample | ir.Threshold) else 1
            cost[value] = own + sum(cost[x] for x in set(self.sources(value)) - self.stored)
            # What follows a product or a transform is worth storing in its place, being narrower.
            cost[value] += CHEAP * any(isinstance(self.ops[x], FUSED) and x in optional for x in op.inputs)
            cheap = CHEAP_IN_SLICES if all(isinstance(reader, ir.Select) for reader in readers) else CHEAP
            is_costly = isinstance(op, FUSED) or (len(readers) > 1 and cost[value] > cheap)
            if is_costly and value not in self.stored:
                optional.add(value)
            if value in optional or cost[value] > LONGEST:
                self.stored.add(value)
        # What only one loop reads is computed there after all. So is one product, whose sums then stay in the cache.
        loops, length, products = dict[ir.Value, set[Part | None]](), Counter[Part](), list[tuple[ir.Value, Part]]()
        for value in reversed(live):
            loops[value] = {part for reader in self.readers[value] for part in self._loops(value, reader, loops)}
            if value in optional and len(loops[value]) == 1 and (part := next(iter(loops[value]))):
                if isinstance(self.ops[value], ir.Dense):
                    products.append((value, part))
                elif length[part] + cost[value] <= LONGEST:
                    length[part] += cost[value]
                    self.stored.remove(value)
        for value, part in products:
            # Each of these has a say in how many channels a turn takes.
            is_grouped = isinstance(op := self.ops[value], GroupedDense) and op.groups > 1
            rivals = (ir.Dense, ir.Conv, *[Butterflies] * is_grouped)
            if not any(isinstance(self.ops[x], rivals) for x in self.computed(part)):
                self.stored.remove(value)
        return self.stored

    def _loops(self, value: ir.Value, reader: ir.Value, known: dict[ir.Value, set[Part | None]]) -> set[Part | None]:
        """The loops that read a value through `reader`. None stands for one whose channels are not the value's."""
        op = self.ops[reader]
        if isinstance(op, ir.Concat):
            return {(reader, k) for k, source in enumerate(op.inputs) if source == value}
        if isinstance(op, ir.ReduceMax) or self.ranges[reader].channels != self.ranges[value].channels:
            return {None}
        return {(reader, 0)} if reader in self.stored else known[reader]

    def _buffer(self, value: ir.Value) -> Buffer:
        op, proven = self.ops[value], self.ranges[value]
        readers = [self.ops[each] for each in self.readers[value] if self.squared(each) is None]
        if isinstance(op, Patches):
            x = self.buffers[op.inputs[0]]
            stride = _stride(proven.channels, x.bits)
            return Buffer(x.bits, x.offset[op.channels(len(x.offset))], stride)
        if isinstance(op, PackKeys):
            return Buffer(8, np.zeros(1, int), -(-op.packing.size // proven.locations))
        products = [self.ops[self.readers[x][0]] for x in self.readers[value] if isinstance(self.ops[x], Patches)]
        widths = [operand_bits(each.weight) for each in readers + products if isinstance(each, ir.Dense)]
        # Bytes cost a widening at each read, which pays where they save much memory, and for byte products.
        least = max(widths, default=8 if self.is_deep or isinstance(op, ir.Input) else 16)
        if self.is_shuffle(value) and not widths:  # bytes are moved faster than they are converted
            least = self.buffers[op.inputs[0]].bits
        if isinstance(op, ir.Dense | ir.MatMul | ir.ReduceMax | Attend | Deliver):
            least = 32
        for padding in (each.padding if isinstance(each, Patches) else 0 for each in readers if _reads_padding(each)):
            proven = replace(proven, low=np.minimum(proven.low, padding), high=np.maximum(proven.high, padding))
        bits = next(bits for bits in (8, 16, 32) if bits >= least and proven.span < 2**bits)
        offset = fitting_offset(proven.low, proven.high, bits, self._free_offset(value, bits) if bits < 32 else None)
        is_close = proven.channels == 1
        if isinstance(op, ir.Input):  # a picture's few channels
            is_close = proven.channels <= 4 and (bits == 8 or takes_bytes(self.graph, self.original(value)))
        if is_close:
            return Buffer(bits, offset, proven.channels)
        # Loops write whole blocks, and the last part of a Concat can begin anywhere in one.
        sizes = [self.ranges[x].channels for x in op.inputs] if isinstance(op, ir.Concat) else [proven.channels]
        written = max(at + round_up(size, BLOCK) for at, size in zip(accumulate([0, *sizes]), sizes, strict=False))
        return Buffer(bits, offset, _stride(written, bits))

    def _free_offset(self, value: ir.Value, bits: int) -> np.ndarray:
        """The offset at which storing the value takes no addition."""
        op, proven = self.ops[value], self.ranges[value]
        if value in self.buffers:
            return self.buffers[value].offset
        if isinstance(op, ir.Select):
            return self._free_offset(op.inputs[0], bits)[op.channels]
        if isinstance(op, ir.Concat):
            return np.concatenate([self._free_offset(x, bits) for x in op.inputs])
        if isinstance(op, ir.MaxPool | ir.Gather) or (isinstance(op, ir.Resample) and op.is_copy):
            return self._free_offset(op.inputs[0], bits)
        if isinstance(op, ir.Sum) and only_adds(op):
            return self._free_offset(op.inputs[0], bits) + op.bias
        if isinstance(op, ir.Requantize) and bits == 8:
            return np.full(proven.channels, op.low)
        return fitting_offset(proven.low, proven.high, bits)

    def _phases(self) -> list[list[Stage]]:
        """Threads repeat the tiles of a ring that they share, so only a phase's last stages may write whole values."""
        if not self.is_deep:
            return [self.stages]
        phases: list[list[Stage]] = [[]]
        for depth in sorted({stage.depth for stage in self.stages}, reverse=True):
            last = [stage for stage in phases[-1] if stage.depth == phases[-1][-1].depth]
            given = [value for stage in last for value in stage.members if value in self.handed_on]
            if last and not (phases[-1][0].depth - depth < DEEPEST_PHASE and self._suit_rings(given, depth)):
                phases.append([])
            phases[-1] += [stage for stage in self.stages if stage.depth == depth]
        return phases

    def _suit_rings(self, values: list[ir.Value], depth: int) -> bool:
        for reader in (each for value in values for each in self.readers[value]):
            reads_far = isinstance(self.ops[reader], READ_ELSEWHERE) and not isinstance(self.ops[reader], WINDOWS)
            if self.stage_of[reader].depth < depth or (reads_far and self.stage_of[reader].depth == depth):
                return False
        size = sum(self.ranges[value].locations * self.buffers[value].pitch for value in values)
        return size > RING_BYTES or {*values} <= {*self.inputs}

    def _tile(self, stage: Stage) -> int:
        ops, columns = [self.ops[value] for value in stage.members], stage.grid[1]
        if isinstance(ops[0], ir.Input):
            rows = math.lcm(FEATURE_TILE, columns)
            return rows if len(ops[0].scale) <= 4 and rows <= 64 * FEATURE_TILE else FEATURE_TILE
        weights = sum(op.weight.size for op in ops if isinstance(op, ir.Dense))
        if not self.is_deep or (self.follows_features(stage) and weights < FAR_WEIGHTS):
            return MATRIX_TILE if weights else PLAIN_TILE
        pitches = sorted(self.buffers[value].pitch for value in stage.members if value in self.stored)
        wanted = min(max(TILE_BYTES // sum(pitches[-2:]), MATRIX_TILE), LONG_TILE)
        wanted = LONG_TILE if weights >= FAR_WEIGHTS and pitches[-1] <= TILE_BYTES // 2 else wanted
        even = -(-stage.locations // round_up(-(-stage.locations // wanted), 2))  # so that two threads get as many
        if any(isinstance(op, PackKeys | Attend) for op in ops):
            return QUERY_TILE * max(
                range(1, LONG_TILE // QUERY_TILE + 1), key=lambda k: (-_larger_half(stage.locations, k * QUERY_TILE), k)
            )
        by_rows = any(isinstance(op, ir.Conv | ir.MaxPool) for op in ops)
        if by_rows or (columns <= 4 * wanted and self.reads_ring(stage)):
            return round_up(even, columns)
        return even if stage.locations <= 2 * wanted else round_up(even, MATRIX_TILE // 2)

    def reads_ring(self, stage: Stage) -> bool:
        sources = {x for value in stage.members for x in self.sources(value)} & self.stored
        return any(self.buffers[x].extent == "ring" and self.stage_of[x] is not stage for x in sources)

    def follows_features(self, stage: Stage) -> bool:
        """Whether its tiles take turns with the first input's, whose next floats its products can then fetch."""
        readers = [self.ops[each] for each in self.readers[0] if self.stage_of[each] is stage]
        is_local = bool(readers) and not any(isinstance(op, WINDOWS) for op in readers)
        return not self.is_deep or (is_local and self.buffers[0].extent == "ring")


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def fits(low: np.ndarray, high: np.ndarray, bits: int) -> bool:
    least = 0 if bits == 8 else -(2 ** (bits - 1))
    return bool(low.min() >= least and high.max() < least + 2**bits)


def fitting_offset(low: np.ndarray, high: np.ndarray, bits: int, wanted: np.ndarray | None = None) -> np.ndarray:
    """The one that is wanted if that will do, else none, else one for all channels, else one each."""
    least = 0 if bits == 8 else -(2 ** (bits - 1))
    choices = (wanted, np.zeros_like(low), np.full_like(low, low.min() - least))
    return next((each for each in choices if each is not None and fits(low - each, high - each, bits)), low - least)


def _larger_half(locations: int, tile: int) -> int:
    """The most locations that one of two threads gets."""
    return min(max(cut, locations - cut) for cut in range(0, locations + tile, tile))


def _stride(channels: int, bits: int) -> int:
    size = round_up(channels, BLOCK) * bits // 8
    size = round_up(size, LINE) if size > 4 * LINE else size
    size += LINE * (size % 1024 == 0)  # or a tile's locations would compete for a few sets of the cache
    return size * 8 // bits


def operand_bits(weight: np.ndarray) -> int:
    return next(bits for bits in (8, 16, 32) if bits == 32 or np.abs(weight + 0.5).max() < 2 ** (bits - 1))


def _reads_padding(op: ir.Op) -> bool:
    if isinstance(op, ir.Conv | Patches):
        return any(op.window.before + op.window.after)
    return isinstance(op, ir.Gather) and op.index.min() < 0
