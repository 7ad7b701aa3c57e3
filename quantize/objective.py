"""What a change in a model's outputs costs. The float model is the standard, so no labels are needed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from hcompile.compiler.detector import BOXES, CENTERNESS, CLASSES
from hcompile.compiler.ir.floatgraph import FloatGraph

BOX_HARM = 2  # of a squared error in one side's logarithm, against one in the score's: about what each costs in mAP
LEAST_SIZE = 1e-12

Named = Mapping[str, Tensor]  # each output, as [N, locations, channels]


class Objective(Protocol):
    """The loss is the sum of the squares of `errors`, over the sum of `size`."""

    def errors(self, found: Named, wanted: Named) -> list[Tensor]: ...

    def size(self, wanted: Named) -> float: ...


class SquaredError:
    """For outputs of unknown meaning. Each counts alike, as a share of its own variance."""

    def errors(self, found: Named, wanted: Named) -> list[Tensor]:
        spreads = {name: float((x - x.mean()).norm()) or 1 for name, x in wanted.items()}
        return [(found[name] - x) / spreads[name] for name, x in wanted.items()]

    def size(self, wanted: Named) -> float:
        return len(wanted)


@dataclass(frozen=True)
class DetectionObjective:
    """Errors in scores, so that the background's low logits cost nothing, and in boxes as far as they score."""

    box_size: float = 1  # a usual distance, where boxes are distances: an error counts as a share of it

    def errors(self, found: Named, wanted: Named) -> list[Tensor]:
        scores = _scores(wanted)
        harm = scores.amax(-1, keepdim=True) * (BOX_HARM**0.5 / self.box_size)
        return [_scores(found) - scores, (found[BOXES] - wanted[BOXES]) * harm]

    def size(self, wanted: Named) -> float:
        return float(_scores(wanted).square().sum()) + LEAST_SIZE


def named_outputs(graph: FloatGraph, values: Sequence[Tensor]) -> dict[str, Tensor]:
    """From `graph.evaluate`."""
    return {name: torch.cat([values[x].flatten(1, 2) for x in each.values], 1) for name, each in graph.outputs.items()}


def squared_error(objective: Objective, found: Named, wanted: Named) -> Tensor:
    return torch.stack([error.square().sum() for error in objective.errors(found, wanted)]).sum()


def _scores(outputs: Named) -> Tensor:
    return outputs[CLASSES].sigmoid() * outputs[CENTERNESS].sigmoid()
