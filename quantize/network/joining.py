"""A backbone and a head as one graph."""

from typing import TypeVar

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.builder import Builder
from hcompile.compiler.ir.fixed_point import Fixed
from hcompile.compiler.ir.floatgraph import FloatBuilder, FloatGraph, renumbered
from hcompile.errors import InputError
from hcompile.quantize.network import epilogue
from hcompile.quantize.plan import Rounding

Graph = TypeVar("Graph", ir.Graph, FloatGraph)


def join(backbone: Graph, head: Graph) -> Graph:
    """The backbone's one output, whose locations may be tokens, goes in place of the head's input."""
    if isinstance(head, FloatGraph):
        floats = FloatBuilder(backbone.input)
        (features,) = (_append(floats, backbone, 0)[x] for x in backbone.output_values)
        features = _on_grid(floats, features, floats.shapes[features].grid, head.input.grid)
        return floats.finish(renumbered(head.outputs, dict(enumerate(_append(floats, head, features)))))
    form, new = head.input_format, Builder()
    if form.max_exponent:
        raise InputError("a head has to be calibrated to be joined to its backbone")
    moved, (((last, scale),),) = _append(new, backbone, new.add(backbone.input)), backbone.outputs.values()
    rounding = Rounding(int((form.high - form.low).max()).bit_length(), form.scale.astype(float), form.low, form.high)
    features = epilogue.rounded(new, [Fixed.plain(moved[last], scale.astype(float))], rounding).value
    moved = _append(new, head, _on_grid(new, features, new.ranges[features].grid, head.input.grid))
    return new.finish({name: [x._replace(value=moved[x.value]) for x in parts] for name, parts in head.outputs.items()})


def _append(new: Builder | FloatBuilder, graph: ir.Graph | FloatGraph, first: ir.Value) -> list[ir.Value]:
    """Where each of the graph's values went, with `first` as its input."""
    moved = [first]
    for op, new.label in zip(graph.ops[1:], graph.labels[1:], strict=True):
        moved.append(new.add(op.renumbered(moved)))
    return moved


def _on_grid(new: Builder | FloatBuilder, x: ir.Value, own: ir.Grid | None, grid: ir.Grid) -> ir.Value:
    if own == grid:
        return x
    if own != (1, grid[0] * grid[1]):
        raise InputError("the backbone gives a grid of {}x{}, and the head takes {}x{}".format(*own or (1, 1), *grid))
    return new.add(ir.Gather((x,), np.arange(np.prod(grid)).reshape(grid)))
