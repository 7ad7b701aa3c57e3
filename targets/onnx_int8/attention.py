"""MatMul ops: products of two values."""

from dataclasses import replace

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.ranges import Range, exact_type
from hcompile.compiler.passes.patterns import Matcher
from hcompile.targets.onnx_builder import ints
from hcompile.targets.onnx_int8.encoding import Encoded, with_offset
from hcompile.targets.onnx_int8.nodes import U8, Nodes

MOST_SCORES = 2**19  # of one image, in one tensor
HEADS_FIRST = [0, 2, 1, 3]  # and back
BY_LOCATION = (ir.Sum, ir.Product, ir.Requantize, ir.Threshold, ir.Select, ir.Concat, ir.ReduceMax, ir.Dense)


def scores(matcher: Matcher) -> dict[ir.Value, int]:
    """The values that come, query by query, from a product with the keys; and the most channels on the way to each."""
    found: dict[ir.Value, int] = {}
    for value, (op, known) in enumerate(zip(matcher.ops, matcher.ranges, strict=True)):
        before = [found[x] for x in op.inputs if x in found and isinstance(op, BY_LOCATION)]
        if before or (isinstance(op, ir.MatMul) and op.over == "channels"):
            found[value] = max([known.channels, *before])
    return found


def some(nodes: Nodes, x: Encoded, locations: range, result: Range) -> Encoded:
    """These locations, as one row. A value on another grid than theirs stays whole."""
    if result.grid == x.range.grid:
        return x
    row = nodes("Reshape", x.name, ints(-1, 1, x.range.locations, result.channels))
    return replace(x, name=nodes("Slice", row, ints(locations.start), ints(locations.stop), ints(2)), range=result)


def matmul(nodes: Nodes, op: ir.MatMul, a: Encoded, b: Encoded, result: Range) -> Encoded:
    dtype = exact_type(max(result.reach, a.range.magnitude, b.range.magnitude))
    in_bytes = all(x.dtype == U8 and not np.ptp(x.offset) and -255 <= x.offset[0] <= 0 for x in (a, b))
    if not in_bytes:
        a, b = (with_offset(nodes, x, dtype) for x in (a, b))
    left, right = (nodes("Reshape", x.name, ints(0, x.range.locations, op.heads, -1)) for x in (a, b))
    if op.over == "channels" and b.range.channels == op.heads and not in_bytes:  # each sum has one term
        sums = nodes("Mul", left, nodes("Transpose", right, perm=[0, 3, 2, 1]))
    else:
        left = nodes("Transpose", left, perm=HEADS_FIRST)
        right = nodes("Transpose", right, perm=[0, 2, 3, 1] if op.over == "channels" else HEADS_FIRST)
        if in_bytes:
            sums = nodes.cast(nodes("MatMulInteger", left, right, *(np.uint8(-x.offset[0]) for x in (a, b))), dtype)
        else:
            sums = nodes("MatMul", left, right)
        sums = nodes("Transpose", sums, perm=HEADS_FIRST)
    return Encoded.of(nodes("Reshape", sums, ints(-1, *a.grid, result.channels)), dtype, result, step=a.step * b.step)
