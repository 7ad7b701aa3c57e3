"""Convolutions and maxima in the basic ops, for targets that have no rule of their own for them."""

import itertools
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.builder import Builder

DECOMPOSABLE = (ir.Conv, ir.MaxPool, ir.ReduceMax)


def decompose(graph: ir.Graph, kept: Collection[type[ir.Op]] = ()) -> ir.Graph:
    """The same function, without the ops of DECOMPOSABLE that are not `kept`."""
    kinds = tuple(kind for kind in DECOMPOSABLE if kind not in kept)
    if not any(isinstance(op, kinds) for op in graph.ops):
        return graph
    new = Builder()
    moved: list[ir.Value] = []
    for old, new.label in zip(graph.ops, graph.labels, strict=True):
        op = old.renumbered(moved)
        moved.append(_decomposed(new, op) if isinstance(op, kinds) else new.add(op))
    outputs = {name: [part._replace(value=moved[part.value]) for part in x] for name, x in graph.outputs.items()}
    return replace(new.finish(outputs), specs=graph.specs)


def _decomposed(new: Builder, op: ir.Conv | ir.MaxPool | ir.ReduceMax) -> ir.Value:
    (x,) = op.inputs
    if isinstance(op, ir.ReduceMax):
        return new.largest_channels(x, op.groups)
    grid = new.ranges[x].grid
    assert grid
    if isinstance(op, ir.Conv):
        return _shifted_products(new, op, grid)
    rows, columns = op.window.inner_taps(grid)
    x = new.maximum(*(_shifted(new, x, grid, each, np.arange(grid[1])) for each in rows))
    height = rows.shape[1]
    return new.maximum(*(_shifted(new, x, (height, grid[1]), np.arange(height), each) for each in columns))


def _shifted_products(new: Builder, op: ir.Conv, grid: ir.Grid) -> ir.Value:
    """A convolution as a weighted sum of shifted copies of its input, which lies on `grid`."""
    outputs = len(op.bias)
    by_tap = op.weight.reshape(outputs, op.window.size, -1)
    used = np.flatnonzero(by_tap.any(axis=(0, 2))).tolist() or [0]
    places, group_of = list(itertools.product(*op.window.taps(grid))), np.arange(outputs) // (outputs // op.groups)
    shifted = [_shifted(new, op.inputs[0], grid, *places[tap]) for tap in used]
    if by_tap.shape[2] == 1 and op.groups > 1:
        return new.sum(
            [(by_tap[:, k, 0], new.select(x, group_of)) for k, x in zip(used, shifted, strict=True)], op.bias
        )
    matrix = np.zeros((outputs, len(used), op.groups, by_tap.shape[2]), op.weight.dtype)
    matrix[np.arange(outputs), :, group_of] = by_tap[:, used]
    return new.add(ir.Dense((new.concat(shifted),), matrix.reshape(outputs, -1), op.bias))


def _shifted(new: Builder, x: ir.Value, grid: ir.Grid, rows: np.ndarray, columns: np.ndarray) -> ir.Value:
    if np.array_equal(rows, np.arange(grid[0])) and np.array_equal(columns, np.arange(grid[1])):
        return x
    return new.add(ir.Resample((x,), *ir.copying_taps(rows, grid[0]), *ir.copying_taps(columns, grid[1])))
