"""From a model as the user names it to an integer head. torch is imported only if there is quantizing to do."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import msgspec

from hcompile.data.features import FeaturesLike
from hcompile.emission import emit
from hcompile.errors import InputError
from hcompile.job import ModelLike
from hcompile.runtime.artifact import Program, altered_files, read_artifact
from hcompile.settings import TARGET_OPTIONS, parse_settings


def compiled_folder(model: ModelLike) -> Path | None:
    return Path(model) if isinstance(model, str | PathLike) and Path(model).is_dir() else None


def open_program(
    model: ModelLike,
    given: Mapping[str, Any],
    destination: tuple[str, Path] | None = None,
    *,
    calib: FeaturesLike | None,
    **sources: Any,
) -> Program:
    """A compiled folder's integer head, or a new one. The arguments are `compile_model`'s."""
    if not (folder := compiled_folder(model)):
        from hcompile.pipeline import compile_model

        return compile_model(model, given, destination, calib=calib, **sources).program
    program = reopen(folder, given, calib=calib, classes=sources.get("classes"))
    if destination and (altered := altered_files(folder, program.manifest)):
        raise InputError(f"{folder / altered[0]} has changed since it was compiled; compile the checkpoint again")
    return emit(program, *destination) if destination else program


def reopen(folder: Path, given: Mapping[str, Any], **fixed: object) -> Program:
    """A compiled folder, whose settings can be repeated but not changed, bar those that only concern emitting."""
    program, wanted = read_artifact(folder), parse_settings(given)
    emitting = {name: getattr(wanted, name) for name in TARGET_OPTIONS if given.get(name) is not None}
    program = program.with_manifest(settings=msgspec.structs.replace(program.manifest.settings, **emitting))
    changed = [name for name, value in fixed.items() if value is not None]
    changed += [
        name
        for name, value in given.items()
        if value is not None and getattr(wanted, name) != getattr(program.manifest.settings, name)
    ]
    if changed:
        raise InputError(
            f"{folder} is already compiled, so --{changed[0].replace('_', '-')} cannot change it; name the checkpoint"
        )
    return program
