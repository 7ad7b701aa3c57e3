"""Groups the stages into phases, and sizes their tiles. A phase is the stages that run between two barriers.

Within a phase, each thread hands values on through rings of their latest locations. Later phases read them whole.
"""

import math

from hcompile.compiler import ir
from hcompile.targets.c.attention import QUERY_TILE, Attend, PackKeys
from hcompile.targets.c.buffers import Buffers, round_up
from hcompile.targets.c.ops import Deliver
from hcompile.targets.c.partition import READ_ELSEWHERE, WINDOWS, Stage

FEATURE_TILE, MATRIX_TILE, PLAIN_TILE = 48, 24, 8  # locations; each divides the first
# A network's tile should fit the first cache, unless its weights come from so far that they must serve a long one.
TILE_BYTES, LONG_TILE, FAR_WEIGHTS = 24 * 1024, 192, 2**17
RING_BYTES, DEEPEST_PHASE = 2**18, 4  # smaller values stay in the second cache whole, and deep rings repeat much work


class Layout(Buffers):
    def __init__(self, graph: ir.Graph) -> None:
        super().__init__(graph)
        self.weights = sum(op.weight.size for op in self.ops if isinstance(op, ir.Dense))
        self.phases = self._phases()
        for phase in self.phases:
            for value in (x for stage in phase for x in stage.members if x in self.handed_on):
                self.buffers[value].extent = "ring" if self.reading_stages(value) <= {*phase} else "whole"
        for stage in self.stages:
            stage.tile = self._tile(stage)
            has_ring = any(self.buffers[x].extent == "ring" for x in stage.members if x in self.stored)
            if not (has_ring or self.reads_ring(stage) or stage.members[0] in self.inputs):
                stage.most_left_over = stage.tile // 8

    def _phases(self) -> list[list[Stage]]:
        """Threads repeat the tiles of a ring that they share, so only a phase's last stages may write whole values."""
        if not self.is_deep:
            return [self.stages]
        phases: list[list[Stage]] = [[]]
        for depth in sorted({stage.depth for stage in self.stages}, reverse=True):
            last = [stage for stage in phases[-1] if stage.depth == phases[-1][-1].depth]
            made = [value for stage in last for value in stage.members]
            given = [value for value in made if value in self.handed_on or isinstance(self.ops[value], Deliver)]
            if last and not (phases[-1][0].depth - depth < DEEPEST_PHASE and self._suit_rings(given, depth)):
                phases.append([])
            phases[-1] += [stage for stage in self.stages if stage.depth == depth]
        return phases

    def _suit_rings(self, values: list[ir.Value], depth: int) -> bool:
        if any(isinstance(self.ops[value], Deliver) for value in values):
            return False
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
        if any(isinstance(op, PackKeys | Attend) for op in ops):
            return min(range(LONG_TILE, 0, -QUERY_TILE), key=lambda tile: _larger_half(stage.locations, tile))
        pitches = sorted(self.buffers[value].pitch for value in stage.members if value in self.stored)
        wanted = min(max(TILE_BYTES // sum(pitches[-2:]), MATRIX_TILE), LONG_TILE)
        wanted = LONG_TILE if weights >= FAR_WEIGHTS and pitches[-1] <= TILE_BYTES // 2 else wanted
        even = -(-stage.locations // round_up(-(-stage.locations // wanted), 2))  # so that two threads get as many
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


def _larger_half(locations: int, tile: int) -> int:
    """The most locations that one of two threads gets."""
    return min(max(cut, locations - cut) for cut in range(0, locations + tile, tile))
