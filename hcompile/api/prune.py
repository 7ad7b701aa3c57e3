"""From a checkpoint to a sparser one with nearly the same mAP."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from hcompile.compiler.frontend.checkpoint import read_checkpoint
from hcompile.compiler.frontend.head import read_head
from hcompile.data.features import FeaturesLike
from hcompile.data.leakage import refuse_training_images
from hcompile.data.sources import FeatureReader, Requirements
from hcompile.errors import InputError
from hcompile.files import StrPath
from hcompile.heads.loading import load_head
from hcompile.settings import Given, parse_share
from hcompile.terminal import complain, progress_bar
from hcompile.train import saving
from hcompile.train.bisection import CONFIRMATION, METHODS, SEARCH, Evaluator, Trial, prune
from hcompile.train.examples import Examples, open_examples
from hcompile.train.plots import plot_sparsity
from hcompile.train.recipe import parse_recipe
from hcompile.train.sparsity import count_nonzero
from hcompile.verify import tables
from hcompile.verify.report import Interval
from hcompile.verify.scoring import paired_interval, resampled_maps
from hcompile.verify.tables import Table, percentage


@dataclass(frozen=True)
class Pruned:
    path: Path
    plot: Path
    nonzero: int
    trials: list[Trial]  # every head that was scored, in order; the first two are the head as it was
    interval: Interval | None  # of the change in mAP on the confirmation images

    def table(self) -> Table:
        maps = {(trial.nonzero, trial.images): percentage(trial.mAP) for trial in self.trials}
        change = tables.change(self.interval)
        rows = [["head", "nonzero", "search mAP %", "confirmation mAP %", "change there (99%)"]]
        for name, nonzero, last in (("before", self.trials[0].nonzero, "-"), ("after", self.nonzero, change)):
            rows.append([name, f"{nonzero:,}", maps[nonzero, SEARCH], maps[nonzero, CONFIRMATION], last])
        return rows


def prune_head(
    model: StrPath,
    output: StrPath | None = None,
    *,
    annotations: StrPath,
    features: FeaturesLike,
    keep: float | str = "95%",
    method: str = "tuned",
    tune_features: FeaturesLike | None = None,
    limit: int | None = None,
    seed: int | None = None,
    progress: bool = False,
    **settings: Any,
) -> Pruned:
    """Zero as many weights as leaves `keep` of the mAP, on each of two halves of the images."""
    source = Path(model)
    path = Path(output or source.with_name(f"{source.stem}_pruned.pt"))
    plot, share = path.with_suffix(".sparsity.png"), parse_share(keep, "--keep")
    recipe = parse_recipe("sampled", {"seed": seed, "device": "cpu"})
    if method not in METHODS:
        raise InputError(f"there is no method {method!r}; choose from {', '.join(METHODS)}")
    if method != "tuned" and tune_features is not None:
        raise InputError(f"--tune-features does not go with --method {method}, which changes no weight that it keeps")
    if path.resolve() == source.resolve():
        raise InputError(f"pruning would replace {source}; choose another -o")
    checkpoint, stated = read_checkpoint(source), read_head(source, Given(settings))
    if method == "tuned" and checkpoint.settings.get("weight_bits", 8) < 8:
        raise InputError(f"tuning would move the weights of {source} off their integer grid; use --method joint")
    head, needs = load_head(checkpoint, stated.settings), Requirements.of_head(stated.settings, stated.provenance)
    examples = open_examples(
        annotations, features, needs, limit, lambda each: each.category_ids(head.classes, stated.class_names)
    )
    graph, _, found = stated.on_grid(examples.features.grid, sample=examples.features[0])
    examples.features.check_channels(graph.input.channels)
    refuse_training_images(examples.features, examples.rows, stated.provenance.training_images)
    head.settings = resolved = msgspec.structs.replace(stated.settings, grid=found.grid, box_form=found.box_form)
    saving.check_output(path, "prune", plot)

    halves = dict(zip((SEARCH, CONFIRMATION), examples.split(0.5, recipe.seed), strict=True))
    needs = replace(needs, grid=resolved.grid, backbone=needs.backbone or examples.features.record)
    tuning = halves[SEARCH] if tune_features is None else _apart(tune_features, halves[CONFIRMATION], needs)
    complain(*stated.provenance.notes)
    with progress_bar("prune", None, progress) as bar:
        evaluator = Evaluator(halves, share, bar)
        head = prune(head, method, evaluator, tuning)
    nonzero, before, after = count_nonzero(head), evaluator.originals[CONFIRMATION], evaluator.accepted[CONFIRMATION]
    curves = {f"{name} images": [trial[1:3] for trial in evaluator.trials if trial.images == name] for name in halves}
    picture = plot_sparsity(curves, share, nonzero)
    record = {"command": "prune", "method": method, "keep": share, "from": checkpoint.sha256}
    names, ids = stated.class_names or examples.class_names, stated.category_ids or examples.category_ids
    tuned = method == "tuned" and nonzero < evaluator.trials[0].nonzero
    learned = replace(tuning, rows=tuning.rows if tuned else [], class_names=names, category_ids=ids)
    parent = msgspec.structs.replace(stated.provenance, backbone=needs.backbone)
    saving.save_head(path, head, learned, resolved, record, parent)
    saving.save_plot(plot, picture)
    return Pruned(
        path, plot, nonzero, evaluator.trials, paired_interval(resampled_maps(before), resampled_maps(after), before)
    )


def _apart(features: FeaturesLike, confirmation: Examples, needs: Requirements) -> Examples:
    """Unlabelled images, less any that are to confirm the result."""
    source, rows = FeatureReader().open(needs, features)
    source.check_channels(confirmation.channels)
    tuning = replace(confirmation, features=source, rows=rows).unlike(confirmation)
    if not tuning.rows:
        raise InputError(f"{source.label} holds only images that are kept for confirmation")
    return tuning
