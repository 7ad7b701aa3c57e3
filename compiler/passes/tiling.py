"""A large graph on one tile of its grid, so that running it while compiling takes little memory."""

import itertools
from dataclasses import replace
from functools import lru_cache

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.floatgraph import FloatBuilder, FloatGraph
from hcompile.compiler.ir.interpreter import Images

MOST_VALUES = 2**21  # of the input, in one tile


class Tiling:
    def __init__(self, graph: FloatGraph) -> None:
        self.grid, self.counts = graph.input.grid, [1, 1]
        while np.prod(tile := self.shrunk(self.grid)) > max(MOST_VALUES // graph.input.channels, 1):
            self.counts[int(np.argmax(tile))] *= 2
        ops = self._cropped(graph.ops)
        builder = FloatBuilder(replace(graph.input, grid=tile))
        for op, label in zip(ops[1:], graph.labels[1:], strict=True):
            builder.add(op, label)
        self.graph = builder.finish(graph.outputs)

    def shrunk(self, grid: ir.Grid) -> ir.Grid:
        return -(-grid[0] // self.counts[0]), -(-grid[1] // self.counts[1])

    def of_integers(self, graph: ir.Graph) -> ir.Graph:
        first = replace(graph.input, grid=self.shrunk(self.grid))
        return replace(graph, ops=(first, *self._cropped(graph.ops)[1:]))

    def of_images(self, images: Images) -> Images:
        return _Tiles(images, self.grid, self.shrunk(self.grid))

    def _cropped(self, ops: tuple[ir.Op, ...]) -> list[ir.Op]:
        """Each Resample keeps its first outputs. A tap beyond the tile is mirrored back into it."""
        grids, cropped = [self.shrunk(self.grid)], [ops[0]]
        for op in ops[1:]:
            grid = max((grids[source] for source in op.inputs), default=(1, 1))
            if isinstance(op, ir.Resample):
                (height, width), grid = grid, self.shrunk((len(op.row_index), len(op.column_index)))
                rows, columns = _mirrored(op.row_index[: grid[0]], height), _mirrored(op.column_index[: grid[1]], width)
                op = type(op)(op.inputs, rows, op.row_weight[: grid[0]], columns, op.column_weight[: grid[1]])
            grids.append(grid)
            cropped.append(op)
        return cropped


def _mirrored(index: np.ndarray, size: int) -> np.ndarray:
    return np.minimum(index % (2 * size), 2 * size - 1 - index % (2 * size))


class _Tiles:
    def __init__(self, images: Images, grid: ir.Grid, tile: ir.Grid) -> None:
        starts = ([*range(0, side - own, own), side - own] for side, own in zip(grid, tile, strict=True))
        self.corners, self.tile, self.count = list(itertools.product(*starts)), tile, len(images)
        self.image = lru_cache(maxsize=1)(images.__getitem__)

    def __len__(self) -> int:
        return self.count * len(self.corners)

    def __getitem__(self, index: int) -> np.ndarray:
        number, corner = divmod(index, len(self.corners))
        (top, left), (rows, columns) = self.corners[corner], self.tile
        return self.image(number)[:, top : top + rows, left : left + columns].copy()
