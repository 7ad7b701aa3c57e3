"""From labelled images, or their features, to a trained checkpoint."""

import glob
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hcompile.compiler.frontend.checkpoint import read_checkpoint
from hcompile.data.backbone import BackboneLike, parse_blocks
from hcompile.data.features import FeaturesLike
from hcompile.data.sources import FeatureReader
from hcompile.errors import InputError, refuse_unused
from hcompile.files import StrPath
from hcompile.heads.base import Layout
from hcompile.heads.loading import load_head
from hcompile.heads.models import DEFAULT_HEAD, count_parameters, find_layout, module_of, settings_for
from hcompile.provenance import Provenance, format_blocks
from hcompile.terminal import complain, say
from hcompile.train import caching, saving
from hcompile.train.blocks import blocks_read, blocks_to_make
from hcompile.train.descent import ResumeCheckpoint
from hcompile.train.examples import Examples, open_training_set, open_validation_set
from hcompile.train.plots import plot_history
from hcompile.train.recipe import split_options
from hcompile.train.trainer import Trainer, check_recipe, new_head, start_bottleneck
from hcompile.train.validation import hold_out


@dataclass(frozen=True)
class Trained:
    path: Path
    plot: Path
    parameters: int
    class_names: list[str]
    losses: list[float]  # one a step
    head: str
    maps: dict[int, float]  # on the validation images, after so many steps of the last phase
    best_step: int  # whose weights were kept


def train_head(
    head: str | None = None,
    output: StrPath = "model.pt",
    *,
    annotations: StrPath,
    features: FeaturesLike | None = None,
    images: StrPath | None = None,
    backbone: BackboneLike | None = None,
    blocks: str | Sequence[int] | None = None,
    views: int | None = None,
    compiled: bool = False,
    cache: StrPath | None = None,
    val_annotations: StrPath | None = None,
    val_features: FeaturesLike | None = None,
    val_images: StrPath | None = None,
    limit: int | None = None,
    start: StrPath | None = None,
    progress: bool = False,
    **options: Any,
) -> Trained:
    """Train a head, and write its best weights and a plot. After an interruption, the same call resumes.

    Without `features`, the `backbone` makes them, and they are cached. `options` are `recipe` (a name), the fields of
    `Recipe`, and those of `Settings`. With `weight_bits`, training is quantization-aware.
    """
    recipe, given = split_options(options)
    head = head or (DEFAULT_HEAD if recipe.batch else "box32")
    layout, path, plot = find_layout(head), Path(output), Path(output).with_suffix(".loss.png")
    check_recipe(recipe, head, layout)
    if start and not layout.bottleneck:
        raise InputError(f"--start is for a head with a bottleneck, and {head} has none")
    if start and path.resolve() == Path(start).resolve():
        raise InputError(f"training would replace {start}, which it starts from; choose another -o")
    if not layout.hidden:
        given.refuse(["activation"], f"{head} has no hidden layer")
    if module_of(layout).BOX_FORM != "logs":
        given.refuse(["box_form", "box_units"], f"the boxes of {head} are shares of the frame")
    if not val_annotations:
        _refuse("it needs --val-annotations", val_features=val_features, val_images=val_images)
    if features is not None:
        _refuse("the --features are made already", blocks=blocks, views=views, compiled=compiled or None)
    if features is not None and (val_features is not None or not val_annotations):
        _refuse("no features are made", cache=cache)
    parent = read_checkpoint(Path(start)) if start else None
    inherited = parent.provenance if parent else Provenance()
    if features is None and backbone is None and not inherited.backbone:
        raise InputError("give a --backbone to make features with, or --features that are made already")

    reader, stacked = FeatureReader(backbone), parse_blocks(blocks)
    if inherited.backbone:
        _refuse("the head to start from has its own", blocks=blocks)
        stacked = None
    elif features is None:
        stacked = blocks_to_make(layout, reader.given, stacked)
    examples, settings = open_training_set(
        annotations, features, given, limit, backbone=inherited.backbone, images=images, reader=reader, blocks=stacked
    )
    named = None
    if val_annotations:
        named = open_validation_set(val_annotations, val_features, examples, settings, val_images, reader)
    reader.check_backbone(examples.features.record)
    settings, weight_bits = settings_for(layout, settings), given.get("weight_bits")
    source = load_head(parent, settings) if parent else None
    trial, _ = new_head(layout, examples, settings, recipe)  # so that no fault waits until the features are made
    if source:
        start_bottleneck(trial, source)
    saving.check_output(path, "train", plot)
    complain(*inherited.notes)

    examples, named = caching.cache_sets(examples, named, Path(cache or caching.FOLDER), views, compiled, progress)
    learned, validation = (examples, named.apart_from(examples)) if named else hold_out(examples, recipe.seed)
    choices = head, settings, recipe, weight_bits, parent and parent.sha256, len(learned.with_views())
    run = learned.digest(*choices, validation.digest())
    resume = ResumeCheckpoint(path.with_name(f"{path.name}.{run}.resume"))
    if progress:
        say(*_plan(layout, learned, validation), *[f"Resuming from {resume.path}"] * bool(resume.phases))
    trainer = Trainer(learned, validation, settings, recipe, resume, progress, verbose=progress)
    module = trainer.train(layout, weight_bits, source)

    picture, last = plot_history(trainer.phases), trainer.last_phase
    saving.check_output(path, "train", plot)
    notes = [f"its weights were chosen on {val_annotations}, so its mAP there is a little flattering"]
    record = trainer.record("train", head)
    saving.save_head(path, module, examples, settings, record, inherited, notes if val_annotations else ())
    saving.save_plot(plot, picture)
    for finished in path.parent.glob(f"{glob.escape(path.name)}.{'[0-9a-f]' * len(run)}.resume"):
        finished.unlink()
    losses = [sum(step) for phase in trainer.phases.values() for step in phase.losses]
    return Trained(path, plot, count_parameters(module), examples.class_names, losses, head, last.maps, last.best)


def _refuse(reason: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None:
            refuse_unused(name, reason)


def _plan(layout: Layout, learned: Examples, validation: Examples) -> Iterator[str]:
    views, record = len(learned.with_views()), learned.features.record
    training = f"Training on {len(learned):,} images" + f" in {views:,} views" * (views > len(learned))
    yield training + (f", and validating on {len(validation):,} others" if validation else ", too few to validate on")
    if record and (read := blocks_read(layout, record.blocks)) != record.blocks:
        yield f"Of the blocks {format_blocks(record.blocks)}, this head reads {format_blocks(read)}"
