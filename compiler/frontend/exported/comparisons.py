"""Rules for comparisons, which are thresholds on a difference.

Rounding may decide a near tie either way. Ties that are certain must hold: those of an element with itself, and those
of a count, such as a rank, with a whole number.
"""

from functools import reduce
from typing import Any

import numpy as np
import torch

from hcompile.compiler import ir
from hcompile.compiler.frontend.exported import elementwise, matrices
from hcompile.compiler.frontend.exported.calls import Operator, Unsupported
from hcompile.compiler.frontend.exported.decompositions import Do
from hcompile.compiler.frontend.exported.index_tensor import IndexTensor, Tracker, collapsed
from hcompile.compiler.ir.expression import COMPARISONS
from hcompile.compiler.ir.floatgraph import Activation, Maximum

LOGIC = ("logical_not", "bitwise_not", *COMPARISONS)  # whose results are 0 or 1


def compare(graph: Tracker, do: Do, op: Operator, a: Any, b: Any) -> IndexTensor:
    if all(_holds_counts(graph, x) for x in (a, b)):
        return do(f"{op.name}.Scalar", do("round.default", do("sub.Tensor", a, b)), 0)
    if op.name in ("eq", "ne") or any(
        not isinstance(x, IndexTensor) and torch.as_tensor(x).numel() == 1 for x in (a, b)
    ):
        return elementwise.apply(graph, op, [a, b])
    if any(_is_extreme(graph, value) for x in (a, b) for value in _values(x)):
        raise Unsupported(
            "it compares with a maximum or a minimum, and rounding would break that tie; "
            "count how many are larger, and compare that rank"
        )
    # a >= b is 1 - (b > a)
    larger, smaller = (a, b) if op.name in ("gt", "le") else (b, a)
    result = do("gt.Scalar", do("sub.Tensor", _paired(graph, larger, smaller), _paired(graph, smaller, larger)), 0)
    if isinstance(a, IndexTensor) and isinstance(b, IndexTensor):
        differs = reduce(torch.logical_or, (collapsed(x) != collapsed(y) for x, y in zip(a, b, strict=True)))
        result = result if differs.all() else do("mul.Tensor", result, differs.double())
    return result if op.name in ("gt", "lt") else do("rsub.Scalar", result, 1)


def _paired(graph: Tracker, x: Any, other: Any) -> Any:
    """A row of locations that meets a column of them becomes channels, in a product with a column of ones."""
    if not (isinstance(x, IndexTensor) and isinstance(other, IndexTensor)):
        return x
    if not (matrices.holds_places(x, -1) and matrices.holds_places(other, -2) and x.shape[-2:-1] == (1,)):
        return x
    return matrices.between_values(graph, torch.ones(other.shape[-2], 1), x)


def _values(x: Any) -> list[ir.Value]:
    return collapsed(x.value).unique().tolist() if isinstance(x, IndexTensor) else []


def _is_extreme(graph: Tracker, value: ir.Value) -> bool:
    op = graph.ops[value]
    if isinstance(op, ir.Sum) and len(op.inputs) == 1 and (np.abs(op.gains) == 1).all() and not op.bias.any():
        return _is_extreme(graph, op.inputs[0])
    return isinstance(op, ir.ReduceMax | ir.MaxPool | Maximum)


def _holds_counts(graph: Tracker, x: Any) -> bool:
    return all(_is_count(graph, value, 1) for value in _values(x)) if isinstance(x, IndexTensor) else _is_whole(x)


def _is_count(graph: Tracker, value: ir.Value, gain: float) -> bool:
    """Whether `gain` times the value is a whole number on every input."""

    def of_inputs(weights: Any, bias: Any = 0) -> bool:
        terms = ((x, gain * weight) for x in op.inputs for weight in np.unique(weights))
        return _is_whole(gain * bias) and all(_is_count(graph, *term) for term in terms)

    match op := graph.ops[value]:
        case Activation():
            return op.function.op in LOGIC and _is_whole(gain)
        case ir.Constant():
            return _is_whole(gain * op.values)
        case ir.Dense() | ir.Conv():
            return of_inputs(op.weight, op.bias)
        case ir.Sum():
            return of_inputs(op.gains, op.bias)
        case ir.Resample():
            return of_inputs(np.outer(np.unique(op.row_weight), np.unique(op.column_weight)))
        case ir.Select() | ir.Concat() | ir.Gather() | ir.Product() | ir.MatMul():
            return of_inputs(1)
    return False


def _is_whole(x: Any) -> bool:
    numbers = np.asarray(x, float)
    return np.allclose(numbers, np.rint(numbers), rtol=0, atol=1e-9)
