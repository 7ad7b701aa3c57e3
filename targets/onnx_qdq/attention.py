"""Attention, one head at a time: its scores then stay in the cache, and nothing has to be transposed."""

from collections.abc import Sequence

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.floatgraph import Shape
from hcompile.targets.onnx_builder import OnnxBuilder
from hcompile.targets.onnx_qdq.tensors import Tensor, real


def matmul(nodes: OnnxBuilder, op: ir.MatMul, a: Tensor, b: Tensor, shape: Shape) -> Tensor:
    left, right = (_heads(nodes, x, op.heads) for x in (a, b))
    if op.over == "channels":
        right = [nodes("Transpose", each, perm=[0, 2, 1]) for each in right]
    return _joined(nodes, [nodes("MatMul", *pair) for pair in zip(left, right, strict=True)], shape)


def softmax(nodes: OnnxBuilder, x: Tensor) -> Tensor:
    return _joined(nodes, [nodes("Softmax", each, axis=2) for each in _heads(nodes, x, len(x.heads))], x.shape)


def _heads(nodes: OnnxBuilder, x: Tensor, count: int) -> Sequence[str]:
    gains = np.resize(x.gain, x.shape.channels).reshape(count, -1)
    if len(x.heads) != count or np.ptp(gains, axis=1).any() or np.any(x.bias):
        return nodes.add("Split", real(nodes, x), np.full(count, x.shape.channels // count), axis=2, outputs=count)
    # Runtimes take a plain number into the product before it.
    return [y if gain == 1 else nodes("Mul", y, np.float32(gain)) for y, gain in zip(x.heads, gains[:, 0], strict=True)]


def _joined(nodes: OnnxBuilder, heads: list[str], shape: Shape) -> Tensor:
    return Tensor(nodes("Concat", *heads, axis=2), shape, is_rows=True, heads=tuple(heads))
