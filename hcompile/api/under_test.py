"""What `verify` is given: an integer head, the float head behind it, and the folder that ships."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import msgspec

from hcompile.api.programs import compiled_folder, reopen
from hcompile.compiler.frontend.head import read_head
from hcompile.compiler.passes.decisions import with_decisions
from hcompile.data.sources import FeatureReader
from hcompile.errors import InputError, MismatchError
from hcompile.files import sha256
from hcompile.job import stored_grid
from hcompile.provenance import TrainingImages
from hcompile.runtime import shards
from hcompile.runtime.artifact import Program, altered_files, read_artifact
from hcompile.settings import Given
from hcompile.targets import options_of
from hcompile.verify.backends import ModelUnderTest

Opened = tuple[ModelUnderTest, TrainingImages | None]


class ModelsUnderTest:
    """Compiles or opens each head once, however many sets it meets."""

    def __init__(self, reader: FeatureReader, given: Given, progress: bool) -> None:
        self.reader, self.given, self.progress = reader, given, progress
        self._made: dict[object, Opened] = {}

    def get(self, files: Mapping[str, Any]) -> Opened:
        sources = [_as_path(files[name]) for name in ("model", "checkpoint", "calib", "classes")]
        model, checkpoint, calib, classes = sources
        key: tuple[object, ...] = tuple(each if isinstance(each, Path) else id(each) for each in sources)
        if compiled_folder(model):
            if key not in self._made:
                self._made[key] = _shipped(model, reopen(model, self.given, calib=calib, classes=classes), checkpoint)
            return self._made[key]
        if checkpoint is not None:
            raise InputError("--checkpoint goes with a compiled folder, not with another checkpoint")
        head = read_head(model, self.given)
        grid = stored_grid(head, files["features"])
        if (key := (grid, *key)) not in self._made:
            from hcompile.pipeline import compile_model  # Brevitas takes a second to import

            program, float_head = compile_model(
                model, self.given, calib=calib, reader=self.reader, classes=classes, grid=grid, progress=self.progress
            )
            # Quantizing may differ between machines, and every process must measure the same integers.
            self._made[key] = ModelUnderTest(shards.gather(program)[0], float_head), head.provenance.training_images
        return self._made[key]


def _as_path(value: Any) -> Any:
    return Path(value) if isinstance(value, str | PathLike) else value


def _shipped(folder: Path, program: Program, checkpoint: Any) -> Opened:
    manifest, emitted = program.manifest, read_artifact(folder).manifest
    if options_of(manifest.target, manifest.settings) != options_of(manifest.target, emitted.settings):
        raise InputError(f"{folder} is verified as it is; to change its target's options, compile it again")
    source = _find_checkpoint(folder, program) if checkpoint is None else checkpoint
    head = read_head(source, msgspec.structs.asdict(manifest.settings))
    float_head, detector, _ = head.on_grid(None)
    altered = altered_files(folder, manifest)
    faults = [f"{folder / name} is missing, or has changed since it was compiled" for name in altered]
    if head.origin.sha256 != manifest.checkpoint.sha256:
        faults.append(f"{head.origin.path} is not the checkpoint that {folder} was compiled from")
        shape = (float_head.input.channels, detector.class_count, len(detector.bands))
        if shape != (program.feature_shape[0], program.class_count, len(manifest.bands)):
            raise MismatchError(f"{faults[-1]}, and its shape is another too")
    model = ModelUnderTest(program, with_decisions(float_head, manifest.settings), folder, faults, head.origin.sha256)
    return model, head.provenance.training_images


def _find_checkpoint(folder: Path, program: Program) -> Path:
    origin = program.manifest.checkpoint
    if found := [path for path in (Path(origin.path), folder.parent / Path(origin.path).name) if path.is_file()]:
        return max(found, key=lambda path: sha256(path) == origin.sha256)
    raise InputError(f"{folder} was compiled from {origin.path}, which is not there; name it with --checkpoint")
