"""Orders the tiles of each phase into one pass down the image, and lays out the workspace that the passes need."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from hcompile.compiler import ir
from hcompile.targets.c.buffers import LINE, Buffer, round_up
from hcompile.targets.c.layout import FEATURE_TILE, Layout
from hcompile.targets.c.ops import Patches
from hcompile.targets.c.partition import READ_ELSEWHERE, WINDOWS, Stage

SHARES = 2**15  # threads divide an image in these
SLACK = 2 * LINE  # vectors read, and copies write, a little beyond the channels that count


@dataclass
class Task:
    """One tile of one stage. What the phase gives in the shares first..last of the image depends on it."""

    stage: Stage
    tile: int
    first: int = SHARES
    last: int = -1


@dataclass(frozen=True)
class Schedule:
    phases: list[list[Task]]
    own_bytes: int  # of each thread
    shared_bytes: int


def schedule(layout: Layout) -> Schedule:
    """Sets each buffer's capacity and place too."""
    phases, own, lives = [], 0, {}
    number = {stage: k for k, phase in enumerate(layout.phases) for stage in phase}
    for phase in layout.phases:
        tasks, held = _order(layout, phase)
        phases.append(tasks)
        end = 0
        for value in (value for stage in phase for value in stage.members if value in layout.handed_on):
            buffer, stage = layout.buffers[value], layout.stage_of[value]
            buffer.capacity = round_up(stage.locations, FEATURE_TILE)
            if buffer.extent == "whole":
                lives[buffer] = number[stage], max(number[each] for each in layout.reading_stages(value))
            else:
                buffer.capacity = min(buffer.capacity, round_up(held.get(value, 1), _ring_unit(layout, value)))
                buffer.at, end = end, end + buffer.size
        own = max(own, *(_place(_tile_lives(layout, stage), end) for stage in phase))
    return Schedule(phases, own + SLACK, _place(lives, 0) + SLACK * bool(lives))


def taps(index: np.ndarray, weight: np.ndarray, size: int) -> np.ndarray:
    """One axis of a Resample, with the taps that weigh nothing moved beside the others."""
    heaviest = np.take_along_axis(index, np.abs(weight).argmax(axis=1)[:, None], axis=1)
    level = np.arange(len(index))[:, None] * size // len(index)
    return np.where(weight != 0, index, np.where(weight.any(axis=1, keepdims=True), heaviest, level))


def _order(layout: Layout, stages: list[Stage]) -> tuple[list[Task], dict[ir.Value, int]]:
    """A phase's tasks, and how many locations each of its rings must hold."""
    windows = {stage: _windows(layout, stage) for stage in stages}
    counts = {stage: stage.tiles for stage in stages}
    done: dict[Stage, list[Task]] = {stage: [] for stage in stages}
    tasks, held = list[Task](), dict[ir.Value, int]()

    def made(ring: ir.Value) -> int:
        return len(done[layout.stage_of[ring]]) * layout.stage_of[ring].tile

    pace = max(count for stage, count in counts.items() if not windows[stage])
    while len(tasks) < sum(counts.values()):
        for stage, count in counts.items():
            # An even pace keeps the rings short, and leaves work between two tiles of features to fetch the next under.
            for tile in range(len(done[stage]), min(len(done[stage]) - (-count // pace), count)):
                if any(window[1, tile] >= made(ring) for ring, window in windows[stage].items()):
                    break
                for ring, window in windows[stage].items():
                    held[ring] = max(held.get(ring, 1), made(ring) - int(window[0, tile]))
                tasks.append(Task(stage, tile))
                done[stage].append(tasks[-1])

    for task in reversed(tasks):
        stage = task.stage
        if task.last < 0:  # the phase's own results, and features that nothing reads, which are still looked at
            middle = (task.tile * stage.tile + min((task.tile + 1) * stage.tile, stage.locations) - 1) // 2
            task.first = task.last = middle * SHARES // stage.locations
        for ring, window in windows[stage].items():
            first, last = window[:, task.tile] // layout.stage_of[ring].tile
            for needed in done[layout.stage_of[ring]][first : last + 1]:
                needed.first, needed.last = min(needed.first, task.first), max(needed.last, task.last)
    return tasks, held


def _windows(layout: Layout, stage: Stage) -> dict[ir.Value, np.ndarray]:
    """For each ring that the stage reads: the first and the last location that each tile needs, as [2, tiles]."""
    here, windows = np.arange(stage.locations), dict[ir.Value, np.ndarray]()
    for value in stage.members:
        op, sources = layout.ops[value], layout.sources(value)
        for k, source in enumerate(sources):
            if layout.stage_of[source] is stage or layout.buffers[source].extent != "ring":
                continue
            grid = layout.ranges[source].grid
            first = last = here if grid else np.zeros_like(here)
            if grid and isinstance(op, READ_ELSEWHERE) and k == len(sources) - 1:
                first, last = _reach(op, grid)
            starts = here[:: stage.tile]
            first, last = np.minimum.reduceat(first, starts), np.maximum.reduceat(last, starts)
            known = windows.get(source, (first, last))
            windows[source] = np.stack([np.minimum(known[0], first), np.maximum(known[1], last)])
    return windows


def _reach(op: ir.Op, grid: ir.Grid) -> tuple[np.ndarray, np.ndarray]:
    """The first and the last location of its input that each of the op's own locations reads."""
    if isinstance(op, ir.Resample):
        rows, columns = taps(op.row_index, op.row_weight, grid[0]), taps(op.column_index, op.column_weight, grid[1])
    else:
        assert isinstance(op, WINDOWS)
        rows = op.window.taps(grid)[0].T.clip(0, grid[0] - 1)
        columns = np.tile([0, grid[1] - 1], (op.window.output_grid(grid)[1], 1))
    first, last = (np.add.outer(end(rows, 1) * grid[1], end(columns, 1)).ravel() for end in (np.min, np.max))
    return first, last


def _ring_unit(layout: Layout, value: ir.Value) -> int:
    """No tile, and no row that a window reads, may pass the end of the ring."""
    stage = layout.stage_of[value]
    units = [
        stage.grid[1] if isinstance(op, WINDOWS) else layout.stage_of[reader].tile
        for reader in layout.readers[value]
        if not isinstance(op := layout.ops[reader], ir.Resample)
    ]
    return math.lcm(stage.tile, *units)


def _tile_lives(layout: Layout, stage: Stage) -> dict[Buffer, tuple[int, int]]:
    steps = [value for value in stage.members if value in layout.stored]
    last_read = {leaf: value for value in steps for leaf in layout.leaves(value)}
    lives = {layout.buffers[x]: (x, last_read.get(x, x)) for x in steps if x not in layout.handed_on}
    for buffer, (value, _) in lives.items():
        buffer.capacity = max(stage.counts)
        if isinstance(layout.ops[value], Patches):  # its last copy writes a little more
            buffer.capacity += -(-LINE // buffer.pitch)
    return lives


def _place(lives: Mapping[Buffer, tuple[int, int]], start: int) -> int:
    """Each buffer goes into the first gap among those that are still to be read when it is written. Gives their end."""
    placed: list[Buffer] = []
    for buffer, (written, _) in lives.items():
        buffer.at = start
        for other in sorted((each for each in placed if lives[each][1] >= written), key=lambda each: each.at):
            if buffer.at + buffer.size > other.at:
                buffer.at = max(buffer.at, other.at + other.size)
        placed.append(buffer)
    return max((buffer.at + buffer.size for buffer in placed), default=start)
