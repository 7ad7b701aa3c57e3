"""A head in closed form: one pass gathers X'X and X'Y, and ridge regression solves for each output."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hcompile.errors import InputError
from hcompile.heads.cofiber_family import CofiberHead
from hcompile.heads.models import decoder_for
from hcompile.terminal import counted
from hcompile.train.examples import Examples
from hcompile.train.objectives import Fcos

RIDGE = 0.02
BACKGROUND_DRAWS = 64  # locations an image
BACKGROUND_WEIGHT = 3.0  # of all the background, against all the positives
ROWS_AT_ONCE = 4096
BACKGROUND_LOGIT, CLASS_LOGIT = -5.0, 0.0
CENTERNESS_SLOPE = 4.0  # of the logit function at one half


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor


class Moments:
    """X'X and X'Y, where X ends in a column of ones."""

    def __init__(self, width: int, targets: int) -> None:
        self.width = width + 1
        self.total = torch.zeros(self.width, self.width + targets, dtype=torch.double)
        self.waiting: list[Tensor] = []

    def add(self, rows: Tensor, targets: Tensor, weights: Tensor | None = None) -> None:
        joint = torch.cat([rows, rows.new_ones(len(rows), 1), targets], 1)
        self.waiting.append(joint if weights is None else joint * weights.sqrt()[:, None])
        if sum(map(len, self.waiting)) >= ROWS_AT_ONCE:
            self.sums()

    def sums(self) -> tuple[Tensor, Tensor]:
        if self.waiting:
            joint, self.waiting = torch.cat(self.waiting), []
            self.total += joint[:, : self.width].T @ joint
        return self.total[:, : self.width], self.total[:, self.width :]


def spread(gram: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and covariance of the rows behind X'X."""
    mean = gram[-1, :-1] / gram[-1, -1]
    return mean, gram[:-1, :-1] / gram[-1, -1] - mean.outer(mean)


def penalised(covariance: Tensor, ridge: float) -> Tensor:
    return covariance + torch.eye(len(covariance)) * max(ridge * float(covariance.diagonal().mean()), 1e-12)


def solve_ridge(gram: Tensor, cross: Tensor, ridge: float) -> Linear:
    """The bias goes unpenalised."""
    (mean, covariance), cross = spread(gram), cross / gram[-1, -1]
    weight = torch.linalg.solve(penalised(covariance, ridge), cross[:-1] - mean.outer(cross[-1])).T
    return Linear(weight, cross[-1] - weight @ mean)


def centerness_logits(fitted: Linear) -> Linear:
    return Linear(fitted.weight * CENTERNESS_SLOPE, (fitted.bias - 0.5) * CENTERNESS_SLOPE)


@torch.no_grad()
def gather(head: CofiberHead, examples: Examples, seed: int, progress: bool) -> tuple[Moments, Moments]:
    """Over the positive locations, each weighted by its centerness, and over a sample of the background."""
    objective = Fcos(examples.category_ids, decoder_for(head.layout, head.settings))
    width, random = head.cls_weight.shape[1], np.random.default_rng(seed)
    positives, background = Moments(width, 5 + head.classes), Moments(width, 0)
    for index in counted("fit", range(len(examples)), progress):
        rows = torch.cat(head.inputs(examples.image(index)), 1)[0]
        targets, holds = objective.targets(examples.rows[index][0])
        found = targets[holds]
        positives.add(
            rows[holds], torch.cat([found[:, 1:], F.one_hot(found[:, 0].long(), head.classes)], 1), found[:, 5]
        )
        drawn = rows[random.permutation(np.flatnonzero(~holds))[:BACKGROUND_DRAWS]]
        background.add(drawn, drawn[:, :0])
    return positives, background


@torch.no_grad()
def solve(head: CofiberHead, positives: Moments, background: Moments, ridge: float) -> None:
    """Sets the weights of a head with linear boxes, in units of strides so that the bands can share them."""
    (gram, cross), (others, _) = positives.sums(), background.sums()
    if not gram[-1, -1]:
        raise InputError("no labelled box holds a location of the grid; make the features on a finer --grid")
    others = others * BACKGROUND_WEIGHT * gram[-1, -1] / others[-1, -1].clamp(min=1)
    weight, bias = solve_ridge(gram + others, cross[:, 5:], ridge)
    # Least squares gives a rare class small outputs, so each class is scaled by its mean output where it is present.
    present = (torch.column_stack([weight, bias]) * cross[:, 5:].T).sum(1) / cross[-1, 5:]
    gain = (CLASS_LOGIT - BACKGROUND_LOGIT) / present.nan_to_num(1).clamp(min=1e-3)
    placed = solve_ridge(gram, cross[:, :5], ridge)
    layers = {
        "cls": Linear(weight * gain[:, None], bias * gain + BACKGROUND_LOGIT),
        "reg": Linear(placed.weight[:4], placed.bias[:4]),
        "ctr": centerness_logits(Linear(placed.weight[4:], placed.bias[4:])),
    }
    for name, layer in layers.items():
        for part, tensor in layer._asdict().items():
            head.get_parameter(f"{name}_{part}").copy_(tensor)
