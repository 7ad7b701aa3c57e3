"""Rewrites for a whole network: gains and channel orders go into the weights. Each keeps the function the same."""

from dataclasses import replace
from typing import TypeGuard

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.dataflow import users
from hcompile.compiler.ir.floatgraph import Activation, FloatBuilder, FloatGraph, FloatInput, Quantize, Trained
from hcompile.compiler.passes.fold import fold_gains_into_matrices, mark_trained_matrices, merge_sums, rewrite
from hcompile.compiler.passes.rotary import simplify_rotary_positions


def fold_network(graph: FloatGraph, weight_bits: int = 8) -> FloatGraph:
    graph = merge_sums(fold_gains_after_weights(simplify_rotary_positions(graph)))
    graph = fold_channel_orders(merge_constants(graph))
    marked = mark_trained_matrices(fold_gains_after_weights(graph), weight_bits)
    return fold_gains_into_convolutions(fold_gains_into_matrices(marked, keep_shared=False))


def fold_gains_after_weights(graph: FloatGraph) -> FloatGraph:
    """g (W x + b) + c = (g W) x + (g b + c), unless something else needs the product"""
    readers = users(graph.ops, graph.output_values)

    def rule(new: FloatBuilder, op: ir.Op, value: ir.Value) -> ir.Value | None:
        if not _is_gain(op) or len(readers[graph.ops[value].inputs[0]]) > 1:
            return None
        if not isinstance(source := new.ops[op.inputs[0]], ir.Dense | ir.Conv):
            return None
        folded = replace(source, weight=op.gains.T * source.weight, bias=op.gains[0] * source.bias + op.bias)
        return new.add(folded, new.labels[op.inputs[0]])

    return rewrite(graph, rule)


def fold_gains_into_convolutions(graph: FloatGraph) -> FloatGraph:
    """W * (g x + b) = (W g) * x + W b. Padding is 0 after the gain, so there it is (W g) * (x + b / g)."""

    def rule(new: FloatBuilder, op: ir.Op, value: ir.Value) -> ir.Value | None:
        if not isinstance(op, ir.Conv) or isinstance(op, Trained) or not _is_gain(source := new.ops[op.inputs[0]]):
            return None
        (x,), (gain,), bias = source.inputs, source.gains, op.bias
        by_group = op.weight.reshape(op.groups, -1, op.weight.shape[1])
        if not op.window.is_padded or not source.bias.any():
            bias = bias + (by_group * source.bias[op.read_channels][:, None]).sum(axis=2).ravel()
        elif isinstance(new.ops[x], FloatInput) and gain.all():  # the input keeps its steps, with a zero point
            x = new.sum([(1, x)], source.bias / gain, new.labels[op.inputs[0]])
        else:
            return None
        weight = (by_group * gain[op.read_channels][:, None]).reshape(op.weight.shape)
        return new.add(replace(op, inputs=(x,), weight=weight, bias=bias), graph.labels[value])

    return rewrite(graph, rule)


def merge_constants(graph: FloatGraph) -> FloatGraph:
    """x + a j + b k = x + (a j + b k) for constants j and k"""

    def rule(new: FloatBuilder, op: ir.Op, value: ir.Value) -> ir.Value | None:
        if not isinstance(op, ir.Sum):
            return None
        terms = list(zip(op.gains, op.inputs, strict=True))
        constants = [gain * source.values for gain, x in terms if isinstance(source := new.ops[x], ir.Constant)]
        if len(constants) < 2:
            return None
        new.label, others = (
            graph.labels[value],
            [each for each in terms if not isinstance(new.ops[each[1]], ir.Constant)],
        )
        return new.sum([*others, (1, new.add(ir.Constant((), np.sum(constants, axis=0))))], op.bias)

    return rewrite(graph, rule)


def fold_channel_orders(graph: FloatGraph) -> FloatGraph:
    """W (P x) = (W P) x and P (W x) = (P W) x, so shuffles vanish, splits become slices, and unread rows go."""
    is_free, selections = _needs_of_readers(graph)
    orders = {0: np.arange(graph.input.channels)}  # which of a value's channels each new one is

    def rule(new: FloatBuilder, op: ir.Op, value: ir.Value) -> ir.Value | None:
        given = [orders[x] for x in graph.ops[value].inputs]
        order, new.label = np.arange(graph.shapes[value].channels), graph.labels[value]
        if _mixes_channels(op):
            order = _as_slices(selections[value], order) if is_free[value] else order
            by_tap = op.weight.reshape(len(op.bias), -1, graph.shapes[graph.ops[value].inputs[0]].channels)
            if not (_is_plain(order, len(op.bias)) and _is_plain(given[0], by_tap.shape[2])):
                op = replace(op, weight=by_tap[order][..., given[0]].reshape(len(order), -1), bias=op.bias[order])
        elif _is_by_channel(op):
            op = _reordered(op, order := given[0])
        elif isinstance(op, ir.Concat):
            starts = np.cumsum([0, *map(len, given[:-1])])
            order = np.concatenate([start + own for start, own in zip(starts, given, strict=True)])
        elif isinstance(op, ir.Select):
            positions = np.argsort(given[0])[np.searchsorted(np.sort(given[0]), op.channels)]
            orders[value] = np.argsort(positions, kind="stable") if is_free[value] else order
            return new.select(op.inputs[0], positions[orders[value]])
        orders[value] = order
        return new.add(op)

    return rewrite(graph, rule)


def _needs_of_readers(graph: FloatGraph) -> tuple[list[bool], list[list[np.ndarray | None]]]:
    """For each value: whether its channels may come in any order, and which ones each reader takes. None is all."""
    is_free = [value not in graph.output_values for value in range(len(graph.ops))]
    selections: list[list[np.ndarray | None]] = [[] for _ in graph.ops]
    for value, op in reversed(list(enumerate(graph.ops))):
        passes_on = (_is_by_channel(op) or isinstance(op, ir.Concat)) and is_free[value]
        taken = [op.channels] if isinstance(op, ir.Select) else selections[value] if _is_by_channel(op) else [None]
        for x in op.inputs:
            is_free[x] &= passes_on or isinstance(op, ir.Select) or _mixes_channels(op)
            selections[x] = taken + selections[x]
    return is_free, selections


def _as_slices(selections: list[np.ndarray | None], channels: np.ndarray) -> np.ndarray:
    """An order in which each selection is a slice, unless they overlap."""
    chosen = list({x.tobytes(): x for x in selections if x is not None}.values())
    order = np.concatenate([channels[:0], *chosen])
    if len(np.unique(order)) < len(order):
        return channels
    return np.concatenate([order, np.setdiff1d(channels, order)]) if any(x is None for x in selections) else order


def _reordered(op: ir.Op, order: np.ndarray) -> ir.Op:
    if isinstance(op, ir.Conv):
        return replace(op, weight=op.weight[order], bias=op.bias[order], groups=len(order))
    return replace(op, gains=op.gains[:, order], bias=op.bias[order]) if isinstance(op, ir.Sum) else op


def _is_plain(order: np.ndarray, count: int) -> bool:
    return np.array_equal(order, np.arange(count))


def _is_gain(op: ir.Op) -> TypeGuard[ir.Sum]:
    return isinstance(op, ir.Sum) and len(op.inputs) == 1


def _mixes_channels(op: ir.Op) -> TypeGuard[ir.Dense | ir.Conv]:
    return isinstance(op, ir.Dense) or (isinstance(op, ir.Conv) and op.groups == 1)


def _is_by_channel(op: ir.Op) -> bool:
    if isinstance(op, ir.Conv):
        return op.weight.shape == (op.groups, op.window.size) and op.groups > 1
    return _is_gain(op) or isinstance(op, Activation | Quantize | ir.MaxPool | ir.Resample | ir.Gather)
