"""Parity between a head's float, integer and emitted forms."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from hcompile.api.compiling import StrPath, build_program, reopen
from hcompile.api.data import open_scored_features
from hcompile.compiler.head import read_head
from hcompile.errors import InputError, MismatchError
from hcompile.files import read_versioned
from hcompile.runtime import shards
from hcompile.runtime.artifact import Program, altered_files
from hcompile.runtime.backbone import BackboneLike
from hcompile.runtime.sources import FeaturesLike, open_features
from hcompile.settings import parse_settings, parse_share
from hcompile.targets.base import RunOptions
from hcompile.verify import journal, render
from hcompile.verify.columns import Subject, parse_columns
from hcompile.verify.labels import ROBOFLOW_FILE, read_dataset
from hcompile.verify.parity import Gate, verify_set
from hcompile.verify.report import FORMAT_VERSION, Report, combine

T = TypeVar("T")
OneOrEach = T | list[T] | None


def verify_head(
    model: StrPath | list[StrPath],
    output: StrPath | None = None,
    *,
    annotations: OneOrEach[StrPath] = None,
    features: OneOrEach[FeaturesLike] = None,
    images: OneOrEach[StrPath] = None,
    backbone: BackboneLike | None = None,
    calib: OneOrEach[FeaturesLike] = None,
    checkpoint: OneOrEach[StrPath] = None,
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
    """Verify a checkpoint or a compiled folder, and write the reports into `output` if it is given.

    A list gives one value for each of several sets; a single value serves them all.
    """
    sets = _each_set(
        model=model,
        annotations=annotations,
        features=features,
        images=images,
        calib=calib,
        checkpoint=checkpoint,
        classes=classes,
        expect_map=expect_map,
    )
    gate = Gate(parse_columns(heads), limit, parse_share(max_drop, "--max-drop"), RunOptions(None, stock_models))
    folder = Path(output) if output else None
    if folder:
        if inside := next(
            (s["model"] for s in sets if folder.resolve().is_relative_to(Path(s["model"]).resolve())), None
        ):
            raise InputError(f"the output {folder} lies in {inside}, which verify never writes into")
        render.check_output(folder)
    earlier = read_versioned(Path(baseline), Report, FORMAT_VERSION).sets if baseline else [None] * len(sets)
    if len(earlier) != len(sets):
        raise InputError(f"the baseline {baseline} has {len(earlier)} sets, and this run has {len(sets)}")

    evidence = []
    for given, before in zip(sets, earlier, strict=True):
        dataset = read_dataset(Path(given["annotations"])) if given["annotations"] else None
        expected = None if given["expect_map"] is None else parse_share(given["expect_map"], "--expect-map")
        if expected is not None and dataset is None:
            raise InputError("--expect-map needs --annotations")
        if given["features"] is None and not (backbone and (given["images"] or dataset)):
            raise InputError("give --features, or --images and --backbone")
        subject = _subject(given, backbone, settings)
        resolved = subject.program.manifest.settings
        source = open_scored_features(
            given["features"], given["images"], backbone, dataset, resolved, resolved.grid, limit
        )
        name = (
            str(dataset.path.parent if dataset.path.name == ROBOFLOW_FILE else dataset.path)
            if dataset
            else source.label
        )
        own_gate = replace(gate, expected_map=expected, baseline=before)
        evidence.append(verify_set(name, subject, source, dataset, own_gate, folder, progress))
    report = combine([each.report for each in evidence], gate.max_drop)
    if folder and shards.is_first():
        render.write_reports(report, evidence, strict, folder)
        journal.forget(folder)
    shards.gather(None)  # torchrun ends every process when one exits with a failure, so wait for the writer
    return report


def assert_parity(model: StrPath, *, strict: bool = False, **options: Any) -> Report:
    """For pytest: `verify_head`, raising AssertionError with the whole table where the command would exit 1."""
    __tracebackhide__ = True
    report = verify_head(model, strict=strict, **options)
    if problems := report.problems(strict):
        raise AssertionError(f"{problems[0]}\n\n{render.render_text(report)}")
    return report


def _each_set(**options: Any) -> list[dict[str, Any]]:
    lists = {name: value if isinstance(value, list) else [value] for name, value in options.items()}
    count = max(map(len, lists.values()))
    if odd := next((name for name, values in lists.items() if len(values) not in (1, count)), None):
        raise InputError(
            f"there are {count} sets, but {len(lists[odd])} values for {odd}; give one, or one for each set"
        )
    return [{name: values[k % len(values)] for name, values in lists.items()} for k in range(count)]


def _subject(given: Mapping[str, Any], backbone: BackboneLike | None, settings: Mapping[str, Any]) -> Subject:
    model = Path(given["model"])
    if not model.is_dir():
        if given["checkpoint"]:
            raise InputError(f"--checkpoint goes with a compiled folder, and {model} is not one")
        grid = (
            None if given["features"] is None else open_features(given["features"], parse_settings(settings).grid).grid
        )
        return Subject(
            *build_program(
                model, settings, calib=given["calib"], backbone=backbone, classes=given["classes"], grid=grid
            )
        )
    program = reopen(model, settings, calib=given["calib"], classes=given["classes"])
    manifest = program.manifest
    path = Path(given["checkpoint"] or _find_checkpoint(model, program))
    head = read_head(path, msgspec.structs.asdict(manifest.settings))
    float_head, _ = head.on_grid(None)
    faults = [
        f"{model / name} is missing, or has changed since it was compiled" for name in altered_files(model, manifest)
    ]
    if head.origin.sha256 != manifest.checkpoint.sha256:
        faults.append(f"{path} is not the checkpoint that {model} was compiled from")
        shapes = [(float_head.input.channels, float_head.class_count, len(float_head.bands))]
        if (program.feature_shape[0], program.class_count, len(manifest.bands)) not in shapes:
            raise MismatchError(f"{faults[-1]}, and its shape is another too")
    return Subject(program, float_head, model, faults)


def _find_checkpoint(folder: Path, program: Program) -> Path:
    recorded = Path(program.manifest.checkpoint.path)
    for path in (recorded, folder.parent / recorded.name):
        if path.is_file():
            return path
    raise InputError(f"{folder} was compiled from {recorded}, which is not there; name it with --checkpoint")
