"""From a model as the user names it to an integer head. torch is imported only if there is quantizing to do."""

from os import PathLike
from pathlib import Path
from typing import Any

import msgspec

from hcompile.data.backbone import BackboneLike
from hcompile.data.features import FeaturesLike
from hcompile.data.sources import FeatureReader
from hcompile.emission import emit
from hcompile.errors import InputError
from hcompile.job import ModelLike
from hcompile.runtime.artifact import Program, check_unaltered, read_artifact
from hcompile.runtime.loader import with_function
from hcompile.settings import TARGET_OPTIONS, Given


def compiled_folder(model: ModelLike) -> Path | None:
    return Path(model) if isinstance(model, str | PathLike) and Path(model).is_dir() else None


def open_program(
    model: ModelLike,
    given: Given,
    destination: tuple[str, Path] | None = None,
    *,
    calib: FeaturesLike | None,
    backbone: BackboneLike | None = None,
    **sources: Any,
) -> Program:
    """A compiled folder's integer head, or a new one. The arguments are `compile_model`'s."""
    if not (folder := compiled_folder(model)):
        from hcompile.pipeline import compile_model

        return compile_model(model, given, destination, calib=calib, backbone=backbone, **sources).program
    program = reopen(folder, given, calib=calib, classes=sources.get("classes"))
    check_unaltered(folder, program.manifest)
    FeatureReader(backbone).check_backbone(program.manifest.provenance.backbone)
    return emit(program, *destination) if destination else program


def reopen(folder: Path, given: Given, **fixed: object) -> Program:
    """A compiled folder, whose settings can be repeated but not changed, bar those that only concern emitting."""
    program = read_artifact(folder)
    if "decoder" in given:
        program = with_function(program, given.function or given["decoder"])
    emitting = {name: value for name, value in given.items() if name in TARGET_OPTIONS}
    settings, provenance = msgspec.structs.replace(program.manifest.settings, **emitting), program.manifest.provenance
    changed = [name for name, value in fixed.items() if value is not None]
    given.refuse(provenance.unused, f"it does not apply to {folder}")
    not_compared = {"decoder", *provenance.unused}
    if settings.activation is None and program.manifest.bands:  # an exported head has its own
        not_compared.add("activation")
    changed += [name for name in given if name not in not_compared and given[name] != getattr(settings, name)]
    if changed:
        raise InputError(
            f"{folder} is already compiled, so --{changed[0].replace('_', '-')} cannot change it; name the checkpoint"
        )
    stated = list(dict.fromkeys([*provenance.given, *emitting]))
    return program.with_manifest(settings=settings, provenance=msgspec.structs.replace(provenance, given=stated))
