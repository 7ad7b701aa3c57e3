"""Resample ops: as copies where each output reads one location, else as float products along each axis."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.ranges import Range, exact_type
from hcompile.targets.onnx_builder import ints
from hcompile.targets.onnx_int8.encoding import Encoded, Wanted, with_offset
from hcompile.targets.onnx_int8.nodes import F32, U8, Nodes


def copies(nodes: Nodes, ops: Sequence[ir.Resample], x: Encoded, result: Range) -> Encoded:
    """The channels of several copying ops side by side, as the taps of a convolution are, from one Gather."""
    locations, channels = x.range.locations, x.range.channels
    cells = np.stack(
        [
            np.where(op.row_weight * op.column_weight.T, op.row_index * x.columns + op.column_index.T, locations)
            for op in ops
        ],
        axis=2,
    )
    padded = (cells == locations).any()
    if padded and (x.dtype != U8 or x.offset.max() > 0 or x.offset.min() < -255):
        x = with_offset(nodes, x, exact_type(x.range.magnitude))
    table = nodes("Reshape", x.name, ints(0, locations, channels))
    if padded:
        one_location = nodes("Shape", nodes("Slice", table, ints(0), ints(1), ints(1)))
        table = nodes("Concat", table, nodes("Expand", (-x.offset).astype(x.dtype), one_location), axis=1)
    name = nodes("Reshape", nodes("Gather", table, cells.astype(np.int32), axis=1), ints(0, 0, 0, result.channels))
    return replace(x, name=name, range=result, offset=np.tile(x.offset, len(ops)))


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
