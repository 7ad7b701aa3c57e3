"""Orders the stages' tiles into one pass down the image, and lays out the workspace that the pass needs."""

from dataclasses import dataclass

import numpy as np

from hcompile.compiler import ir
from hcompile.targets.c.layout import FEATURE_TILE, LINE, Layout, Stage, round_up

SHARES = 2**15  # threads divide an image in these


@dataclass
class Task:
    """One tile of one stage. Outputs in the shares first..last of the image depend on it."""

    stage: int
    tile: int
    first: int = SHARES
    last: int = -1


def schedule(layout: Layout) -> tuple[list[Task], int]:
    """The tasks in order, and the workspace's size in bytes. Sets each buffer's capacity and place."""
    stages = layout.stages
    maker = {stage.members[-1]: number for number, stage in enumerate(stages) if stage.band is None}
    windows = [{maker[ring]: window for ring, window in _windows(layout, stage).items()} for stage in stages]
    counts = [-(-stage.locations // stage.tile) for stage in stages]
    done: list[list[Task]] = [[] for _ in stages]
    held = [1] * len(stages)
    tasks: list[Task] = []

    def made(number: int) -> int:
        return len(done[number]) * stages[number].tile

    while len(tasks) < sum(counts):
        for number, count in enumerate(counts):
            # An even pace keeps the rings short, and leaves work between two tiles of features to fetch the next under.
            for tile in range(len(done[number]), min(len(done[number]) - (-count // counts[0]), count)):
                if any(window[1, tile] >= made(source) for source, window in windows[number].items()):
                    break
                for source, window in windows[number].items():
                    held[source] = max(held[source], made(source) - int(window[0, tile]))
                tasks.append(Task(number, tile))
                done[number].append(tasks[-1])

    for task in reversed(tasks):
        stage = stages[task.stage]
        if stage.band is not None or task.last < 0:  # features that nothing reads are still looked at
            middle = min(task.tile * stage.tile + stage.tile // 2, stage.locations - 1)
            task.first = task.last = middle * SHARES // stage.locations
        for source, window in windows[task.stage].items():
            first, last = window[:, task.tile] // stages[source].tile
            for needed in done[source][first : last + 1]:
                needed.first, needed.last = min(needed.first, task.first), max(needed.last, task.last)

    end = 0
    for value, number in maker.items():
        ring = layout.buffers[value]
        ring.capacity, ring.at = round_up(held[number], FEATURE_TILE), end
        end += ring.size
    # Vectors read a little beyond the channels that count.
    return tasks, max(_place_tiles(layout, stage, end) for stage in stages) + 2 * LINE


def taps(index: np.ndarray, weight: np.ndarray, size: int) -> np.ndarray:
    """One axis of a Resample, with the taps that weigh nothing moved beside the others."""
    heaviest = np.take_along_axis(index, np.abs(weight).argmax(axis=1)[:, None], axis=1)
    level = np.arange(len(index))[:, None] * size // len(index)
    return np.where(weight != 0, index, np.where(weight.any(axis=1, keepdims=True), heaviest, level))


def _windows(layout: Layout, stage: Stage) -> dict[ir.Value, np.ndarray]:
    """For each ring that the stage reads: the first and the last location that each tile needs, as [2, tiles]."""
    here = np.arange(stage.locations)
    reads = [(value, here, here) for value in layout.outputs(stage)]
    for value in stage.members:
        op = layout.ops[value]
        for source in layout.sources(value):
            grid = layout.ranges[source].grid
            if grid and isinstance(op, ir.Resample):
                rows = taps(op.row_index, op.row_weight, grid[0]) * grid[1]
                columns = taps(op.column_index, op.column_weight, grid[1])
                first, last = (np.add.outer(end(rows, 1), end(columns, 1)).ravel() for end in (np.min, np.max))
            else:
                first = last = here if grid else np.zeros_like(here)
            if source not in stage.members:
                reads.append((source, first, last))
    windows: dict[ir.Value, np.ndarray] = {}
    for source, first, last in reads:
        if source not in stage.members:
            first, last = (
                end.reduceat(at, here[:: stage.tile]) for end, at in ((np.minimum, first), (np.maximum, last))
            )
            known = windows.get(source, (first, last))
            windows[source] = np.stack([np.minimum(known[0], first), np.maximum(known[1], last)])
    return windows


def _place_tiles(layout: Layout, stage: Stage, start: int) -> int:
    """Each of the stage's own buffers goes into the first gap among those still to be read. Returns their end."""
    steps = [value for value in stage.members if value in layout.buffers]
    last_read = {leaf: value for value in steps for leaf in layout.leaves(value)}
    last_read |= dict.fromkeys(layout.outputs(stage), len(layout.ops))
    placed: list[ir.Value] = []
    for value in steps:
        if not (buffer := layout.buffers[value]).is_ring:
            buffer.capacity, buffer.at = stage.tile, start
            for other in sorted((layout.buffers[x] for x in placed if last_read[x] >= value), key=lambda each: each.at):
                if buffer.at + buffer.size > other.at:
                    buffer.at = other.at + other.size
            placed.append(value)
    return max((layout.buffers[value].at + layout.buffers[value].size for value in placed), default=start)
