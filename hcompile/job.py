"""A model, its settings and its calibration data, opened and checked against each other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Union

import msgspec

from hcompile.compiler import ir
from hcompile.compiler.detector import Detector
from hcompile.data.backbone import BackboneLike
from hcompile.data.features import Features, FeaturesLike, fingerprint, is_image_folder, open_features
from hcompile.data.sources import FeatureReader, Requirements
from hcompile.errors import InputError, refuse_unused
from hcompile.files import StrPath
from hcompile.provenance import Provenance
from hcompile.runtime.artifact import Manifest, Program
from hcompile.settings import Origin, Settings

if TYPE_CHECKING:
    from torch.nn import Module

    from hcompile.compiler.frontend.head import TrainedHead
    from hcompile.compiler.ir.floatgraph import FloatGraph

ModelLike = Union[StrPath, "Module"]


@dataclass(frozen=True)
class CompileJob:
    """A float head that is ready to quantize."""

    graph: "FloatGraph"
    detector: Detector
    origin: Origin
    provenance: Provenance
    settings: Settings
    images: Features | None
    class_names: list[str] | None
    category_ids: list[int] | None

    @property
    def label(self) -> str:
        return f"{self.origin.path} on {self.images.label}" if self.images else self.origin.path

    def program(self, graph: ir.Graph) -> Program:
        """`graph` is the integer form of this job's."""
        from hcompile.compiler.passes.decisions import with_gates

        images = self.images
        manifest = Manifest(
            checkpoint=self.origin,
            provenance=self.provenance.without_hashes(),
            settings=self.settings,
            bands=self.detector.bands,
            class_names=self.class_names,
            category_ids=self.category_ids,
            calibration=[fingerprint(images[k]) for k in range(len(images))] if images is not None else [],
        )
        return Program(with_gates(graph, self.settings), manifest)


def stored_grid(head: "TrainedHead", source: FeaturesLike | None) -> ir.Grid | None:
    """The grid to compile for, if stored features decide it."""
    if source is None or is_image_folder(source):
        return None
    needs = Requirements.of_head(head.settings, head.provenance)
    return open_features(source, needs.grid, needs.default_grid).grid


def prepare(
    model: ModelLike,
    given: Mapping[str, Any],
    *,
    calib: FeaturesLike | None = None,
    backbone: BackboneLike | None = None,
    classes: StrPath | Sequence[str] | None = None,
    grid: ir.Grid | None = None,
    reader: FeatureReader | None = None,
) -> CompileJob:
    """`grid` is that of stored features that the head is about to meet.

    A caller that goes on to open those gives its `reader` in place of a `backbone`.
    """
    from hcompile.compiler.frontend.head import read_head
    from hcompile.data.labels import read_class_names

    head, own_reader = read_head(model, given), FeatureReader(backbone)
    needs = Requirements.of_head(head.settings, head.provenance)
    needs = replace(needs, grid=needs.grid or grid)
    images = None if calib is None else (reader or own_reader).open_data(needs, calib)
    own_reader.check_backbone(needs.backbone)
    graph, detector, settings = head.on_grid(images.grid, sample=images[0]) if images else head.on_grid(needs.grid)
    if given.get("decision_threshold") is not None and not settings.decisions:
        refuse_unused("decision_threshold", "it needs --decisions")
    if images is None:
        if given.get("rounding") not in (None, "nearest"):
            refuse_unused("rounding", f"{settings.rounding} needs --calib, the features to correct the error on")
        settings = msgspec.structs.replace(settings, rounding="nearest")
    names, ids, count = head.class_names, head.category_ids, detector.class_count
    if isinstance(classes, str | PathLike):
        names, ids = read_class_names(Path(classes), count)
    elif classes is not None:
        names, ids = list(map(str, classes)), None
    if listed := next((each for each in (names, ids) if each and len(each) != count), None):
        raise InputError(f"{head.origin.path} has {count} classes, but names {len(listed)}")
    provenance = head.provenance
    if images:
        images.check_channels(graph.input.channels)
        provenance = msgspec.structs.replace(provenance, backbone=needs.backbone or images.record)
    if (grid or (images and not images.backbone)) and settings.grid != head.settings.grid:
        notes = ["the checkpoint records the grid {}x{}".format(*own)] if (own := head.settings.grid) else []
        provenance = msgspec.structs.replace(provenance, from_data=["grid"], notes=provenance.notes + notes)
    return CompileJob(graph, detector, head.origin, provenance, settings, images, names, ids)
