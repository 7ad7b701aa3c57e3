"""What each training step sees. That depends on the seed and the step alone, so a resumed run repeats it exactly."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hcompile.errors import InputError
from hcompile.heads.base import Outputs
from hcompile.heads.cofiber_family import CofiberHead
from hcompile.train.examples import Examples
from hcompile.train.objectives import Fcos, Objective
from hcompile.train.recipe import Recipe

POSITIVE_SHARE = 0.25


class Minibatch(NamedTuple):
    """One entry a location."""

    outputs: Outputs
    targets: Tensor
    weights: Tensor


StepLosses = Callable[[Any, int, int], Tensor]  # of a head, at a step of so many


def whole_images(examples: Examples, objective: Objective, recipe: Recipe) -> StepLosses:
    """Any module can learn from these. Nothing is held in memory between steps."""
    size = min(recipe.batch or 1, len(examples))

    def losses(head: nn.Module, step: int, steps: int) -> Tensor:
        epoch, position = divmod(step, math.ceil(len(examples) / size))
        order = np.random.default_rng([recipe.seed, epoch]).permutation(len(examples))
        chosen = examples.subset(order.take(np.arange(size) + position * size, mode="wrap"))
        return objective.image_losses(head(chosen.images().to(recipe.device)), chosen.samples)

    return losses


class Pool:
    """Some images' inputs in float16, band by band, with their targets."""

    @torch.no_grad()
    def __init__(self, head: CofiberHead, examples: Examples, objective: Fcos, device: str) -> None:
        for index, sample in enumerate(examples.samples):
            inputs = head.inputs(examples.image(index).to(device))
            targets, holds = objective.targets(sample)
            if not index:
                self.inputs = [rows.new_empty(len(examples), *rows.shape[1:], dtype=torch.half) for rows in inputs]
                self.targets = inputs[0].new_empty(len(examples), *targets.shape)
                positive = np.empty((len(examples), len(holds)), bool)
            for stored, rows in zip(self.inputs, inputs, strict=True):
                stored[index] = rows[0]
            self.targets[index], positive[index] = targets, holds.cpu().numpy()
        self.starts = np.cumsum([0, *(rows.shape[1] for rows in self.inputs)])
        # Numbered location by location, then image by image, so that sorting a draw groups it by band.
        self.kinds = [np.flatnonzero(positive.T), np.flatnonzero(~positive.T)]

    def draw(self, head: CofiberHead, count: int, random: np.random.Generator) -> Minibatch:
        positives, negatives = self.kinds
        most = math.ceil(count * max(POSITIVE_SHARE, len(positives) / (len(positives) + len(negatives))))
        first = random.choice(positives, min(most, len(positives)), replace=False)
        second = random.choice(negatives, min(count - len(first), len(negatives)), replace=False)
        # These weights make the loss an unbiased estimate of the loss on every location.
        weight = len(negatives) / max(len(second), 1) * (len(first) / len(positives) if len(first) else 1)
        drawn = np.concatenate([first, second])
        order = np.argsort(drawn)
        location, image = np.divmod(drawn[order], len(self.targets))
        edges = np.searchsorted(location, self.starts)

        def gather(stored: Tensor, part: slice, start: int) -> Tensor:
            rows = torch.from_numpy(image[part] * stored.shape[1] + location[part] - start)
            return stored.flatten(0, 1).index_select(0, rows.to(stored.device)).float()

        inputs = [gather(rows, slice(*edges[k : k + 2]), self.starts[k])[None] for k, rows in enumerate(self.inputs)]
        classes, boxes, centerness = head.predict(inputs)
        weights = self.targets.new_tensor(np.where(order < len(first), 1, weight))
        return Minibatch((classes[0], boxes[0], centerness[0]), gather(self.targets, slice(None), 0), weights)


class SampledLocations:
    """Draws from all the images at once if they fit in memory, and else from one shuffled chunk after another."""

    def __init__(self, head: CofiberHead, examples: Examples, objective: Fcos, recipe: Recipe) -> None:
        self.examples, self.objective, self.recipe = examples, objective, recipe
        with torch.no_grad():
            inputs = head.inputs(examples.image(0).to(recipe.device))
            size = 2 * sum(rows.numel() for rows in inputs) + objective.targets(examples.samples[0])[0].nbytes
        self.chunks = math.ceil(len(examples) / max(1, recipe.memory * 10**6 // size))
        self.held: dict[int, Pool] = {}

    def __call__(self, head: CofiberHead, step: int, steps: int) -> Minibatch:
        if steps < self.chunks:
            raise InputError(f"{steps} steps cannot visit all {self.chunks} chunks; raise --steps or --memory")
        passes = min(self.recipe.epochs or 1, steps // self.chunks) if self.chunks > 1 else 1
        visit = step * passes * self.chunks // steps
        if visit not in self.held:
            self.held.clear()
            order = np.random.default_rng([self.recipe.seed, visit // self.chunks]).permutation(len(self.examples))
            chunk = self.examples.subset(np.sort(order[visit % self.chunks :: self.chunks]))
            self.held[visit] = Pool(head, chunk, self.objective, self.recipe.device)
        return self.held[visit].draw(head, self.recipe.locations, np.random.default_rng([self.recipe.seed, step]))

    def losses(self, head: CofiberHead, step: int, steps: int) -> Tensor:
        return self.objective.losses(*self(head, step, steps))
