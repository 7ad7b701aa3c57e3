"""The optimiser's loop, and the checkpoint that lets it resume."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

from hcompile.compiler.frontend.tensorfile import load_safely
from hcompile.errors import InputError
from hcompile.outputs import replacing_file
from hcompile.train.batches import Batches, Minibatch
from hcompile.train.objectives import Criterion
from hcompile.train.recipe import GRADIENT_LIMIT, Recipe, learning_rate

FORMAT_VERSION = 1
SAVE_SECONDS = 5

Losses = list[list[float]]  # for each step: classes, boxes, centerness


class ResumeCheckpoint:
    """The state of each phase of one run. Without a path, nothing is kept."""

    def __init__(self, path: Path | None = None) -> None:
        self.path, self.saved_at = path, time.monotonic()
        self.phases: dict[str, Any] = {}
        if path and path.exists():
            content = load_safely(path, "resume checkpoint")
            if not isinstance(content, dict) or content.get("format_version") != FORMAT_VERSION:
                raise InputError(f"{path} is not a resume checkpoint in format {FORMAT_VERSION}; delete it")
            self.phases = content["phases"]

    def restore(self, phase: str, head: nn.Module, optimiser: torch.optim.Optimizer) -> Losses:
        if phase not in self.phases:
            return []
        head.load_state_dict(self.phases[phase]["head"])
        optimiser.load_state_dict(self.phases[phase]["optimiser"])
        return self.phases[phase]["losses"].tolist()

    def is_due(self) -> bool:
        return time.monotonic() - self.saved_at >= SAVE_SECONDS

    def save(self, phase: str, head: nn.Module, optimiser: torch.optim.Optimizer, losses: Losses) -> None:
        if self.path:
            state = {name: tensor.clone() for name, tensor in head.state_dict().items()}
            self.phases[phase] = {"head": state, "optimiser": optimiser.state_dict(), "losses": torch.tensor(losses)}
            with replacing_file(self.path) as draft:
                torch.save({"format_version": FORMAT_VERSION, "phases": self.phases}, draft)
        self.saved_at = time.monotonic()


def make_optimiser(head: nn.Module, recipe: Recipe) -> torch.optim.AdamW:
    """Only matrices and kernels decay: a bias holds the size of a typical box, or the rarity of a class."""
    decaying = [each for name, each in head.named_parameters() if each.ndim > 1 and "weight" in name]
    others = [each for each in head.parameters() if all(each is not other for other in decaying)]
    groups: list[dict[str, Any]] = [{"params": decaying, "weight_decay": recipe.weight_decay}, {"params": others}]
    return torch.optim.AdamW(groups, recipe.learning_rate, weight_decay=0, fused=True)


def take_step(optimiser: torch.optim.Optimizer, objective: Criterion, batch: Minibatch) -> list[float]:
    losses = objective.losses(*batch)
    if not losses.sum().isfinite():
        raise InputError("the loss is not finite; scale the features down, or lower --learning-rate")
    optimiser.zero_grad()
    losses.sum().backward()
    nn.utils.clip_grad_norm_([each for group in optimiser.param_groups for each in group["params"]], GRADIENT_LIMIT)
    optimiser.step()
    return losses.tolist()


def scheduled(optimiser: torch.optim.Optimizer, recipe: Recipe, start: int, steps: int) -> Iterator[int]:
    for step in range(start, steps):
        for group in optimiser.param_groups:
            group["lr"] = learning_rate(recipe, step, steps)
        yield step


def descend(
    phase: str,
    head: nn.Module,
    objective: Criterion,
    batches: Batches,
    recipe: Recipe,
    steps: int,
    resume: ResumeCheckpoint,
    bar: tqdm,
) -> Losses:
    optimiser = make_optimiser(head.train(), recipe)
    losses = resume.restore(phase, head, optimiser)
    bar.initial = len(losses)
    bar.update(len(losses))
    for step in scheduled(optimiser, recipe, len(losses), steps):
        losses.append(take_step(optimiser, objective, batches(head, step, steps)))
        bar.set_postfix(loss=f"{sum(losses[-1]):.3f}", refresh=False)
        bar.update()
        if step == steps - 1 or resume.is_due():
            resume.save(phase, head, optimiser, losses)
    head.eval()
    return losses
