"""Kernels that reduce a location's channels: sums of squares, maxima, and products of two values."""

import numpy as np

from hcompile.compiler import ir
from hcompile.targets.c.buffers import LINE, Buffer, fits
from hcompile.targets.c.elementwise import VectorExpression
from hcompile.targets.c.isa import PORTABLE
from hcompile.targets.c.layout import Layout
from hcompile.targets.c.loops import Nest
from hcompile.targets.c.source import Kernel


def squares(layout: Layout, kernel: Kernel, value: ir.Value) -> None:
    """Each row is the product of x and weight * x, in 16-bit pairs where both fit."""
    op, source, y = layout.ops[value], layout.squared(value), layout.buffers[value]
    assert isinstance(op, ir.Dense) and source is not None
    proven = layout.ranges[source]
    nest = Nest(kernel, proven.channels, layout.stage_of[value].grid[1])
    isa, largest = nest.isa, max(proven.magnitude, (np.abs(op.weight) * proven.magnitudes).max())
    sums = [nest.first.let(isa.vector, isa("splat32", 0)) for _ in op.bias]
    for span in nest.spans():
        run = VectorExpression(layout, nest, span)
        bits = 16 if run.is_narrow(source) and largest < 2**15 else 32
        x = run.exact(source, 0, bits)
        for row, total in zip(op.weight, sums, strict=True):
            weighted = x
            if (row != 1).any() or _is_ragged(run, bits):  # lanes beyond the last channel hold anything
                weighted = run.apply(f"mul{bits}", x, _masking(run, bits, row, 0))
            if bits == 16:
                terms = run.apply("dot16", run.splat(32, "0")[: len(x)], x, weighted)
            else:
                terms = run.apply("mul32", x, weighted)
            run.body(f"{total} = {isa('add32', total, _combined(run, 'add32', terms))};")
    for o, (total, bias) in enumerate(zip(sums, op.bias, strict=True)):
        result = PORTABLE("add32", isa("total", total), kernel.scalar(bias))
        nest.last(f"{kernel.writes(y)}[i * {y.stride} + {o}] = {result};")
    nest.write()


def reduce_max(layout: Layout, kernel: Kernel, value: ir.Value) -> None:
    op, y = layout.ops[value], layout.buffers[value]
    assert isinstance(op, ir.ReduceMax)
    (source,), proven = op.inputs, layout.ranges[op.inputs[0]]
    if op.groups > 1:
        return _group_maxima(kernel, layout.buffers[source], y, op.groups)
    nest = Nest(kernel, proven.channels, layout.stage_of[value].grid[1])
    runs, isa = [VectorExpression(layout, nest, span) for span in nest.spans()], nest.isa
    bits = 16 if runs[0].is_narrow(source) and fits(proven.low, proven.high, 16) else 32
    largest = nest.first.let(isa.vector, isa(f"splat{bits}", f"INT{bits}_MIN"))
    for run in runs:
        x = run.exact(source, 0, bits)
        if _is_ragged(run, bits):
            x = run.apply(f"min{bits}", x, _masking(run, bits, run.zero + 2 ** (bits - 1) - 1, -(2 ** (bits - 1))))
        run.body(f"{largest} = {isa(f'max{bits}', largest, _combined(run, f'max{bits}', x))};")
    if bits == 16:
        largest = isa("max32", isa("widen16_low", largest), isa("widen16_high", largest))
    nest.last(f"{kernel.writes(y)}[i] = {isa('largest', largest)};")
    nest.write()


def matmul(layout: Layout, kernel: Kernel, value: ir.Value) -> None:
    """In plain C, which compilers vectorise in part."""
    op, y = layout.ops[value], layout.buffers[value]
    assert isinstance(op, ir.MatMul)
    (a, b), proven = (layout.buffers[x] for x in op.inputs), layout.ranges[op.inputs[1]]
    length, width = proven.locations, proven.channels // op.heads
    over_channels = op.over == "channels"
    in_a, in_y = (f"h * {width} + d", f"h * {length} + j")[:: 1 if over_channels else -1]
    left, right = _element(kernel, a, "start", "i", in_a), _element(kernel, b, "0", "j", f"h * {width} + d")
    total = f"{kernel.writes(y)}[i * {y.stride} + {in_y}]"
    with kernel.block(f"for (size_t i = 0; i < (size_t)count; i++) for (size_t h = 0; h < {op.heads}; h++)"):
        if over_channels:
            with kernel.block(f"for (size_t j = 0; j < {length}; j++)"):
                kernel("int32_t sum = 0;", f"for (size_t d = 0; d < {width}; d++) sum += {left} * {right};")
                kernel(f"{total} = sum;")
        else:
            kernel(f"int32_t *restrict sums = {kernel.scratch('int32_t', 4 * width)};")
            kernel(f"memset(sums, 0, {4 * width});")
            with kernel.block(f"for (size_t j = 0; j < {length}; j++)"):
                kernel(f"const int32_t weight = {left};")
                kernel(f"for (size_t d = 0; d < {width}; d++) sums[d] += weight * {right};")
            kernel(f"for (size_t d = 0; d < {width}; d++) {total} = sums[d];")


def _group_maxima(kernel: Kernel, x: Buffer, y: Buffer, groups: int) -> None:
    width = len(x.offset) // groups
    with kernel.block(f"for (size_t i = 0; i < (size_t)count; i++) for (size_t g = 0; g < {groups}; g++)"):
        element = _element(kernel, x, "start", "i", f"g * {width} + k")
        kernel("int32_t largest = INT32_MIN;")
        kernel(f"for (size_t k = 0; k < {width}; k++) largest = max32(largest, {element});")
        kernel(f"{kernel.writes(y)}[i * {y.stride} + g] = largest;")


def _element(kernel: Kernel, x: Buffer, origin: str, location: str, channel: str) -> str:
    stored = f"{kernel.reads(x, origin)}[{location} * {x.stride} + {channel}]"
    return f"({stored} + {kernel.table(x.offset, 32)}[{channel}])" if x.offset.any() else f"(int32_t){stored}"


def _is_ragged(run: VectorExpression, bits: int) -> bool:
    return run.span[-1] + run.starts(bits)[-1] + run.starts(bits).step > run.channels


def _masking(run: VectorExpression, bits: int, values: np.ndarray, beyond: int) -> list[str]:
    """A constant with `beyond` in the lanes past the last channel."""
    table = run.kernel.table(np.pad(values, (0, LINE), constant_values=beyond), bits)
    places = (f"{table} + c + {start}" for start in run.starts(bits))
    return [run.each_turn.let(run.isa.vector, run.isa(f"load{bits}_{bits}", place)) for place in places]


def _combined(run: VectorExpression, operation: str, vectors: list[str]) -> str:
    while len(vectors) > 1:
        vectors = [*vectors[2:], *run.apply(operation, vectors[:1], vectors[1])]
    return vectors[0]
