"""From labelled features to a trained checkpoint."""

import glob
import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hcompile.api.training_data import open_examples
from hcompile.compiler.frontend.checkpoint import read_checkpoint
from hcompile.data.features import FeaturesLike, fingerprint
from hcompile.errors import InputError
from hcompile.files import StrPath, sha256
from hcompile.heads.loading import load_head
from hcompile.heads.models import count_parameters, find_layout, settings_for
from hcompile.terminal import say
from hcompile.train import saving
from hcompile.train.descent import ResumeCheckpoint
from hcompile.train.examples import Examples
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
    examples, settings = open_examples(annotations, features, limit, given)
    settings = settings_for(layout, settings)
    saving.check_output(path, "train", plot)
    source = load_head(read_checkpoint(Path(start)), settings) if start else None
    weight_bits = settings.weight_bits if "weight_bits" in given else None
    run = _name_of_run(examples, head, settings, recipe, weight_bits, start and sha256(Path(start)))
    resume = ResumeCheckpoint(path.with_name(f"{path.name}.{run}.resume"))
    if progress and resume.phases:
        say(f"Resuming from {resume.path}")
    trainer = Trainer(examples, settings, recipe, resume, progress)
    module = trainer.train(layout, weight_bits, source)

    picture = plot_losses(trainer.losses)
    saving.check_output(path, "train", plot)
    saving.save_head(path, module, examples, settings, trainer.record("train", head))
    saving.save_plot(plot, picture)
    for finished in path.parent.glob(f"{glob.escape(path.name)}.{'[0-9a-f]' * len(run)}.resume"):
        finished.unlink()
    losses = [sum(step) for phase in trainer.losses.values() for step in phase]
    return Trained(path, plot, count_parameters(module), examples.class_names, losses)


def _name_of_run(examples: Examples, *choices: object) -> str:
    """Differs when the labels, the choices, or a sample of the features do."""
    looked_at = [fingerprint(examples.features[row]) for _, row in examples.rows[:: max(1, len(examples) // 64)]]
    return hashlib.sha256(repr([examples.rows, examples.category_ids, looked_at, choices]).encode()).hexdigest()[:8]
