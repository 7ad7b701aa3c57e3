"""From a checkpoint to an emitted folder."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from hcompile.api.programs import ModelLike, compiled_folder, open_program
from hcompile.data.backbone import BackboneLike
from hcompile.data.features import FeaturesLike
from hcompile.errors import InputError
from hcompile.files import StrPath
from hcompile.runtime.artifact import Program, altered_files, check_output, write_artifact
from hcompile.targets import get_target


@dataclass(frozen=True)
class Artifact:
    folder: Path
    program: Program = field(repr=False)


def compile_head(
    model: ModelLike,
    target: str,
    output: StrPath | None = None,
    *,
    calib: FeaturesLike | None = None,
    backbone: BackboneLike | None = None,
    classes: StrPath | Sequence[str] | None = None,
    progress: bool = False,
    **settings: Any,
) -> Artifact:
    """Compile a checkpoint, a .pt2 file or an nn.Module, or emit another target from a compiled folder.

    `settings` are the fields of `Settings`.
    """
    folder = output_folder(model, target, output)
    program = open_program(model, settings, calib=calib, backbone=backbone, classes=classes, progress=progress)
    if (source := compiled_folder(model)) and (altered := altered_files(source, program.manifest)):
        raise InputError(f"{source / altered[0]} has changed since it was compiled; compile the checkpoint again")
    return Artifact(folder, write_artifact(program, target, folder))


def output_folder(model: ModelLike, target: str, output: StrPath | None) -> Path:
    """Checked now, before the work."""
    get_target(target)
    name = Path(model).resolve().stem if isinstance(model, str | PathLike) else type(model).__name__
    folder = Path(output or re.sub(r"\W", "_", f"{name}_{target}"))
    check_output(folder)
    return folder
