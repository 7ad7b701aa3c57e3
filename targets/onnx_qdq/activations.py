"""An activation's expression, in the ONNX ops that it is made of, or else as a table."""

from typing import Any

import numpy as np
import torch

from hcompile.compiler.ir.expression import Expression
from hcompile.targets.onnx_builder import OnnxBuilder

# ATen ops whose arguments are those of the ONNX op.
ALIKE = {name.lower(): name for name in "Abs Cos Div Erf Exp Log Mul Neg Pow Relu Sigmoid Sign Sin Sqrt Tanh".split()}  # noqa: SIM905
ALIKE |= {"maximum": "Max", "clamp_min": "Max", "minimum": "Min", "clamp_max": "Min"}
CLIPS = ("clamp", "clip", "hardtanh")
HALF_TABLE, STEPS = 2**14, 1400  # entries lie 1 / STEPS apart in asinh(x), so they reach x = 60,000


def activation(nodes: OnnxBuilder, function: Expression, source: str) -> str:
    def node(kind: str, *operands: Any, **attributes: Any) -> str:
        return nodes(kind, *(x if isinstance(x, str) else np.float32(x) for x in operands), **attributes)

    def emit(each: Any) -> Any:
        if not isinstance(each, Expression):
            return each
        match each.op, *map(emit, each.arguments):
            case ("x",):
                return source
            case name, x, *rest if name in ALIKE and len(rest) <= 1 and None not in rest:
                return node(ALIKE[name], x, *rest)
            case "add" | "sub" as name, a, b, *alpha:
                return node(name.title(), a, b if alpha in ([], [1]) else node("Mul", b, *alpha))
            case name, x, low, high if name in CLIPS:
                x = x if low is None else node("Max", x, low)
                return x if high is None else node("Min", x, high)
            case "relu6", x:
                return node("Clip", x, 0, 6)
            case "leaky_relu", x, slope:
                return node("LeakyRelu", x, alpha=float(slope))
            case "elu", x, alpha, 1, 1:
                return node("Elu", x, alpha=float(alpha))
            case "hardsigmoid", x:
                return node("HardSigmoid", x, alpha=1 / 6)
            case "hardswish", x:
                return node("Mul", x, node("HardSigmoid", x, alpha=1 / 6))
            case "silu", x:
                return node("Mul", x, node("Sigmoid", x))
            case "softplus", x, 1, 20:
                return node("Softplus", x)
            case "mish", x:
                return node("Mul", x, node("Tanh", node("Softplus", x)))
            case "gelu", x, "none":
                return node("Mul", node("Mul", x, node("Add", node("Erf", node("Div", x, 2**0.5)), 1)), 0.5)
            case "gelu", x, "tanh":
                inner = node("Mul", node("Add", x, node("Mul", node("Pow", x, 3), 0.044715)), (2 / np.pi) ** 0.5)
                return node("Mul", node("Mul", x, node("Add", node("Tanh", inner), 1)), 0.5)
            case "square", x:
                return node("Mul", x, x)
            case "reciprocal", x:
                return node("Div", 1, x)
            case "rsqrt", x:
                return node("Div", 1, node("Sqrt", x))
        raise NotImplementedError

    try:
        return emit(function)
    except NotImplementedError:
        return _looked_up(nodes, function, source)


def _looked_up(nodes: OnnxBuilder, function: Expression, x: str) -> str:
    """A negative index counts from the end, so that a runtime's rounding to bfloat16 is relative to x."""
    points = np.sinh(np.r_[0 : HALF_TABLE + 1, -HALF_TABLE:0] / STEPS)
    table = function(torch.from_numpy(points)).float().nan_to_num().numpy()
    index = nodes("Round", nodes("Mul", nodes("Asinh", x), np.float32(STEPS)))
    index = nodes("Clip", index, np.float32(-HALF_TABLE), np.float32(HALF_TABLE))
    return nodes("Gather", table, nodes.cast(index, np.dtype(np.int32)))
