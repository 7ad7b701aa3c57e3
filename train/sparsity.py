"""Ladders of ever sparser heads. Rung 0 is the head as it was."""

import copy
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hcompile.heads.models import Head
from hcompile.train.batches import SampledLocations
from hcompile.train.descent import make_optimiser, scheduled, take_step
from hcompile.train.examples import Examples
from hcompile.train.objectives import Imitation
from hcompile.train.recipe import Recipe

LAST_SHARE = 0.02  # of the weights, left on the top rung
MAGNITUDE_RUNGS, TUNED_RUNGS = 127, 31
STEPS_A_RUNG = 80
SPARED_SHARE = 0.02  # tuning leaves a smaller matrix whole: centerness costs little, and ranks every detection
TUNING = {"learning_rate": 2e-3, "weight_decay": 0, "epochs": 1}


class Ladder(NamedTuple):
    top: int
    rung: Callable[[int], Head]


def count_nonzero(head: torch.nn.Module) -> int:
    return sum(int(tensor.count_nonzero()) for tensor in head.state_dict().values())


def by_magnitude(head: Head, names: Sequence[str]) -> Ladder:
    """Zeroes the smallest weights of the named matrices, taken together."""

    def rung(number: int) -> Head:
        sparse = copy.deepcopy(head)
        weights = [sparse.get_parameter(name).data for name in names]
        _keep_largest(weights, _budget(weights, number / MAGNITUDE_RUNGS))
        return sparse

    return Ladder(MAGNITUDE_RUNGS, rung)


def by_tuning(head: Head, examples: Examples, recipe: Recipe) -> Ladder:
    """Each rung drops the smallest weights, then tunes the rest until the head again acts as it first did."""
    objective, student, rungs = Imitation(head), copy.deepcopy(head), [head]
    batches, optimiser = SampledLocations(head, examples, objective, recipe), make_optimiser(student, recipe)
    matrices = [each.data for each in student.matrices().values()]
    weights = [each for each in matrices if each.numel() >= SPARED_SHARE * sum(map(torch.numel, matrices))]
    budgets = [_budget(weights, number / TUNED_RUNGS) for number in range(TUNED_RUNGS + 1)]

    def rung(number: int) -> Head:
        while len(rungs) <= number:
            _keep_largest(weights, budgets[len(rungs)])
            masks = [each != 0 for each in matrices]
            for step in scheduled(optimiser, recipe, 0, STEPS_A_RUNG):
                overall = (len(rungs) - 1) * STEPS_A_RUNG + step
                take_step(optimiser, objective, batches(student, overall, TUNED_RUNGS * STEPS_A_RUNG))
                for each, mask in zip(matrices, masks, strict=True):
                    each.mul_(mask)
            rungs.append(copy.deepcopy(student))
        return rungs[number]

    return Ladder(TUNED_RUNGS, rung)


def _budget(weights: Sequence[Tensor], height: float) -> int:
    return round(sum(int(each.count_nonzero()) for each in weights) * LAST_SHARE**height)


def _keep_largest(weights: Sequence[Tensor], count: int) -> None:
    sizes = torch.cat([each.abs().flatten() for each in weights])
    dropped = torch.ones_like(sizes, dtype=torch.bool)
    dropped[sizes.argsort(descending=True, stable=True)[:count]] = False
    for each, own in zip(weights, dropped.split([each.numel() for each in weights]), strict=True):
        each.masked_fill_(own.view_as(each), 0)
