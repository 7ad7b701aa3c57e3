"""Rules for matrix products: with constant weights, between two values, and as attention."""

import math
from typing import Any

import numpy as np
import torch

from hcompile.compiler import ir
from hcompile.compiler.frontend.exported.calls import Unsupported, limit_elements
from hcompile.compiler.frontend.exported.decompositions import Do
from hcompile.compiler.frontend.exported.index_tensor import IndexTensor, Tracker, collapsed, varies
from hcompile.compiler.ir.floatgraph import Softmax


def require_constant(*parameters: Any) -> None:
    if any(isinstance(each, IndexTensor) for each in parameters):
        raise Unsupported("its weights depend on the input, which is unsupported")


def dense(graph: Tracker, x: ir.Value, weight: Any, bias: Any = None, groups: int = 1) -> ir.Value:
    """`weight` and `bias` hold the rows of each group in turn."""
    if weight.shape[1] * groups != graph.shapes[x].channels:
        raise Unsupported(f"its weights are for {weight.shape[1]} channels, not {graph.shapes[x].channels // groups}")
    weight = np.ascontiguousarray(weight, float)
    offsets = np.zeros(len(weight)) + (0 if bias is None else np.asarray(bias, float))
    if groups > 1:
        return graph.add(ir.Conv((x,), weight, offsets, ir.POINTWISE, groups))
    return graph.add(ir.Dense((x,), weight, offsets))


def linear(graph: Tracker, x: IndexTensor, weight: Any, bias: Any = None, axis: int = -1) -> IndexTensor:
    def product(value: ir.Value, runs: int) -> ir.Value:
        return dense(graph, value, np.tile(weight, (runs, 1)), None if bias is None else np.tile(bias, runs), runs)

    return graph.in_runs(x, [axis], product)


def linear_layer(graph: Tracker, do: Do, x: Any, weight: Any, bias: Any) -> IndexTensor:
    if isinstance(weight, IndexTensor) or isinstance(bias, IndexTensor) or weight.ndim != 2 or holds_places(x, -1):
        product = do("matmul.default", x, do("t.default", weight))
        return product if bias is None else do("add.Tensor", product, bias)
    return linear(graph, x, weight, bias)


def matmul(graph: Tracker, a: Any, b: Any) -> IndexTensor:
    if len(b.shape) == 1:
        return matmul(graph, a, _moved(b, lambda x: x[:, None])).map(lambda part: part[..., 0])
    if len(a.shape) == 1:
        return matmul(graph, _moved(a, lambda x: x[None]), b).map(lambda part: part[..., 0, :])
    if isinstance(b, torch.Tensor) and not holds_places(a, -1):
        return _with_weights(graph, a, b)
    if isinstance(b, torch.Tensor) or (isinstance(a, torch.Tensor) and not holds_places(b, -2)) or _is_flipped(a, b):
        return _transposed(matmul(graph, _transposed(b), _transposed(a)))
    return between_values(graph, a, b)


def _is_flipped(a: Any, b: IndexTensor) -> bool:
    """Whether it is attention's second product, transposed: values [D, keys] times weights [keys, queries]."""
    return isinstance(a, IndexTensor) and holds_places(a, -1) and holds_places(b, -1)


def _with_weights(graph: Tracker, x: IndexTensor, weights: torch.Tensor) -> IndexTensor:
    """Each head may have its own."""
    batch = torch.broadcast_shapes(x.shape[:-2], weights.shape[:-2])
    x, weights = x.map(lambda part: part.expand(*batch, -1, -1)), weights.expand(*batch, -1, -1)
    across = [axis for axis in range(len(batch)) if varies(weights, axis)]
    rows = weights[tuple(slice(None) if axis in across else 0 for axis in range(len(batch)))].mT.flatten(0, -2)
    if not across:
        return linear(graph, x, rows)
    return graph.in_runs(x, [-1], lambda value, runs: dense(graph, value, rows.numpy(), groups=runs), across)


def between_values(graph: Tracker, a: Any, b: IndexTensor) -> IndexTensor:
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (_by_heads(graph, _moved(each, lambda x: x.expand(*batch, -1, -1))) for each in (a, b))
    over: Any = "locations" if holds_places(b, -2) else "channels"
    inputs = _rows(graph, a), _rows(graph, b if over == "locations" else _transposed(b))
    if a.shape[3] != b.shape[2]:
        raise Unsupported(f"it multiplies {a.shape[3]} columns by {b.shape[2]} rows")
    return _as_heads(graph, graph.add(ir.MatMul(inputs, a.shape[1], over)), batch)


def softmax(graph: Tracker, x: IndexTensor, axis: int, *_: Any) -> IndexTensor:
    moved = x.map(lambda part: part.movedim(axis, -1))
    if not holds_places(moved, -1):
        return graph.in_runs(x, [axis], lambda value, runs: graph.add(Softmax((value,), runs)))
    matrices = _by_heads(graph, moved if len(x.shape) > 2 else moved.map(lambda part: part[:, None]))
    result = _as_heads(graph, graph.add(Softmax((_rows(graph, matrices),), matrices.shape[1])), matrices.shape[:2])
    return result.map(lambda part: part.reshape(moved.shape).movedim(-1, axis))


def attention(
    graph: Tracker, do: Do, q: Any, k: Any, v: Any, mask: Any, dropout: float, causal: bool, scale: Any, *_: Any
) -> IndexTensor:
    if dropout:
        raise Unsupported("it is random while training; export it after .eval()")
    if len(q.shape) > 3 and 1 < k.shape[-3] < q.shape[-3]:
        k, v = (_moved(each, lambda x: x.repeat_interleave(q.shape[-3] // x.shape[-3], -3)) for each in (k, v))
    # Learned queries are tokens, not the weights of a layer, so that the softmax runs over channels.
    scores = between_values(graph, q, _transposed(k)) if isinstance(k, IndexTensor) else do("matmul.default", q, k.mT)
    scores = do("mul.Tensor", scores, q.shape[-1] ** -0.5 if scale is None else scale)
    if causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if isinstance(mask, torch.Tensor):
        mask = collapsed(torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask)
    if isinstance(mask, IndexTensor) or (mask is not None and mask.any()):
        scores = do("add.Tensor", scores, mask)
    result: IndexTensor = do("matmul.default", do("softmax.int", scores, -1), v)
    return result


def einsum(do: Do, equation: str, operands: list[Any], _: object) -> Any:
    """Of one operand or two, as a matrix product."""
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    names, dots = given.split(","), ""
    for k, each in enumerate(operands):
        spelled = "0123456789"[10 - (len(each.shape) - len(names[k]) + 3) :] if "..." in names[k] else ""
        names[k], dots = names[k].replace("...", spelled), max(dots, spelled, key=len)
    once = "".join(sorted(axis for axis in given if axis.isalpha() and given.count(axis) == 1))
    wanted = wanted.replace("...", dots) if arrow else dots + once
    if len(operands) > 2 or any(len(set(each)) < len(each) for each in names):
        raise Unsupported("it has more than two operands, or takes a diagonal")
    for k, each in enumerate(operands):
        others = wanted + "".join(names[:k] + names[k + 1 :])
        if alone := [position for position, axis in enumerate(names[k]) if axis not in others]:
            operands[k], names[k] = do("sum.dim_IntList", each, alone), "".join(x for x in names[k] if x in others)
    if len(operands) == 1:
        return _moved(operands[0], lambda x: x.permute([*map(names[0].index, wanted)]))
    first, second = names
    shared, summed = ([x for x in first if x in second and (x in wanted) == kept] for kept in (True, False))
    left, right = [x for x in first if x not in second], [x for x in second if x not in first]

    def arranged(k: int, rows: list[str], columns: list[str]) -> Any:
        x = _moved(operands[k], lambda part: part.permute([*map(names[k].index, shared + rows + columns)]))
        batch, height = x.shape[: len(shared)], x.shape[len(shared) :][: len(rows)]
        return _moved(x, lambda part: part.reshape(*batch, height.numel(), -1))

    product = do("matmul.default", arranged(0, left, summed), arranged(1, summed, right))
    sizes = [operands[k].shape[names[k].index(x)] for k, axes in enumerate((left, right)) for x in axes]
    order = [*map((shared + left + right).index, wanted)]
    return _moved(product, lambda part: part.reshape((*part.shape[:-2], *sizes)).permute(order))


def holds_places(x: IndexTensor, axis: int) -> bool:
    """Whether the locations change along this axis, and no other."""
    return x.place_axes == [axis % len(x.shape)] and not varies(x.channel, axis)


def _by_heads(graph: Tracker, x: Any) -> Any:
    """[images, heads, rows, columns]"""
    if math.prod(x.shape[:-2]) % graph.images:
        raise Unsupported("it mixes images")
    return _moved(x, lambda part: part.reshape(graph.images, -1, *part.shape[-2:]))


def _rows(graph: Tracker, x: Any) -> ir.Value:
    """The value with a location for each row of x [images, heads, rows, columns], and a run of channels a head."""
    _, heads, rows, _ = x.shape
    if isinstance(x, torch.Tensor):
        if varies(x, 0):
            raise Unsupported("its constant differs between images")
        return graph.constant(x[:1].transpose(1, 2).flatten(2))
    if not holds_places(x, -1):
        return graph.from_tokens(x.map(lambda part: part.transpose(1, 2).flatten(2)))
    limit_elements(heads * rows * rows)
    # Locations become channels in a product with the identity.
    identity = graph.constant(np.tile(np.eye(rows), heads)[None])
    return graph.add(ir.MatMul((identity, _rows(graph, _transposed(x))), heads, "channels"))


def _as_heads(graph: Tracker, x: ir.Value, batch: torch.Size) -> IndexTensor:
    """The inverse of `_rows`, with `batch` for the images and heads."""
    by_head = graph.as_tokens(x).map(lambda part: part.unflatten(2, (batch.numel() // graph.images, -1)))
    return by_head.map(lambda part: part.transpose(1, 2).reshape(*batch, part.shape[1], -1))


def _transposed(x: Any) -> Any:
    return _moved(x, lambda part: part.mT)


def _moved(x: Any, move: Any) -> Any:
    return x.map(move) if isinstance(x, IndexTensor) else move(x)
