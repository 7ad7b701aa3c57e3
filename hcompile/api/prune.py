"""From a checkpoint to a sparser one with nearly the same mAP."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from hcompile.api.training_data import open_examples
from hcompile.compiler.frontend.checkpoint import read_checkpoint
from hcompile.compiler.frontend.head import read_head
from hcompile.data.dataset import unlabelled_rows
from hcompile.data.features import FeaturesLike, open_features
from hcompile.errors import InputError
from hcompile.files import StrPath
from hcompile.heads.loading import load_head
from hcompile.heads.models import CofiberHead
from hcompile.settings import parse_settings, parse_share
from hcompile.terminal import progress_bar
from hcompile.train import saving
from hcompile.train.bisection import CONFIRMATION, SEARCH, Evaluator, Trial, bisect
from hcompile.train.examples import Examples
from hcompile.train.plots import plot_sparsity
from hcompile.train.recipe import Recipe, parse_recipe
from hcompile.train.sparsity import TUNING, by_magnitude, by_tuning, count_nonzero
from hcompile.verify import tables
from hcompile.verify.report import Interval
from hcompile.verify.scoring import paired_interval, resampled_maps
from hcompile.verify.tables import Table, percentage

METHODS = ("tuned", "joint", "per-tensor")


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
    recipe = parse_recipe("sampled", TUNING | {"seed": seed, "device": "cpu"})
    if method not in METHODS:
        raise InputError(f"there is no method {method!r}; choose from {', '.join(METHODS)}")
    if method != "tuned" and tune_features is not None:
        raise InputError(f"--tune-features does not go with --method {method}, which changes no weight that it keeps")
    if path.resolve() == source.resolve():
        raise InputError(f"pruning would replace {source}; choose another -o")
    checkpoint, stated = read_checkpoint(source), read_head(source, settings)
    if method == "tuned" and checkpoint.settings.get("weight_bits", 8) < 8:
        raise InputError(f"tuning would move the weights of {source} off their integer grid; use --method joint")
    head = load_head(checkpoint, stated.settings)
    given = msgspec.structs.asdict(stated.settings) | {"grid": parse_settings(settings).grid}
    examples, resolved = open_examples(
        annotations,
        features,
        limit,
        given,
        lambda each: each.category_ids(head.classes, stated.class_names),
        training=False,
    )
    head.settings = resolved
    if (channels := stated.on_grid(resolved.grid)[0].input.channels) != examples.channels:
        raise InputError(f"the head takes {channels} channels, but {examples.features.label} has {examples.channels}")
    saving.check_output(path, "prune", plot)

    halves = dict(zip((SEARCH, CONFIRMATION), examples.split(0.5, recipe.seed), strict=True))
    tuning = (
        halves[SEARCH] if tune_features is None else _apart(tune_features, halves[CONFIRMATION], resolved.letterbox)
    )
    with progress_bar("prune", None, progress) as bar:
        evaluator = Evaluator(halves, share, bar)
        head = _prune(head, method, evaluator, tuning, recipe)
    nonzero, before, after = count_nonzero(head), evaluator.originals[CONFIRMATION], evaluator.accepted[CONFIRMATION]
    curves = {f"{name} images": [trial[1:3] for trial in evaluator.trials if trial.images == name] for name in halves}
    picture = plot_sparsity(curves, share, nonzero)
    record = {"command": "prune", "method": method, "keep": share, "from": checkpoint.sha256}
    names, ids = stated.class_names or examples.class_names, stated.category_ids or examples.category_ids
    saving.save_head(path, head, replace(examples, class_names=names, category_ids=ids), resolved, record)
    saving.save_plot(plot, picture)
    return Pruned(
        path, plot, nonzero, evaluator.trials, paired_interval(resampled_maps(before), resampled_maps(after), before)
    )


def _prune(head: CofiberHead, method: str, evaluator: Evaluator, tuning: Examples, recipe: Recipe) -> CofiberHead:
    for images in evaluator.sets:
        evaluator.passes(head, images)
    if method == "tuned":
        return bisect(by_tuning(head, tuning, recipe), evaluator)
    sizes = {name: weight.numel() for name, weight in head.matrices().items()}
    largest_first = sorted(sizes, key=lambda name: -sizes[name])
    for names in [largest_first] if method == "joint" else [[name] for name in largest_first]:
        head = bisect(by_magnitude(head, names), evaluator)
    return head


def _apart(features: FeaturesLike, confirmation: Examples, letterbox: str) -> Examples:
    """Unlabelled images, less any that are to confirm the result."""
    source = open_features(features, confirmation.features.grid)
    source.check_letterbox(letterbox)
    tuning = replace(confirmation, features=source, rows=unlabelled_rows(source, (1, 1))).unlike(confirmation)
    if not tuning.rows:
        raise InputError(f"{source.label} holds only images that are kept for confirmation")
    return tuning
