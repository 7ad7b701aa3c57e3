"""What a change in a model's outputs costs. The float model is the standard, so no labels are needed."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor

from hcompile.compiler.detector import BOXES, CENTERNESS, CLASSES
from hcompile.compiler.frontend.output_activation import sample_outputs
from hcompile.compiler.ir.floatgraph import FloatGraph
from hcompile.compiler.ir.interpreter import Images
from hcompile.settings import Settings

BOX_HARM = 1.5  # of a squared error in one side's logarithm, against one in the score's: about what each costs in mAP
RARE_SHARE = 0.1  # of the mean class's detections is added to each, lest a class that never shows count the most
TINY = 1e-30

Named = Mapping[str, Tensor]  # each output, as [N, locations, channels]


class Objective(Protocol):
    def fitted(self, outputs: Iterable[Named]) -> "Objective":
        """Scaled so that over these images, the mean loss is a squared relative error."""

    def errors(self, found: Named, wanted: Named) -> list[Tensor]:
        """The loss is the sum of their squares."""


@dataclass(frozen=True)
class SquaredError:
    """For outputs of unknown meaning. Each counts alike, as a share of its own variance."""

    gains: Mapping[str, float] = field(default_factory=dict)

    def fitted(self, outputs: Iterable[Named]) -> "SquaredError":
        squares = [{name: float((x - x.mean()).square().sum()) for name, x in each.items()} for each in outputs]
        means = {name: sum(each[name] for each in squares) / len(squares) for name in squares[0]}
        return SquaredError({name: (len(means) * (mean or 1)) ** -0.5 for name, mean in means.items()})

    def errors(self, found: Named, wanted: Named) -> list[Tensor]:
        return [(found[name] - x) * self.gains.get(name, 1) for name, x in wanted.items()]


@dataclass(frozen=True)
class DetectionObjective:
    """Relative errors in scores and boxes, weighted by the fourth power of the score, and alike for each class.

    That is about how a head's mAP is spread over its outputs. The background costs nothing until its scores rise.
    """

    box_size: float = 1  # a usual distance, where boxes are distances: an error counts as a share of it
    gains: Tensor | float = 1  # by class

    def fitted(self, outputs: Iterable[Named]) -> "DetectionObjective":
        masses = torch.stack([_squared_scores(each).square().sum((0, 1)) for each in outputs]).mean(0) + TINY
        weights = 1 / (masses + RARE_SHARE * masses.mean())
        return replace(self, gains=(weights / (weights @ masses)).sqrt())

    def errors(self, found: Named, wanted: Named) -> list[Tensor]:
        squares = _squared_scores(wanted) * self.gains
        harm = squares.norm(dim=-1, keepdim=True) * (BOX_HARM**0.5 / self.box_size)
        return [(_squared_scores(found) * self.gains - squares) / 2, (found[BOXES] - wanted[BOXES]) * harm]


def detection_objective(graph: FloatGraph, images: Images | None, settings: Settings) -> DetectionObjective:
    if settings.box_form != "distances" or images is None:
        return DetectionObjective()
    return DetectionObjective(float(sample_outputs(graph, images[0])[1].mean()) or 1)


def named_outputs(graph: FloatGraph, values: Sequence[Tensor]) -> dict[str, Tensor]:
    """From `graph.evaluate`."""
    return {name: torch.cat([values[x].flatten(1, 2) for x in each.values], 1) for name, each in graph.outputs.items()}


def squared_error(objective: Objective, found: Named, wanted: Named) -> Tensor:
    return torch.stack([error.square().sum() for error in objective.errors(found, wanted)]).sum()


def _squared_scores(outputs: Named) -> Tensor:
    return (outputs[CLASSES].sigmoid() * outputs[CENTERNESS].sigmoid()).square()
