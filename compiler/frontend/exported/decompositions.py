"""Composite ops, written in the ops that have rules."""

import math
from collections.abc import Callable
from typing import Any

from hcompile.compiler.frontend.exported.calls import Unsupported

# Applies an ATen operator, named as `mul.Tensor`, to its first arguments.
Do = Callable[..., Any]


def _variance_and_mean(do: Do, x: Any, axes: list[int] | None, correction: float | None, keep: bool) -> list[Any]:
    """`correction` may be `unbiased`, which means the same as a number."""
    mean = do("mean.dim", x, axes, True)
    squares = do("mean.dim", do("square.default", do("sub.Tensor", x, mean)), axes, keep)
    count = math.prod(x.shape[axis] for axis in axes or ())
    variance = do("mul.Tensor", squares, count / (count - (1 if correction is None else correction)))
    return [variance, do("mean.dim", x, axes, keep)]


def _deviation_and_mean(do: Do, *given: Any) -> list[Any]:
    variance, mean = _variance_and_mean(do, *given)
    return [do("sqrt.default", variance), mean]


def _glu(do: Do, x: Any, axis: int) -> Any:
    values, gates = do("chunk.default", x, 2, axis)
    return do("mul.Tensor", values, do("sigmoid.default", gates))


def _vector_norm(do: Do, x: Any, order: Any, axes: list[int] | None, keep: bool, *_: Any) -> Any:
    if order is not None and len(axes or ()) != 1:
        raise Unsupported("it is the norm of a matrix")
    return do("linalg_vector_norm.default", x, 2 if order is None else order, axes, keep)


def _divide(do: Do, a: Any, b: Any, rounding: str | None = None) -> Any:
    return do("div.Tensor_mode", a, b, rounding)


def _multiply(do: Do, a: Any, b: Any) -> Any:
    return do("mul.Tensor", a, b)


def _add_product(do: Do, x: Any, a: Any, b: Any, gain: float) -> Any:
    return do("add.Tensor", x, do("mul.Tensor", a, b), gain)


def _blend(do: Do, a: Any, b: Any, share: Any) -> Any:
    return do("add.Tensor", a, do("mul.Tensor", do("sub.Tensor", b, a), share))


def _masked_fill(do: Do, x: Any, mask: Any, fill: Any) -> Any:
    return do("where.ScalarSelf", mask, float(fill), x)


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "var": lambda *given: _variance_and_mean(*given)[0],
    "std": lambda *given: _deviation_and_mean(*given)[0],
    "var_mean": _variance_and_mean,
    "std_mean": _deviation_and_mean,
    "glu": _glu,
    "linalg_norm": _vector_norm,
    "multiply": _multiply,
    "divide": _divide,
    "true_divide": _divide,
    "addcmul": _add_product,
    "lerp": _blend,
    "masked_fill": _masked_fill,
}
