"""From labelled features to a trained checkpoint."""

import glob
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hcompile.compiler.frontend.checkpoint import read_checkpoint
from hcompile.data.features import FeaturesLike
from hcompile.errors import InputError
from hcompile.files import StrPath
from hcompile.heads.loading import load_head
from hcompile.heads.models import count_parameters, find_layout, settings_for
from hcompile.provenance import Provenance
from hcompile.terminal import complain, say
from hcompile.train import saving
from hcompile.train.descent import ResumeCheckpoint
from hcompile.train.examples import open_training_set
from hcompile.train.plots import plot_losses
from hcompile.train.recipe import split_options
from hcompile.train.trainer import Trainer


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
    if start and path.resolve() == Path(start).resolve():
        raise InputError(f"training would replace {start}, which it starts from; choose another -o")
    if not layout.hidden:
        given.refuse(["activation"], f"{head} has no hidden layer")
    parent = read_checkpoint(Path(start)) if start else None
    inherited = parent.provenance if parent else Provenance()
    examples, settings = open_training_set(annotations, features, given, limit, backbone=inherited.backbone)
    settings = settings_for(layout, settings)
    saving.check_output(path, "train", plot)
    source = load_head(parent, settings) if parent else None
    complain(*inherited.notes)
    weight_bits = given.get("weight_bits")
    run = examples.digest(head, settings, recipe, weight_bits, parent and parent.sha256)
    resume = ResumeCheckpoint(path.with_name(f"{path.name}.{run}.resume"))
    if progress and resume.phases:
        say(f"Resuming from {resume.path}")
    trainer = Trainer(examples, settings, recipe, resume, progress)
    module = trainer.train(layout, weight_bits, source)

    picture = plot_losses(trainer.losses)
    saving.check_output(path, "train", plot)
    saving.save_head(path, module, examples, settings, trainer.record("train", head), inherited)
    saving.save_plot(plot, picture)
    for finished in path.parent.glob(f"{glob.escape(path.name)}.{'[0-9a-f]' * len(run)}.resume"):
        finished.unlink()
    losses = [sum(step) for phase in trainer.losses.values() for step in phase]
    return Trained(path, plot, count_parameters(module), examples.class_names, losses)
