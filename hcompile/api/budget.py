"""Compiling under a limit on mAP drop, size or accumulator width."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from hcompile.api.compile import Artifact, output_folder
from hcompile.compiler.passes.decisions import with_decisions
from hcompile.data.backbone import BackboneLike
from hcompile.data.dataset import rows_of
from hcompile.data.features import FeaturesLike
from hcompile.data.sources import open_labels, open_scored_features
from hcompile.emission import emit
from hcompile.errors import HcompileError, InputError, prefixed
from hcompile.files import StrPath, write_json
from hcompile.job import ModelLike, prepare
from hcompile.outputs import check_replaceable, replacing_folder
from hcompile.pipeline import lower_and_check, make_planner
from hcompile.quantize.widths import frontier
from hcompile.runtime.artifact import Program
from hcompile.runtime.decode import frame_of
from hcompile.settings import parse_share
from hcompile.targets.base import RunOptions
from hcompile.terminal import counted
from hcompile.verify.backends import ModelUnderTest
from hcompile.verify.measurement import ImageSet
from hcompile.verify.parity import Gate, SetRun
from hcompile.verify.report import SetReport
from hcompile.verify.tradeoff import Point, Tradeoff, expected_drops, plot_tradeoff

KIND = "budget"
COLUMN = "onnx"  # the quickest way to the integer head's outputs


@dataclass(frozen=True)
class Budgeted(Artifact):
    tradeoff: Tradeoff = field(repr=False)


def compile_within(
    model: ModelLike,
    target: str,
    output: StrPath | None = None,
    *,
    calib: FeaturesLike,
    max_drop: float | str | None = None,
    max_bytes: int | None = None,
    features: FeaturesLike | None = None,
    images: StrPath | None = None,
    annotations: StrPath | None = None,
    backbone: BackboneLike | None = None,
    classes: StrPath | Sequence[str] | None = None,
    limit: int | None = None,
    report: StrPath | None = None,
    progress: bool = False,
    **settings: Any,
) -> Budgeted:
    """With `max_drop`, the smallest head within it; else the most accurate within `max_bytes` and `accumulator_bits`.

    The search sees every other labelled image, and the result is verified on the rest. `report` gets the trade.
    """
    if max_drop is None and max_bytes is None and not settings.get("accumulator_bits"):
        raise InputError("give a budget: --max-drop, --max-bytes or --accumulator-bits")
    if max_drop is not None and annotations is None:
        raise InputError("--max-drop needs --annotations")
    allowed = 1.0 if max_drop is None else parse_share(max_drop, "--max-drop")
    folder = output_folder(model, target, output)
    if report:
        places = Path(report).resolve(), folder.resolve()
        if any(inner.is_relative_to(outer) for inner, outer in (places, places[::-1])):
            raise InputError(f"the report {report} and the output {folder} must be separate folders")
        check_replaceable(Path(report), KIND)
    # A norm on its own, as sharing needs, takes wide accumulators.
    sharing = {} if settings.get("accumulator_bits") or settings.get("matrices") else {"matrices": "shared"}
    job = prepare(model, settings | sharing, calib=calib, backbone=backbone, classes=classes)
    dataset = open_labels(annotations)
    source = open_scored_features(features, images, backbone, dataset, job.settings, job.settings.grid, limit)
    rows = rows_of(source, dataset, frame_of(msgspec.structs.asdict(job.settings)))[:limit]
    searched, held_out = (rows[::2], rows[1::2]) if dataset else ([], rows)
    if not held_out:
        raise InputError("a budget needs two labelled images or more: half to search on, and half to verify on")
    float_head = with_decisions(job.graph, job.settings)

    def verify(program: Program, name: str, own_rows: list[Any]) -> SetReport:
        subject, gate = ModelUnderTest(program, float_head), Gate([COLUMN], allowed, RunOptions())
        return SetRun(name, subject, ImageSet(source, own_rows), dataset, gate).run(None, progress=False).report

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
            found = verify(job.program(choice.graph), "the search's images", searched)
            points[-1].interval, points[-1].verdict = found.heads[COLUMN].interval, found.verdict

    problem = f"the search found no head within a drop of {max_drop}" + (
        f" and {max_bytes:,} bytes" if max_bytes else ""
    )
    for index in _in_order_of_merit(points, max_bytes, None if max_drop is None else allowed):
        planner.matrices.bits = dict(choices[index].bits)
        chosen = msgspec.structs.replace(job.settings, weight_bits=max(choices[index].bits.values(), default=8))
        with prefixed(job.label):
            program = lower_and_check(replace(job, settings=chosen), planner, planner.plan(progress))
        checked = verify(program, "held-out images", held_out)
        if checked.verdict != "fail":
            break
        problem = next(check.detail for check in checked.checks if check.verdict == "fail")
    else:
        raise HcompileError(f"no choice of widths meets the budget: {problem}")
    tradeoff = Tradeoff(points=points, chosen=index, search_images=len(searched), held_out=checked)
    program = emit(program, target, folder)
    if report:
        with replacing_folder(Path(report), KIND) as draft:
            write_json(draft / "budget.json", tradeoff)
            plot_tradeoff(tradeoff).savefig(draft / "budget.png", dpi=110)
    return Budgeted(folder, program, tradeoff)


def _in_order_of_merit(points: list[Point], max_bytes: int | None, max_drop: float | None) -> list[int]:
    fitting = [k for k, point in enumerate(points) if max_bytes is None or point.bytes <= max_bytes]
    if max_drop is None:
        return sorted(fitting, key=lambda k: points[k].error)[:1]
    if not all(point.interval for point in points):
        raise InputError("the float head's mAP is 0, so there is no drop to limit; check the labels and settings")
    drops = expected_drops(points)
    return [k for k in reversed(fitting) if drops[k] <= max_drop and points[k].verdict != "fail"]
