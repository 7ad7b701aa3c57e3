"""Schedules of ever sparser heads. Level 0 is the head as it was."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hcompile.compiler import ir
from hcompile.compiler.frontend.exported.convert import convert
from hcompile.compiler.frontend.tracing import trace
from hcompile.compiler.ir.floatgraph import FloatGraph
from hcompile.heads.base import BuiltInHead
from hcompile.heads.cofiber import Layer
from hcompile.quantize.objective import detection_objective
from hcompile.quantize.tuning.curvature import fit_objective, measure_curvatures, pooled
from hcompile.quantize.tuning.hessians import affords_by_row
from hcompile.quantize.tuning.pruning import PrunedMatrix
from hcompile.train.examples import Examples

LAST_SHARE = 0.02  # of the weights, left on the top level
MAGNITUDE_LEVELS, TUNED_LEVELS = 127, 63


class Schedule(NamedTuple):
    top: int
    level: Callable[[int], BuiltInHead]


def count_nonzero(head: torch.nn.Module) -> int:
    return sum(int(tensor.count_nonzero()) for tensor in head.state_dict().values())


def by_magnitude(head: BuiltInHead, names: Sequence[str]) -> Schedule:
    """Zeroes the smallest weights of the named matrices, taken together."""

    def level(number: int) -> BuiltInHead:
        sparse = copy.deepcopy(head)
        weights = [sparse.get_parameter(name).data for name in names]
        _keep_largest(weights, weights, _budget(weights, number / MAGNITUDE_LEVELS))
        return sparse

    return Schedule(MAGNITUDE_LEVELS, level)


def by_tuning(head: BuiltInHead, examples: Examples) -> Schedule:
    """Each level drops the weights that the objective misses least, and refits the rest."""
    student, levels, graph = copy.deepcopy(head), [head], _graph_of(head, examples)
    rows = [each.data.flatten(1) for each in student.matrices().values()]
    # Depthwise kernels are no Dense. They are small, and are spared.
    found = [(weight, uses) for weight in rows if (uses := _uses(graph, weight))]
    values, weights = [value for _, uses in found for value in uses], [weight for weight, _ in found]
    images = replace(examples.features, count=len(examples), read=lambda index: examples.image(index)[0].numpy())
    objective = fit_objective(detection_objective(graph, images, head.settings), graph, images)
    curvatures = measure_curvatures(graph, values, images, objective)
    by_row = affords_by_row(weight.shape for weight in weights)
    matrices = [PrunedMatrix(weight, pooled(map(curvatures.pop, uses)), by_row) for weight, uses in found]
    budgets = [_budget(weights, number / TUNED_LEVELS) for number in range(TUNED_LEVELS + 1)]
    costs = [each.refit() for each in matrices]

    def level(number: int) -> BuiltInHead:
        while len(levels) <= number:
            _keep_largest(weights, costs, budgets[len(levels)])
            costs[:] = [each.refit() for each in matrices]
            levels.append(copy.deepcopy(student))
        return levels[number]

    return Schedule(TUNED_LEVELS, level)


def _graph_of(head: BuiltInHead, examples: Examples) -> FloatGraph:
    """With each use of a matrix as a Dense of its own. A cofiber head would join them, and fold its norms in."""

    def linear(*layers: Layer) -> Callable[[Tensor, Layer | None], Iterator[Tensor]]:
        return lambda x, norm: (F.linear(x * norm.weight + norm.bias if norm else x, *each[1:]) for each in layers)

    plain, grid = copy.deepcopy(head), examples.features.grid
    vars(plain)["linear"] = linear
    return convert(trace(plain, (examples.channels, *grid)), grid, "0,1,2", head.settings.box_form).graph


def _uses(graph: FloatGraph, weight: Tensor) -> list[ir.Value]:
    return [
        value
        for value, op in enumerate(graph.ops)
        if isinstance(op, ir.Dense) and np.array_equal(op.weight.astype(np.float32), weight)
    ]


def _budget(weights: Sequence[Tensor], height: float) -> int:
    return round(sum(int(each.count_nonzero()) for each in weights) * LAST_SHARE**height)


def _keep_largest(weights: Sequence[Tensor], sizes: Sequence[Tensor], count: int) -> None:
    every = torch.cat([each.abs().flatten() for each in sizes])
    dropped = torch.ones_like(every, dtype=torch.bool)
    dropped[every.argsort(descending=True, stable=True)[:count]] = False
    for each, own in zip(weights, dropped.split([each.numel() for each in weights]), strict=True):
        each.masked_fill_(own.view_as(each), 0)
