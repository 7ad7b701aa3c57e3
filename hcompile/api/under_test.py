"""What `verify` is given: an integer head, the float head behind it, and the folder that ships."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import msgspec

from hcompile.api.programs import compiled_folder, reopen
from hcompile.compiler.frontend.head import read_head
from hcompile.compiler.passes.decisions import with_decisions
from hcompile.data.backbone import BackboneLike
from hcompile.data.sources import stored_grid
from hcompile.errors import InputError, MismatchError
from hcompile.files import sha256
from hcompile.pipeline import compile_model
from hcompile.runtime import shards
from hcompile.runtime.artifact import Program, altered_files, read_artifact
from hcompile.verify.backends import ModelUnderTest


class Subjects:
    """Compiles or opens each head once, however many sets it meets."""

    def __init__(self, backbone: BackboneLike | None, settings: Mapping[str, Any], progress: bool) -> None:
        self.backbone, self.settings, self.progress = backbone, settings, progress
        self._made: dict[object, ModelUnderTest] = {}

    def get(self, given: Mapping[str, Any]) -> ModelUnderTest:
        sources = [_as_path(given[name]) for name in ("model", "checkpoint", "calib", "classes")]
        model, checkpoint, calib, classes = sources
        is_folder = compiled_folder(model) is not None
        if checkpoint is not None and not is_folder:
            raise InputError("--checkpoint goes with a compiled folder, not with another checkpoint")
        grid = None if is_folder else stored_grid(given["features"], self.settings)
        key = (grid, *(each if isinstance(each, Path) else id(each) for each in sources))
        if key not in self._made and is_folder:
            self._made[key] = _shipped(model, reopen(model, self.settings, calib=calib, classes=classes), checkpoint)
        elif key not in self._made:
            program, float_head = compile_model(
                model,
                self.settings,
                calib=calib,
                backbone=self.backbone,
                classes=classes,
                grid=grid,
                progress=self.progress,
            )
            # Quantizing may differ between machines, and every process must measure the same integers.
            self._made[key] = ModelUnderTest(shards.gather(program)[0], float_head)
        return self._made[key]


def _as_path(value: Any) -> Any:
    return Path(value) if isinstance(value, str | PathLike) else value


def _shipped(folder: Path, program: Program, checkpoint: Any) -> ModelUnderTest:
    manifest = program.manifest
    if manifest.target == "lava" and manifest.settings != read_artifact(folder).manifest.settings:
        raise InputError(f"{folder} is verified as it is; to change its spikes or time steps, compile it again")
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
    return ModelUnderTest(program, with_decisions(float_head, manifest.settings), folder, faults, head.origin.sha256)


def _find_checkpoint(folder: Path, program: Program) -> Path:
    origin = program.manifest.checkpoint
    if found := [path for path in (Path(origin.path), folder.parent / Path(origin.path).name) if path.is_file()]:
        return max(found, key=lambda path: sha256(path) == origin.sha256)
    raise InputError(f"{folder} was compiled from {origin.path}, which is not there; name it with --checkpoint")
