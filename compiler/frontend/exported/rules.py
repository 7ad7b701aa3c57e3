"""What each of torch's ops becomes in the float graph. An op with no rule here is refused."""

import math
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from hcompile.compiler.frontend.exported import comparisons, elementwise, joining, matrices, reductions, spatial
from hcompile.compiler.frontend.exported.calls import NO_RULE, Call, Operator, Unsupported, limit_elements
from hcompile.compiler.frontend.exported.decompositions import DECOMPOSITIONS, Do, by_constant_mask
from hcompile.compiler.frontend.exported.index_tensor import IndexTensor, Tracker
from hcompile.compiler.ir.expression import COMPARISONS
from hcompile.compiler.ir.floatgraph import Quantize

JOINS = {"cat", "concat", "concatenate", "stack"}
COPIES = {"clone", "contiguous", "detach", "alias", "lift_fresh_copy"}
MOVES = {
    *("view", "reshape", "_unsafe_view", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("permute", "transpose", "t", "numpy_T", "mT", "movedim", "moveaxis", "swapaxes", "flip", "roll"),
    *("slice", "select", "narrow", "index", "index_select", "split", "split_with_sizes", "chunk", "unbind", "unfold"),
    *("tensor_split", "channel_shuffle", "gather", "broadcast_to"),
    *("expand", "expand_as", "repeat", "repeat_interleave", "tile"),
    *("pixel_shuffle", "pixel_unshuffle", "slice_scatter", "select_scatter", "copy", "sym_size", "sym_numel"),
    *JOINS,
    *COPIES,
}
INDEXINGS = {"index", "index_select", "gather", "repeat_interleave"}
RESAMPLINGS = {
    *("avg_pool2d", "adaptive_avg_pool2d", "_adaptive_avg_pool2d", "upsample_nearest2d", "_upsample_nearest_exact2d"),
    *("upsample_bilinear2d", "_upsample_bilinear2d_aa", "upsample_bicubic2d", "_upsample_bicubic2d_aa"),
}
CASTS = {"to", "_to_copy", "type_as"}
DROPOUTS = {"dropout", "feature_dropout", "alpha_dropout"}
# These read only the shape and the type of their first argument.
LIKES = {"zeros_like", "ones_like", "full_like", "empty_like", "new_zeros", "new_ones", "new_full", "new_empty"}
# These run only on parameters. None of them reads or writes anything but its arguments.
ON_CONSTANTS = {
    *("zeros", "ones", "full", "eye", "arange", "linspace", "scalar_tensor", "fill", "meshgrid", "broadcast_tensors"),
    *("argmax", "argsort", "cumsum", "outer", "kron", "diag", "_weight_norm", "mv", "dot", "vdot", "tril", "triu"),
    *("embedding", "all", "any", "prod", "floor_divide", "index_put", "upsample_linear1d", "__and__", "__or__"),
}

Rule = Callable[..., Any]


def _fake_quantize(graph: Tracker, x: IndexTensor, step: float, zero: int, low: int, high: int) -> IndexTensor:
    return elementwise.combine(
        graph, [x], lambda each: graph.add(Quantize((each.value,), step, low - zero, high - zero))
    )


def _flash_attention(graph: Tracker, do: Do, q: Any, k: Any, v: Any, *rest: Any) -> IndexTensor:
    dropout, causal, mask, scale = rest
    return matrices.attention(graph, do, q, k, v, mask, dropout, causal, scale)


# Each takes the graph and the op's arguments.
RULES: dict[str, Rule] = {
    **dict.fromkeys(("matmul", "mm", "bmm"), matrices.matmul),
    **dict.fromkeys(("softmax", "_softmax", "_safe_softmax"), matrices.softmax),
    "conv2d": spatial.conv2d,
    "conv_transpose2d": spatial.conv_transpose2d,
    **dict.fromkeys(("max_pool2d", "max_pool2d_with_indices"), spatial.max_pool2d),
    "adaptive_max_pool2d": spatial.adaptive_max_pool2d,
    "pad": spatial.pad,
    "constant_pad_nd": lambda graph, x, sizes, fill: spatial.pad(graph, x, sizes, fill=fill),
    "replication_pad2d": partial(spatial.pad, mode="replicate"),
    "reflection_pad2d": partial(spatial.pad, mode="reflect"),
    "batch_norm": reductions.batch_norm,
    "_native_batch_norm_legit_no_training": lambda *given: reductions.batch_norm(*given[:6], False, *given[6:]),
    "group_norm": reductions.group_norm,
    "native_group_norm": lambda graph, x, *given: reductions.group_norm(graph, x, given[5], *given[:2], given[6]),
    "instance_norm": reductions.instance_norm,
    "sum": reductions.total,
    "mean": partial(reductions.total, mean=True),
    "amax": reductions.largest,
    "fake_quantize_per_tensor_affine": _fake_quantize,
}
# Each takes the graph, a way to apply other ops, and the op's arguments.
COMPOSITE_RULES: dict[str, Rule] = {
    "linear": matrices.linear_layer,
    "einsum": lambda _, *given: matrices.einsum(*given),
    "scaled_dot_product_attention": matrices.attention,
    "_scaled_dot_product_flash_attention_for_cpu": _flash_attention,
    **dict.fromkeys(("layer_norm", "native_layer_norm"), reductions.layer_norm),
    "rms_norm": reductions.rms_norm,
    **dict.fromkeys(("linalg_vector_norm", "norm"), reductions.vector_norm),
}
KNOWN = {*RULES, *COMPOSITE_RULES, *MOVES, *RESAMPLINGS, *CASTS, *DROPOUTS, *LIKES, *DECOMPOSITIONS}


class Rules:
    def __init__(self, graph: Tracker, written: set[str]) -> None:
        """`written` names the tensors that are written to through views."""
        self.graph, self.written = graph, written

    def __call__(self, call: Call, op: Operator, arguments: list[Any]) -> Any:
        self.graph.label, self.graph.in_full = call.label, not self.written.isdisjoint(call.results)
        result = self.result(op, arguments)
        if not op.in_place:
            return result
        target = arguments[0]
        return self.graph.write(target, result) if isinstance(target, IndexTensor) else target.copy_(result)

    def do(self, target: str, *first: Any) -> Any:
        op = Operator.find(f"aten.{target}")
        return self.result(op, [*first, *op.ordered({})[len(first) :]])

    def result(self, op: Operator, arguments: list[Any]) -> Any:
        graph, leaves = self.graph, tree_leaves(arguments)
        known = op.name in KNOWN or elementwise.is_elementwise(op)
        sizes = [each for each in arguments if isinstance(each, list) and all(type(x) is int for x in each)]
        limit_elements(*(abs(math.prod(each)) for each in sizes))
        if op.name in DROPOUTS and arguments[2]:
            raise Unsupported("it is random while training; export it after .eval()")
        if op.name in LIKES:
            return self.like(op, *arguments)
        if not any(isinstance(each, IndexTensor) for each in leaves) and (known or op.name in ON_CONSTANTS):
            return op(*arguments)
        if not known:
            raise Unsupported(NO_RULE)
        if op.in_place and not isinstance(arguments[0], IndexTensor):
            raise Unsupported("it writes into a constant; use torch.cat")
        if op.name in MOVES:
            return self.move(op, arguments)
        if op.name in CASTS | DROPOUTS:
            return _cast(*arguments)
        if op.name in RESAMPLINGS:
            return spatial.resample(graph, op, *arguments)
        if op.name in DECOMPOSITIONS:
            return DECOMPOSITIONS[op.name](self.do, *arguments)
        if op.name in RULES:
            return RULES[op.name](graph, *arguments)
        if op.name in COMPOSITE_RULES:
            return COMPOSITE_RULES[op.name](graph, self.do, *arguments)
        if op.name == "eq" and isinstance(arguments[1], float) and math.isinf(arguments[1]):
            return torch.tensor(False).expand(arguments[0].shape)  # a decomposed softmax asks, and values are finite
        if op.name in COMPARISONS:
            return comparisons.compare(graph, self.do, op, *arguments)
        if op.name == "where" and isinstance(arguments[0], torch.Tensor):
            return by_constant_mask(self.do, *arguments)
        if op.name in ("max", "min") and op.overload._overloadname != "other":
            x, *rest = arguments
            return self.do(f"a{op.name}.default", x, rest[:1], *rest[1:])
        return elementwise.apply(graph, op, arguments)

    def like(self, op: Operator, x: Any, *rest: Any) -> Any:
        """A constant. One that is then written to takes its locations from x."""
        made = op(torch.zeros((), dtype=torch.float64).expand(x.shape) if isinstance(x, IndexTensor) else x, *rest)
        made = made.zero_() if "empty" in op.name else made
        is_written = self.graph.in_full and isinstance(x, IndexTensor) and made.shape == x.shape
        return joining.beside(self.graph, x, made) if is_written else made

    def move(self, op: Operator, arguments: list[Any]) -> Any:
        graph, first = self.graph, tree_leaves(arguments)[0]
        if op.name in INDEXINGS and any(isinstance(each, IndexTensor) for each in tree_leaves(arguments[1:])):
            raise Unsupported("its indices depend on the input, which is unsupported")
        if op.name in COPIES and not graph.in_full:
            return IndexTensor(*first) if op.name == "clone" else first
        if op.name in JOINS and any(isinstance(each, torch.Tensor) for each in arguments[0]):
            parts, axis = arguments
            parts = [self.do("unsqueeze.default", each, axis) for each in parts] if op.name == "stack" else parts
            return joining.join(graph, parts, axis).map(graph.stored)
        if op.name == "copy" and isinstance(arguments[1], torch.Tensor):
            return joining.beside(graph, first, arguments[1].expand(first.shape))
        if op.name.endswith("_as") and not isinstance(first, IndexTensor):
            return op(*tree_map_only(IndexTensor, attrgetter("value"), arguments))
        if op.name.endswith(("_scatter", "copy")) and any(isinstance(each, torch.Tensor) for each in arguments):
            raise Unsupported("it writes between the input and a constant; use torch.cat")
        # The indices may lie otherwise in memory than the real tensor did, so a view may have to copy.
        mover = Operator.find("aten.reshape.default") if op.name in ("view", "_unsafe_view") else op

        def stored(result: torch.Tensor) -> torch.Tensor:
            limit_elements(result.numel())
            return graph.stored(result)

        parts = [
            tree_map_only(torch.Tensor, stored, mover(*tree_map_only(IndexTensor, attrgetter(part.name), arguments)))
            for part in fields(IndexTensor)
        ]
        return tree_map(lambda *each: IndexTensor(*each) if torch.is_tensor(each[0]) else each[0], *parts)


def _cast(x: Any, *rest: Any) -> Any:
    if not isinstance(x, IndexTensor):
        return x.double()
    kinds = [each.dtype if isinstance(each, torch.Tensor) else each for each in rest]
    if any(isinstance(each, torch.dtype) and not each.is_floating_point for each in kinds):
        raise Unsupported("it turns floats into integers, which is unsupported")
    return x
