"""The phases of training one head."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import msgspec
import torch
from torch import nn

from hcompile.errors import InputError
from hcompile.heads.models import LAYOUTS, CofiberHead, Layout, make_head
from hcompile.runtime.decode import Decoder
from hcompile.settings import Settings
from hcompile.terminal import progress_bar
from hcompile.train.batches import Batches, SampledLocations, whole_images
from hcompile.train.descent import Losses, ResumeCheckpoint, descend
from hcompile.train.examples import Examples, make_decoder
from hcompile.train.objectives import Fcos, Heatmap
from hcompile.train.recipe import Recipe

START_SHARE = 0.25  # of the steps, added to train the box32 that a bottleneck starts from
START_SPARSITY = 0.4
ROUNDED_SHARE = 0.5  # of the steps, added with rounded weights
ROUNDED_RATE = 0.3  # of the learning rate


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """The caller's own random numbers go on as if nothing had drawn any."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        yield


@dataclass
class Trainer:
    """`losses` gains an entry for each phase."""

    examples: Examples
    settings: Settings
    recipe: Recipe
    resume: ResumeCheckpoint = field(default_factory=ResumeCheckpoint)
    progress: bool = False
    label: str = ""
    losses: dict[str, Losses] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.recipe = self.recipe.resolved(len(self.examples))

    def train(self, layout: Layout, weight_bits: int | None = None, start: CofiberHead | None = None) -> CofiberHead:
        head = self.new_head(layout)
        objective, batches = self.loss_and_batches(head, make_decoder(self.settings, layout.bands))
        if layout.bottleneck:
            start_bottleneck(head, start or self.pruned_box32(objective, batches))
        if weight_bits:
            from hcompile.train import lowbit  # Brevitas takes seconds to import
        with lowbit.one_gain_a_band(head) if weight_bits else nullcontext():
            self.phase("train", head, objective, batches)
            if weight_bits:
                with lowbit.rounded_weights(head, weight_bits):
                    self.phase(f"{weight_bits}-bit", head, objective, batches, ROUNDED_SHARE, ROUNDED_RATE)
        return head.cpu()

    def train_module(self, module: nn.Module, decoder: Decoder) -> nn.Module:
        """Anyone's module, on whole images."""
        with seeded(self.recipe.seed):
            self.phase("train", module.to(self.recipe.device), *self.loss_and_batches(module, decoder))
        return module.cpu()

    def record(self, command: str, head: str) -> dict[str, Any]:
        """For the checkpoint."""
        return {
            "command": command,
            "head": head,
            "images": len(self.examples),
            "recipe": msgspec.structs.asdict(self.recipe),
        }

    def new_head(self, layout: Layout) -> CofiberHead:
        with seeded(self.recipe.seed):
            head = make_head(layout, self.examples.channels, len(self.examples.category_ids), self.settings)
        return head.to(self.recipe.device)

    def loss_and_batches(self, head: nn.Module, decoder: Decoder) -> tuple[Fcos, Batches]:
        kind = Heatmap if isinstance(head, CofiberHead) and head.layout.variant == "centernet" else Fcos
        objective = kind(self.examples.category_ids, decoder)
        if isinstance(head, CofiberHead) and not self.recipe.batch:
            return objective, SampledLocations(head, self.examples, objective, self.recipe)
        return objective, whole_images(self.examples, objective, self.recipe)

    def phase(
        self, name: str, head: nn.Module, objective: Fcos, batches: Batches, length: float = 1, rate: float = 1
    ) -> None:
        recipe = msgspec.structs.replace(self.recipe, learning_rate=self.recipe.learning_rate * rate)
        steps = max(1, round(recipe.count_steps(len(self.examples)) * length))
        with progress_bar(f"{self.label} {name}".strip(), steps, self.progress, "step") as bar:
            self.losses[name] = descend(name, head, objective, batches, recipe, steps, self.resume, bar)

    def pruned_box32(self, objective: Fcos, batches: Batches) -> CofiberHead:
        head = self.new_head(LAYOUTS["box32"])
        self.phase("start", head, objective, batches, START_SHARE)
        sizes = head.cls_weight.detach().abs()
        head.cls_weight.data *= sizes >= sizes.quantile(START_SPARSITY)
        return head


@torch.no_grad()
def start_bottleneck(head: CofiberHead, source: CofiberHead) -> None:
    """The top singular vectors of `source`'s prototypes. They are orthonormal, so least squares is one product."""
    width, channels = head.project.weight.shape
    if source.cls_weight.shape != (head.classes, channels) or len(source.scale_norms) != len(head.scale_norms):
        raise InputError(f"--start needs a linear or box32 head of {head.classes} classes and {channels} channels")
    source.to(head.cls_weight.device)
    # With fewer classes than the bottleneck is wide, the directions left over serve centerness and boxes.
    boxes = source.reg_hidden.weight if source.layout.hidden else source.reg_weight
    basis = torch.linalg.svd(torch.cat([source.cls_weight, source.ctr_weight / 100, boxes / 100])).Vh[:width]
    head.project.weight.copy_(basis)
    head.scale_norms.load_state_dict(source.scale_norms.state_dict())
    for name in ("cls", "ctr"):
        head.get_parameter(f"{name}_weight").copy_(source.get_parameter(f"{name}_weight") @ basis.T)
        head.get_parameter(f"{name}_bias").copy_(source.get_parameter(f"{name}_bias"))
