"""The optimiser's loop, and the checkpoint that lets it resume."""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hcompile.compiler.frontend.tensorfile import load_safely
from hcompile.errors import InputError
from hcompile.heads.base import BuiltInHead
from hcompile.outputs import replacing_file
from hcompile.train.batches import StepLosses
from hcompile.train.recipe import GRADIENT_LIMIT, Recipe, learning_rate

FORMAT_VERSION = 2
SAVE_SECONDS, SAVE_BYTES = 5, 20_000_000  # a larger state is saved as much less often
AVERAGED_SHARE = 0.05  # of the steps: how far back the moving average of the weights reaches
VALIDATIONS, LEAST_STEPS_BETWEEN = 10, 50
WIDE_RATE = 0.25  # of the aligned recipe's learning rate: a step on each of so many weights adds up


@dataclass
class History:
    losses: list[list[float]] = field(default_factory=list)  # for each step, the loss's parts
    maps: dict[int, float] = field(default_factory=dict)  # on the validation images, after so many steps

    @property
    def best(self) -> int:
        """The last of the steps with the highest mAP."""
        return max(reversed(self.maps), key=self.maps.__getitem__, default=len(self.losses))


class ResumeCheckpoint:
    """The state of each phase of one run. Without a path, nothing is kept."""

    def __init__(self, path: Path | None = None) -> None:
        self.path, self.saved_at, self.size = path, time.monotonic(), 0
        self.phases: dict[str, Any] = {}
        if path and path.exists():
            content = load_safely(path, "resume checkpoint")
            if not isinstance(content, dict) or content.get("format_version") != FORMAT_VERSION:
                raise InputError(f"{path} is not a resume checkpoint in format {FORMAT_VERSION}; delete it")
            self.phases = content["phases"]

    def restore(self, phase: str, parts: dict[str, Any]) -> History:
        """`parts` are modules and an optimiser."""
        if phase not in self.phases:
            return History()
        for name, part in parts.items():
            part.load_state_dict(self.phases[phase][name])
        return History(self.phases[phase]["losses"].tolist(), self.phases[phase]["maps"])

    def is_due(self) -> bool:
        return time.monotonic() - self.saved_at >= SAVE_SECONDS * max(self.size / SAVE_BYTES, 1)

    def save(self, phase: str, parts: dict[str, Any], history: History) -> None:
        if self.path:
            self.phases[phase] = {name: copy.deepcopy(part.state_dict()) for name, part in parts.items()}
            self.phases[phase] |= {"losses": torch.tensor(history.losses), "maps": history.maps}
            with replacing_file(self.path) as draft:
                torch.save({"format_version": FORMAT_VERSION, "phases": self.phases}, draft)
            self.size = self.path.stat().st_size
        self.saved_at = time.monotonic()


def make_optimiser(head: nn.Module, recipe: Recipe) -> torch.optim.AdamW:
    """Only matrices and kernels decay: a bias holds the size of a typical box, or the rarity of a class."""
    wide = head.WIDE if isinstance(head, BuiltInHead) and recipe.name == "aligned" else ()
    groups: dict[tuple[bool, float], list[Tensor]] = {}
    for name, each in head.named_parameters():
        decays = each.ndim > 1 and "weight" in name
        groups.setdefault((decays, WIDE_RATE if decays and name.startswith(wide) else 1), []).append(each)
    listed = [
        {"params": parameters, "weight_decay": recipe.weight_decay if decays else 0, "share": share}
        for (decays, share), parameters in groups.items()
    ]
    return torch.optim.AdamW(listed, recipe.learning_rate, fused=True)


def minimise(optimiser: torch.optim.Optimizer, losses: Tensor) -> list[float]:
    """One step."""
    if not losses.sum().isfinite():
        raise InputError("the loss is not finite; scale the features down, or lower --learning-rate")
    optimiser.zero_grad()
    losses.sum().backward()
    parameters = [each for group in optimiser.param_groups for each in group["params"]]
    nn.utils.clip_grad_norm_(parameters, GRADIENT_LIMIT, foreach=True)
    optimiser.step()
    return losses.tolist()


def descend(
    phase: str,
    head: nn.Module,
    losses_at: StepLosses,
    validate: Callable[[nn.Module], float] | None,
    recipe: Recipe,
    steps: int,
    resume: ResumeCheckpoint,
    report: Callable[[History], None],
) -> History:
    """Leaves `head` with the moving average of its weights, as that was when it validated best."""
    optimiser, average, best = make_optimiser(head.train(), recipe), copy.deepcopy(head).eval(), copy.deepcopy(head)
    parts = {"head": head, "optimiser": optimiser, "average": average, "best": best}
    history, between = resume.restore(phase, parts), max(steps // VALIDATIONS, LEAST_STEPS_BETWEEN)
    pairs = list(zip(average.state_dict().values(), head.state_dict().values(), strict=True))
    for step in range(len(history.losses), steps):
        for group in optimiser.param_groups:
            group["lr"] = learning_rate(recipe, step, steps) * group["share"]
        history.losses.append(minimise(optimiser, losses_at(head, step, steps)))
        for averaged, latest in pairs:
            if averaged.is_floating_point():
                averaged.lerp_(latest, min(1, 1 / (AVERAGED_SHARE * steps)))
        if (steps - 1 - step) % between == 0 and (step >= between // 2 or step == steps - 1):
            history.maps |= {step + 1: validate(average)} if validate else {}
            if history.best == step + 1:
                best.load_state_dict(average.state_dict())
        report(history)
        if step == steps - 1 or resume.is_due():
            resume.save(phase, parts, history)
    head.eval().load_state_dict(best.state_dict())
    return history
