"""The parity report of one head on one set of images."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import torch

from hcompile import __version__
from hcompile.compiler import storage
from hcompile.errors import HcompileError, InputError, prefixed
from hcompile.files import files_in, sha256
from hcompile.runtime.loader import check_shape
from hcompile.runtime.sources import Features
from hcompile.targets import get_target
from hcompile.targets.base import RunOptions
from hcompile.verify import scoring, verdict
from hcompile.verify.columns import TARGET_OF, Columns, Subject, choose_columns
from hcompile.verify.comparison import FLOAT, INTEGER, agreement
from hcompile.verify.dataset import Dataset, Sample, unlabelled_rows
from hcompile.verify.exactness import check_exactness
from hcompile.verify.journal import Journal
from hcompile.verify.matching import match
from hcompile.verify.measurement import Measured, measure
from hcompile.verify.report import Check, HeadResult, SetReport, worst


@dataclass(frozen=True)
class Gate:
    heads: Sequence[str] | None
    limit: int | None
    max_drop: float
    options: RunOptions
    expected_map: float | None = None
    baseline: SetReport | None = None


@dataclass(frozen=True)
class Evidence:
    """A report, and what its pictures are drawn from."""

    report: SetReport
    samples: list[Sample]
    measured: Measured
    category_ids: list[int]
    pictures: Path | None


def verify_set(
    name: str,
    subject: Subject,
    features: Features,
    dataset: Dataset | None,
    gate: Gate,
    output: Path | None,
    progress: bool,
) -> Evidence:
    program, manifest = subject.program, subject.program.manifest
    rows = (dataset.rows_in(features) if dataset else unlabelled_rows(features, program.decoder().frame))[: gate.limit]
    samples = [sample for sample, _ in rows]
    with prefixed(features.label):
        check_shape(program, features[rows[0][1]].shape)
    category_ids, class_names = dataset.classes_for(program) if dataset else ([], program.class_names)
    data_mark = _digest([(sample.name, sample.size, sample.boxes) for sample in samples])
    if gate.baseline and gate.baseline.fingerprint != data_mark:
        raise InputError(f"the baseline scored other images or labels than {name} has")

    checks = [Check("files are as compiled", "fail", fault) for fault in subject.faults]
    mismatches = {}
    with Columns(subject, gate.options) as columns:
        names = _runnable(columns, choose_columns(subject, gate.heads), checks)
        journal = Journal(output, _run_key(subject, names, gate, data_mark))
        measured = measure(columns, names, features, rows, journal, progress)
        for target in (each for each in names if each in TARGET_OF):
            mismatches[target], check = check_exactness(
                columns,
                target,
                measured.by_head[target],
                lambda k: (samples[k].name, features[rows[k][1]][None].astype(np.float32)),
            )
            checks.append(check)
    if measured.out_of_range:
        detail = f"{len(measured.out_of_range)} of {len(rows)} images are out of range: {measured.out_of_range[0]}"
        checks.append(Check("features are in range", "fail", detail))

    heads, accuracy_checks = assess(
        names, measured, samples if dataset else None, category_ids, manifest.bands, gate.max_drop
    )
    for head, result in heads.items():
        result.runtime = _runtime(head, gate.options)
    checks += accuracy_checks
    if gate.expected_map is not None:
        checks.append(verdict.expected_map_check(heads[FLOAT].mAP, gate.expected_map))
    if gate.baseline:
        checks.append(verdict.baseline_check(heads, gate.baseline, gate.max_drop))

    notes = []
    if dataset and len(rows) < len(dataset.samples):
        notes.append(f"Scored {len(rows)} of {len(dataset.samples)} annotated images.")
    cap = manifest.settings.max_detections
    if capped := sum(len(each.detections) == cap for each in measured.by_head[FLOAT]):
        notes.append(f"The float head reached the cap of {cap} detections in {capped} images.")
    if any(check.verdict == "fail" for check in accuracy_checks):
        calibrated = bool(manifest.calibration)
        notes += verdict.explain_loss(heads[names[1]], heads[FLOAT], class_names, manifest.rounding_costs, calibrated)
    report = SetReport(
        name=name,
        verdict=worst([check.verdict for check in checks]),
        images=len(rows),
        annotated_images=len(dataset.samples) if dataset else None,
        fingerprint=data_mark,
        heads=heads,
        mismatches=mismatches,
        checks=checks,
        notes=notes,
        class_names=class_names,
        checkpoint=manifest.checkpoint,
        settings=manifest.settings,
        rounding_costs=manifest.rounding_costs,
    )
    return Evidence(report, samples, measured, category_ids, features.folder or (dataset and dataset.image_folder))


def assess(
    names: Sequence[str],
    measured: Measured,
    samples: Sequence[Sample] | None,
    category_ids: Sequence[int],
    bands: Sequence[tuple[int, int, int]],
    max_drop: float,
) -> tuple[dict[str, HeadResult], list[Check]]:
    """Each head's figures, and the checks on accuracy. `samples` is None where there are no labels."""
    reference, band_sizes = measured.by_head[FLOAT], [rows * columns for _, rows, columns in bands]
    spread = agreement(reference, reference, band_sizes)
    heads: dict[str, HeadResult] = {}
    checks = [] if samples else [verdict.unlabelled_check(len(reference))]
    for name in names:
        own = measured.by_head[name]
        if name in TARGET_OF and INTEGER in heads and not any(each.mismatches for each in own):
            heads[name] = msgspec.structs.replace(heads[INTEGER])  # it gave the same numbers on every image
            continue
        result = heads[name] = HeadResult()
        if name != FLOAT:
            result.agreement = agreement(own, reference, band_sizes)
            checks.append(verdict.agreement_check(name, result.agreement, spread, max_drop))
        if not samples:
            continue
        matches = match(samples, category_ids, [each.detections for each in own])
        result.coco, result.operating_point = scoring.coco_figures(matches), scoring.operating_point(matches)
        result.mAP = max(result.coco["AP"], 0)
        result.class_AP = [None if np.isnan(ap) else float(ap) for ap in scoring.class_precisions(matches).mean(axis=1)]
        if name == FLOAT:
            float_matches, float_maps = matches, scoring.resampled_maps(matches)
        else:
            result.interval = scoring.paired_interval(float_maps, scoring.resampled_maps(matches), float_matches)
            checks.append(verdict.map_check(name, result.interval, len(own), max_drop))
    return heads, checks


def _runnable(columns: Columns, names: list[str], checks: list[Check]) -> list[str]:
    """An artifact that is already known to be altered may not start at all, which is one more failure."""
    for name in list(names) if columns.subject.faults else ():
        try:
            columns.head(name)
        except HcompileError as error:
            checks.append(Check(f"{name} runs", "fail", str(error)))
            names.remove(name)
    return names


def _run_key(subject: Subject, names: list[str], gate: Gate, data_mark: str) -> str:
    shipped = [sha256(subject.folder / name) for name in files_in(subject.folder)] if subject.folder else []
    graph = storage.to_bytes(subject.program.graph)
    return _digest(
        [__version__, graph, subject.program.manifest, subject.faults, shipped, names, gate.options, data_mark]
    )


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:16]


def _runtime(head: str, options: RunOptions) -> str:
    if head in TARGET_OF:
        return get_target(TARGET_OF[head]).runtime(options)
    return f"torch {torch.__version__}" if head == FLOAT else f"hcompile {__version__}"
