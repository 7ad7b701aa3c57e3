"""The compiler from end to end."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import structs

from hcompile.compiler.ir import interpreter
from hcompile.compiler.ir.floatgraph import rms_errors, significant
from hcompile.compiler.passes.decisions import with_fewest_layers
from hcompile.compiler.passes.fold import fold
from hcompile.data.features import KEPT_IMAGES
from hcompile.emission import advising_head_alone, emit
from hcompile.errors import InputError, prefixed
from hcompile.job import CompileJob, ModelLike, prepare
from hcompile.job.base import BackboneJob, FloatModel, Maps
from hcompile.quantize.check import checked_errors
from hcompile.quantize.heads import lowered_head
from hcompile.quantize.network import QuantizedNetwork, join, quantize_network
from hcompile.quantize.network.check import is_broken
from hcompile.quantize.objective import detection_objective
from hcompile.quantize.plan import Plan, describe_plan
from hcompile.quantize.planner import Planner
from hcompile.quantize.sensitivity import rounding_costs
from hcompile.runtime.arrays import as_batch
from hcompile.runtime.artifact import Program
from hcompile.settings import Settings
from hcompile.targets import is_exact
from hcompile.targets.support import refuse_unsupported
from hcompile.terminal import counted


class Compiled(NamedTuple):
    program: Program
    float_head: FloatModel  # what it is measured against


def compile_model(
    model: ModelLike,
    given: Mapping[str, Any],
    destination: tuple[str, Path] | None = None,
    *,
    progress: bool = False,
    targets: Sequence[str] = (),
    **sources: Any,
) -> Compiled:
    """`destination` is a target and its folder; `targets` are any others that it is for. `sources` are `prepare`'s."""
    target, targets = destination and destination[0], [*targets, *(destination or ())[:1]]
    job = prepare(model, given, **sources)  # a front end makes the float graph
    for each in targets:
        check_target(job, each)  # before the work
    compute_features(job, progress)
    with prefixed(job.label):
        if job.network:
            program = compile_network(job, targets, progress)  # the same steps, keeping bytes between layers
        else:
            planner = make_planner(job)  # passes rewrite it, and calibration runs it
            plan = planner.plan(progress)  # Brevitas rounds its weights
            program = lower_and_check(job, planner, plan, target)  # the threshold graph
    if job.backbone:
        program = join_backbone(job, job.backbone, program, targets, progress)  # a network too, put before it
    if target and not is_exact(target) and not program.is_head:
        with prefixed(job.label):
            program = check_fake_quantized(job, program, target)
    if destination:
        program = emit(program, *destination)  # a target writes its files
    return Compiled(program, job.float_model)


def check_target(job: CompileJob, target: str) -> None:
    refuse_unsupported(target, job.graph.ops, job.graph.labels)
    if job.backbone:
        with prefixed(f"the backbone {job.backbone.name}"), advising_head_alone(job.settings):
            refuse_unsupported(target, job.backbone.graph.ops, job.backbone.graph.labels)


def compute_features(job: CompileJob, progress: bool) -> None:
    """Calibration would do it, but with no progress to show."""
    if job.images and job.images.backbone:
        for index in counted("features", range(min(len(job.images), KEPT_IMAGES)), progress):
            job.images.read(index)


def make_planner(job: CompileJob) -> Planner:
    settings = job.settings
    graph = fold(job.graph, settings.weight_bits, keep_shared=settings.matrices == "shared")
    objective = detection_objective(graph, job.images, settings)
    graph = with_fewest_layers(graph) if settings.decisions else graph
    return Planner(graph, job.images, settings, objective, job.provenance.largest_value)


def lower_and_check(job: CompileJob, planner: Planner, plan: Plan, target: str | None = None) -> Program:
    graph, fake, plan = lowered_head(planner, plan)
    provenance = structs.replace(job.provenance, notes=job.provenance.notes + planner.weighted.describe())
    program = replace(job, provenance=provenance).program(graph, fake)
    return program.with_manifest(
        plan=describe_plan(planner.graph, plan),
        errors=checked_errors(planner, plan, fake if target and not is_exact(target) else graph),
        rounding_costs=rounding_costs(planner.tile, plan.input, planner.matrices, planner.roundings, planner.probe),
    )


def compile_network(job: CompileJob, targets: Sequence[str], progress: bool) -> Program:
    images = None if job.images is None else Maps(job.images, job.graph, job.specs)
    network = quantize_network(job.graph, images, job.settings, progress)
    program = job.program(network.graph, None if all(map(is_exact, targets)) else network.fake_quantized())
    errors = {job.specs[name].name: error for name, error in network.errors.items()}
    return program.with_manifest(plan=network.plan, errors=errors)


def quantize_backbone(backbone: BackboneJob, accumulator_bits: int | None, progress: bool) -> QuantizedNetwork:
    with prefixed(f"the backbone {backbone.name} on {backbone.pixels.label}"):
        return quantize_network(backbone.graph, backbone.images, Settings(accumulator_bits=accumulator_bits), progress)


def join_backbone(
    job: CompileJob, backbone: BackboneJob, head: Program, targets: Sequence[str], progress: bool
) -> Program:
    network, specs = quantize_backbone(backbone, job.settings.accumulator_bits, progress), head.graph.specs
    graph, fake = replace(join(network.graph, replace(head.graph, specs={})), specs=specs), None
    if head.fake_quantized and not all(map(is_exact, targets)):
        fake = replace(join(network.fake_quantized(), head.fake_quantized), specs=specs)
    image = backbone.pixels[0][None]
    errors = rms_errors(job.float_model(image), interpreter.run(graph, image))
    return replace(head, graph=graph, fake_quantized=fake).with_manifest(
        plan=[*network.plan, *head.manifest.plan],
        errors={spec.name: significant(error) for spec, error in zip(head.manifest.outputs, errors, strict=True)},
        rounding_costs=[],  # the head's own are a small part of the error
    )


def check_fake_quantized(job: CompileJob, program: Program, target: str) -> Program:
    """An inexact target emits that graph, so its errors are the ones to report and to hold to a limit."""
    fake, images = program.fake_quantized, job.backbone.pixels if job.backbone else job.images
    if fake is None or images is None:
        return program
    batch, errors = as_batch([images[0]]), dict(program.manifest.errors)
    exact, found = job.float_model(*batch), program.graph.as_specified(fake(program.graph.as_maps(batch)))
    for name, wanted, error in zip(list(errors), exact, rms_errors(exact, found), strict=True):
        if is_broken(error, errors[name], wanted.std()):
            raise InputError(f"in {target} its {name} would be off by {error:.2g}; choose onnx-int8")
        errors[name] = significant(error)
    return program.with_manifest(errors=errors)
