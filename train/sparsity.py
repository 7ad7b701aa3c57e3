"""Schedules of ever sparser heads. Level 0 is the head as it was."""

import copy
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hcompile.heads.models import CofiberHead
from hcompile.train.batches import SampledLocations
from hcompile.train.descent import make_optimiser, scheduled, take_step
from hcompile.train.examples import Examples
from hcompile.train.objectives import Imitation
from hcompile.train.recipe import Recipe

LAST_SHARE = 0.02  # of the weights, left on the top level
MAGNITUDE_LEVELS, TUNED_LEVELS = 127, 31
STEPS_A_LEVEL = 80
SPARED_SHARE = 0.02  # tuning leaves a smaller matrix whole: centerness costs little, and ranks every detection
TUNING = {"learning_rate": 2e-3, "weight_decay": 0, "epochs": 1}


class Schedule(NamedTuple):
    top: int
    level: Callable[[int], CofiberHead]


def count_nonzero(head: torch.nn.Module) -> int:
    return sum(int(tensor.count_nonzero()) for tensor in head.state_dict().values())


def by_magnitude(head: CofiberHead, names: Sequence[str]) -> Schedule:
    """Zeroes the smallest weights of the named matrices, taken together."""

    def level(number: int) -> CofiberHead:
        sparse = copy.deepcopy(head)
        weights = [sparse.get_parameter(name).data for name in names]
        _keep_largest(weights, _budget(weights, number / MAGNITUDE_LEVELS))
        return sparse

    return Schedule(MAGNITUDE_LEVELS, level)


def by_tuning(head: CofiberHead, examples: Examples, recipe: Recipe) -> Schedule:
    """Each level drops the smallest weights, then tunes the rest until the head again acts as it first did."""
    objective, student, levels = Imitation(head), copy.deepcopy(head), [head]
    batches, optimiser = SampledLocations(head, examples, objective, recipe), make_optimiser(student, recipe)
    matrices = [each.data for each in student.matrices().values()]
    weights = [each for each in matrices if each.numel() >= SPARED_SHARE * sum(map(torch.numel, matrices))]
    budgets = [_budget(weights, number / TUNED_LEVELS) for number in range(TUNED_LEVELS + 1)]

    def level(number: int) -> CofiberHead:
        while len(levels) <= number:
            _keep_largest(weights, budgets[len(levels)])
            masks = [each != 0 for each in matrices]
            for step in scheduled(optimiser, recipe, 0, STEPS_A_LEVEL):
                overall = (len(levels) - 1) * STEPS_A_LEVEL + step
                take_step(optimiser, objective, batches(student, overall, TUNED_LEVELS * STEPS_A_LEVEL))
                for each, mask in zip(matrices, masks, strict=True):
                    each.mul_(mask)
            levels.append(copy.deepcopy(student))
        return levels[number]

    return Schedule(TUNED_LEVELS, level)


def _budget(weights: Sequence[Tensor], height: float) -> int:
    return round(sum(int(each.count_nonzero()) for each in weights) * LAST_SHARE**height)


def _keep_largest(weights: Sequence[Tensor], count: int) -> None:
    sizes = torch.cat([each.abs().flatten() for each in weights])
    dropped = torch.ones_like(sizes, dtype=torch.bool)
    dropped[sizes.argsort(descending=True, stable=True)[:count]] = False
    for each, own in zip(weights, dropped.split([each.numel() for each in weights]), strict=True):
        each.masked_fill_(own.view_as(each), 0)
