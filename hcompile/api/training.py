"""From labelled features to a trained checkpoint."""

import glob
import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from torch import nn

from hcompile.api.compiling import StrPath
from hcompile.api.data import open_scored_features
from hcompile.compiler.checkpoint import read_checkpoint
from hcompile.errors import InputError
from hcompile.files import sha256
from hcompile.heads import saving
from hcompile.heads.descent import Journal
from hcompile.heads.examples import Examples, check_labels, labelled_categories
from hcompile.heads.models import Layout, find_layout
from hcompile.heads.plots import plot_losses
from hcompile.heads.recipe import Recipe, parse_recipe
from hcompile.heads.training import Trainer
from hcompile.runtime.sources import FeaturesLike, fingerprint, open_features
from hcompile.settings import Settings, parse_settings
from hcompile.terminal import complain
from hcompile.verify.dataset import Dataset
from hcompile.verify.labels import read_dataset


@dataclass(frozen=True)
class Trained:
    path: Path
    plot: Path
    parameters: int
    class_names: list[str]
    losses: list[float]  # one a step


def train_head(
    head: str = "box32",
    output: StrPath = "model.pt",
    *,
    annotations: StrPath,
    features: FeaturesLike,
    limit: int | None = None,
    start: StrPath | None = None,
    progress: bool = False,
    **options: Any,
) -> Trained:
    """Train a head, and write its checkpoint and loss plot. After an interruption, the same call resumes.

    `options` are `recipe` (a name), the fields of `Recipe`, and those of `Settings`. With `weight_bits`, training is
    quantization-aware.
    """
    layout, path, plot = find_layout(head), Path(output), Path(output).with_suffix(".loss.png")
    recipe, given = split_options(options)
    if start and not layout.bottleneck:
        raise InputError(f"--start is for a head with a bottleneck, and {head} has none")
    examples, settings = open_examples(annotations, features, limit, given)
    settings = settings_for(layout, settings)
    saving.check_output(path, "train", plot)
    source = saving.load_head(read_checkpoint(Path(start)), settings) if start else None
    weight_bits = settings.weight_bits if "weight_bits" in given else None
    run = _name_of_run(examples, head, settings, recipe, weight_bits, start and sha256(Path(start)))
    journal = Journal(path.with_name(f"{path.name}.{run}.resume"))
    trainer = Trainer(examples, settings, recipe, journal, progress)
    module = trainer.train(layout, weight_bits, source)

    picture = plot_losses(trainer.losses)
    saving.check_output(path, "train", plot)
    saving.save_head(path, module, examples, settings, describe_training("train", head, trainer))
    saving.save_plot(plot, picture)
    for finished in path.parent.glob(f"{glob.escape(path.name)}.{'[0-9a-f]' * len(run)}.resume"):
        finished.unlink()
    losses = [sum(step) for phase in trainer.losses.values() for step in phase]
    return Trained(path, plot, count_parameters(module), examples.class_names, losses)


def split_options(options: Mapping[str, Any]) -> tuple[Recipe, dict[str, Any]]:
    """The recipe, and the settings that were given."""
    rest = {name: value for name, value in options.items() if value is not None}
    own = {name: rest.pop(name, None) for name in Recipe.__struct_fields__}
    return parse_recipe(rest.pop("recipe", "sampled"), own), rest


def open_examples(
    annotations: StrPath,
    features: FeaturesLike,
    limit: int | None,
    given: Mapping[str, Any],
    categories: Callable[[Dataset], list[int]] = labelled_categories,
    training: bool = True,
) -> tuple[Examples, Settings]:
    """The settings take their grid from the features, and their letterbox too if a cache records it.

    Of a whole export, `training` chooses between the train and the validation split.
    """
    dataset, settings = read_dataset(Path(annotations), training), parse_settings(given)
    if not given.get("letterbox"):
        settings = parse_settings({**given, "letterbox": open_features(features, settings.grid).letterbox})
    source = open_scored_features(features, None, None, dataset, settings, settings.grid, limit)
    rows = dataset.rows_in(source)
    for note in check_labels(dataset, [sample for sample, _ in rows], limit):
        complain(note)
    ids = categories(dataset)
    names = [dataset.categories.get(id_, f"class {id_}") for id_ in ids]
    examples = Examples(source, rows[:limit], ids, names, len(source[rows[0][1]]))
    return examples, msgspec.structs.replace(settings, grid=source.grid)


def settings_for(layout: Layout, settings: Settings) -> Settings:
    if settings.bands not in (None, layout.bands):
        raise InputError(f"this head has {layout.bands} bands, not {settings.bands}")
    return msgspec.structs.replace(settings, activation=(settings.activation or "gelu") if layout.hidden else None)


def describe_training(command: str, head: str, trainer: Trainer) -> dict[str, Any]:
    recipe = msgspec.structs.asdict(trainer.recipe)
    return {"command": command, "head": head, "images": len(trainer.examples), "recipe": recipe}


def count_parameters(module: nn.Module) -> int:
    return sum(each.numel() for each in module.parameters())


def _name_of_run(examples: Examples, *choices: object) -> str:
    """Differs when the labels, the choices, or a sample of the features do."""
    looked_at = [fingerprint(examples.features[row]) for _, row in examples.rows[:: max(1, len(examples) // 64)]]
    return hashlib.sha256(repr([examples.rows, examples.category_ids, looked_at, choices]).encode()).hexdigest()[:8]
