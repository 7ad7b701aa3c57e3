"""The search for the widths that meet a limit on mAP drop or on size."""

from dataclasses import replace

import msgspec

from hcompile.compiler.passes.decisions import with_decisions
from hcompile.data.dataset import Dataset
from hcompile.data.rows import Rows
from hcompile.errors import HcompileError, InputError, prefixed
from hcompile.job import CompileJob
from hcompile.pipeline import lower_and_check, make_planner
from hcompile.quantize.widths import frontier
from hcompile.runtime.artifact import Program
from hcompile.targets import column_of, is_exact
from hcompile.targets.base import RunOptions
from hcompile.terminal import counted
from hcompile.verify.backends import ModelUnderTest
from hcompile.verify.measurement import ImageSet
from hcompile.verify.parity import Gate, SetRun
from hcompile.verify.report import SetReport
from hcompile.verify.tradeoff import Point, Tradeoff, expected_drops

BACKEND = "onnx"  # the quickest way to the integer head's outputs


def search_widths(
    job: CompileJob,
    target: str,
    images: ImageSet,
    dataset: Dataset | None,
    max_drop: float | None,
    max_bytes: int | None,
    progress: bool,
) -> tuple[Program, Tradeoff]:
    """The search sees every other labelled image, and the result is verified on the rest."""
    rows = list(images.rows)
    searched, held_out = (rows[::2], rows[1::2]) if dataset else ([], rows)
    if not held_out:
        raise InputError("a budget needs two labelled images or more: half to search on, and half to verify on")
    float_head = with_decisions(job.graph, job.settings)
    gate = Gate([BACKEND], 1.0 if max_drop is None else max_drop, RunOptions())

    def verify(program: Program, name: str, own_rows: Rows, gate: Gate) -> SetReport:
        run = SetRun(name, ModelUnderTest(program, float_head), replace(images, rows=own_rows), dataset, gate)
        return run.run(None, progress=False).report

    with prefixed(job.label):
        planner = make_planner(job)
        choices = frontier(planner, max_bytes)
    if max_bytes is not None and choices[-1].bytes > max_bytes:
        raise InputError(
            f"{job.origin.path} takes {choices[-1].bytes:,} bytes at its smallest, more than {max_bytes:,}"
        )
    points = []
    for choice in counted("budget", choices, progress, "head"):
        bits = {planner.graph.labels[owner]: width for owner, width in choice.bits.items()}
        points.append(Point(bytes=choice.bytes, bits=bits, error=choice.error))
        if searched:
            found = verify(job.program(choice.graph), "the search's images", searched, gate)
            points[-1].interval, points[-1].verdict = found.heads[BACKEND].interval, found.verdict

    problem = f"the search found no head within a drop of {100 * gate.max_drop:g}%"
    problem += f" and {max_bytes:,} bytes" if max_bytes else ""
    for index in _best_first(points, max_bytes, max_drop):
        planner.matrices.bits = dict(choices[index].bits)
        chosen = msgspec.structs.replace(job.settings, weight_bits=max(choices[index].bits.values(), default=8))
        with prefixed(job.label):
            program = lower_and_check(replace(job, settings=chosen), planner, planner.plan(progress), target)
        checked = verify(
            program, "held-out images", held_out, gate if is_exact(target) else replace(gate, heads=[column_of(target)])
        )
        if checked.verdict != "fail":
            return program, Tradeoff(points=points, chosen=index, search_images=len(searched), held_out=checked)
        problem = next(check.detail for check in checked.checks if check.verdict == "fail")
    raise HcompileError(f"no choice of widths meets the budget: {problem}")


def _best_first(points: list[Point], max_bytes: int | None, max_drop: float | None) -> list[int]:
    fitting = [k for k, point in enumerate(points) if max_bytes is None or point.bytes <= max_bytes]
    if max_drop is None:
        return sorted(fitting, key=lambda k: points[k].error)[:1]
    if not all(point.interval for point in points):
        raise InputError("the float head's mAP is 0, so there is no drop to limit; check the labels and settings")
    drops = expected_drops(points)
    return [k for k in reversed(fitting) if drops[k] <= max_drop and points[k].verdict != "fail"]
