"""What each of torch's ops becomes in the float graph. An op with no rule here is refused."""

import math
from collections.abc import Sequence
from dataclasses import fields
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from hcompile.compiler import ir
from hcompile.compiler.frontend.exported import elementwise, spatial
from hcompile.compiler.frontend.exported.calls import MAX_ELEMENTS, NO_RULE, Call, Listing, Operator, Unsupported
from hcompile.compiler.frontend.exported.decompositions import DECOMPOSITIONS
from hcompile.compiler.frontend.exported.index_tensor import Group, IndexTensor, Tracker, varies
from hcompile.compiler.ir.floatgraph import Normalize, Quantize

MOVES = {
    *("view", "reshape", "_unsafe_view", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("permute", "transpose", "t", "numpy_T", "mT", "movedim", "moveaxis", "swapaxes", "flip", "roll"),
    *("slice", "select", "narrow", "index", "index_select", "split", "split_with_sizes", "chunk", "unbind", "unfold"),
    *("tensor_split", "channel_shuffle"),
    *("cat", "concat", "concatenate", "stack", "expand", "expand_as", "repeat", "repeat_interleave", "tile"),
    *("pixel_shuffle", "pixel_unshuffle", "slice_scatter", "select_scatter", "copy"),
    *("clone", "contiguous", "detach", "alias", "lift_fresh_copy", "sym_size", "sym_numel"),
}
RESAMPLINGS = {
    *("avg_pool2d", "adaptive_avg_pool2d", "_adaptive_avg_pool2d", "upsample_nearest2d", "_upsample_nearest_exact2d"),
    *("upsample_bilinear2d", "_upsample_bilinear2d_aa", "upsample_bicubic2d"),
    *("pad", "constant_pad_nd", "replication_pad2d", "reflection_pad2d"),
}
CASTS = {"to", "_to_copy", "type_as"}
DROPOUTS = {"dropout", "feature_dropout", "alpha_dropout"}
# These run only on parameters. None of them reads or writes anything but its arguments.
ON_CONSTANTS = {
    *("zeros", "ones", "full", "eye", "arange", "linspace", "scalar_tensor", "zeros_like", "ones_like", "full_like"),
    *("softmax", "_softmax", "amax", "amin", "argmax", "argsort", "cumsum", "outer", "kron", "diag", "_weight_norm"),
    *("mv", "dot", "vdot", "tril", "triu", "embedding"),
}


class Rules:
    def __init__(self, graph: Tracker) -> None:
        self.graph = graph
        self.table: dict[str, Any] = {
            "linear": self.linear,
            "matmul": self.matmul,
            "mm": self.matmul,
            "bmm": self.matmul,
            "addmm": self.addmm,
            "einsum": self.einsum,
            "conv2d": self.conv2d,
            "convolution": self.convolution,
            "batch_norm": self.batch_norm,
            "_native_batch_norm_legit_no_training": lambda *given: self.batch_norm(*given[:5], False, *given[5:]),
            "layer_norm": self.layer_norm,
            "native_layer_norm": self.layer_norm,
            "rms_norm": self.rms_norm,
            "linalg_vector_norm": self.vector_norm,
            "norm": self.vector_norm,
            "sum": self.sum,
            "mean": lambda *given: self.sum(*given[:3], mean=True),
            "max_pool2d": self.max_pool,
            "max_pool2d_with_indices": self.max_pool,
            "fake_quantize_per_tensor_affine": self.fake_quantize,
        }

    def __call__(self, call: Call, op: Operator, arguments: list[Any]) -> Any:
        result = self.result(call, op, arguments)
        if not op.in_place:
            return result
        target = arguments[0]
        return self.graph.write(target, result) if isinstance(target, IndexTensor) else target.copy_(result)

    def result(self, call: Call, op: Operator, arguments: list[Any]) -> Any:
        graph, leaves = self.graph, tree_leaves(arguments)
        graph.label = call.label
        known = op.name in (*self.table, *MOVES, *RESAMPLINGS, *CASTS, *DROPOUTS, *DECOMPOSITIONS)
        known = known or elementwise.is_elementwise(op)
        sizes = [each for each in arguments if isinstance(each, list) and all(type(x) is int for x in each)]
        if any(abs(math.prod(each)) > MAX_ELEMENTS for each in sizes):
            raise Unsupported(f"a tensor may have {MAX_ELEMENTS:,} elements")
        if op.name in DROPOUTS and arguments[2]:
            raise Unsupported("it is random while training; export the head after .eval()")
        if not any(isinstance(each, IndexTensor) for each in leaves) and (known or op.name in ON_CONSTANTS):
            return op(*arguments)
        if not known:
            raise Unsupported(NO_RULE)
        if op.in_place and not isinstance(arguments[0], IndexTensor):
            raise Unsupported("it writes into a constant; use torch.cat")
        if op.name in MOVES:
            return self.move(op, arguments)
        if op.name in CASTS | DROPOUTS:
            if any(isinstance(each, torch.dtype) and not each.is_floating_point for each in leaves):
                raise Unsupported("it turns features into integers")
            return arguments[0]
        if op.name in RESAMPLINGS:
            x = graph.from_maps(arguments[0])
            return graph.as_maps(spatial.resample(graph, x, lambda probe: op(probe, *arguments[1:])))
        if op.name in DECOMPOSITIONS:
            return DECOMPOSITIONS[op.name](partial(self.do, call), *arguments)
        if op.name in self.table:
            return self.table[op.name](*arguments)
        return elementwise.apply(graph, op, arguments)

    def do(self, call: Call, target: str, *first: Any) -> Any:
        op = Operator.find(f"aten.{target}")
        return self(call, op, [*first, *op.ordered({})[len(first) :]])

    def move(self, op: Operator, arguments: list[Any]) -> Any:
        reads_others = op.name in ("index", "index_select", "repeat_interleave") or op.name.endswith("_as")
        moved = tree_leaves(arguments[:1] if reads_others else arguments)
        if not op.name.endswith("_as") and any(isinstance(each, torch.Tensor) for each in moved):
            raise Unsupported("it joins features with a constant")
        if op.name.startswith("index") and any(isinstance(each, IndexTensor) for each in tree_leaves(arguments[1:])):
            raise Unsupported("its indices depend on the features")
        if not isinstance(tree_leaves(arguments)[0], IndexTensor):
            return op(*tree_map_only(IndexTensor, attrgetter("value"), arguments))
        # The indices may lie otherwise in memory than the real tensor did, so a view may have to copy.
        mover = Operator.find("aten.reshape.default") if op.name in ("view", "_unsafe_view") else op

        def stored(result: torch.Tensor) -> torch.Tensor:
            if result.numel() > MAX_ELEMENTS:
                raise Unsupported(f"a tensor may have {MAX_ELEMENTS:,} elements")
            return self.graph.stored(result)

        parts = [
            tree_map_only(torch.Tensor, stored, mover(*tree_map_only(IndexTensor, attrgetter(part.name), arguments)))
            for part in fields(IndexTensor)
        ]
        return tree_map(lambda *each: IndexTensor(*each) if torch.is_tensor(each[0]) else each[0], *parts)

    def dense(self, x: ir.Value, weight: Any, bias: Any = None) -> ir.Value:
        offsets = np.zeros(len(weight)) + (0 if bias is None else np.asarray(bias, float))
        return self.graph.add(ir.Dense((x,), np.ascontiguousarray(weight, float), offsets))

    def linear(self, x: Any, weight: Any, bias: Any = None, axis: int = -1) -> IndexTensor:
        if isinstance(weight, IndexTensor) or isinstance(bias, IndexTensor):
            raise Unsupported("its weights depend on the features")
        return self.graph.along([x], [axis], lambda group: self.dense(group.values[0], weight.numpy(), bias))

    def matmul(self, a: Any, b: Any) -> IndexTensor:
        x, weight = (a, b) if isinstance(a, IndexTensor) else (b, a)
        if isinstance(weight, IndexTensor):
            raise Unsupported("its weights depend on the features")
        if weight.ndim == 1:
            axis = -1 if x is a else -2
            return self.linear(x, weight[None], axis=axis).map(lambda part: part.squeeze(axis))
        matrices = weight.reshape(-1, *weight.shape[-2:])
        if (matrices != matrices[0]).any():
            raise Unsupported("its weights differ from one image or location to the next")
        return self.linear(x, matrices[0].T) if x is a else self.linear(x, matrices[0], axis=-2)

    def addmm(self, bias: Any, x: Any, weight: Any, beta: float, alpha: float) -> IndexTensor:
        return self.linear(x, weight.T * alpha, bias * beta)

    def einsum(self, equation: str, operands: list[Any], _: object) -> IndexTensor:
        given, _, wanted = equation.replace(" ", "").partition("->")
        for each, axes in zip(operands, given.split(","), strict=True):
            if isinstance(each, IndexTensor) and "..." in axes:
                spelled = "0123456789"[: len(each.shape) - len(axes) + len("...")]
                given, wanted = given.replace("...", spelled, 1), wanted.replace("...", spelled)
        by_kind = {type(each): (each, axes) for each, axes in zip(operands, given.split(","), strict=True)}
        (x, axes), (weight, weight_axes) = by_kind[IndexTensor], by_kind.get(torch.Tensor, (None, ""))
        summed, new = set(weight_axes) & set(axes), set(weight_axes) - set(axes)
        if (
            weight is None
            or len(operands) != 2
            or "." in given
            or set(wanted) != set(axes) ^ set(weight_axes)
            or not len(summed) == len(new) == 1
        ):
            raise Unsupported("it is not one matrix applied over channels")
        result = self.linear(x, weight if weight_axes[0] in new else weight.T, axis=axes.index(min(summed)))
        order = [axes.replace(min(summed), min(new)).index(axis) for axis in wanted]
        return result.map(lambda part: part.permute(order))

    def conv2d(
        self, x: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
    ) -> IndexTensor:
        if isinstance(weight, IndexTensor) or isinstance(bias, IndexTensor):
            raise Unsupported("its weights depend on the features")
        kernel, stride, dilation = (spatial.pair(each) for each in (weight.shape[2:], stride, dilation))
        shape = F.conv2d(torch.zeros(1, 1, *x.shape[2:]), torch.zeros(1, 1, *kernel), None, stride, padding, dilation)
        if isinstance(padding, str):
            padding = [(size - 1) * gap // 2 * (padding == "same") for size, gap in zip(kernel, dilation, strict=True)]
        taps = spatial.windows(shape.shape[2:], kernel, stride, spatial.pair(padding), dilation)
        offsets = np.zeros(len(weight)) if bias is None else bias.numpy()
        return self.graph.as_maps(
            spatial.convolution(self.graph, self.graph.from_maps(x), taps, weight.numpy(), offsets)
        )

    def convolution(self, *given: Any) -> IndexTensor:
        *first, transposed, _, groups = given
        if transposed:
            raise Unsupported("transposed convolution is unsupported")
        return self.conv2d(*first, groups)  # type: ignore[call-arg]

    def max_pool(
        self, x: IndexTensor, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
    ) -> IndexTensor:
        size, step, before, gap = (spatial.pair(each) for each in (kernel, stride or kernel, padding, dilation))
        shape = F.max_pool2d(torch.zeros(1, 1, *x.shape[2:]), size, step, before, gap, ceil_mode).shape[2:]
        taps = spatial.windows(shape, size, step, before, gap)
        return self.graph.as_maps(spatial.max_pool(self.graph, self.graph.from_maps(x), taps))

    def batch_norm(
        self, x: IndexTensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *rest: Any
    ) -> IndexTensor:
        if training:
            raise Unsupported("it uses the batch's own statistics; export the head after .eval()")
        gain = (1 if weight is None else weight) / (variance + rest[1]).sqrt()
        offset = (0 if bias is None else bias) - gain * mean
        return self.graph.along(
            [x], [1], lambda group: self.graph.sum([(gain.numpy(), group.values[0])], offset.numpy())
        )

    def layer_norm(
        self, x: IndexTensor, shape: list[int], weight: Any, bias: Any, eps: float, *_: Any, centred: bool = True
    ) -> IndexTensor:
        if math.prod(shape[1:]) > 1:
            raise Unsupported("it normalises over more than the channels")

        def normalized(group: Group) -> ir.Value:
            value = self.graph.add(Normalize((group.values[0],), eps, centred))
            gain, offset = (
                default if each is None else each.numpy().ravel() for each, default in ((weight, 1), (bias, 0))
            )
            return self.graph.sum([(gain, value)], offset)

        return self.graph.along([x], [-len(shape)], normalized)

    def rms_norm(self, x: IndexTensor, shape: list[int], weight: Any, eps: float | None) -> IndexTensor:
        return self.layer_norm(x, shape, weight, None, eps or torch.finfo(torch.float32).eps, centred=False)

    def vector_norm(self, x: IndexTensor, order: float, axes: Any = None, keep: bool = False, *_: Any) -> IndexTensor:
        if order not in (2, None):
            raise Unsupported(f"it is the {order}-norm, and hcompile knows the 2-norm")
        graph = self.graph
        squares = elementwise.combine(graph, [x], lambda each: elementwise.square(graph, each.value))
        return elementwise.apply(graph, Operator.find("aten.sqrt.default"), [self.sum(squares, axes, keep)])

    def sum(
        self, x: IndexTensor, axes: Sequence[int] | None, keep: bool = False, *_: Any, mean: bool = False
    ) -> IndexTensor:
        graph = self.graph
        chosen = sorted(axis % len(x.shape) for axis in axes) if isinstance(axes, list) else []
        if not chosen:
            raise Unsupported("it adds over images")
        count = math.prod(x.shape[axis] for axis in chosen)
        share = 1 / count if mean else 1
        others = [axis for axis in range(1, len(x.shape)) if axis not in chosen]
        grid = graph.shapes[int(x.value[(0,) * len(x.shape)])].grid
        if chosen != [2, 3] and len(others) == 1 and count == math.prod(grid) > 1 and _is_over_places(x, chosen):
            # Tokens, or maps with channels last.
            maps = x.map(lambda part: part.movedim(others[0], 1).reshape(x.shape[0], -1, *grid))
            shape = [1 if axis in chosen else size for axis, size in enumerate(x.shape)]
            result = self.sum(maps, [2, 3], mean=mean).map(lambda part: part.reshape(shape))
        elif chosen == [2, 3] and len(x.shape) == 4:
            average = spatial.resample(graph, graph.from_maps(x), lambda probe: probe.mean((2, 3), keepdim=True))
            result = graph.as_maps(average if mean else graph.sum([(count, average)]))
        else:
            result = graph.along([x], chosen, lambda group: self.dense(group.values[0], np.full((1, count), share)))
        return result if keep else result.map(lambda part: part.squeeze(chosen))

    def fake_quantize(self, x: IndexTensor, step: float, zero: int, low: int, high: int) -> IndexTensor:
        return elementwise.combine(
            self.graph, [x], lambda each: self.graph.add(Quantize((each.value,), step, low - zero, high - zero))
        )


def _is_over_places(x: IndexTensor, axes: list[int]) -> bool:
    return axes[0] > 0 and not any(varies(part, axis) for part in (x.value, x.channel) for axis in axes)


def writes_through_views(listing: Listing) -> bool:
    """Whether an in-place op may change a tensor that shares its memory with another."""
    shared: set[object] = set()
    for call in listing.calls:
        name = [*call.op.split("."), ""][1]
        if name.endswith("_") and shared.intersection(call.reads[:1]):
            return True
        if name in MOVES | CASTS | DROPOUTS:
            shared.update(call.reads, call.results)
    return False
