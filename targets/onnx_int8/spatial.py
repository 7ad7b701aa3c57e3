"""Ops that move locations: as copies where each output reads one location, else as float products along each axis."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.ranges import Range, exact_type
from hcompile.targets.onnx_builder import ints
from hcompile.targets.onnx_int8.encoding import Encoded, Wanted, with_offset
from hcompile.targets.onnx_int8.nodes import F32, U8, Nodes, Selection


def gather(nodes: Nodes, index: np.ndarray, x: Encoded, result: Range) -> Encoded:
    """The locations index[row, column, :] side by side, where -1 gives 0."""
    if index.min() < 0 and (x.dtype != U8 or x.offset.max() > 0 or x.offset.min() < -255):
        x = with_offset(nodes, x, exact_type(x.range.magnitude))
    name = _gathered(nodes, x.name, x.grid, index, (-x.offset).astype(x.dtype))
    return replace(x, name=name, range=result, offset=np.tile(x.offset, index.shape[2]))


def copies(nodes: Nodes, ops: Sequence[ir.Resample], x: Encoded, result: Range) -> Encoded:
    """The channels of several copying ops side by side, from one Gather."""
    index = np.stack([op.row_index * x.columns + op.column_index.T for op in ops], axis=2)
    is_copied = np.stack([op.row_weight * op.column_weight.T for op in ops], axis=2)
    return gather(nodes, np.where(is_copied, index, -1), x, result)


def windows(nodes: Nodes, window: ir.Window, x: Encoded) -> Encoded:
    """The channels of each of the window's taps, side by side."""
    if window == ir.POINTWISE:
        return x
    rows, columns = window.taps(x.grid)
    index = _locations(rows, columns, x.grid)
    low, high = np.tile(x.range.low, window.size), np.tile(x.range.high, window.size)
    if index.min() < 0:
        low, high = np.minimum(low, 0), np.maximum(high, 0)
    return gather(nodes, index, x, Range(window.output_grid(x.grid), low, high, x.range.reach))


def padded(nodes: Nodes, x: Selection, grid: ir.Grid, window: ir.Window, fill: np.ndarray) -> Selection:
    """With the window's padding made of each channel's own byte."""
    sides = zip(grid, window.before, window.after, strict=True)
    rows, columns = (np.arange(-before, side + after)[None] for side, before, after in sides)
    index = _locations(rows, columns, grid)
    return x._replace(name=_gathered(nodes, x.name, grid, index, x.scattered(fill).astype(U8)))


def resample(nodes: Nodes, op: ir.Resample, x: Encoded, result: Range, wanted: Wanted) -> Encoded:
    if op.is_copy:
        return copies(nodes, [op], x, result)
    totals = np.outer(op.row_weight.sum(axis=1), op.column_weight.sum(axis=1))
    is_average = min(op.row_weight.min(), op.column_weight.min()) >= 0 and not np.ptp(totals)
    total, grows = int(totals[0, 0]), len(op.row_index) > x.grid[0]
    if x.dtype == U8 and is_average and 0 < 255 * total <= ir.FLOAT32_LIMIT:
        x = with_offset(nodes, x, F32, x.offset)  # the offset is the same in every output, so it can wait
    else:
        x = with_offset(nodes, x, wanted.exact_type(result.reach))
        if grows and is_average and 1 < total == wanted.step and 2 * total * (result.reach + total) <= ir.FLOAT32_LIMIT:
            x = with_offset(nodes, x, F32, -0.5 / total)  # the half that rounding adds next costs less here
    axes = [(1, op.row_index, op.row_weight), (2, op.column_index, op.column_weight)]
    matrices = [ir.tap_matrix(index, weight, size) for (_, index, weight), size in zip(axes, x.grid, strict=True)]
    if x.dtype == F32 and all(map(np.array_equal, matrices, map(_doubling, x.grid))):
        name = nodes("Resize", x.name, "", np.array([1, 2, 2, 1], F32), mode="linear")
        return Encoded.of(name, F32, result, x.offset * total, x.step * total)
    name, step, shape = x.name, x.step, [*x.grid, x.range.channels]
    # Rows have the longer inner loop, so they take the larger tensor.
    for axis, index, _ in axes[:: 1 if len(op.row_index) < x.grid[0] else -1]:
        size, inner = shape[axis - 1], int(np.prod(shape[axis:]))
        matrix = matrices[axis - 1]
        if np.array_equal(matrix, np.eye(size)):
            continue
        if size % len(index) == 0 and np.array_equal(matrix, np.eye(len(index)).repeat(size // len(index), axis=1)):
            name = nodes("Reshape", name, ints(-1, size // len(index), inner))
            if axis == 1 or step == wanted.step:
                name = nodes("ReduceSum", name, ints(1))
            else:
                name = nodes("MatMul", np.full((1, size // len(index)), step / wanted.step, x.dtype), name)
                step = wanted.step
        else:
            scaled, step = (matrix * (step / wanted.step)).astype(x.dtype), wanted.step
            name = nodes("MatMul", scaled, nodes("Reshape", name, ints(-1, size, inner)))
        shape[axis - 1] = len(index)
    return Encoded.of(nodes("Reshape", name, ints(-1, *shape)), x.dtype, result, x.offset * total, step)


def _doubling(size: int) -> np.ndarray:
    """Bilinear upsampling along one axis, in quarters."""
    return 4 * ir.tap_matrix(*ir.bilinear_taps(size, 2 * size), size)


def _locations(rows: np.ndarray, columns: np.ndarray, grid: ir.Grid) -> np.ndarray:
    """From [tap, output] on each axis to [row, column, tap], with -1 outside the grid."""
    row, column = rows.T[:, None, :, None], columns.T[None, :, None, :]
    inside = (row >= 0) & (row < grid[0]) & (column >= 0) & (column < grid[1])
    return np.where(inside, row * grid[1] + column, -1).reshape(rows.shape[1], columns.shape[1], -1)


def _gathered(nodes: Nodes, x: str, grid: ir.Grid, index: np.ndarray, fill: np.ndarray) -> str:
    table = nodes("Reshape", x, ints(0, grid[0] * grid[1], len(fill)))
    if index.min() < 0:  # that counts from the end
        one_location = nodes("Shape", nodes("Slice", table, ints(0), ints(1), ints(1)))
        table = nodes("Concat", table, nodes("Expand", fill, one_location), axis=1)
    found = nodes("Gather", table, index.astype(np.int32), axis=1)
    return nodes("Reshape", found, ints(0, 0, 0, index.shape[2] * len(fill)))
