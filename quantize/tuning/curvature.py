"""How sharply the objective's loss grows with an error in each row of a matrix, location by location."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hcompile.compiler import ir
from hcompile.compiler.ir.floatgraph import FloatGraph, random_signs
from hcompile.compiler.ir.interpreter import Images
from hcompile.quantize.calibration import arrays_of, batch_of, patches_at
from hcompile.quantize.objective import TINY, Objective, named_outputs

KEPT_LOCATIONS = 24_000  # of each matrix's input
KEPT_FLOATS = 2**26
UNSEEN_SHARE = 0.5  # of a busy row's harm is added to each, for a class that these images happen not to show
ROW_DAMPING = 0.3


class Curvature(NamedTuple):
    """An error e in row r's weights adds about the sum of (slopes[:, r] * (inputs @ e))**2 to the loss."""

    inputs: Tensor  # [locations, columns]
    slopes: Tensor  # [locations, rows]
    counts: Tensor  # how many locations each one stands for

    def harm(self) -> Tensor:
        """Of a unit squared error in each row's output."""
        seen = self.slopes.square().sum(0)
        return seen + UNSEEN_SHARE * seen.quantile(0.75)

    def coupling(self) -> Tensor:
        """[rows, rows]: how far errors in two rows add up or cancel."""
        products = self.slopes.double().T @ self.slopes.double()
        return products + torch.diag(ROW_DAMPING * products.diagonal() + TINY)


def pooled(curvatures: Iterable[Curvature]) -> Curvature:
    """Of a matrix that is used in several places."""
    return Curvature(*map(torch.cat, zip(*curvatures, strict=True)))


def tensors_of(images: Images, index: int) -> list[Tensor]:
    return [torch.from_numpy(each) for each in arrays_of(batch_of(images, [index]))]


def fit_objective(objective: Objective, graph: FloatGraph, images: Images) -> Objective:
    batches = (tensors_of(images, index) for index in range(len(images)))
    return objective.fitted(named_outputs(graph, graph.evaluate(x, outputs_only=True)) for x in batches)


@torch.inference_mode(False)  # which turns gradients on, whatever the caller has set
def measure_curvatures(
    graph: FloatGraph, matrices: Sequence[ir.Value], images: Images, objective: Objective
) -> dict[ir.Value, Curvature]:
    """The Gauss-Newton approximation, from one backward pass an image of the errors with random signs."""
    readers = defaultdict(list)
    for value in matrices:
        op = graph.ops[value]
        readers[op.inputs[0], op.window if isinstance(op, ir.Conv) else None].append(value)
    width = sum(graph.shapes[x].channels * (window.size if window else 1) for x, window in readers)
    width += sum(graph.shapes[value].channels for value in matrices)
    quota = min(KEPT_LOCATIONS, KEPT_FLOATS // width) / len(images)
    random = torch.Generator().manual_seed(0)
    inputs, counts, slopes = defaultdict(list), defaultdict(list), defaultdict(list)
    watched = dict.fromkeys(matrices, lambda y, _: y.requires_grad_())
    for index in range(len(images)):
        values = graph.evaluate(tensors_of(images, index), watched)
        found = named_outputs(graph, values)
        wanted = {name: x.detach() for name, x in found.items()}
        errors = objective.errors(found, wanted)
        signs = [random_signs(x, random) for x in errors]
        probe = torch.stack([(x * sign).sum() for x, sign in zip(errors, signs, strict=True)]).sum()
        gradients = torch.autograd.grad(probe, [values[x] for x in matrices], materialize_grads=True)
        by_matrix = {value: each.flatten(0, 2) for value, each in zip(matrices, gradients, strict=True)}
        for source, own in readers.items():
            # Few locations matter, so each is kept with a chance that grows with its slopes, and counts for the rest.
            steepness = torch.cat([by_matrix[value] for value in own], 1).norm(dim=1) + TINY
            chance = (steepness / steepness.sum() * quota).clamp(max=1)
            kept = torch.rand(len(chance), generator=random) < chance
            kept[chance.argmax()] = True
            inputs[source].append(_read(graph, own[0], values, kept))
            counts[source].append(1 / chance[kept])
            for value in own:
                slopes[value].append(by_matrix[value][kept] / chance[kept, None].sqrt())
    joined = {source: (torch.cat(inputs.pop(source)), torch.cat(counts[source])) for source in readers}
    return {
        value: Curvature(joined[source][0], torch.cat(slopes[value]) / len(images) ** 0.5, joined[source][1])
        for source, own in readers.items()
        for value in own
    }


def _read(graph: FloatGraph, value: ir.Value, values: Sequence[Tensor], kept: Tensor) -> Tensor:
    """What a matrix reads at the kept locations of its output."""
    op, (_, width) = graph.ops[value], graph.shapes[value].grid
    x = values[op.inputs[0]].detach()[0]
    if isinstance(op, ir.Conv):
        return patches_at(op, x, np.divmod(np.flatnonzero(kept), width))[:, 0]
    return x.flatten(0, 1)[kept]
