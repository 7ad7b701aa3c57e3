"""The compiler from end to end."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from hcompile.compiler.frontend.output_activation import sample_outputs
from hcompile.compiler.ir.floatgraph import FloatGraph
from hcompile.compiler.passes.decisions import with_decisions, with_fewest_layers
from hcompile.compiler.passes.fold import fold
from hcompile.emission import emit
from hcompile.errors import prefixed
from hcompile.job import CompileJob, ModelLike, prepare
from hcompile.quantize.check import checked_errors
from hcompile.quantize.fake import fake_quantized
from hcompile.quantize.lowering import lower
from hcompile.quantize.objective import DetectionObjective
from hcompile.quantize.plan import Plan, describe_plan
from hcompile.quantize.planner import Planner
from hcompile.quantize.sensitivity import rounding_costs
from hcompile.runtime.artifact import Program
from hcompile.targets import is_exact


class Compiled(NamedTuple):
    program: Program
    float_head: FloatGraph  # what it is measured against


def compile_model(
    model: ModelLike,
    given: Mapping[str, Any],
    destination: tuple[str, Path] | None = None,
    *,
    progress: bool = False,
    **sources: Any,
) -> Compiled:
    """`destination` is a target and its folder. `sources` are `prepare`'s."""
    job = prepare(model, given, **sources)  # a front end makes the float graph
    with prefixed(job.label):
        planner = make_planner(job)  # passes rewrite it, and calibration runs it
        plan = planner.plan(progress)  # Brevitas rounds its weights
        program = lower_and_check(job, planner, plan, destination and destination[0])  # the threshold graph
    if destination:
        program = emit(program, *destination)  # a target writes its files
    return Compiled(program, with_decisions(job.graph, job.settings))


def make_planner(job: CompileJob) -> Planner:
    settings, objective = job.settings, DetectionObjective()
    graph = fold(job.graph, settings.weight_bits, keep_shared=settings.matrices == "shared")
    if settings.box_form == "distances" and job.images is not None:
        objective = DetectionObjective(float(sample_outputs(graph, job.images[0])[1].mean()) or 1)
    return Planner(with_fewest_layers(graph) if settings.decisions else graph, job.images, settings, objective)


def lower_and_check(job: CompileJob, planner: Planner, plan: Plan, target: str | None = None) -> Program:
    graph, fake = lower(planner.graph, plan), fake_quantized(planner, plan)
    return replace(job.program(graph), fake_quantized=fake).with_manifest(
        plan=describe_plan(planner.graph, plan),
        errors=checked_errors(planner, plan, fake if target and not is_exact(target) else graph),
        rounding_costs=rounding_costs(planner.tile, plan.input, planner.matrices, planner.roundings, planner.probe),
    )
