"""Several heads, trained alike on several sets, compiled and ranked."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from torch import nn

from hcompile.compiler.ir.storage import weight_bytes
from hcompile.data.features import FeaturesLike
from hcompile.emission import emit
from hcompile.errors import InputError, prefixed
from hcompile.files import StrPath, write_json
from hcompile.heads.base import Layout
from hcompile.heads.models import count_parameters, settings_for
from hcompile.outputs import replacing_folder
from hcompile.pipeline import compile_model
from hcompile.runtime.decode import Decoder
from hcompile.runtime.loader import load
from hcompile.settings import Given, Settings
from hcompile.targets.lava.activity import synaptic_operations
from hcompile.targets.support import UnsupportedOp, supported_graph
from hcompile.train.candidates import CustomHead, make_custom
from hcompile.train.evaluation import evaluate, mean_precision
from hcompile.train.examples import HELD_OUT, Examples, open_training_set, open_validation_set
from hcompile.train.ranking import Entry, Ranking
from hcompile.train.recipe import Recipe
from hcompile.train.saving import save_head
from hcompile.train.trainer import Trainer, new_head
from hcompile.train.validation import hold_out
from hcompile.verify.render import markdown_table
from hcompile.verify.scoring import operating_point

KIND, TARGET = "arena", "onnx-int8"
CALIBRATION_IMAGES, COSTED_IMAGES = 48, 2


@dataclass(frozen=True)
class ArenaDataset:
    name: str
    training: Examples
    scored: Examples
    settings: Settings
    weight_bits: int | None


class Run(NamedTuple):
    """One head on one set."""

    name: str
    dataset: ArenaDataset
    place: str  # within the output
    head: Layout | nn.Module
    settings: Settings
    decoder: Decoder


def open_dataset(
    limit: int | None,
    given: Given,
    seed: int,
    annotations: StrPath,
    features: FeaturesLike,
    val_annotations: StrPath | None,
    val_features: FeaturesLike | None,
) -> ArenaDataset:
    if (val_annotations is None) != (val_features is None):
        raise InputError("--val-annotations and --val-features go together")
    training, settings = open_training_set(annotations, features, given, limit)
    if val_annotations is None or val_features is None:
        training, scored = training.split(HELD_OUT, seed)
    else:
        scored = open_validation_set(val_annotations, val_features, training, settings).apart_from(training)
    return ArenaDataset(str(annotations), training, scored, settings, given.get("weight_bits"))


def rank(
    candidates: Mapping[str, Layout | CustomHead],
    datasets: list[ArenaDataset],
    recipe: Recipe,
    folder: Path,
    progress: bool,
) -> Ranking:
    """Every candidate is checked on every set before any is trained."""
    runs = []
    for dataset, place in zip(datasets, _folder_names([each.name for each in datasets]), strict=True):
        for (name, candidate), own_place in zip(candidates.items(), _folder_names(list(candidates)), strict=True):
            with prefixed(f"{name} on {dataset.name}"):
                runs.append(Run(name, dataset, f"{place}/{own_place}", *prepare(candidate, dataset, recipe)))
    with replacing_folder(folder, KIND) as draft:
        entries = []
        for run in runs:
            with prefixed(f"{run.name} on {run.dataset.name}"):
                entries.append(_measure(run, _train(run, recipe, draft / run.place, progress), draft / run.place))
        ranking = Ranking(recipe=recipe, entries=entries)
        write_json(draft / "arena.json", ranking)
        (draft / "arena.md").write_text(markdown_table(ranking.table()) + "\n", "utf-8")
    return ranking


def prepare(
    candidate: Layout | CustomHead, dataset: ArenaDataset, recipe: Recipe
) -> tuple[Layout | nn.Module, Settings, Decoder]:
    if isinstance(candidate, Layout):
        settings = settings_for(candidate, dataset.settings)
        return candidate, settings, new_head(candidate, dataset.training, settings, recipe)[1]
    if dataset.weight_bits:
        raise InputError("--weight-bits trains only the built-in heads for few bits; build your own of Brevitas layers")
    return make_custom(candidate, dataset.training, dataset.settings, recipe.seed)


def _train(run: Run, recipe: Recipe, folder: Path, progress: bool) -> nn.Module:
    head, examples = run.head, run.dataset.training
    trainer = Trainer(*hold_out(examples, recipe.seed), run.settings, recipe, progress=progress, label=run.name)
    if isinstance(head, Layout):
        head = trainer.train(head, run.dataset.weight_bits)
    else:
        trainer.train_module(head, run.decoder)
    folder.mkdir(parents=True)
    save_head(folder / "model.pt", head, examples, run.settings, trainer.record("arena", run.name))
    return head


def _measure(run: Run, module: nn.Module, folder: Path) -> Entry:
    scored, checkpoint = run.dataset.scored, folder / "model.pt"
    matches = in_float = evaluate(module, scored, run.decoder)
    figures: dict[str, Any]
    try:
        program, _ = compile_model(checkpoint, {}, calib=_spread(run.dataset.training, CALIBRATION_IMAGES))
    except InputError as error:
        figures = {"refusal": str(error).removeprefix(f"{checkpoint}: ")}
    else:
        origin = msgspec.structs.replace(program.manifest.checkpoint, path="model.pt")  # beside it, wherever they move
        emit(program.with_manifest(checkpoint=origin), TARGET, folder / TARGET)
        with load(folder / TARGET) as compiled:
            matches = evaluate(compiled, scored, run.decoder)
        figures = {"bytes": weight_bytes(program.graph), "integer_mAP": mean_precision(matches)}
        with suppress(UnsupportedOp):
            spiking = supported_graph("lava", program.graph)
            figures["synaptic_operations"] = synaptic_operations(spiking, _spread(scored, COSTED_IMAGES))
    point = operating_point(matches)
    return Entry(
        head=run.name,
        set=run.dataset.name,
        folder=run.place,
        images=len(scored),
        parameters=count_parameters(module),
        precision=point.precision,
        recall=point.recall,
        float_mAP=mean_precision(in_float),
        **figures,
    )


def _spread(examples: Examples, count: int) -> np.ndarray:
    return np.stack([examples.features[row] for _, row in examples.spread(count).rows])


def _folder_names(names: Sequence[str]) -> list[str]:
    """Numbered, since names are users' text and may differ only in what a folder's name cannot hold."""
    return [f"{number}-{re.sub(r'[^A-Za-z0-9]+', '_', name)[-40:].strip('_')}" for number, name in enumerate(names, 1)]
