"""Cuts a graph into stages. A stage is the ops on one grid that lie equally many windows before the outputs.

It works on one tile: a run of locations, row by row, with the channels of each together.
"""

from dataclasses import dataclass, field

from hcompile.compiler import ir
from hcompile.compiler.passes.patterns import squared_operand
from hcompile.targets.c.attention import Attend
from hcompile.targets.c.ops import Deliver, Patches, rewritten

MOST_SQUARE_ROWS = 4
WINDOWS = (ir.Conv, ir.MaxPool, Patches)  # these read whole rows
# These read their last input at other locations than their own.
READ_ELSEWHERE = (*WINDOWS, ir.Resample, ir.Gather, ir.MatMul, Attend)


@dataclass(eq=False)
class Stage:
    grid: ir.Grid
    depth: int
    members: list[ir.Value] = field(default_factory=list)  # in order
    tile: int = 1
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


class Partition:
    def __init__(self, graph: ir.Graph) -> None:
        self.graph, (self.ops, self.ranges) = graph, rewritten(graph)
        self.inputs = [value for value, op in enumerate(self.ops) if isinstance(op, ir.Input)]
        self.is_deep = any(isinstance(op, READ_ELSEWHERE) and not isinstance(op, ir.Resample) for op in self.ops)
        self._assign_stages({})
        self._assign_stages(self._early_values())
        self.handed_on = {x for x, own in self.stage_of.items() if self.reading_stages(x) - {own}} | {*self.inputs}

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

    def _early_values(self) -> dict[ir.Value, int]:
        """An output of one input's own location, or sums smaller than it, run just after it. Gives their depths."""
        depths, origins = {}, {value: value for value in self.inputs}
        for value in sorted(self.stage_of):
            op, found = self.ops[value], {origins.get(x, -1) for x in self.sources(value)}
            if not self.is_deep or isinstance(op, READ_ELSEWHERE) or len(found) != 1 or (origin := found.pop()) < 0:
                continue
            origins[value] = origin
            is_smaller = 4 * self.ranges[value].channels < self.ranges[origin].channels
            if isinstance(op, Deliver) or (isinstance(op, ir.Dense) and is_smaller):
                depths[value] = self.stage_of[origin].depth - 1
        return depths

    def _assign_stages(self, least_depths: dict[ir.Value, int]) -> None:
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
