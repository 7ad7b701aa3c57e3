"""Ops that can stay in uint8, where ONNX Runtime is several times as fast. A fusion that does not apply gives None."""

import itertools
from typing import Any

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.ranges import Range
from hcompile.targets.onnx_builder import ints
from hcompile.targets.onnx_int8.channels import alone, linear_convolution
from hcompile.targets.onnx_int8.encoding import Encoded
from hcompile.targets.onnx_int8.nodes import ONE, U8, ZERO, Nodes

MOST_PHASES = 2


def matrix_product(nodes: Nodes, x: str, weight: np.ndarray, zero: int = 128, largest: int = 255) -> str:
    """weight @ (x - zero) in int32, for int8 weights and bytes up to `largest`."""
    sums = nodes("MatMulInteger", x, weight.T.astype(np.int8), np.uint8(zero), np.int8(0))
    if ir.largest_pair(weight) * largest > ir.BYTE_PAIR_LIMIT * 255:
        nodes.saturating.add(sums)
    return sums


def clipped_sum(nodes: Nodes, op: ir.Sum, terms: list[Encoded], clip: ir.Requantize, known: Range) -> Encoded | None:
    """A sum or difference of two, as the dequantize, Add, quantize that the runtime fuses."""
    if (
        len(terms) != 2
        or clip.shift
        or clip.high - clip.low > 255
        or (np.abs(op.gains) != 1).any()
        or np.ptp(op.gains, axis=1).any()
        or any(x.dtype != U8 or x.range.channels != known.channels for x in terms)
    ):
        return None
    constant = op.bias - clip.low + sum(gain * x.offset for gain, x in zip(op.gains, terms, strict=True))
    if np.ptp(constant) or not 0 <= constant[0] <= 255:
        return None
    reals = [nodes("DequantizeLinear", x.name, np.float32(g[0]), ZERO) for g, x in zip(op.gains, terms, strict=True)]
    result = nodes("QuantizeLinear", nodes("Add", *reals), ONE, np.uint8(constant[0]))
    if clip.high - clip.low < 255:
        result = nodes("Clip", result, ZERO, np.uint8(clip.high - clip.low))
    return Encoded.of(result, U8, known, clip.low)


def rounded_average(nodes: Nodes, op: ir.Resample, x: Encoded, rounding: ir.Requantize, known: Range) -> Encoded | None:
    """Pooling or upsampling by a whole factor, as one depthwise convolution for each phase of the rows.

    The phases of the columns lie side by side as channels, which is already their order in memory.
    """
    rows, columns = _phases(op.row_index, op.row_weight), _phases(op.column_index, op.column_weight)
    source = x.range
    if x.dtype != U8 or not rounding.shift or not rows or not columns:
        return None
    kernels = np.array([[np.outer(row, column) for _, _, column in columns] for _, _, row in rows])
    is_average = kernels.min() >= 0 and kernels.max() <= 32 and (kernels.sum(axis=(2, 3)) == 1 << rounding.shift).all()
    if not is_average or rounding.low > source.low.min() or rounding.high < source.high.max():
        return None
    if len({(len(index), stride) for index, stride, _ in columns}) > 1:
        return None
    (height, width), channels = x.grid, source.channels
    column_index = np.stack([index for index, _, _ in columns], axis=1)
    parts = []
    for (row_index, row_stride, _), kernel in zip(rows, kernels, strict=True):
        cells = row_index[:, None] * width + column_index.ravel()
        windows = x.name
        if cells.shape != x.grid or not np.array_equal(cells.ravel(), np.arange(height * width)) or len(columns) > 1:
            windows = nodes("Gather", nodes("Reshape", windows, ints(0, height * width, channels)), cells, axis=1)
            windows = nodes("Reshape", windows, ints(0, len(row_index), len(column_index), len(columns) * channels))
        # Doubled weights and a bias of 1 leave no ties, so rounding to even is rounding halves up.
        weight = np.repeat(2 * kernel, channels, axis=0)[..., None]
        attributes: dict[str, Any] = {"group": len(weight), "strides": [row_stride, columns[0][1]]}
        mean = linear_convolution(nodes, windows, weight, 1, 0.5 ** (rounding.shift + 1), **attributes)
        parts.append(alone(nodes, mean))
    result = parts[0]
    if len(parts) > 1:
        whole_rows = ints(0, 0, len(op.column_index) * channels)
        result = nodes("Concat", *(nodes("Reshape", part, whole_rows) for part in parts), axis=2)
    if len(parts) > 1 or len(columns) > 1:
        result = nodes("Reshape", result, ints(0, len(op.row_index), len(op.column_index), channels))
    return Encoded.of(result, U8, known, x.offset)


def _phases(index: np.ndarray, weight: np.ndarray) -> list[tuple[np.ndarray, int, np.ndarray]] | None:
    """One axis as interleaved convolutions: for each, the positions that it reads, its stride and its kernel."""
    for count in range(1, MOST_PHASES + 1):
        if len(index) % count == 0 and (weight.reshape(-1, count, weight.shape[1]) == weight[:count]).all():
            return [(*_overlapped(index[phase::count]), weight[phase]) for phase in range(count)]
    return None


def _overlapped(windows: np.ndarray) -> tuple[np.ndarray, int]:
    taps = windows.shape[1]
    stride = next(s for s in itertools.count(1) if (windows[1:, : taps - s] == windows[:-1, s:]).all())
    return np.concatenate([windows[:-1, :stride].ravel(), windows[-1]]), stride
