"""A threshold unit for one class against the background, on a few channels chosen from two Gram matrices."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hcompile.errors import InputError
from hcompile.heads.base import Outputs, as_rows
from hcompile.runtime.decode import Decoder
from hcompile.terminal import counted
from hcompile.train.assignment import assign_fcos, boxes_in_frame
from hcompile.train.examples import Examples
from hcompile.train.ridge import Linear, Moments, centerness_logits, penalised, solve_ridge, spread

GATES_A_CHANNEL = 85  # the published way of counting
RIDGE = 1e-3
POPULATION, TOURNAMENT, ELITE = 512, 4, 8
GENERATIONS, PATIENCE = 200, 25
LEAST_MUTATION, MOST_MUTATION = 0.5, 3.0  # channels swapped in a child, on average
THRESHOLDS = torch.linspace(0, 1.5, 61)  # from the background's mean output, at 0, to the class's, at 1


class ThresholdUnit(nn.Module):
    """The class logit is the unit's weighted sum, so the unit fires where that is at least 0."""

    def __init__(self, channels: list[int], layer: Linear) -> None:
        super().__init__()
        self.channels, self.linear = channels, nn.utils.skip_init(nn.Linear, len(channels), 6)
        self.linear.load_state_dict(layer._asdict())

    def forward(self, features: Tensor) -> Outputs:
        joint = self.linear(as_rows(features[:, self.channels]))
        return joint[..., :1], joint[..., 1:5], joint[..., 5]


class Score(NamedTuple):
    """Of the unit's decisions, location by location."""

    f1: float
    precision: float
    recall: float


class ClassMoments:
    """The locations within the boxes of the examples' one class, and all the others."""

    def __init__(self, examples: Examples, decoder: Decoder, progress: bool) -> None:
        inside, outside = Moments(examples.channels, 5), Moments(examples.channels, 0)
        for index in counted("fit", range(len(examples)), progress):
            rows, (targets, holds) = as_rows(examples.image(index))[0], _targets(examples, index, decoder)
            inside.add(rows[holds], targets[holds])
            outside.add(rows[~holds], targets[~holds, :0])
        (self.gram, self.cross), (others, _) = inside.sums(), outside.sums()
        self.counts = self.gram[-1, -1], others[-1, -1]
        if min(self.counts) < 2:
            raise InputError(f"the boxes of {examples.class_names[0]} must hold some locations, and leave some out")
        self.means, self.covariances = zip(spread(self.gram), spread(others), strict=True)
        self.covariance, self.gap = penalised(spread(self.gram + others)[1], RIDGE), self.means[0] - self.means[1]

    def fit(self, chosen: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For each row of channels: the ridge weights, and the best threshold and F1 if both sides are Gaussian."""
        block = self.covariance[chosen[:, :, None], chosen[:, None]]
        weights = torch.cholesky_solve(self.gap[chosen][..., None], torch.linalg.cholesky(block))[..., 0]
        wide = weights.new_zeros(len(chosen), len(self.gap)).scatter(1, chosen, weights)
        thresholds = (wide @ self.means[1])[:, None] + (wide @ self.gap)[:, None] * THRESHOLDS
        hits, alarms = (
            count * torch.special.ndtr(((wide @ mean)[:, None] - thresholds) / _deviation(wide, covariance))
            for count, mean, covariance in zip(self.counts, self.means, self.covariances, strict=True)
        )
        f1, best = (2 * hits / (hits + alarms + self.counts[0])).max(1)
        return weights, thresholds.gather(1, best[:, None])[:, 0], f1

    def circuit(self, channels: list[int]) -> ThresholdUnit:
        """Boxes and centerness come from the same channels, by ridge regression."""
        weights, threshold, _ = self.fit(torch.tensor([channels]))
        kept = [*channels, -1]
        placed = solve_ridge(self.gram[kept][:, kept], self.cross[kept], RIDGE)
        layers = [
            Linear(weights, -threshold),
            Linear(placed.weight[:4], placed.bias[:4]),
            centerness_logits(Linear(placed.weight[4:], placed.bias[4:])),
        ]
        return ThresholdUnit(channels, Linear(*map(torch.cat, zip(*layers, strict=True))))


def choose_greedily(moments: ClassMoments, count: int, seed: int) -> list[int]:
    """Each next channel explains the most of what those before it leave unexplained."""
    covariance, gap = moments.covariance.clone(), moments.gap.clone()
    chosen: list[int] = []
    for _ in range(count):
        gains = gap**2 / covariance.diagonal()
        gains[chosen] = -1
        chosen.append(best := int(gains.argmax()))
        share = covariance[best] / covariance[best, best]
        covariance, gap = covariance - share.outer(covariance[best]), gap - share * gap[best]
    return sorted(chosen)


def choose_by_evolution(moments: ClassMoments, count: int, seed: int) -> list[int]:
    """From random sets and the greedy one. Mutation grows while the best stands still, and shrinks when it moves."""
    random, channels = np.random.default_rng(seed), len(moments.gap)
    members = np.argsort(random.random((POPULATION, channels)))[:, :count]
    members[0] = choose_greedily(moments, count, seed)
    best, stalled, mutation = 0.0, 0, LEAST_MUTATION
    for _ in range(GENERATIONS):
        fitness = moments.fit(torch.from_numpy(members))[2].numpy()
        members = members[np.argsort(-fitness, kind="stable")]
        stalled, best = 0 if fitness.max() > best + 1e-5 else stalled + 1, max(best, fitness.max())
        if stalled == PATIENCE:
            break
        mutation = min(mutation * 1.2, MOST_MUTATION) if stalled else max(mutation / 1.2, LEAST_MUTATION)
        members[ELITE:] = _children(members, channels, mutation, random)[ELITE:]
    return sorted(members[0].tolist())


SEARCHES: dict[str, Callable[[ClassMoments, int, int], list[int]]] = {
    "greedy": choose_greedily,
    "evolve": choose_by_evolution,
}


@torch.no_grad()
def score_unit(head: Callable[[Tensor], tuple], examples: Examples, decoder: Decoder) -> Score:
    """`head` is a circuit, or a compiled one."""
    hits = fired = present = 0
    for index in range(len(examples)):
        fires = np.asarray(head(examples.image(index))[0]).ravel() >= 0
        holds = _targets(examples, index, decoder)[1].numpy()
        hits, fired, present = hits + int((fires & holds).sum()), fired + int(fires.sum()), present + int(holds.sum())
    return Score(2 * hits / max(fired + present, 1), hits / max(fired, 1), hits / max(present, 1))


def _children(ranked: np.ndarray, channels: int, mutation: float, random: np.random.Generator) -> np.ndarray:
    """A child takes mutated channels first, then those of both parents, then a uniform draw from those of either."""
    priority = random.random((len(ranked), channels))
    for winners in random.integers(len(ranked), size=(2, len(ranked), TOURNAMENT)).min(axis=2):
        priority[np.arange(len(ranked))[:, None], ranked[winners]] += 1
    priority += 3 * (random.random(priority.shape) < mutation / channels)
    return np.argsort(-priority)[:, : ranked.shape[1]]


def _targets(examples: Examples, index: int, decoder: Decoder) -> tuple[Tensor, Tensor]:
    boxes = boxes_in_frame(examples.rows[index][0], examples.category_ids, decoder)
    assigned = assign_fcos(*boxes, decoder, radius=np.inf)
    return torch.from_numpy(np.column_stack(assigned[1:])).float(), torch.from_numpy(assigned.class_index >= 0)


def _deviation(weights: Tensor, covariance: Tensor) -> Tensor:
    return (weights @ covariance * weights).sum(1, keepdim=True).clamp(min=1e-30).sqrt()
