"""Rules for arithmetic between tensors and constants, and for functions of one tensor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch

from hcompile.compiler import ir
from hcompile.compiler.frontend.exported.calls import Operator, Unsupported
from hcompile.compiler.frontend.exported.index_tensor import Group, IndexTensor, Tracker, collapsed, varies
from hcompile.compiler.ir.expression import RELU, Expression, X
from hcompile.compiler.ir.floatgraph import Activation, Maximum, Normalize

# Elementwise, but composites that torch does not tag so.
UNTAGGED = {
    *("relu6", "hardtanh", "hardswish", "hardsigmoid", "hardshrink", "softshrink", "softplus", "log_sigmoid", "mish"),
    *("elu", "selu", "celu", "gelu", "silu", "leaky_relu", "threshold", "prelu", "square", "clip", "where", "rsub"),
}
RELU_ARGUMENTS: dict[str, list[Any]] = {  # with which other ops are a ReLU
    **{op: [(X, 0), (0, X)] for op in ("max", "maximum")},
    **{op: [(X, 0), (X, 0, None)] for op in ("clamp", "clip", "clamp_min", "leaky_relu")},
    "threshold": [(X, 0, 0)],
}
MASKED, HUGE = -1e4, 1e8  # what stands for a mask's -inf, and for any number below -HUGE
MOST_NESTING = 200  # ops in one composed function
PROBE = torch.linspace(-9, 9, 37, dtype=torch.float64)

# An operand within a group: a value, a constant for each channel, or anything else that the op takes.
Operand = Any


@dataclass(frozen=True)
class Tracked:
    value: ir.Value


class Curve(NamedTuple):
    """An elementwise function of `base`."""

    base: ir.Value
    function: Expression = X


def is_elementwise(op: Operator) -> bool:
    return torch.Tag.pointwise in op.overload.tags or op.name in UNTAGGED or op.name in ("max", "min")


def combine(graph: Tracker, operands: Sequence[Any], function: Callable[..., ir.Value]) -> IndexTensor:
    """Broadcast the operands, and call `function` on each group with `Tracked` values and one constant a channel.

    A constant that differs by location is a value too.
    """
    shape = torch.broadcast_shapes(*(each.shape for each in operands if isinstance(each, IndexTensor | torch.Tensor)))
    tracked = [each.map(lambda part: part.expand(shape)) for each in operands if isinstance(each, IndexTensor)]
    # Along which axes each operand's values, places and channels change.
    changes: Any = (
        np.array([[collapsed(part).shape for part in each] for each in tracked]).reshape(len(tracked), 3, -1) > 1
    )
    *_, by_channel = by_part = changes.any(axis=0)
    by_place = {axis for each in tracked for axis in (*each.place_axes, *each.image_axes)}
    axes = [axis for axis, size in enumerate(shape) if size > 1 and (by_channel[axis] or not by_part[:, axis].any())]
    axes = [axis for axis in axes if axis not in by_place] or axes
    first = tuple(slice(0, 1) if axis in axes else slice(None) for axis in range(len(shape)))
    wide = changes[..., axes].any(axis=(1, 2))
    tracked = [x if keep or not wide.any() else x.map(itemgetter(first)) for x, keep in zip(tracked, wide, strict=True)]
    width = int(np.prod([shape[axis] for axis in axes]))

    def on_group(group: Group) -> ir.Value:
        values, given = iter(group.values), []
        for each in operands:
            if isinstance(each, torch.Tensor) and each.numel() > 1:
                rows = each.expand(shape).movedim(axes, list(range(-len(axes), 0))).reshape(-1, width)
                rows = rows[group.vectors] if varies(rows, 0) else rows[:1]
                if (rows != rows[0]).any():
                    given.append(Tracked(_by_location(graph, group, collapsed(rows).numpy())))
                    continue
                each = rows[0, 0] if (rows[0] == rows[0, 0]).all() else rows[0]
            given.append(Tracked(next(values)) if isinstance(each, IndexTensor) else _scalar(each))
        return function(*given)

    return graph.along(tracked, axes, on_group)


def _by_location(graph: Tracker, group: Group, rows: np.ndarray) -> ir.Value:
    grid, locations = graph.shapes[group.values[0]].grid, graph.locations(group)
    values = np.zeros((grid[0] * grid[1], rows.shape[1]))
    values[locations] = rows
    if not np.array_equal(values[locations], rows, equal_nan=True):
        raise Unsupported("its constant differs between images, or between copies of one location")
    return graph.constant(values.reshape(*grid, -1))


def finite_mask(x: Any) -> Any:
    return torch.where(x < -HUGE, MASKED, x.double()) if isinstance(x, torch.Tensor) and (x < -HUGE).any() else x


def apply(graph: Tracker, op: Operator, arguments: Sequence[Any]) -> IndexTensor:
    if op.name == "add":
        arguments = [finite_mask(each) for each in arguments]
    if op.name == "prelu":
        slopes = arguments[1].reshape(-1, *[1] * (len(arguments[0].shape) - 2))
        return combine(graph, [arguments[0], slopes], lambda x, slope: _leaky(graph, x.value, slope))
    return combine(graph, arguments, lambda *given: _apply(graph, op, given))


def _apply(graph: Tracker, op: Operator, given: Sequence[Operand]) -> ir.Value:
    values = [each.value for each in given if isinstance(each, Tracked)]
    a, b, *rest = (*given, None)
    is_division = op.name == "div" and not any(rest)
    scaling = len(values) == 1 and (op.name == "mul" or (is_division and isinstance(a, Tracked)))
    curves = {value: curve_of(graph, value) for value in values}
    one_curve = len({curve.base for curve in curves.values()}) == 1 and all(
        each.ndim == 0 for each in given if isinstance(each, torch.Tensor)
    )
    if op.name == "neg":
        return graph.sum([(-1, values[0])])
    if op.name in ("add", "sub", "rsub") and not (len(values) == 2 and one_curve and values[0] != values[1]):
        alpha = given[2] if op.name == "add" else -given[2]
        terms = [(alpha, a), (1, b)] if op.name == "rsub" else [(1, a), (alpha, b)]
        bias = sum(gain * np.asarray(x, float) for gain, x in terms if not isinstance(x, Tracked))
        return graph.sum([(gain, x.value) for gain, x in terms if isinstance(x, Tracked)], bias)
    if scaling:
        factor = np.asarray(b if isinstance(a, Tracked) else a, float)
        return graph.sum([(1 / factor if is_division else factor, values[0])])
    if one_curve:
        inner = {Tracked(value): curve.function for value, curve in curves.items()}
        arguments = tuple(x.item() if isinstance(x, torch.Tensor) else inner.get(x, x) for x in given)
        return _activation(graph, curves[values[0]].base, Expression(op.name, arguments, op.overload._overloadname))
    if op.name in ("maximum", "max", "minimum", "min"):
        return _extreme(graph, a, b, 1 if op.name.startswith("max") else -1)
    if is_division:
        divisor = curves[values[-1]]
        inverse = _activation(graph, divisor.base, Expression("reciprocal", (divisor.function,)))
        return _product(graph, a.value, inverse) if isinstance(a, Tracked) else graph.sum([(a, inverse)])
    if op.name == "mul":
        return _product(graph, *values)
    raise Unsupported("it is unsupported between two tensors, or with constants that differ by channel or location")


def square(graph: Tracker, x: ir.Value) -> ir.Value:
    base, function = curve_of(graph, x)
    return _activation(graph, base, Expression("square", (function,)))


def curve_of(graph: Tracker, value: ir.Value) -> Curve:
    """The value as a function of the earliest one that it depends on element by element."""
    op = graph.ops[value]
    if isinstance(op, Activation) and op.function.size < MOST_NESTING:
        return Curve(op.inputs[0], op.function)
    if isinstance(op, ir.Sum) and len(op.inputs) == 1 and not np.ptp(op.gains) and not np.ptp(op.bias):
        base, inner = curve_of(graph, op.inputs[0])
        scaled = Expression("mul", (inner, float(op.gains[0, 0])), "Tensor")
        return Curve(base, Expression("add", (scaled, float(op.bias[0])), "Tensor"))
    return Curve(value)


def _activation(graph: Tracker, base: ir.Value, function: Expression) -> ir.Value:
    function(PROBE)  # one that torch cannot apply to floats is refused here, where its place is known
    is_relu = function.arguments in RELU_ARGUMENTS.get(function.op, ())
    return graph.add(Activation((base,), RELU if is_relu else function))


def _extreme(graph: Tracker, a: Operand, b: Operand, sign: int) -> ir.Value:
    """min(a, b) = -max(-a, -b), and for a constant c, max(x, c) = x + relu(c - x)."""
    if isinstance(a, Tracked) and isinstance(b, Tracked):
        return graph.sum([(sign, graph.add(Maximum(tuple(graph.sum([(sign, x.value)]) for x in (a, b)))))])
    x, bound = (a.value, b.numpy()) if isinstance(a, Tracked) else (b.value, a.numpy())
    shortfall = graph.add(Activation((graph.sum([(-sign, x)], sign * bound),), RELU))
    return graph.sum([(1, x), (sign, shortfall)])


def _leaky(graph: Tracker, x: ir.Value, slope: Any) -> ir.Value:
    slopes = np.asarray(slope, float)
    return graph.sum([(slopes, x), (1 - slopes, graph.add(Activation((x,), RELU)))])


def _product(graph: Tracker, a: ir.Value, b: ir.Value) -> ir.Value:
    return _as_norm(graph, a, b) or _as_norm(graph, b, a) or graph.add(ir.Product((a, b)))


def _as_norm(graph: Tracker, x: ir.Value, factor: ir.Value) -> ir.Value | None:
    """A gain or a matrix with no bias may come before the division: (g x) f = g (x f)."""
    if norm := _as_plain_norm(graph, x, factor):
        return norm
    op = graph.ops[x]
    is_linear = isinstance(op, ir.Sum | ir.Dense) and len(op.inputs) == 1 and not op.bias.any()
    inner = _as_norm(graph, op.inputs[0], factor) if is_linear else None
    return inner and graph.add(replace(op, inputs=(inner,)))


def _as_plain_norm(graph: Tracker, x: ir.Value, factor: ir.Value) -> ir.Value | None:
    """x * f(sum of x^2) is a norm where f(s) = gain / sqrt(s / C + eps), however the head spells that."""
    inverse, channels = curve_of(graph, factor), graph.shapes[x].channels
    total = graph.ops[inverse.base]
    if not _is_channel_sum(total, channels):
        return None
    assert isinstance(total, ir.Dense)
    own, squares = curve_of(graph, x), curve_of(graph, total.inputs[0])
    is_square = torch.allclose(squares.function(PROBE), own.function(PROBE) ** 2, equal_nan=True)
    if own.base != squares.base or not is_square:
        return None
    means = torch.cat([torch.zeros(1), torch.logspace(-5, 9, 29)]).double()
    factors = inverse.function(means * channels * total.weight[0, 0])
    gain = float(factors[-1] * means[-1].sqrt())
    eps = float((gain / factors[0]) ** 2)
    if not torch.allclose(factors[1:], gain / (means[1:] + eps).sqrt(), rtol=1e-3, atol=0):
        return None
    centred = graph.ops[x]
    if ir.is_difference(centred):
        source, mean = centred.inputs[0], graph.ops[centred.inputs[1]]
        is_mean = isinstance(mean, ir.Dense) and mean.inputs == (source,) and np.allclose(mean.weight, 1 / channels)
        if is_mean and _is_channel_sum(mean, channels):
            return graph.sum([(gain, graph.add(Normalize((source,), eps)))])
    return graph.sum([(gain, graph.add(Normalize((x,), max(eps, 1e-30), centred=False)))])


def _is_channel_sum(op: ir.Op, channels: int) -> bool:
    return isinstance(op, ir.Dense) and op.weight.shape == (1, channels) and not np.ptp(op.weight) and not op.bias.any()


def _scalar(operand: Any) -> Any:
    return operand.reshape(()) if isinstance(operand, torch.Tensor) and operand.numel() == 1 else operand
