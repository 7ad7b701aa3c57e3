"""A stage's function: one kernel for each value that it stores, or for each part of a Concat."""

import math
from collections.abc import Iterator
from functools import partial

from hcompile.compiler import ir
from hcompile.targets.c import attention, moves, reductions
from hcompile.targets.c.buffers import round_up
from hcompile.targets.c.dense import MatrixProduct
from hcompile.targets.c.elementwise import VectorExpression
from hcompile.targets.c.fusion import Part
from hcompile.targets.c.isa import PORTABLE
from hcompile.targets.c.layout import MATRIX_TILE, Layout
from hcompile.targets.c.loops import Nest
from hcompile.targets.c.ops import BLOCK, Butterflies, Deliver, GroupedDense, Patches
from hcompile.targets.c.partition import Stage
from hcompile.targets.c.source import Functions, Kernel, Lines, address

CHANNEL_BY_CHANNEL = (ir.Dense, ir.Sum, ir.Product, ir.Requantize, ir.Threshold, Deliver)  # a Dense gives its sums so


def stage_function(layout: Layout, functions: Functions, stage: Stage) -> str:
    """Defines it, and gives its name."""
    if stage.members[0] in layout.inputs:
        return f"take{layout.inputs.index(stage.members[0])}"
    code = Lines()
    code("unsigned char *const memory = pass->memory;")
    for value in (value for value in stage.members if value in layout.stored):
        code(*_calls(layout, functions, value))
    return functions.define("stage", "struct pass *pass, uint32_t start, int count", code)


def _calls(layout: Layout, functions: Functions, value: ir.Value) -> Iterator[str]:
    op, y, kernel = layout.ops[value], layout.buffers[value], Kernel(functions)
    if layout.squared(value) is not None:
        reductions.squares(layout, kernel, value)
        yield kernel.call("squares")
    elif isinstance(op, ir.Dense):
        MatrixProduct(layout, kernel, value).store(value)
        yield kernel.call("sums")
    elif type(op) in KERNELS:
        KERNELS[type(op)](layout, kernel, value)
        yield kernel.call(type(op).__name__.lower())
    else:
        for k in range(len(op.inputs) if isinstance(op, ir.Concat) else 1):
            yield _part(layout, Kernel(functions), (value, k))
    if isinstance(op, Deliver):
        yield f"deliver(pass, {op.output}, {op.part}, {address(y)}, {y.stride}, start + {op.first}, count);"


def _part(layout: Layout, kernel: Kernel, part: Part) -> str:
    (value, k), y = part, layout.buffers[part[0]]
    parts = layout.ops[value].inputs if isinstance(layout.ops[value], ir.Concat) else (value,)
    root, at = parts[k], sum(layout.ranges[x].channels for x in parts[:k])
    op, channels, computed = layout.ops[root], layout.ranges[root].channels, layout.computed(part)
    offset, is_shuffle = y.offset[at : at + channels], root in computed and layout.is_shuffle(root)
    if is_shuffle and isinstance(op, ir.Select) and kernel.isa.lanes > 1:
        x = layout.buffers[op.inputs[0]]
        if x.bits == y.bits and (x.offset[op.channels] == offset).all():
            moves.shuffle(kernel, x, op.channels, y, at)
            return kernel.call("shuffle")
    nest = Nest(kernel, channels, layout.stage_of[value].grid[1], PORTABLE if is_shuffle else None)
    product = next((MatrixProduct(layout, kernel, x) for x in computed if isinstance(layout.ops[x], ir.Dense)), None)
    turn = _channels_a_turn(layout, nest, computed)
    spans = product.spans() if product and not turn else nest.spans(turn)
    nest.abreast = _locations_a_turn(layout, nest, part)
    sums = kernel.scratch("i32", 4 * MATRIX_TILE * spans[0].step) if product else ""
    for span in spans:
        run = VectorExpression(layout, nest, span if nest.abreast == 1 else range(0, *[nest.abreast * span.step] * 2))
        if product:
            run.product, run.sums = partial(product.fuse, span.step, sums), f"{sums} + (i - at) * {span.step}"
        result = run.compute(root, 0, y.bits) if root == value else run.read(root, 0, y.bits)
        run.store(result.bits, run.rebased(result, offset), y.bits, f"{kernel.writes(y)} + i * {y.stride} + {at}")
    nest.write()
    return kernel.call("product" if product else "depthwise" if nest.channels_outside else "loop")


def _channels_a_turn(layout: Layout, nest: Nest, computed: set[ir.Value]) -> int:
    """0 leaves it to the nest."""
    sizes = [op.size for x in computed if isinstance(op := layout.ops[x], Butterflies)]
    return max(*sizes, 4 * nest.isa.lanes) if sizes else 0


def _locations_a_turn(layout: Layout, nest: Nest, part: Part) -> int:
    """Narrow values that lie alike, location after location, are taken as one wide one."""
    value, computed, stride = part[0], layout.computed(part), round_up(nest.channels, BLOCK)
    most = 4 * nest.isa.lanes // stride
    if most < 2 or value not in computed or not all(isinstance(layout.ops[x], CHANNEL_BY_CHANNEL) for x in computed):
        return 1
    read = {x for each in computed if not isinstance(layout.ops[each], ir.Dense) for x in layout.ops[each].inputs}
    is_alike = all(layout.buffers[x].stride == stride and layout.ranges[x].grid for x in {value, *read} & layout.stored)
    is_whole = all(layout.ranges[x].channels == nest.channels for x in read)
    grouped = any(isinstance(op := layout.ops[x], GroupedDense) and op.groups > 1 for x in computed)
    return math.gcd(most, *layout.stage_of[value].counts) if is_alike and is_whole and not grouped else 1


KERNELS = {Patches: moves.patches, ir.ReduceMax: reductions.reduce_max, ir.MatMul: reductions.matmul}
KERNELS |= {attention.PackKeys: attention.pack, attention.Attend: attention.attend}
