"""The phases of training one head."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import msgspec
import torch
from torch import nn

from hcompile.compiler.frontend.checkpoint import MAX_VALUES
from hcompile.errors import InputError
from hcompile.heads.base import BuiltInHead, Layout
from hcompile.heads.cofiber_family import CofiberHead
from hcompile.heads.models import LAYOUTS, count_parameters, decoder_for, make_head, module_of
from hcompile.runtime.decode import Decoder
from hcompile.settings import FRAME_LOGITS, Settings
from hcompile.terminal import progress_bar
from hcompile.train.alignment import Aligned
from hcompile.train.batches import SampledLocations, StepLosses, whole_images
from hcompile.train.blocks import with_blocks_of
from hcompile.train.descent import History, ResumeCheckpoint, descend
from hcompile.train.evaluation import evaluate, mean_precision
from hcompile.train.examples import Examples
from hcompile.train.objectives import Fcos, Heatmap, Objective
from hcompile.train.recipe import Recipe
from hcompile.train.reporting import Reporter
from hcompile.train.set_matching import SetMatching

START_SHARE = 0.25  # of the steps, added to train the box32 that a bottleneck starts from
START_SPARSITY = 0.4
ROUNDED_SHARE = 0.5  # of the steps, added with rounded weights
ROUNDED_RATE = 0.3  # of the learning rate
SAMPLE_IMAGES = 16  # that show a head the scale of its features
OBJECTIVES: dict[str, Callable[[Sequence[int], Decoder], Objective]] = {
    "aligned": Aligned,
    "fcos": Fcos,
    "heatmap": Heatmap,
    "set matching": SetMatching,
}


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """The caller's own random numbers go on as if nothing had drawn any."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        yield


def samples_locations(head: object) -> bool:
    """Whether a layout can learn from single locations, without those around them."""
    return isinstance(head, Layout) and issubclass(module_of(head), CofiberHead)


def check_recipe(recipe: Recipe, name: str, head: object) -> None:
    if not recipe.batch and not samples_locations(head):
        raise InputError(
            f"{name} needs whole images, not sampled locations; leave out --recipe sampled, --locations and --memory"
        )


def new_head(layout: Layout, examples: Examples, settings: Settings, recipe: Recipe) -> tuple[Any, Decoder]:
    layout = with_blocks_of(layout, examples.features)
    with seeded(recipe.seed):
        head = make_head(layout, examples.channels, len(examples.category_ids), settings)
    if (count := count_parameters(head)) > MAX_VALUES:
        raise InputError(f"the head would have {count:,} parameters here, and a checkpoint holds {MAX_VALUES:,}")
    return head.to(recipe.device), decoder_for(layout, settings)


@dataclass
class Trainer:
    """`validation` chooses the best weights, unless it is empty. `phases` gains each one's history."""

    examples: Examples
    validation: Examples
    settings: Settings
    recipe: Recipe
    resume: ResumeCheckpoint = field(default_factory=ResumeCheckpoint)
    progress: bool = False
    label: str = ""
    verbose: bool = False
    phases: dict[str, History] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.recipe = self.recipe.resolved(len(self.examples))

    @property
    def last_phase(self) -> History:
        return list(self.phases.values())[-1]

    def train(self, layout: Layout, weight_bits: int | None = None, start: BuiltInHead | None = None) -> BuiltInHead:
        head, decoder = new_head(layout, self.examples, self.settings, self.recipe)
        losses = self.losses_for(head, decoder)
        if layout.bottleneck:
            start_bottleneck(head, start or self.pruned_box32(losses))
        if weight_bits:
            from hcompile.train import lowbit  # Brevitas takes seconds to import
        with lowbit.one_gain_a_band(head) if weight_bits and isinstance(head, CofiberHead) else nullcontext():
            sample = self.examples.spread(SAMPLE_IMAGES).images().to(self.recipe.device)
            with head.training_form(head.own_blocks(sample)):
                self.phase("train", head, losses, decoder)
            if weight_bits:
                with lowbit.rounded_weights(head, weight_bits):
                    self.phase(f"{weight_bits}-bit", head, losses, decoder, ROUNDED_SHARE, ROUNDED_RATE)
        return head.cpu()

    def train_module(self, module: nn.Module, decoder: Decoder) -> nn.Module:
        """Anyone's module, on whole images."""
        with seeded(self.recipe.seed):
            self.phase("train", module.to(self.recipe.device), self.losses_for(module, decoder), decoder)
        return module.cpu()

    def record(self, command: str, head: str) -> dict[str, Any]:
        """For the checkpoint."""
        last = self.last_phase
        return {
            "command": command,
            "head": head,
            "images": len(self.examples),
            "recipe": msgspec.structs.asdict(self.recipe),
            "validation": {"images": len(self.validation), "step": last.best, "mAP": last.maps.get(last.best)},
        }

    def losses_for(self, head: nn.Module, decoder: Decoder) -> StepLosses:
        views, ids = self.examples.with_views(), self.examples.category_ids
        own = head.LOSS if isinstance(head, BuiltInHead) else None
        own = "set matching" if decoder.settings["box_form"] == FRAME_LOGITS else own
        objective = OBJECTIVES[own or ("aligned" if self.recipe.name == "aligned" else "fcos")](ids, decoder)
        if self.recipe.batch:
            return whole_images(views, objective, self.recipe)
        assert isinstance(head, CofiberHead) and isinstance(objective, Fcos)
        return SampledLocations(head, views, objective, self.recipe).losses

    def phase(
        self,
        name: str,
        head: nn.Module,
        losses: StepLosses,
        decoder: Decoder | None,
        length: float = 1,
        rate: float = 1,
    ) -> None:
        """Without a decoder, nothing is validated."""

        def validate(module: nn.Module) -> float:
            assert decoder
            return mean_precision(evaluate(lambda x: [y.cpu() for y in module(x.to(device))], self.validation, decoder))

        rate *= head.RATE if isinstance(head, BuiltInHead) and self.recipe.name == "aligned" else 1
        recipe = msgspec.structs.replace(self.recipe, learning_rate=self.recipe.learning_rate * rate)
        steps, device = max(1, round(recipe.count_steps(len(self.examples)) * length)), recipe.device
        with progress_bar(f"{self.label} {name}".strip(), steps, self.progress, "step") as bar:
            report, check = Reporter(name, steps, bar, self.verbose), validate if decoder and self.validation else None
            self.phases[name] = descend(name, head, losses, check, recipe, steps, self.resume, report)

    def pruned_box32(self, losses: StepLosses) -> CofiberHead:
        head, _ = new_head(LAYOUTS["box32"], self.examples, self.settings, self.recipe)
        self.phase("start", head, losses, None, START_SHARE)
        sizes = head.cls_weight.detach().abs()
        head.cls_weight.data *= sizes >= sizes.quantile(START_SPARSITY)
        return head


@torch.no_grad()
def start_bottleneck(head: CofiberHead, source: BuiltInHead) -> None:
    """The top singular vectors of `source`'s prototypes. They are orthonormal, so least squares is one product."""
    width, channels = head.project.weight.shape
    wanted = (head.classes, channels), len(head.scale_norms)
    if not isinstance(source, CofiberHead) or (source.cls_weight.shape, len(source.scale_norms)) != wanted:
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
