"""The reference interpreter. It defines what a graph means, and every target equals it exactly."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir import host

Outputs = tuple[np.ndarray, np.ndarray, np.ndarray]


class Images(Protocol):
    """Features [N, C, H, W], or anything that hands them over an image at a time."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> np.ndarray: ...


def run(graph: ir.Graph, features: np.ndarray) -> Outputs:
    """Float features [N, C, H, W] to the three float outputs."""
    values = evaluate(graph, features)
    integers = [[values[band.outputs[role].value] for band in graph.bands] for role in range(len(ir.OUTPUT_NAMES))]
    return host.dequantize(integers, graph.output_scales())


def evaluate(graph: ir.Graph, features: np.ndarray) -> list[np.ndarray]:
    """Every value of a proven graph, as int32 [N, H, W, C]."""
    integers, exponents = graph.input_format.quantize(features)
    values = [integers]
    for op in graph.ops[1:]:
        if isinstance(op, ir.Exponent):
            values.append(exponents.reshape(-1, 1, 1, 1))
        else:
            values.append(apply(op, [values[source] for source in op.inputs]).astype(np.int32, copy=False))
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
