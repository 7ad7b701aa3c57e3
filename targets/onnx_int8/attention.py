"""MatMul ops: products of two values."""

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.ranges import Range, exact_type
from hcompile.targets.onnx_builder import ints
from hcompile.targets.onnx_int8.encoding import Encoded, with_offset
from hcompile.targets.onnx_int8.nodes import U8, Nodes


def matmul(nodes: Nodes, op: ir.MatMul, a: Encoded, b: Encoded, result: Range) -> Encoded:
    dtype = exact_type(max(result.reach, a.range.magnitude, b.range.magnitude))
    in_bytes = all(x.dtype == U8 and not np.ptp(x.offset) and -255 <= x.offset[0] <= 0 for x in (a, b))
    if not in_bytes:
        a, b = (with_offset(nodes, x, dtype) for x in (a, b))
    left, right = (
        nodes("Reshape", x.name, ints(-1, x.range.locations, op.heads, x.range.channels // op.heads)) for x in (a, b)
    )
    left = nodes("Transpose", left, perm=[0, 2, 1, 3])
    right = nodes("Transpose", right, perm=[0, 2, 3, 1] if op.over == "channels" else [0, 2, 1, 3])
    if in_bytes:
        sums = nodes.cast(nodes("MatMulInteger", left, right, *(np.uint8(-x.offset[0]) for x in (a, b))), dtype)
    else:
        sums = nodes("MatMul", left, right)
    name = nodes("Reshape", nodes("Transpose", sums, perm=[0, 2, 1, 3]), ints(-1, *a.grid, result.channels))
    return Encoded.of(name, dtype, result, step=a.step * b.step)
