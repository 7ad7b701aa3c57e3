"""Compiling under a limit on mAP drop, size or accumulator width."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from hcompile.api.compile import Artifact, output_folder
from hcompile.data.backbone import BackboneLike
from hcompile.data.features import FeaturesLike
from hcompile.data.leakage import refuse_training_images
from hcompile.data.sources import FeatureReader, Requirements, open_labels
from hcompile.emission import emit
from hcompile.errors import InputError
from hcompile.files import StrPath, write_json
from hcompile.job import ModelLike, prepare
from hcompile.outputs import check_replaceable, replacing_folder
from hcompile.settings import Given, parse_share
from hcompile.verify.budget import search_widths
from hcompile.verify.measurement import ImageSet
from hcompile.verify.tradeoff import Tradeoff, plot_tradeoff

KIND = "budget"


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
    given, reader = Given(settings), FeatureReader(backbone)
    if max_drop is None and max_bytes is None and "accumulator_bits" not in given:
        raise InputError("give a budget: --max-drop, --max-bytes or --accumulator-bits")
    if max_drop is not None and annotations is None:
        raise InputError("--max-drop needs --annotations")
    given.refuse(["extra_bits"], "a budget chooses each matrix's width itself")
    allowed = None if max_drop is None else parse_share(max_drop, "--max-drop")
    folder = output_folder(model, target, output, given)
    if report:
        places = Path(report).resolve(), folder.resolve()
        if any(inner.is_relative_to(outer) for inner, outer in (places, places[::-1])):
            raise InputError(f"the report {report} and the output {folder} must be separate folders")
        check_replaceable(Path(report), KIND)
    job, dataset = prepare(model, given, calib=calib, reader=reader, classes=classes), open_labels(annotations)
    job.require_head("a budget")
    job = replace(job, settings=msgspec.structs.replace(job.settings, extra_bits=0))
    if not given.keys() & {"accumulator_bits", "matrices"}:  # sharing needs a norm on its own, and that is wide
        job = replace(job, settings=msgspec.structs.replace(job.settings, matrices="shared"))
    source, rows = reader.open(Requirements.of_compiled(job.settings, job.provenance), features, images, dataset, limit)
    reader.check_backbone(job.provenance.backbone)
    unseen = ImageSet(refuse_training_images(source, rows, job.provenance.training_images), rows)
    program, tradeoff = search_widths(job, target, unseen, dataset, allowed, max_bytes, progress)
    program = emit(program, target, folder)
    if report:
        with replacing_folder(Path(report), KIND) as draft:
            write_json(draft / "budget.json", tradeoff)
            plot_tradeoff(tradeoff).savefig(draft / "budget.png", dpi=110)
    return Budgeted(folder, program, tradeoff)
