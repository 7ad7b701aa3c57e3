"""Weighted sums and products in floats that hold every integer involved exactly.

Each rule computes `value * Fusion.gain + Fusion.bias`, so that a following Requantize needs no passes of its own.
"""

from typing import NamedTuple

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ranges import Range
from hcompile.targets.onnx_int8 import bytewise
from hcompile.targets.onnx_int8.nodes import F32, F64, U8, Carrier, Nodes, exact_type, ints

MOST_RUNS = 6


class Fusion(NamedTuple):
    shift: int = 0
    window: float = np.inf  # results of a larger magnitude are clipped next

    @property
    def gain(self) -> float:
        return 2.0**-self.shift

    @property
    def bias(self) -> float:
        return 0.5 if self.shift else 0

    def exact_type(self, reach: float, added: float | None = None) -> np.dtype:
        """`added` bounds all but one term, or all the negative ones. Then rounding past 2^24 stays past the window."""
        if added is not None:
            reach = min(reach, self.window + added)
        return exact_type(reach + self.bias / self.gain)


def dense(nodes: Nodes, op: ir.Dense, x: Carrier, source: Range, result: Range, fusion: Fusion) -> Carrier:
    bias = op.bias * fusion.gain + fusion.bias
    if x.dtype != U8 and source.span < 256 and len(op.weight) >= 16:
        x = Carrier(nodes.cast(nodes.affine(x.name, x.dtype, bias=-source.low), U8), U8, source.low)
    if x.offset is not None and (sums := bytewise.matrix_product(nodes, x, op.weight)):
        constant = op.weight @ (x.offset + 128)
        reach = (128 * np.abs(op.weight).sum(axis=1) + np.abs(constant + op.bias)).max()
        dtype = fusion.exact_type(reach)
        return Carrier(nodes.affine(nodes.cast(sums, dtype), dtype, fusion.gain, constant * fusion.gain + bias), dtype)

    one_signed = op.weight.min() >= 0 and source.low.min() >= 0
    dtype = fusion.exact_type(result.reach, np.abs(op.bias).max() if one_signed else None)
    weight = op.weight * fusion.gain
    worst = np.abs(op.weight) * source.magnitudes
    runs = _exact_runs(worst) if dtype == F64 and x.dtype != F64 else None
    if runs is None:
        sums = _matrix_product(nodes, nodes.real(x, dtype), weight.astype(dtype), source)
    else:
        # float32 over runs of channels, whose far smaller results are then added in float64.
        whole, sums = nodes.real(x, F32), ""
        for start, stop in runs:
            part = nodes("Slice", whole, ints(start), ints(stop), ints(3))
            part = nodes.cast(_matrix_product(nodes, part, weight[:, start:stop].astype(F32), source), F64)
            sums = nodes("Add", sums, part) if sums else part
    return Carrier(nodes.affine(sums, dtype, bias=bias), dtype)


def resample(nodes: Nodes, op: ir.Resample, x: Carrier, source: Range, result: Range, fusion: Fusion) -> Carrier:
    assert source.grid is not None
    (height, width), dtype = source.grid, fusion.exact_type(result.reach)
    rows = ir.tap_matrix(op.row_index, op.row_weight, height)
    columns = ir.tap_matrix(op.column_index, op.column_weight, width)
    y, gain = nodes.real(x, dtype), fusion.gain
    if not np.array_equal(rows, np.eye(height)):
        y = nodes("MatMul", (rows * gain).astype(dtype), nodes("Reshape", y, ints(0, height, width * source.channels)))
        y, gain = nodes("Reshape", y, ints(0, len(rows), width, source.channels)), 1
    if not np.array_equal(columns, np.eye(width)):
        y, gain = nodes("MatMul", (columns * gain).astype(dtype), y), 1
    return Carrier(nodes.affine(y, dtype, gain, fusion.bias), dtype)


def weighted_sum(
    nodes: Nodes, op: ir.Sum, terms: list[Carrier], sources: list[Range], result: Range, fusion: Fusion
) -> Carrier:
    reach = max(result.reach, *(source.magnitude for source in sources))
    alone = len(terms) == 1 and sources[0].magnitude <= ir.FLOAT32_LIMIT
    dtype = fusion.exact_type(reach, np.abs(op.bias).max() if alone else None)
    total = ""
    for gain, term in zip(op.gains * fusion.gain, terms, strict=True):
        subtract = bool(total) and (gain == -1).all()
        scaled = nodes.affine(nodes.real(term, dtype), dtype, -gain if subtract else gain)
        total = nodes("Sub" if subtract else "Add", total, scaled) if total else scaled
    total = nodes.affine(total, dtype, bias=op.bias * fusion.gain + fusion.bias)
    if max(source.channels for source in sources) < result.channels:
        total = nodes("Expand", total, ints(result.channels))
    return Carrier(total, dtype)


def product(nodes: Nodes, factors: list[Carrier], sources: list[Range], result: Range, fusion: Fusion) -> Carrier:
    narrow = max(source.magnitude for source in sources) <= ir.FLOAT32_LIMIT
    dtype = fusion.exact_type(result.reach, 0) if narrow else F64
    a, b = (nodes.real(factor, dtype) for factor in factors)
    if sources[0].channels < sources[1].channels:
        a, b = b, a
    return Carrier(nodes.affine(nodes("Mul", a, nodes.affine(b, dtype, fusion.gain)), dtype, bias=fusion.bias), dtype)


def _matrix_product(nodes: Nodes, x: str, weight: np.ndarray, source: Range) -> str:
    if len(weight) > 1 or weight.dtype != F32:
        return nodes("MatMul", x, weight.T)
    # With a single row on the left the runtime takes its matrix-vector path, at a third of the time.
    flat = nodes("Transpose", nodes("Reshape", x, ints(-1, weight.shape[1])), perm=[1, 0])
    return nodes("Reshape", nodes("MatMul", weight, flat), ints(-1, *(source.grid or (1, 1)), 1))


def _exact_runs(worst: np.ndarray) -> list[tuple[int, int]] | None:
    """A few runs of columns, each of whose sums stays within float32."""
    runs, start = [], 0
    while start < worst.shape[1]:
        length = int((np.cumsum(worst[:, start:], axis=1).max(axis=0) <= ir.FLOAT32_LIMIT).sum())
        if not length or len(runs) == MOST_RUNS:
            return None
        runs.append((start, start + length))
        start += length
    return runs
