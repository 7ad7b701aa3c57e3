"""What `verify` is given: an integer head, the float head behind it, and the folder that ships."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from hcompile.api.programs import compiled_folder, reopen
from hcompile.compiler.frontend.head import read_head
from hcompile.compiler.frontend.network import read_network, run_float
from hcompile.compiler.passes.decisions import with_decisions
from hcompile.data.sources import FeatureReader, Requirements
from hcompile.errors import InputError, MismatchError
from hcompile.files import sha256
from hcompile.job import stored_grid
from hcompile.job.base import FloatModel, after_backbone
from hcompile.provenance import TrainingImages
from hcompile.runtime import shards
from hcompile.runtime.artifact import Program, altered_files, read_artifact
from hcompile.settings import Given, Origin
from hcompile.targets import options_of
from hcompile.verify.backends import ModelUnderTest

Opened = tuple[ModelUnderTest, TrainingImages | None]


class ModelsUnderTest:
    """Compiles or opens each head once, however many sets it meets."""

    def __init__(self, reader: FeatureReader, given: Given, targets: Sequence[str], progress: bool) -> None:
        self.reader, self.given, self.targets, self.progress = reader, given, targets, progress
        self._made: dict[object, Opened] = {}

    def get(self, files: Mapping[str, Any]) -> Opened:
        sources = [_as_path(files[name]) for name in ("model", "checkpoint", "calib", "classes")]
        model, checkpoint, calib, classes = sources
        key: tuple[object, ...] = tuple(each if isinstance(each, Path) else id(each) for each in sources)
        if compiled_folder(model):
            if key not in self._made:
                program = reopen(model, self.given, calib=calib, classes=classes)
                self._made[key] = _shipped(model, program, checkpoint, self.reader)
            return self._made[key]
        if checkpoint is not None:
            raise InputError("--checkpoint goes with a compiled folder, not with another checkpoint")
        grid = stored_grid(model, self.given, calib, files["features"])
        if (key := (grid, *key)) not in self._made:
            from hcompile.pipeline import compile_model  # Brevitas takes a second to import

            data: dict[str, Any] = {"calib": calib, "reader": self.reader, "classes": classes, "grid": grid}
            program, float_head = compile_model(model, self.given, progress=self.progress, targets=self.targets, **data)
            trained_on = read_head(model, self.given).provenance.training_images if program.manifest.bands else None
            # Quantizing may differ between machines, and every process must measure the same integers.
            first = replace(shards.gather(replace(program, function=None))[0], function=program.function)
            self._made[key] = ModelUnderTest(first, float_head), trained_on
        return self._made[key]


def _as_path(value: Any) -> Any:
    return Path(value) if isinstance(value, str | PathLike) else value


def _shipped(folder: Path, program: Program, checkpoint: Any, reader: FeatureReader) -> Opened:
    manifest, emitted = program.manifest, read_artifact(folder).manifest
    if options_of(manifest.target, manifest.settings) != options_of(manifest.target, emitted.settings):
        raise InputError(f"{folder} is verified as it is; to change its target's options, compile it again")
    source = _find_checkpoint(folder, program) if checkpoint is None else checkpoint
    read = _float_head if manifest.bands else _float_network
    float_head, origin, trained_on, has_same_shape = read(program, source)
    altered = altered_files(folder, manifest)
    faults = [f"{folder / name} is missing, or has changed since it was compiled" for name in altered]
    if origin.sha256 != manifest.checkpoint.sha256:
        faults.append(f"{origin.path} is not the checkpoint that {folder} was compiled from")
        if not has_same_shape:
            raise MismatchError(f"{faults[-1]}, and its shape is another too")
    if manifest.settings.with_backbone:
        backbone = reader.backbone_for(Requirements.of_program(program), "the float detector")
        float_head = after_backbone(backbone, float_head)
    return ModelUnderTest(program, float_head, folder, faults, origin.sha256), trained_on


class _Float(NamedTuple):
    run: FloatModel
    origin: Origin
    trained_on: TrainingImages | None = None
    has_same_shape: bool = True


def _float_head(program: Program, source: Any) -> _Float:
    settings = program.manifest.settings
    head = read_head(source, msgspec.structs.asdict(settings))
    graph, detector, _ = head.on_grid(None)
    shape = (detector.class_count, len(detector.bands)) == (program.class_count, len(program.manifest.bands))
    shape &= graph.input.channels == (settings.channels or program.feature_shape[0])
    return _Float(with_decisions(graph, settings), head.origin, head.provenance.training_images, shape)


def _float_network(program: Program, source: Any) -> _Float:
    settings, shapes = program.manifest.settings, [spec.shape for spec in program.inputs]
    network = read_network(source, settings.outputs)
    if settings.with_backbone and settings.channels and settings.grid:
        shapes = [(1, settings.channels, *settings.grid)]
    return _Float(network.own_runtime or partial(run_float, network.convert(shapes)), network.origin)


def _find_checkpoint(folder: Path, program: Program) -> Path:
    origin = program.manifest.checkpoint
    if found := [path for path in (Path(origin.path), folder.parent / Path(origin.path).name) if path.is_file()]:
        return max(found, key=lambda path: sha256(path) == origin.sha256)
    raise InputError(f"{folder} was compiled from {origin.path}, which is not there; name it with --checkpoint")
