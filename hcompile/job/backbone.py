"""A backbone as a float graph, to be compiled before its head or alone."""

from dataclasses import replace

from hcompile.compiler.frontend.exported.convert import convert_network
from hcompile.compiler.frontend.tracing import trace
from hcompile.compiler.ir.floatgraph import FloatInput
from hcompile.compiler.ir.host import TensorSpec
from hcompile.data.backbone_models import PixelBackbone
from hcompile.data.features import Features
from hcompile.errors import prefixed
from hcompile.job.base import BackboneJob, CompileJob

PIXELS = "pixels"


def prepare_backbone(features: Features) -> BackboneJob:
    """The one that makes these features, with their images to calibrate on."""
    backbone, pixels = features.backbone, features.pixels
    assert backbone and pixels
    with prefixed(f"the backbone {backbone.name}"):
        graph, _ = convert_network(trace(PixelBackbone(backbone, features.grid), (3, *pixels.grid)))
    graph = replace(graph, ops=(FloatInput((), PIXELS, pixels.grid, 3, is_pixels=True), *graph.ops[1:]))
    return BackboneJob(backbone.name, graph, TensorSpec(PIXELS, (1, *pixels.grid, 3), False, "uint8"), pixels)


def with_backbone(job: CompileJob) -> CompileJob:
    assert job.images and job.images.backbone
    preprocessing = job.images.backbone.preprocessing(job.images.grid, job.settings.letterbox)
    backbone = prepare_backbone(job.images)
    specs = {name: spec._replace(batch=backbone.spec.batch) for name, spec in job.specs.items()}
    return replace(job, backbone=backbone, specs=specs, preprocessing=preprocessing)
