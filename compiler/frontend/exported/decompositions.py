"""Composite ops, written in the ops that have rules."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from hcompile.compiler.frontend.exported.calls import Unsupported
from hcompile.compiler.frontend.exported.elementwise import HUGE
from hcompile.compiler.frontend.exported.index_tensor import IndexTensor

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


def by_constant_mask(do: Do, mask: torch.Tensor, a: Any, b: Any) -> Any:
    """where(mask, a, b). A mask's -inf is added to the other side, since softmax makes the same of that."""
    for chosen, fill, other in ((mask, a, b), (~mask, b, a)):
        if not chosen.any() and isinstance(other, IndexTensor):
            return do("expand.default", other, list(torch.broadcast_shapes(mask.shape, other.shape, np.shape(fill))))
        if isinstance(fill, float | torch.Tensor) and (torch.as_tensor(fill) < -HUGE).all():
            return do("add.Tensor", other, torch.where(chosen, -math.inf, 0.0))
    return do("add.Tensor", do("mul.Tensor", mask.double(), a), do("mul.Tensor", (~mask).double(), b))


def _add_matrix_product(do: Do, x: Any, a: Any, b: Any, beta: float, alpha: float) -> Any:
    if isinstance(x, torch.Tensor) and isinstance(b, torch.Tensor) and (x.ndim, b.ndim) == (1, 2):
        return do("linear.default", a, b.T * alpha, x * beta)
    return do("add.Tensor", do("mul.Tensor", do("matmul.default", a, b), alpha), x, beta)


def _log_softmax(do: Do, x: Any, axis: int, *_: Any) -> Any:
    """Not the log of a softmax, whose small values would round to 0."""
    shifted = do("sub.Tensor", x, do("amax.default", x, [axis], True))
    return do("sub.Tensor", shifted, do("log.default", do("sum.dim_IntList", do("exp.default", shifted), [axis], True)))


def _batch_norm_of_one_image(do: Do, x: Any, weight: Any, bias: Any, _: bool, momentum: float, eps: float) -> Any:
    """What an instance norm is decomposed into."""
    if x.shape[0] != 1:
        raise Unsupported("it uses the batch's own statistics; export it after .eval()")
    return do("instance_norm.default", x, weight, bias, None, None, True, momentum, eps, False)


def _least(do: Do, x: Any, axes: list[int], keep: bool) -> Any:
    return do("neg.default", do("amax.default", do("neg.default", x), axes, keep))


def _conv1d(do: Do, x: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int) -> Any:
    maps, kernels = (do("unsqueeze.default", each, 2) for each in (x, weight))
    kind, padding = ("padding", padding) if isinstance(padding, str) else ("default", [0, *padding])
    return do(
        "squeeze.dim", do(f"conv2d.{kind}", maps, kernels, bias, [1, *stride], padding, [1, *dilation], groups), 2
    )


def _convolution(do: Do, *given: Any) -> Any:
    *tensors, stride, padding, dilation, transposed, extra, groups = given
    if transposed:
        return do("conv_transpose2d.input", *tensors, stride, padding, extra, groups, dilation)
    return do(f"conv{min(len(tensors[0].shape) - 2, 2)}d.default", *tensors, stride, padding, dilation, groups)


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
    "addmm": _add_matrix_product,
    "baddbmm": _add_matrix_product,
    "log_softmax": _log_softmax,
    "_log_softmax": _log_softmax,
    "_native_batch_norm_legit": _batch_norm_of_one_image,
    "amin": _least,
    "conv1d": _conv1d,
    "convolution": _convolution,
}
