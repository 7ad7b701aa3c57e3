"""The job for a head: from one grid of features to classes, boxes and centerness."""

from collections.abc import Sequence
from dataclasses import replace

import msgspec

from hcompile.compiler import ir
from hcompile.compiler.frontend.head import read_head
from hcompile.data.features import FeaturesLike
from hcompile.data.sources import FeatureReader, Requirements
from hcompile.errors import refuse_unused
from hcompile.files import StrPath
from hcompile.job.base import CompileJob, ModelLike, choose_classes, without_calibration
from hcompile.settings import Given


def prepare_head(
    model: ModelLike,
    given: Given,
    calib: FeaturesLike | None,
    reader: FeatureReader,
    classes: StrPath | Sequence[str] | None,
    grid: ir.Grid | None,
) -> CompileJob:
    head = read_head(model, given)
    needs = Requirements.of_head(head.settings, head.provenance)
    needs = replace(needs, grid=needs.grid or grid)
    images = None if calib is None else reader.open_data(needs, calib)
    graph, detector, settings = head.on_grid(images.grid, sample=images[0]) if images else head.on_grid(needs.grid)
    if "decision_threshold" in given and not settings.decisions:
        refuse_unused("decision_threshold", "it needs --decisions")
    if images is None:
        settings = without_calibration(settings, given)
    names, ids = choose_classes(classes, detector.class_count, head.origin, head.class_names, head.category_ids)
    provenance = head.provenance
    if images:
        images.check_channels(graph.input.channels)
        provenance = msgspec.structs.replace(provenance, backbone=needs.backbone or images.record)
    if (grid or (images and not images.backbone)) and settings.grid != head.settings.grid:
        notes = ["the checkpoint records the grid {}x{}".format(*own)] if (own := head.settings.grid) else []
        provenance = msgspec.structs.replace(provenance, from_data=["grid"], notes=provenance.notes + notes)
    return CompileJob(graph, detector, head.origin, provenance, settings, images, names, ids)
