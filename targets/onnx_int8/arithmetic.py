"""Weighted sums over channels, and products, in types that hold every integer involved exactly."""

from dataclasses import replace

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.ranges import Range, exact_type
from hcompile.targets.onnx_builder import ints
from hcompile.targets.onnx_int8 import bytewise
from hcompile.targets.onnx_int8.encoding import Encoded, Wanted, as_bytes, with_offset, with_step
from hcompile.targets.onnx_int8.nodes import F32, F64, I32, U8, Nodes
from hcompile.targets.onnx_int8.rounding import byte_planes

MOST_RUNS = 6
CHUNK = 160_000  # elements: two float tensors of this size stay in a core's own cache, yet threads still share the work
# Splitting a wide value into bytes pays for a matrix of this many rows, by the float type that it would need instead.
PLANE_ROWS = {F32: 64, F64: 16}
PLANE_CHANNELS = {F32: 192, F64: 48}


def dense(nodes: Nodes, op: ir.Dense, x: Encoded, result: Range, wanted: Wanted) -> Encoded:
    one_signed = op.weight.min() >= 0 and x.range.low.min() >= 0
    dtype = wanted.exact_type(result.reach, np.abs(op.bias).max() if one_signed else None)
    if op.weight.min() >= -128 and op.weight.max() <= 127 and (sums := _dense_in_bytes(nodes, op, x, result, dtype)):
        return sums
    runs = _exact_runs(np.abs(op.weight) * x.range.magnitudes) if dtype == F64 and x.dtype != F64 else None
    x = with_offset(nodes, x, F32 if runs else dtype)
    weight = (op.weight * (x.step / wanted.step)).astype(x.dtype)
    if not runs:
        return Encoded.of(_matrix_product(nodes, x.name, weight, x.grid), dtype, result, op.bias, wanted.step)
    total = ""
    for start, stop in runs:  # float32 over runs of channels, whose far smaller results are then added in float64
        part = nodes("Slice", x.name, ints(start), ints(stop), ints(3))
        part = nodes.cast(_matrix_product(nodes, part, weight[:, start:stop], x.grid), F64)
        total = nodes("Add", total, part) if total else part
    return Encoded.of(total, F64, result, op.bias, wanted.step)


def sum_of_squares(nodes: Nodes, op: ir.Dense, x: Encoded, result: Range, wanted: Wanted) -> Encoded | None:
    """`op` on the squares of bytes, a few locations at a time, so that the squares never leave the cache."""
    locations, channels = x.range.locations, x.range.channels
    exact = op.weight.min() >= 0 and wanted.exact_type(result.reach, np.abs(op.bias).max()) == F32
    if not exact or len(op.weight) > 1 or x.dtype != U8:
        return None
    size = _largest_divisor(locations, CHUNK // channels)
    if size * channels < CHUNK / 4:
        size = locations

    def body(inner: Nodes, chunk: str) -> str:
        y = with_offset(inner, replace(x, name=chunk, range=replace(x.range, grid=None)), F32).name
        squares = inner("Flatten", inner("Mul", y, y), axis=3)
        return inner("Gemm", (op.weight / wanted.step).astype(F32), squares, transB=1)

    if size == locations:
        total = body(nodes, x.name)
    else:
        total = nodes.for_each(nodes("Reshape", x.name, ints(-1, 1, 1, size, channels)), x.dtype, body, [1, size])
    return Encoded.of(nodes("Reshape", total, ints(-1, *x.grid, 1)), F32, result, op.bias, wanted.step)


def weighted_sum(nodes: Nodes, op: ir.Sum, terms: list[Encoded], result: Range, wanted: Wanted) -> Encoded:
    first = terms[0]
    if len(terms) == 1 and (op.gains == 1).all() and first.range.channels == result.channels:
        return replace(first, range=result, offset=first.offset + op.bias)
    reach = max(result.reach, *(x.range.magnitude for x in terms))
    alone = len(terms) == 1 and first.range.magnitude <= ir.FLOAT32_LIMIT
    sizes = np.stack([np.abs(gain) * x.range.magnitudes for gain, x in zip(op.gains, terms, strict=True)])
    others = int((sizes.sum(axis=0) - sizes.max(axis=0) + np.abs(op.bias)).max())
    dtype = wanted.exact_type(reach, others if max(x.range.magnitude for x in terms) <= ir.FLOAT32_LIMIT else None)
    if ir.is_difference(op) and {(x.dtype, x.step, *x.offset) for x in terms} == {(dtype, first.step, *first.offset)}:
        return Encoded.of(nodes("Sub", *(x.name for x in terms)), dtype, result, step=first.step)  # offsets cancel
    terms, bias = [with_offset(nodes, x, dtype) for x in terms], op.bias
    free = (x.step * g[0] for x, g in zip(terms, op.gains, strict=True) if not np.ptp(g) and np.frexp(g[0])[0] == 0.5)
    step, total = float(next(free, wanted.step)), ""
    for gain, x in zip(op.gains, terms, strict=True):
        sign, added = -1 if total and (gain < 0).all() else 1, 0
        if x.range.channels < result.channels and not np.ptp(gain) and not np.ptp(bias) and not alone:
            added, bias = sign * bias[0] / step, 0 * bias  # it costs least on one channel
        # One channel is spread by the runtime's outer loop, which a constant as long as a row would not shorten.
        columns = x.columns if x.range.channels > 1 else 1
        scaled = nodes.affine(x.name, dtype, sign * gain * (x.step / step), added, columns)
        total = nodes("Sub" if sign < 0 else "Add", total, scaled) if total else scaled
    if max(x.range.channels for x in terms) < result.channels:
        total = nodes("Expand", total, ints(result.channels))
    return Encoded.of(total, dtype, result, bias, step)


def peak(nodes: Nodes, x: Encoded, result: Range) -> Encoded:
    """The largest magnitude among the channels."""
    x = with_offset(nodes, x, exact_type(x.range.magnitude))
    least, most = (nodes(kind, x.name, axes=[3]) for kind in ("ReduceMin", "ReduceMax"))
    return Encoded.of(nodes("Max", most, nodes("Neg", least)), x.dtype, result, step=x.step)


def product(nodes: Nodes, factors: list[Encoded], result: Range, wanted: Wanted) -> Encoded:
    narrow = max(x.range.magnitude for x in factors) <= ir.FLOAT32_LIMIT
    dtype = wanted.exact_type(result.reach, 0) if narrow else F64
    small, large = (with_offset(nodes, x, dtype) for x in sorted(factors, key=lambda x: x.range.channels))
    if small.range.channels < large.range.channels:
        small = with_step(nodes, small, wanted.step / large.step)
    return Encoded.of(nodes("Mul", large.name, small.name), dtype, result, step=small.step * large.step)


def _dense_in_bytes(nodes: Nodes, op: ir.Dense, x: Encoded, result: Range, otherwise: np.dtype) -> Encoded | None:
    (rows, channels), gain = op.weight.shape, int(np.abs(op.weight).sum(axis=1).max())
    is_large = rows >= PLANE_ROWS[otherwise] and channels >= PLANE_CHANNELS[otherwise]
    if (x := (is_large and as_bytes(nodes, x)) or x).dtype == U8:
        sums, offset = bytewise.matrix_product(nodes, x.name, op.weight), op.weight @ (x.offset + 128)
        dtype = exact_type(128 * gain)
        return Encoded.of(nodes.cast(sums, dtype), dtype, result, op.bias + offset)
    if not is_large or x.range.bits > 16:
        return None
    if 256 * gain >= ir.SUM_LIMIT:  # the highest digit's share could leave int32
        return None
    bits = -(-x.range.bits // 2)
    high, low = (
        bytewise.matrix_product(nodes, plane, op.weight, zero, min(2**bits, 255))
        for plane, zero in byte_planes(nodes, x, bits)
    )
    total = nodes("Add", nodes.affine(high, I32, 2**bits), low)
    return Encoded.of(nodes.cast(total, otherwise), otherwise, result, op.bias)


def _matrix_product(nodes: Nodes, x: str, weight: np.ndarray, grid: ir.Grid) -> str:
    if len(weight) > 1 or weight.dtype != F32:
        return nodes("MatMul", x, weight.T)
    # With a single row on the left the runtime takes its matrix-vector path, at a third of the time.
    return nodes("Reshape", nodes("Gemm", weight, nodes("Flatten", x, axis=3), transB=1), ints(-1, *grid, 1))


def _largest_divisor(number: int, limit: int) -> int:
    return max((n for n in range(1, limit + 1) if number % n == 0), default=1)


def _exact_runs(worst: np.ndarray) -> list[tuple[int, int]] | None:
    """A few runs of columns, each of whose sums stays within float32."""
    runs: list[tuple[int, int]] = []
    start = 0
    while start < worst.shape[1]:
        length = int((np.cumsum(worst[:, start:], axis=1).max(axis=0) <= ir.FLOAT32_LIMIT).sum())
        if not length or len(runs) == MOST_RUNS:
            return None
        runs.append((start, start + length))
        start += length
    return runs
