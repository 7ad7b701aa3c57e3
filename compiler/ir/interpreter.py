"""The reference interpreter. It defines what a graph means, and every target equals it exactly."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir import host
from hcompile.compiler.ir.dataflow import last_uses

Outputs = tuple[np.ndarray, ...]  # in the order of the graph's


class Images(Protocol):
    """Features [N, C, H, W], or anything that hands them over an image at a time."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> np.ndarray: ...


def run(graph: ir.Graph, *inputs: np.ndarray) -> Outputs:
    """Float inputs [N, C, H, W], in the graph's order, to its float outputs."""
    values = evaluate(graph, *inputs, outputs_only=True)
    return tuple(
        host.dequantize([values[part.value] for part in output], [part.scale for part in output])
        for output in graph.outputs.values()
    )


def evaluate(graph: ir.Graph, *inputs: np.ndarray, outputs_only: bool = False) -> list[np.ndarray]:
    """Every value of a proven graph, as int32 [N, H, W, C]. `outputs_only` frees the others early."""
    rounded = {value: graph.format_of(value).quantize(x) for value, x in zip(graph.inputs, inputs, strict=True)}
    values, finished = [], last_uses(graph.ops, graph.output_values)
    for value, op in enumerate(graph.ops):
        if isinstance(op, ir.Input):
            values.append(rounded[value][0])
        elif isinstance(op, ir.Exponent):
            values.append(rounded[value - 1][1].reshape(-1, 1, 1, 1))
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
        case ir.Resample():
            rows = _taps(x, op.row_index, op.row_weight[:, None, None], axis=1)
            return _taps(rows, op.column_index, op.column_weight[:, None], axis=2)
        case ir.Sum():
            terms = (gain * each for gain, each in zip(op.gains.astype(np.int32), inputs, strict=True))
            return sum(terms, op.bias.astype(np.int32))
        case ir.Threshold():
            return op.levels[np.searchsorted(op.thresholds, x, side="right")]
        case ir.Requantize():
            return np.clip((x + op.half) >> op.shift, op.low, op.high)
        case ir.Product():
            return x * inputs[1]
        case ir.Select():
            return x.take(op.channels, axis=-1)
        case ir.Concat():
            return np.concatenate(inputs, axis=-1)
    raise TypeError(f"the interpreter has no rule for {type(op).__name__}")


def _taps(x: np.ndarray, index: np.ndarray, weight: np.ndarray, axis: int) -> np.ndarray:
    terms = (x.take(index[:, tap], axis) * weight[..., tap].astype(np.int32) for tap in range(index.shape[1]))
    return sum(terms, next(terms))
