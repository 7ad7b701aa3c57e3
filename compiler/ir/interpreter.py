"""The reference interpreter. It defines what a graph means, and every target equals it exactly."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol, TypeVar

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir import host
from hcompile.compiler.ir.dataflow import last_uses

if TYPE_CHECKING:
    from torch import Tensor

Array = TypeVar("Array", np.ndarray, "Tensor")
Outputs = tuple[np.ndarray, ...]  # in the order of the graph's


class Images(Protocol):
    """Features [N, C, H, W], or anything that hands them over an image at a time."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> np.ndarray: ...


def run(graph: ir.Graph, *inputs: np.ndarray) -> Outputs:
    """The graph's inputs, in its order, to its float outputs."""
    values = evaluate(graph, *inputs, outputs_only=True)
    return graph.as_specified(
        [
            host.dequantize([values[part.value] for part in output], [part.scale for part in output])
            for output in graph.outputs.values()
        ]
    )


def evaluate(graph: ir.Graph, *inputs: np.ndarray, outputs_only: bool = False) -> list[np.ndarray]:
    """Every value of a proven graph, as int32 [N, H, W, C]. `outputs_only` frees the others early."""
    maps = graph.as_maps(inputs)
    rounded = {value: graph.format_of(value).quantize(x) for value, x in zip(graph.inputs, maps, strict=True)}
    values, finished = [], last_uses(graph.ops, graph.output_values)
    for value, op in enumerate(graph.ops):
        if isinstance(op, ir.Input):
            values.append(rounded[value][0])
        elif isinstance(op, ir.Exponent):
            values.append(rounded[value - 1][1].reshape(-1, 1, 1, 1))
        elif isinstance(op, ir.Constant):
            values.append(np.broadcast_to(op.values.astype(np.int32), (len(maps[0]), *op.values.shape)))
        else:
            values.append(apply(op, [values[source] for source in op.inputs]).astype(np.int32, copy=False))
        for source in finished[value] if outputs_only else ():
            values[source] = np.empty(0)
    return values


def apply(op: ir.Op, inputs: Sequence[np.ndarray]) -> np.ndarray:
    x = inputs[0]
    match op:
        case ir.Dense():
            # float64 is exact far beyond the proven ranges, and numpy has no fast integer product.
            flat = x.reshape(-1, x.shape[-1]).astype(np.float64) @ op.weight.T.astype(np.float64) + op.bias
            return flat.reshape(*x.shape[:-1], len(op.bias))
        case ir.Conv():
            return _convolve(op, x)
        case ir.Resample():
            rows = _taps(x, op.row_index, op.row_weight[:, None, None], axis=1)
            return _taps(rows, op.column_index, op.column_weight[:, None], axis=2)
        case ir.Sum():
            terms = (gain * each for gain, each in zip(op.gains.astype(np.int32), inputs, strict=True))
            return sum(terms, op.bias.astype(np.int32))
        case ir.Threshold():
            low, high = int(x.min(initial=0)), int(x.max(initial=0))
            if high - low < x.size:  # a table is several times as fast as a search for each element
                return op.levels[op.reached(np.arange(low, high + 1))].astype(np.int32)[x - low]
            return op.levels[op.reached(x)]
        case ir.Requantize():
            return np.clip((x + op.half) >> op.shift, op.low, op.high)
        case ir.MaxPool():
            rows, columns = op.window.inner_taps((x.shape[1], x.shape[2]))
            return x[:, rows].max(axis=1)[:, :, columns].max(axis=2)
        case ir.ReduceMax():
            return x.reshape(*x.shape[:-1], op.groups, -1).max(axis=-1)
        case ir.Product():
            return x * inputs[1]
        case ir.MatMul():
            return matmul(op, x.astype(np.float64), inputs[1].astype(np.float64))
        case ir.Gather():
            return x.reshape(len(x), -1, x.shape[-1])[:, op.index] * (op.index >= 0)[..., None]
        case ir.Select():
            return x.take(op.channels, axis=-1)
        case ir.Concat():
            return np.concatenate(inputs, axis=-1)
    raise TypeError(f"the interpreter has no rule for {type(op).__name__}")


def matmul(op: ir.MatMul, a: Array, b: Array) -> Array:
    """Of numpy's arrays or torch's."""
    left, right = (x.reshape(len(x), x.shape[1] * x.shape[2], op.heads, -1).swapaxes(1, 2) for x in (a, b))
    product = left @ (right.swapaxes(2, 3) if op.over == "channels" else right)
    return product.swapaxes(1, 2).reshape(*a.shape[:3], -1)


def _convolve(op: ir.Conv, x: np.ndarray) -> np.ndarray:
    window, outputs = op.window, len(op.bias)
    padded = np.pad(x, [(0, 0), *zip(window.before, window.after, strict=True), (0, 0)])
    rows, columns = window.taps((x.shape[1], x.shape[2]))
    total = op.bias
    for s, t in np.ndindex(window.kernel):
        tap, weight = padded[:, rows[s] + window.before[0]][:, :, columns[t] + window.before[1]], op.kernels[:, s, t]
        if op.groups == x.shape[-1] == outputs:
            total = total + tap * weight[:, 0].astype(np.int32)
            continue
        by_group = tap.reshape(-1, op.groups, weight.shape[1]).swapaxes(0, 1).astype(np.float64)
        sums = by_group @ weight.reshape(op.groups, -1, weight.shape[1]).swapaxes(1, 2).astype(np.float64)
        total = total + sums.swapaxes(0, 1).reshape(*tap.shape[:3], outputs)
    return total


def _taps(x: np.ndarray, index: np.ndarray, weight: np.ndarray, axis: int) -> np.ndarray:
    terms = (x.take(index[:, tap], axis) * weight[..., tap].astype(np.int32) for tap in range(index.shape[1]))
    return sum(terms, next(terms))
