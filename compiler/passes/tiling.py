"""A large graph on one tile of its grid, so that running it while compiling takes little memory.

A graph with attention, gathers or several inputs stays whole.
"""

import itertools
from dataclasses import replace
from functools import lru_cache

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.floatgraph import FloatBuilder, FloatGraph, FloatInput
from hcompile.compiler.ir.interpreter import Images

MOST_VALUES = 2**21  # of the input, in one tile


class Tiling:
    def __init__(self, graph: FloatGraph) -> None:
        self.grid, self.counts, self.graph = graph.input.grid, [1, 1], graph
        while np.prod(tile := self.shrunk(self.grid)) > max(MOST_VALUES // graph.input.channels, 1):
            self.counts[int(np.argmax(tile))] *= 2
        if tile == self.grid or not (ops := self._cropped(graph.ops)):
            self.counts = [1, 1]
            return
        builder = FloatBuilder(replace(graph.input, grid=tile))
        for op, label in zip(ops[1:], graph.labels[1:], strict=True):
            builder.add(op, label)
        self.graph = builder.finish(graph.outputs)

    def shrunk(self, grid: ir.Grid) -> ir.Grid:
        return -(-grid[0] // self.counts[0]), -(-grid[1] // self.counts[1])

    def of_integers(self, graph: ir.Graph) -> ir.Graph:
        if self.counts == [1, 1]:
            return graph
        ops = self._cropped(graph.ops)
        assert ops
        return replace(graph, ops=(replace(graph.input, grid=self.shrunk(self.grid)), *ops[1:]))

    def of_images(self, images: Images) -> Images:
        return images if self.counts == [1, 1] else _Tiles(images, self.grid, self.shrunk(self.grid))

    def _cropped(self, ops: tuple[ir.Op, ...]) -> list[ir.Op] | None:
        """Each op keeps its first outputs, and a Resample's tap beyond the tile is mirrored back into it.

        None where an op needs the whole grid.
        """
        grids, cropped = [self.grid], [ops[0]]
        for op in ops[1:]:
            grid = max((grids[source] for source in op.inputs), default=(1, 1))
            height, width = tile = self.shrunk(grid)
            match op:
                case ir.Resample():
                    rows, columns = self.shrunk(grid := (len(op.row_index), len(op.column_index)))
                    index = _mirrored(op.row_index[:rows], height), _mirrored(op.column_index[:columns], width)
                    op = type(op)(op.inputs, index[0], op.row_weight[:rows], index[1], op.column_weight[:columns])
                case ir.Conv() | ir.MaxPool():
                    grid = op.window.output_grid(grid)
                    if not (window := _reaching(op.window, tile, self.shrunk(grid))):
                        return None
                    op = replace(op, window=window)
                case ir.Constant():
                    rows, columns = self.shrunk(grid := op.values.shape[:2])
                    op = replace(op, values=op.values[:rows, :columns])
                case ir.Gather() | ir.MatMul() | FloatInput():
                    return None
            grids.append(grid)
            cropped.append(op)
        return cropped


def _reaching(window: ir.Window, tile: ir.Grid, wanted: ir.Grid) -> ir.Window | None:
    """With the padding after the tile that gives the `wanted` grid, if every window then holds some of the tile."""
    reach = (np.array(wanted) - 1) * window.stride + (np.array(window.kernel) - 1) * window.dilation + 1
    bottom, right = np.maximum(reach - tile - window.before, 0).tolist()
    fitted = window._replace(after=(bottom, right))
    is_inside = all(0 <= x.min() <= x.max() < side for x, side in zip(fitted.inner_taps(tile), tile, strict=True))
    return fitted if is_inside and fitted.output_grid(tile) == wanted else None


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
