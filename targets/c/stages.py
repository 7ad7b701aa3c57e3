"""A stage's function: one kernel for each value that it stores, or for each part of a Concat."""

from collections.abc import Iterator

from hcompile.compiler import ir
from hcompile.targets.c import attention, moves, reductions
from hcompile.targets.c.dense import MatrixProduct
from hcompile.targets.c.elementwise import Expression
from hcompile.targets.c.isa import PORTABLE
from hcompile.targets.c.layout import MATRIX_TILE, Layout, Part, Stage
from hcompile.targets.c.loops import Nest
from hcompile.targets.c.ops import Butterflies, Deliver, Patches
from hcompile.targets.c.source import Functions, Kernel, Lines, address
from hcompile.targets.c.windows import channels_a_turn, interleaves


def stage_function(layout: Layout, functions: Functions, stage: Stage) -> str:
    """Defines it, and gives its name."""
    if stage.members[0] in layout.inputs:
        return f"take{layout.inputs.index(stage.members[0])}"
    code = Lines()
    code("unsigned char *const memory = pass->memory;", "(void)memory;")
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
    spans = product.spans() if product else nest.spans(_channels_a_turn(layout, nest, computed))
    sums = kernel.scratch("i32", 4 * MATRIX_TILE * spans[0].step) if product else ""
    for span in spans:
        run = Expression(layout, nest, span)
        if product:
            run.product = product.call(span, "at", "(int)(end - at)", sums, span.step)
            run.sums = f"{sums} + (i - at) * {span.step}"
        result = run.compute(root, 0, y.bits) if root == value else run.read(root, 0, y.bits)
        run.store(result.bits, run.rebased(result, offset), y.bits, f"{kernel.writes(y)} + i * {y.stride} + {at}")
    nest.write()
    return kernel.call("product" if product else "depthwise" if nest.channels_outside else "loop")


def _channels_a_turn(layout: Layout, nest: Nest, computed: set[ir.Value]) -> int:
    """0 leaves it to the nest."""
    ops = [layout.ops[x] for x in sorted(computed)]
    if sizes := [op.size for op in ops if isinstance(op, Butterflies)]:
        return max(*sizes, 4 * nest.isa.lanes)
    fast = [op for op in ops if isinstance(op, ir.Conv) and interleaves(op, layout.buffers[op.inputs[0]], nest.isa)]
    return min((channels_a_turn(op, nest.isa) for op in fast), default=0)


KERNELS = {Patches: moves.patches, ir.ReduceMax: reductions.reduce_max, ir.MatMul: reductions.matmul}
KERNELS |= {attention.PackKeys: attention.pack, attention.Attend: attention.attend}
