"""Parity between a head's float, integer and emitted forms."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from hcompile.api.programs import compiled_folder
from hcompile.api.under_test import ModelsUnderTest
from hcompile.data.backbone import BackboneLike
from hcompile.data.features import FeaturesLike
from hcompile.data.labels import ROBOFLOW_FILE
from hcompile.data.leakage import refuse_training_images
from hcompile.data.sources import FeatureReader, OneOrEach, Requirements, each_set, open_labels
from hcompile.errors import InputError, refuse_unused
from hcompile.files import StrPath, read_versioned
from hcompile.job import ModelLike
from hcompile.runtime import shards
from hcompile.settings import Given, parse_share
from hcompile.targets import column_of
from hcompile.targets.base import RunOptions
from hcompile.verify import render, resume
from hcompile.verify.backends import TARGET_OF, parse_backends
from hcompile.verify.measurement import ImageSet
from hcompile.verify.parity import Gate, SetRun
from hcompile.verify.report import FORMAT_VERSION, Report, SetReport, combine
from hcompile.verify.verdict import HEAD_DROP, NETWORK_DROP, parse_expected_map


def verify_head(
    model: ModelLike | list[ModelLike],
    output: StrPath | None = None,
    *,
    annotations: OneOrEach[StrPath] = None,
    features: OneOrEach[FeaturesLike] = None,
    images: OneOrEach[StrPath] = None,
    backbone: BackboneLike | None = None,
    calib: OneOrEach[FeaturesLike] = None,
    checkpoint: OneOrEach[ModelLike] = None,
    classes: OneOrEach[StrPath] = None,
    expect_map: OneOrEach[float | str] = None,
    heads: str | Sequence[str] | None = None,
    target: str | None = None,
    limit: int | None = None,
    max_drop: float | str | None = None,
    baseline: StrPath | None = None,
    strict: bool = False,
    stock_models: bool = False,
    progress: bool = False,
    **settings: Any,
) -> Report:
    """Verify a checkpoint, a module or a compiled folder, and write the reports into `output` if it is given.

    A list gives one value for each of several sets; a single value serves them all.
    """
    sets = each_set(
        model=model,
        annotations=annotations,
        features=features,
        images=images,
        calib=calib,
        checkpoint=checkpoint,
        classes=classes,
        expect_map=expect_map,
    )
    options = RunOptions(max(1, torch.get_num_threads() // 2), stock_models)  # the float head runs beside a target
    backends = [*(parse_backends(heads) or ()), *(["integer", column_of(target)] if target else ())]
    gate = Gate(backends or None, HEAD_DROP if max_drop is None else parse_share(max_drop, "--max-drop"), options)
    folder = Path(output) if output else None
    if folder:
        _check_output(folder, [files["model"] for files in sets])
    targets = [TARGET_OF[name] for name in backends if name in TARGET_OF]
    models = ModelsUnderTest(FeatureReader(backbone), Given(settings), targets, progress and shards.is_first())
    waiting = [
        _prepare(files, models, limit, replace(gate, baseline=before), max_drop is None)
        for files, before in zip(sets, _read_baseline(baseline, len(sets)), strict=True)
    ]
    _check_options_are_used(models, waiting, gate)
    names = [each.name for each in waiting]
    for number, each in enumerate(waiting, 1):
        each.name += f" (set {number})" * (names.count(each.name) > 1)
    evidence = [waiting.pop(0).run(folder, progress) for _ in sets]  # a finished set lets go of its features
    report = combine([each.report for each in evidence])
    if folder:
        if shards.is_first():
            render.write_reports(report, evidence, strict, folder)
        shards.gather(None)  # the progress is kept until the reports are safe
        resume.forget(folder)
    return report


def assert_parity(model: ModelLike, output: StrPath | None = None, *, strict: bool = False, **options: Any) -> Report:
    """For pytest: `verify_head`, raising AssertionError with the whole table where the command would exit 1."""
    __tracebackhide__ = True
    report = verify_head(model, output, strict=strict, **options)
    if problems := report.problems(strict):
        raise AssertionError(f"{problems[0]}\n\n{render.render_text(report)}")
    return report


def _check_output(folder: Path, models: list[ModelLike]) -> None:
    for model in filter(None, map(compiled_folder, models)):
        if folder.resolve().is_relative_to(model.resolve()):
            raise InputError(f"the output {folder} lies in {model}, which verify never writes into")
    render.check_output(folder)


def _read_baseline(path: StrPath | None, count: int) -> Sequence[SetReport | None]:
    if not path:
        return [None] * count
    earlier = read_versioned(Path(path), Report, FORMAT_VERSION).sets
    if len(earlier) != count:
        raise InputError(f"the baseline {path} has {len(earlier)} sets, and this run has {count}")
    return earlier


def _prepare(
    files: Mapping[str, Any], models: ModelsUnderTest, limit: int | None, gate: Gate, is_default: bool
) -> SetRun:
    dataset = open_labels(files["annotations"])
    if files["expect_map"] is not None:
        if dataset is None:
            raise InputError("--expect-map needs --annotations")
        gate = replace(gate, expected_map=parse_expected_map(files["expect_map"]))
    if files["features"] is None and not (files["images"] or dataset):
        raise InputError("give --features, or --images")
    model, trained_on = models.get(files)
    if is_default and not model.program.is_head:
        gate = replace(gate, max_drop=NETWORK_DROP)
    needs = Requirements.of_program(model.program)
    features, rows = models.reader.open(needs, files["features"], files["images"], dataset, limit)
    name = features.label
    if dataset:
        name = str(dataset.path.parent if dataset.path.name == ROBOFLOW_FILE else dataset.path)
    return SetRun(name, model, ImageSet(refuse_training_images(features, rows, trained_on), rows), dataset, gate)


def _check_options_are_used(models: ModelsUnderTest, runs: list[SetRun], gate: Gate) -> None:
    targets = {TARGET_OF.get(name, "") for run in runs for name in (*run.schedule.names, *run.schedule.sampled)}
    models.given.check_targets(*targets)
    if gate.options.stock_models and "lava" not in targets:
        refuse_unused("stock_models", "no Lava network is run")
    records = (run.model.program.manifest.provenance.backbone for run in runs)
    models.reader.check_backbone(next(filter(None, records), None))
