"""From a checkpoint to an emitted folder."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from hcompile.compiler import ir
from hcompile.errors import InputError, prefixed
from hcompile.runtime.artifact import (
    Manifest,
    Program,
    altered_files,
    band_layout,
    check_output,
    read_artifact,
    write_artifact,
)
from hcompile.runtime.backbone import BackboneLike
from hcompile.runtime.sources import Features, FeaturesLike, fingerprint, from_images, is_image_folder, open_features
from hcompile.settings import DEFAULT_GRID, Settings, parse_settings
from hcompile.targets import get_target

if TYPE_CHECKING:
    from hcompile.compiler.floatgraph import FloatGraph

StrPath = str | PathLike[str]


@dataclass(frozen=True)
class Artifact:
    folder: Path
    program: Program


def compile_head(
    model: StrPath,
    target: str,
    output: StrPath | None = None,
    *,
    calib: FeaturesLike | None = None,
    backbone: BackboneLike | None = None,
    classes: StrPath | None = None,
    **settings: Any,
) -> Artifact:
    """Compile a checkpoint, or emit another target from a compiled folder. `settings` are the fields of `Settings`."""
    get_target(target)
    source = Path(model)
    folder = Path(output or re.sub(r"\W", "_", f"{source.resolve().stem}_{target}"))
    check_output(folder)
    if source.is_dir():
        # Spikes are a matter of emitting, so the same integers can take either kind.
        program = reopen(source, settings | {"spikes": None}, calib=calib, classes=classes)
        if settings.get("spikes"):
            chosen = msgspec.structs.replace(program.manifest.settings, spikes=parse_settings(settings).spikes)
            program = Program(program.graph, msgspec.structs.replace(program.manifest, settings=chosen))
        if altered := altered_files(source, program.manifest):
            raise InputError(f"{source / altered[0]} has changed since it was compiled; compile the checkpoint again")
    else:
        program, _ = build_program(source, settings, calib=calib, backbone=backbone, classes=classes)
    return Artifact(folder, write_artifact(program, target, folder))


def reopen(folder: Path, given: Mapping[str, Any], **fixed: object) -> Program:
    """A compiled folder, whose settings can be repeated but not changed."""
    program, wanted = read_artifact(folder), parse_settings(given)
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


def open_data(
    source: FeaturesLike, backbone: BackboneLike | None, settings: Settings, grid: ir.Grid | None
) -> Features:
    """Stored features, or a folder of images. `grid` is one that they must have; else the settings' is a default."""
    if is_image_folder(source):
        return from_images(Path(str(source)), backbone, grid or settings.grid or DEFAULT_GRID, settings.letterbox)
    features = open_features(source, grid)
    features.check_letterbox(settings.letterbox)
    return features


def build_program(
    checkpoint: Path,
    given: Mapping[str, Any],
    *,
    calib: FeaturesLike | None = None,
    backbone: BackboneLike | None = None,
    classes: StrPath | None = None,
    grid: ir.Grid | None = None,
) -> tuple[Program, "FloatGraph"]:
    """`grid` is that of the features that the head is about to meet."""
    from hcompile.compiler.head import read_head
    from hcompile.verify.labels import read_class_names

    head = read_head(checkpoint, given)
    grid = parse_settings(given).grid or grid
    images = None if calib is None else open_data(calib, backbone, head.settings, grid)
    float_head, settings = head.on_grid(images.grid if images else grid)
    names, ids = head.class_names, None
    if classes is not None:
        names, ids = read_class_names(Path(classes), float_head.class_count)
    if names and len(names) != float_head.class_count:
        raise InputError(f"{checkpoint} has {float_head.class_count} classes, but names {len(names)}")
    if images and (channels := len(images[0])) != float_head.input.channels:
        raise InputError(f"the head takes {float_head.input.channels} channels, but {images.label} has {channels}")

    from hcompile.quantize.pipeline import quantize

    with prefixed(images.label if images else checkpoint):
        quantized = quantize(float_head, images, settings)
    manifest = Manifest(
        checkpoint=head.origin,
        settings=settings,
        bands=band_layout(quantized.graph),
        class_names=names,
        category_ids=ids,
        calibration=[fingerprint(images[k]) for k in range(len(images))] if images else [],
        rounding_costs=quantized.costs,
    )
    return Program(quantized.graph, manifest), float_head


def describe_settings(settings: Settings) -> str:
    stated = {name: value for name, value in msgspec.structs.asdict(settings).items() if value is not None}
    stated["grid"] = "x".join(map(str, stated["grid"]))
    return ", ".join(f"{name.replace('_', '-')} {value}" for name, value in stated.items())
