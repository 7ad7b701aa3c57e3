"""What each ONNX op does, in torch's ops. These see only nodes that read something other than constants."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from onnx import helper

from hcompile.compiler.frontend.exported.calls import Unsupported
from hcompile.compiler.frontend.onnx import spatial
from hcompile.compiler.frontend.onnx.nodes import Node

Rule = Callable[[Node], torch.Tensor | Sequence[torch.Tensor]]

# By the op's name: a function of all its inputs, which has no attributes.
PLAIN: dict[str, Callable[..., torch.Tensor]] = {
    **{name: getattr(torch, name.lower()) for name in ("Abs", "Neg", "Sign", "Reciprocal", "Sqrt", "Exp", "Log")},
    **{name: getattr(torch, name.lower()) for name in ("Erf", "Tanh", "Sin", "Cos", "Atan", "Floor", "Ceil", "Round")},
    **{name: getattr(torch, name.lower()) for name in ("Add", "Sub", "Mul", "Pow", "MatMul", "Where")},
    **{name: getattr(torch, name.lower()) for name in ("Relu", "Sigmoid")},
    **{name: getattr(F, name.lower()) for name in ("HardSwish", "Softplus", "Mish")},
    "Greater": torch.gt,
    "Less": torch.lt,
    "GreaterOrEqual": torch.ge,
    "LessOrEqual": torch.le,
    "Softsign": lambda x: x / (1 + x.abs()),
    "Identity": lambda x: x,
    "Dropout": lambda x, *_: x,
    "PRelu": lambda x, slope: x * slope + x.relu() * (1 - slope),
    "Sum": lambda *terms: reduce(operator.add, terms),
    "Mean": lambda *terms: reduce(operator.add, terms) / len(terms),
    "Max": lambda *terms: reduce(torch.maximum, terms),
    "Min": lambda *terms: reduce(torch.minimum, terms),
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), keepdim=True),
}
REDUCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    "ReduceMean": torch.mean,
    "ReduceSum": torch.sum,
    "ReduceMax": torch.amax,
    "ReduceMin": lambda x, *rest: -torch.amax(-x, *rest),
    "ReduceL2": lambda x, *rest: torch.linalg.vector_norm(x, 2, *rest),
    "ReduceSumSquare": lambda x, *rest: torch.sum(x.square(), *rest),
}


def _reduce(function: Callable[..., torch.Tensor], node: Node) -> torch.Tensor:
    axes = node.get("axes", position=1)
    if not axes and node.get("noop_with_empty_axes"):
        return function(
            node.x.unsqueeze(-1), [-1], False
        )  # a norm still takes the size, and a sum of squares the square
    return function(node.x, axes or list(range(node.x.ndim)), bool(node.get("keepdims", 1)))


def _cast(node: Node, is_float: bool) -> torch.Tensor:
    if not is_float:
        raise Unsupported("it turns features into integers")
    return node.x.float()


def _divide(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if not a.is_floating_point():
        raise Unsupported("it divides integers, which rounds down; cast the input to float first")
    return a / b


def _clip(node: Node) -> torch.Tensor:
    low, high = node.number("min", None, 1), node.number("max", None, 2)
    return node.x if low is high is None else node.x.clamp(low, high)


def _softmax(function: Callable[..., torch.Tensor], node: Node) -> torch.Tensor:
    """Before opset 13 it spans every axis from its own on."""
    if node.opset >= 13:
        return function(node.x, node.get("axis", -1))
    return function(node.x.flatten(node.get("axis", 1)), -1).reshape(node.x.shape)


def _gemm(node: Node) -> torch.Tensor:
    a, b = (x.T if node.get(name) else x for x, name in zip(node.tensors, ("transA", "transB"), strict=False))
    product = a @ b * node.get("alpha", 1)
    return product if node.tensor(2) is None else product + node.tensor(2) * node.get("beta", 1)


def _batch_norm(node: Node) -> torch.Tensor:
    x, weight, bias, mean, variance = node.tensors
    is_training = bool(node.get("training_mode"))
    return torch.batch_norm(x, weight, bias, mean, variance, is_training, 0, node.get("epsilon", 1e-5), False)


def _group_norm(node: Node, groups: int) -> torch.Tensor:
    """Before opset 21 a gain and a bias serve a whole group."""
    weight, bias = (each.repeat_interleave(node.x.shape[1] // len(each)) for each in node.tensors[1:])
    return torch.group_norm(node.x, groups, weight, bias, node.get("epsilon", 1e-5))


def _layer_norm(function: Callable[..., torch.Tensor], node: Node) -> torch.Tensor:
    y = function(node.x, node.x.shape[node.get("axis", -1) :], eps=node.get("epsilon", 1e-5)) * node.tensor(1)
    return y if node.tensor(2) is None else y + node.tensor(2)


def _reshape(node: Node) -> torch.Tensor:
    shape = node.get("shape", [], 1)
    return node.x.reshape([size or node.x.shape[axis] for axis, size in enumerate(shape)])


def _flatten(node: Node) -> torch.Tensor:
    return node.x.reshape(math.prod(node.x.shape[: node.get("axis", 1)]), -1)


def _squeeze(node: Node) -> torch.Tensor:
    axes = node.get("axes", [axis for axis, size in enumerate(node.x.shape) if size == 1], 1)
    return node.x.reshape(np.delete(node.x.shape, axes).tolist())


def _unsqueeze(node: Node) -> torch.Tensor:
    axes = np.ravel(node.get("axes", position=1))
    return reduce(torch.unsqueeze, sorted((axes % (node.x.ndim + len(axes))).tolist()), node.x)


def _slice(node: Node) -> torch.Tensor:
    x, starts, ends = node.x, node.get("starts", position=1), node.get("ends", position=2)
    axes, steps = node.get("axes", range(len(starts)), 3), node.get("steps", [1] * len(starts), 4)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        kept = range(x.shape[axis])[max(start, -x.shape[axis]) : end : step]  # backwards too, a start is clamped to 0
        x = x.index_select(axis, torch.tensor(kept, dtype=torch.long))
    return x


def _split(node: Node) -> Sequence[torch.Tensor]:
    axis, count = node.get("axis", 0), len(node.proto.output)
    if node.get("num_outputs", count) != count:  # ONNX Runtime would abort
        raise Unsupported(f"it has {count} outputs, but its num_outputs is {node.get('num_outputs')}")
    return node.x.split(node.get("split", -(-node.x.shape[axis] // count), 1), axis)


def _gather(node: Node) -> torch.Tensor:
    x, index = node.x, np.array(node.get("indices", position=1))
    axis = node.get("axis", 0) % x.ndim
    picked = x.index_select(axis, torch.from_numpy(np.arange(x.shape[axis])[index.ravel()]))
    return picked.reshape(*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])


def _scatter(node: Node) -> torch.Tensor:
    """What exporters write for an assignment to a slice. Each element comes from the data or from the updates."""
    x, index, updates = node.x, node.operands[1], node.tensor(2)
    if not isinstance(index, np.ndarray) or node.get("reduction", "none") != "none":
        raise Unsupported("only an assignment to fixed places is supported")
    sources = np.arange(x.numel()).reshape(x.shape)
    sources[tuple(np.moveaxis(index, -1, 0))] = x.numel() + np.arange(updates.numel()).reshape(updates.shape)
    return torch.cat([x.flatten(), updates.flatten()]).index_select(0, torch.from_numpy(sources.ravel())).view(x.shape)


def _depth_to_space(node: Node) -> torch.Tensor:
    x, size = node.x, node.get("blocksize")
    if node.get("mode", "DCR") == "DCR":
        x = x.unflatten(1, (size * size, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, size)


def _space_to_depth(node: Node) -> torch.Tensor:
    size = node.get("blocksize")
    return F.pixel_unshuffle(node.x, size).unflatten(1, (-1, size * size)).transpose(1, 2).flatten(1, 2)


def _plain(function: Callable[..., torch.Tensor], node: Node) -> Any:
    return function(*node.tensors)


RULES: dict[str, Rule] = {
    **{name: partial(_plain, function) for name, function in PLAIN.items()},
    **{name: partial(_reduce, function) for name, function in REDUCTIONS.items()},
    "Cast": lambda node: _cast(node, helper.tensor_dtype_to_np_dtype(node.get("to")).kind not in "iub"),
    "CastLike": lambda node: _cast(node, node.tensor(1).is_floating_point()),
    "Clip": _clip,
    "LeakyRelu": lambda node: F.leaky_relu(node.x, node.get("alpha", 0.01)),
    "Elu": lambda node: F.elu(node.x, node.get("alpha", 1.0)),
    "Celu": lambda node: F.celu(node.x, node.get("alpha", 1.0)),
    "Selu": lambda node: F.elu(node.x, node.get("alpha", 1.67326319)) * node.get("gamma", 1.05070102),
    "Gelu": lambda node: F.gelu(node.x, approximate=node.get("approximate", "none")),
    "Swish": lambda node: node.x * (node.x * node.get("alpha", 1.0)).sigmoid(),
    "HardSigmoid": lambda node: (node.x * node.get("alpha", 0.2) + node.get("beta", 0.5)).clamp(0, 1),
    "Softmax": partial(_softmax, torch.softmax),
    "LogSoftmax": partial(_softmax, torch.log_softmax),
    "Div": partial(_plain, _divide),
    "Gemm": _gemm,
    "Einsum": lambda node: torch.einsum(node.get("equation"), *node.tensors),
    "Conv": spatial.conv,
    "ConvTranspose": spatial.conv_transpose,
    "MaxPool": spatial.max_pool,
    "AveragePool": spatial.average_pool,
    "Pad": spatial.pad,
    "Resize": spatial.resize,
    "Upsample": spatial.resize,
    "BatchNormalization": _batch_norm,
    "InstanceNormalization": lambda node: _group_norm(node, node.x.shape[1]),
    "GroupNormalization": lambda node: _group_norm(node, node.get("num_groups")),
    "LayerNormalization": partial(_layer_norm, F.layer_norm),
    "RMSNormalization": partial(_layer_norm, F.rms_norm),
    "LpNormalization": lambda node: F.normalize(node.x, node.get("p", 2), node.get("axis", -1)),
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Transpose": lambda node: node.x.permute(node.get("perm", list(reversed(range(node.x.ndim))))),
    "Concat": lambda node: torch.cat([each for each in node.tensors if each.numel()], node.get("axis")),
    "Expand": lambda node: node.x.expand(torch.broadcast_shapes(node.x.shape, node.get("shape", [], 1))),
    "Tile": lambda node: node.x.repeat(node.get("repeats", position=1)),
    "Slice": _slice,
    "Split": _split,
    "Gather": _gather,
    "ScatterND": _scatter,
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
}
