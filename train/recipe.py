"""How a head is trained. The command's options are made from this."""

import math
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from hcompile.errors import InputError, reading, refuse_unused
from hcompile.settings import Given, convert_options

SEED = 42
WARM_UP = 0.03
GRADIENT_LIMIT = 5.0
DRAWS_AN_IMAGE = 256  # locations, in an epoch of the sampled recipe
LEAST_IMAGES = 500  # a smaller set is trained for as long as one of this size
DECAY, DECAY_STEPS = 7.0, 1000  # learning rate x weight decay x steps, for runs of at least this many steps
STEPS_A_ROOT, MOST_STEPS, LEAST_EPOCHS = 300, 6000, 4  # of the aligned recipe; a root is that of the images
EPOCHS = 8  # of the others

Count = Annotated[int, Meta(ge=1, le=10**9)]


class Recipe(msgspec.Struct, frozen=True, kw_only=True):
    name: str = "sampled"
    steps: Annotated[Count | None, Meta(description="optimiser steps (default: from the number of images)")] = None
    epochs: Annotated[Count | None, Meta(description="passes over the images, in place of --steps")] = EPOCHS
    batch: Annotated[Count | None, Meta(description="whole images a step (default: 4)")] = None
    locations: Annotated[int, Meta(ge=8, le=10**7, description="a step, for the sampled recipe")] = 1024
    learning_rate: Annotated[float, Meta(gt=0, le=10, description="at its peak (default: the recipe's)")] = 3e-3
    weight_decay: Annotated[
        Annotated[float, Meta(ge=0, le=100)] | None, Meta(description="AdamW's (default: the recipe's)")
    ] = None
    seed: Annotated[int, Meta(ge=0, le=2**32, description="for every random choice")] = SEED
    memory: Annotated[Count, Meta(description="MB of features that the sampled recipe holds at once")] = 2000
    device: Annotated[str, Meta(description="a torch device (default: cuda if there is one, else cpu)")] = "cpu"

    def count_steps(self, images: int) -> int:
        if self.steps:
            return self.steps
        if not self.batch:
            return math.ceil((self.epochs or EPOCHS) * max(images, LEAST_IMAGES) * DRAWS_AN_IMAGE / self.locations)
        epoch = math.ceil(images / self.batch)
        if self.epochs:
            return self.epochs * epoch
        return max(min(round(STEPS_A_ROOT * images**0.5), MOST_STEPS), LEAST_EPOCHS * epoch)

    def resolved(self, images: int) -> "Recipe":
        """With its steps and weight decay chosen. A few images need strong decay, and a long run on many does not."""
        steps = self.count_steps(images)
        decay = (
            DECAY / (self.learning_rate * max(steps, DECAY_STEPS)) if self.weight_decay is None else self.weight_decay
        )
        return msgspec.structs.replace(self, steps=steps, weight_decay=decay)


OPTIONS = [name for name in Recipe.__struct_fields__ if name != "name"]
RECIPES: dict[str, dict[str, Any]] = {
    "aligned": {"epochs": None, "batch": 4, "learning_rate": 6e-3, "weight_decay": 0.3},
    "sampled": {},
    "published": {"batch": 64, "learning_rate": 1e-3, "weight_decay": 1e-4},
}


def parse_recipe(name: str, given: Mapping[str, Any]) -> Recipe:
    """`given` overrides the named recipe. None stands for an option left out."""
    import torch

    if name not in RECIPES:
        raise InputError(f"there is no recipe {name!r}; choose from {', '.join(RECIPES)}")
    stated = {key: value for key, value in given.items() if value is not None}
    fields = {"name": name, "device": "cuda" if torch.cuda.is_available() else "cpu"} | RECIPES[name] | stated
    if "batch" in fields and "locations" in fields:
        raise InputError("a step takes either whole images, or --locations with --recipe sampled and no --batch")
    recipe = convert_options(fields, Recipe)
    if recipe.batch and "memory" in stated:
        refuse_unused("memory", "whole images are read as they are needed")
    if recipe.steps and "epochs" in stated and (recipe.batch or "memory" not in stated):
        refuse_unused("epochs", "--steps sets the length")
    with reading(f"from the device {recipe.device}", RuntimeError, AssertionError, ImportError):
        torch.zeros(1, device=recipe.device).item()
    return recipe


def learning_rate(recipe: Recipe, step: int, steps: int) -> float:
    """A linear warm-up, then half a cosine."""
    warm = math.ceil(WARM_UP * steps)
    share = (step + 1) / warm if step < warm else (1 + math.cos(math.pi * (step - warm) / (steps - warm))) / 2
    return recipe.learning_rate * share


def split_options(options: Mapping[str, Any]) -> tuple[Recipe, Given]:
    """The recipe, and the settings that were given."""
    rest = {name: value for name, value in options.items() if value is not None}
    own = {name: rest.pop(name) for name in OPTIONS if name in rest}
    is_sampled = "batch" not in own and own.keys() & {"locations", "memory"}
    return parse_recipe(rest.pop("recipe", "sampled" if is_sampled else "aligned"), own), Given(rest)
