"""Parity between a head's float, integer and emitted forms."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import msgspec
import torch

from hcompile.api.compiling import ModelLike, StrPath, build_program, compiled_folder, reopen
from hcompile.api.data import open_scored_features
from hcompile.compiler.head import read_head
from hcompile.errors import InputError, MismatchError
from hcompile.files import read_versioned, sha256
from hcompile.quantize.decisions import with_decisions
from hcompile.runtime import shards
from hcompile.runtime.artifact import Program, altered_files, read_artifact
from hcompile.runtime.backbone import BackboneLike
from hcompile.runtime.sources import FeaturesLike, open_features
from hcompile.settings import parse_settings, parse_share
from hcompile.targets.base import RunOptions
from hcompile.verify import journal, render
from hcompile.verify.columns import Subject, parse_columns
from hcompile.verify.dataset import unlabelled_rows
from hcompile.verify.labels import ROBOFLOW_FILE, read_dataset
from hcompile.verify.measurement import ImageSet
from hcompile.verify.parity import Gate, SetRun
from hcompile.verify.report import FORMAT_VERSION, Report, SetReport, combine

T = TypeVar("T")
OneOrEach: TypeAlias = T | list[T] | None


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
    limit: int | None = None,
    max_drop: float | str = "1%",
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
    gate = Gate(parse_columns(heads), parse_share(max_drop, "--max-drop"), options)
    folder = Path(output) if output else None
    if folder:
        _check_output(folder, [given["model"] for given in sets])
    subjects = _Subjects(backbone, settings, progress and shards.is_first())
    waiting = [
        _prepare(given, subjects, limit, replace(gate, baseline=before))
        for given, before in zip(sets, _read_baseline(baseline, len(sets)), strict=True)
    ]
    evidence = [waiting.pop(0).run(folder, progress) for _ in sets]  # a finished set lets go of its backbone
    report = combine([each.report for each in evidence], gate.max_drop)
    if folder:
        if shards.is_first():
            render.write_reports(report, evidence, strict, folder)
        shards.gather(None)  # the progress is kept until the reports are safe
        journal.forget(folder)
    return report


def assert_parity(model: ModelLike, output: StrPath | None = None, *, strict: bool = False, **options: Any) -> Report:
    """For pytest: `verify_head`, raising AssertionError with the whole table where the command would exit 1."""
    __tracebackhide__ = True
    report = verify_head(model, output, strict=strict, **options)
    if problems := report.problems(strict):
        raise AssertionError(f"{problems[0]}\n\n{render.render_text(report)}")
    return report


def each_set(**options: Any) -> list[dict[str, Any]]:
    """Options by set, where each is a list with a value for every set, or one value for all."""
    lists = {name: value if isinstance(value, list) else [value] for name, value in options.items()}
    count = max(map(len, lists.values()))
    if odd := next((name for name, values in lists.items() if len(values) not in (1, count)), None):
        raise InputError(
            f"there are {count} sets, but {len(lists[odd])} values for {odd}; give one, or one for each set"
        )
    return [{name: values[k % len(values)] for name, values in lists.items()} for k in range(count)]


def _as_path(value: Any) -> Any:
    return Path(value) if isinstance(value, str | PathLike) else value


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


class _Subjects:
    """Compiles or opens each head once, however many sets it meets."""

    def __init__(self, backbone: BackboneLike | None, settings: Mapping[str, Any], progress: bool) -> None:
        self.backbone, self.settings, self.progress = backbone, settings, progress
        self._made: dict[object, Subject] = {}

    def get(self, given: Mapping[str, Any]) -> Subject:
        sources = [_as_path(given[name]) for name in ("model", "checkpoint", "calib", "classes")]
        model, checkpoint, calib, classes = sources
        is_folder = compiled_folder(model) is not None
        if checkpoint is not None and not is_folder:
            raise InputError("--checkpoint goes with a compiled folder, not with another checkpoint")
        stored = None if is_folder else given["features"]
        grid = None if stored is None else open_features(stored, parse_settings(self.settings).grid).grid
        key = (grid, *(each if isinstance(each, Path) else id(each) for each in sources))
        if key not in self._made and is_folder:
            self._made[key] = _shipped(model, reopen(model, self.settings, calib=calib, classes=classes), checkpoint)
        elif key not in self._made:
            program, float_head = build_program(
                model,
                self.settings,
                calib=calib,
                backbone=self.backbone,
                classes=classes,
                grid=grid,
                progress=self.progress,
            )
            # Quantizing may differ between machines, and every process must measure the same integers.
            self._made[key] = Subject(shards.gather(program)[0], float_head)
        return self._made[key]


def _prepare(given: Mapping[str, Any], subjects: _Subjects, limit: int | None, gate: Gate) -> SetRun:
    dataset = read_dataset(Path(given["annotations"])) if given["annotations"] else None
    if given["expect_map"] is not None:
        if dataset is None:
            raise InputError("--expect-map needs --annotations")
        gate = replace(gate, expected_map=parse_share(given["expect_map"], "--expect-map"))
    stored, backbone = given["features"], subjects.backbone
    if stored is None and not (backbone is not None and (given["images"] or dataset)):
        raise InputError("give --features, or --images and --backbone")
    subject = subjects.get(given)
    settings = subject.program.manifest.settings
    features = open_scored_features(stored, given["images"], backbone, dataset, settings, settings.grid, limit)
    rows = dataset.rows_in(features) if dataset else unlabelled_rows(features, subject.program.decoder().frame)
    name = features.label
    if dataset:
        name = str(dataset.path.parent if dataset.path.name == ROBOFLOW_FILE else dataset.path)
    return SetRun(name, subject, ImageSet(features, rows[:limit]), dataset, gate)


def _shipped(folder: Path, program: Program, checkpoint: Any) -> Subject:
    manifest = program.manifest
    if manifest.target == "lava" and manifest.settings != read_artifact(folder).manifest.settings:
        raise InputError(f"{folder} is verified as it is; to change its spikes or time steps, compile it again")
    source = _find_checkpoint(folder, program) if checkpoint is None else checkpoint
    head = read_head(source, msgspec.structs.asdict(manifest.settings))
    float_head, _ = head.on_grid(None)
    altered = altered_files(folder, manifest)
    faults = [f"{folder / name} is missing, or has changed since it was compiled" for name in altered]
    if head.origin.sha256 != manifest.checkpoint.sha256:
        faults.append(f"{head.origin.path} is not the checkpoint that {folder} was compiled from")
        shape = (float_head.input.channels, float_head.class_count, len(float_head.bands))
        if shape != (program.feature_shape[0], program.class_count, len(manifest.bands)):
            raise MismatchError(f"{faults[-1]}, and its shape is another too")
    return Subject(program, with_decisions(float_head, manifest.settings), folder, faults, head.origin.sha256)


def _find_checkpoint(folder: Path, program: Program) -> Path:
    origin = program.manifest.checkpoint
    if found := [path for path in (Path(origin.path), folder.parent / Path(origin.path).name) if path.is_file()]:
        return max(found, key=lambda path: sha256(path) == origin.sha256)
    raise InputError(f"{folder} was compiled from {origin.path}, which is not there; name it with --checkpoint")
