"""From a model as the user names it to an integer head. torch is imported only if there is quantizing to do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Union

import msgspec

from hcompile.api.data import open_data
from hcompile.compiler import ir
from hcompile.compiler.ir.ranges import band_layout
from hcompile.data.backbone import BackboneLike
from hcompile.data.features import Features, FeaturesLike, fingerprint
from hcompile.errors import InputError, prefixed
from hcompile.files import StrPath
from hcompile.runtime.artifact import Manifest, Program, read_artifact
from hcompile.settings import EMITTING, Origin, Settings, parse_settings

if TYPE_CHECKING:
    from torch.nn import Module

    from hcompile.compiler.ir.floatgraph import FloatGraph
    from hcompile.quantize.pipeline import Quantized

ModelLike = Union[StrPath, "Module"]


def compiled_folder(model: ModelLike) -> Path | None:
    return Path(model) if isinstance(model, str | PathLike) and Path(model).is_dir() else None


def open_program(model: ModelLike, given: Mapping[str, Any], *, calib: FeaturesLike | None, **sources: Any) -> Program:
    """A compiled folder's integer head, or a new one. `sources` are `build_program`'s."""
    if folder := compiled_folder(model):
        return reopen(folder, given, calib=calib, classes=sources.get("classes"))
    return build_program(model, given, calib=calib, **sources)[0]


def reopen(folder: Path, given: Mapping[str, Any], **fixed: object) -> Program:
    """A compiled folder, whose settings can be repeated but not changed, bar those that only concern emitting."""
    program, wanted = read_artifact(folder), parse_settings(given)
    emitting = {name: getattr(wanted, name) for name in EMITTING if given.get(name) is not None}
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


@dataclass(frozen=True)
class Job:
    """A float head that is ready to quantize."""

    head: "FloatGraph"
    origin: Origin
    settings: Settings
    images: Features | None
    class_names: list[str] | None
    category_ids: list[int] | None

    @property
    def label(self) -> str:
        return f"{self.origin.path} on {self.images.label}" if self.images else self.origin.path

    def program(self, quantized: "Quantized") -> Program:
        images = self.images
        manifest = Manifest(
            checkpoint=self.origin,
            settings=self.settings,
            bands=band_layout(quantized.graph),
            class_names=self.class_names,
            category_ids=self.category_ids,
            calibration=[fingerprint(images[k]) for k in range(len(images))] if images else [],
            rounding_costs=quantized.costs,
        )
        return Program(quantized.graph, manifest)


def prepare(
    model: ModelLike,
    given: Mapping[str, Any],
    *,
    calib: FeaturesLike | None = None,
    backbone: BackboneLike | None = None,
    classes: StrPath | Sequence[str] | None = None,
    grid: ir.Grid | None = None,
) -> Job:
    """`grid` is that of the features that the head is about to meet."""
    from hcompile.compiler.frontend.head import read_head
    from hcompile.data.labels import read_class_names

    head = read_head(model, given)
    grid = parse_settings(given).grid or grid
    images = None if calib is None else open_data(calib, backbone, head.settings, grid)
    float_head, settings = head.on_grid(images.grid, len(images[0])) if images else head.on_grid(grid)
    if given.get("decision_threshold") is not None and not settings.decisions:
        raise InputError("--decision-threshold needs --decisions")
    if images is None:
        if given.get("rounding") not in (None, "nearest"):
            raise InputError(f"--rounding {settings.rounding} needs --calib, the features to correct the error on")
        settings = msgspec.structs.replace(settings, rounding="nearest")
    names, ids, count = head.class_names, head.category_ids, float_head.class_count
    if isinstance(classes, str | PathLike):
        names, ids = read_class_names(Path(classes), count)
    elif classes is not None:
        names, ids = list(map(str, classes)), None
    if listed := next((each for each in (names, ids) if each and len(each) != count), None):
        raise InputError(f"{head.origin.path} has {count} classes, but names {len(listed)}")
    if images and (channels := len(images[0])) != float_head.input.channels:
        raise InputError(f"the head takes {float_head.input.channels} channels, but {images.label} has {channels}")
    return Job(float_head, head.origin, settings, images, names, ids)


def build_program(
    model: ModelLike, given: Mapping[str, Any], *, progress: bool = False, **sources: Any
) -> tuple[Program, "FloatGraph"]:
    """The integer head, and the float head that it is measured against. `sources` are `prepare`'s."""
    job = prepare(model, given, **sources)

    from hcompile.quantize.decisions import with_decisions
    from hcompile.quantize.pipeline import quantize

    with prefixed(job.label):
        program = job.program(quantize(job.head, job.images, job.settings, progress))
    return program, with_decisions(job.head, job.settings)
