"""Resampling, sums, products and maxima of fixed-point values that have no offset."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.builder import Builder, integers
from hcompile.compiler.ir.fixed_point import Fixed, shift, shift_to_fit
from hcompile.compiler.passes.fold import as_integers
from hcompile.quantize.weights import DEPTHWISE_BITS, integers_and_scales, rounded_layer

TAP_BITS = 7


def constant(graph: Builder, op: ir.Constant, bits: int) -> Fixed:
    peaks = np.abs(op.values).max(axis=(0, 1))
    scale = np.where(peaks > 0, peaks, peaks.max() or 1) / (2 ** (max(bits, 8) - 1) - 1)
    return Fixed.plain(graph.add(ir.Constant((), integers(op.values / scale))), scale)


def resample(graph: Builder, op: ir.Resample, x: Fixed, keep_scale: bool, finer: int = 0) -> Fixed:
    """The result's steps are up to so many bits `finer` than x's."""
    (row_weight, row_bits, row_gain), (column_weight, column_bits, column_gain) = (
        _integer_taps(weight, keep_scale) for weight in (op.row_weight, op.column_weight)
    )
    proven = graph.ranges[x.value]
    stages = [((op.row_index, row_weight, op.column_index, column_weight), row_bits + column_bits)]
    if proven.magnitude << (row_bits + column_bits) >= min(ir.FLOAT32_LIMIT, graph.sum_limit) and proven.grid:
        stages = [
            ((op.row_index, row_weight, *_unit_taps(proven.grid[1])), row_bits),
            ((*_unit_taps(len(op.row_index)), op.column_index, column_weight), column_bits),
        ]
    for taps, bits in stages:
        if not keep_scale:
            x = shift(graph, x, int(shift_to_fit(graph.ranges[x.value].magnitude << bits, graph.sum_limit / 2)))
        kept = min(bits, finer)
        sums, finer = graph.add(ir.Resample((x.value,), *taps)), finer - kept
        x = replace(x, value=graph.requantize(sums, bits - kept), scale=x.scale / 2**kept)
    return x.times(row_gain * column_gain)


def _integer_taps(weight: np.ndarray, keep_scale: bool) -> tuple[np.ndarray, int, float]:
    """Integer weights, their shift and what is left for the scale. Each output's weights keep their sum."""
    smallest = np.abs(weight[weight != 0]).min(initial=1)
    multiples = weight / smallest
    if not keep_scale and np.allclose(multiples, np.rint(multiples)) and np.abs(multiples).max() <= 2**TAP_BITS:
        bits = int(np.ceil(np.log2(max(np.abs(multiples).sum(axis=1).max(), 1)) - 1e-6))
        return integers(multiples), bits, smallest * 2**bits
    bits = next((bits for bits in range(TAP_BITS) if not (weight * 2**bits % 1).any()), TAP_BITS)
    return np.diff(integers(np.cumsum(weight, axis=1) * 2**bits), prepend=0), bits, 1


def _unit_taps(size: int) -> tuple[np.ndarray, np.ndarray]:
    return np.arange(size)[:, None], np.ones((size, 1), np.int64)


def difference(graph: Builder, a: Fixed, b: Fixed, round_once: bool) -> Fixed:
    """Of two values in the same steps. With `round_once`, b's own rounding moves past the subtraction."""
    rounding = graph.ops[b.value]
    if not (round_once and isinstance(rounding, ir.Requantize)):
        return replace(a, value=graph.sum([(1, a.value), (-1, b.value)]))
    exact = graph.sum([(2**rounding.shift, a.value), (-1, rounding.inputs[0])])
    return replace(a, value=graph.requantize(exact, rounding.shift))


def drift(graph: Builder, value: ir.Value) -> float:
    """How far averages and their differences lie above the truth, in steps, since halves are always rounded up."""
    match op := graph.ops[value]:
        case ir.Requantize():
            return (drift(graph, op.inputs[0]) + (0.5 if op.shift else 0)) / 2**op.shift
        case ir.Resample():
            return drift(graph, op.inputs[0]) * op.row_weight.sum(axis=1).mean() * op.column_weight.sum(axis=1).mean()
        case ir.Sum():
            return sum(gain[0] * drift(graph, x) for gain, x in zip(op.gains, op.inputs, strict=True))
    return 0


def integer_sum(graph: Builder, terms: Sequence[Fixed], gains: np.ndarray) -> Fixed | None:
    """Without rounding the terms again: where their steps are in whole ratios, or they are a stencil's taps."""
    steps = (gains * np.stack([x.scale for x in terms])).T
    peaks = np.abs(steps).max(axis=1)
    peaks[peaks == 0] = 1
    if (weights := as_integers(steps, DEPTHWISE_BITS)) is not None:
        scale = peaks / np.maximum(np.abs(weights).max(axis=1), 1)
    elif len(terms) > 2 and all(np.array_equal(x.scale, terms[0].scale) for x in terms):
        weights, unit = integers_and_scales(rounded_layer(steps / peaks[:, None], DEPTHWISE_BITS))
        scale = unit * peaks
    else:
        return None
    reach = sum(np.abs(weight) * graph.ranges[x.value].magnitudes for weight, x in zip(weights.T, terms, strict=True))
    dropped = int(shift_to_fit(np.max(reach), graph.sum_limit / 2))
    total = graph.sum(
        [(weight, graph.requantize(x.value, dropped)) for weight, x in zip(weights.T, terms, strict=True)]
    )
    return Fixed(total, scale * 2**dropped, np.zeros_like(scale), terms[0].dynamic)


def product(graph: Builder, a: Fixed, b: Fixed) -> Fixed:
    sizes = np.array([graph.ranges[x.value].magnitude + 1.0 for x in (a, b)])
    dropped = np.zeros(2, int)
    while (sizes / 2**dropped).prod() >= graph.value_limit / 2:
        dropped[(sizes / 2**dropped).argmax()] += 1
    a, b = shift(graph, a, dropped[0]), shift(graph, b, dropped[1])
    return Fixed.plain(graph.product(a.value, b.value), a.scale * b.scale)
