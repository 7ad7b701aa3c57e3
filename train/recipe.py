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

Count = Annotated[int, Meta(ge=1, le=10**9)]


class Recipe(msgspec.Struct, frozen=True, kw_only=True):
    steps: Annotated[Count | None, Meta(description="optimiser steps (default: from --epochs)")] = None
    epochs: Annotated[Count, Meta(description="passes over the images")] = 8
    batch: Annotated[Count | None, Meta(description="whole images a step, in place of sampled locations")] = None
    locations: Annotated[int, Meta(ge=8, le=10**7, description="sampled locations a step")] = 1024
    learning_rate: Annotated[float, Meta(gt=0, le=10, description="at its peak")] = 3e-3
    weight_decay: Annotated[
        Annotated[float, Meta(ge=0, le=100)] | None, Meta(description="AdamW's (default: from the steps)")
    ] = None
    seed: Annotated[int, Meta(ge=0, le=2**32, description="for every random choice")] = SEED
    memory: Annotated[Count, Meta(description="MB of features to hold at once; more are streamed")] = 2000
    device: Annotated[str, Meta(description="a torch device (default: cuda if there is one, else cpu)")] = "cpu"

    def count_steps(self, images: int) -> int:
        if self.batch:
            return self.steps or self.epochs * math.ceil(images / self.batch)
        return self.steps or math.ceil(self.epochs * max(images, LEAST_IMAGES) * DRAWS_AN_IMAGE / self.locations)

    def resolved(self, images: int) -> "Recipe":
        """With its steps and weight decay chosen. A few images need strong decay, and a long run on many does not."""
        steps = self.count_steps(images)
        decay = (
            DECAY / (self.learning_rate * max(steps, DECAY_STEPS)) if self.weight_decay is None else self.weight_decay
        )
        return msgspec.structs.replace(self, steps=steps, weight_decay=decay)


RECIPES: dict[str, dict[str, Any]] = {
    "sampled": {},
    "published": {"batch": 64, "learning_rate": 1e-3, "weight_decay": 1e-4},
}


def parse_recipe(name: str, given: Mapping[str, Any]) -> Recipe:
    """`given` overrides the named recipe. None stands for an option left out."""
    import torch

    if name not in RECIPES:
        raise InputError(f"there is no recipe {name!r}; choose from {', '.join(RECIPES)}")
    stated = {key: value for key, value in given.items() if value is not None}
    fields = {"device": "cuda" if torch.cuda.is_available() else "cpu"} | RECIPES[name] | stated
    if "batch" in fields and "locations" in fields:
        raise InputError("a step takes either whole images (--batch, or the published recipe) or --locations")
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
    own = {name: rest.pop(name, None) for name in Recipe.__struct_fields__}
    return parse_recipe(rest.pop("recipe", "sampled"), own), Given(rest)
