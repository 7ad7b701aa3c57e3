"""A model, its settings and its calibration data, opened and checked against each other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Union

import msgspec

from hcompile.compiler import ir
from hcompile.compiler.detector import Detector
from hcompile.data.backbone import BackboneLike
from hcompile.data.features import Features, FeaturesLike, fingerprint
from hcompile.data.sources import open_data
from hcompile.errors import InputError
from hcompile.files import StrPath
from hcompile.provenance import Provenance
from hcompile.runtime.artifact import Manifest, Program
from hcompile.settings import Origin, Settings, parse_settings

if TYPE_CHECKING:
    from torch.nn import Module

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


def prepare(
    model: ModelLike,
    given: Mapping[str, Any],
    *,
    calib: FeaturesLike | None = None,
    backbone: BackboneLike | None = None,
    classes: StrPath | Sequence[str] | None = None,
    grid: ir.Grid | None = None,
) -> CompileJob:
    """`grid` is that of the features that the head is about to meet."""
    from hcompile.compiler.frontend.head import read_head
    from hcompile.data.labels import read_class_names

    head = read_head(model, given)
    grid = parse_settings(given).grid or grid
    images = None if calib is None else open_data(calib, backbone, head.settings, grid)
    graph, detector, settings = head.on_grid(images.grid, len(images[0])) if images else head.on_grid(grid)
    if given.get("decision_threshold") is not None and not settings.decisions:
        raise InputError("--decision-threshold needs --decisions")
    if images is None:
        if given.get("rounding") not in (None, "nearest"):
            raise InputError(f"--rounding {settings.rounding} needs --calib, the features to correct the error on")
        settings = msgspec.structs.replace(settings, rounding="nearest")
    names, ids, count = head.class_names, head.category_ids, detector.class_count
    if isinstance(classes, str | PathLike):
        names, ids = read_class_names(Path(classes), count)
    elif classes is not None:
        names, ids = list(map(str, classes)), None
    if listed := next((each for each in (names, ids) if each and len(each) != count), None):
        raise InputError(f"{head.origin.path} has {count} classes, but names {len(listed)}")
    if images and (channels := len(images[0])) != graph.input.channels:
        raise InputError(f"the head takes {graph.input.channels} channels, but {images.label} has {channels}")
    return CompileJob(graph, detector, head.origin, head.provenance, settings, images, names, ids)
