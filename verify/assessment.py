"""From what was measured on each image to each head's figures, and the checks on its accuracy."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from hcompile.data.dataset import Sample
from hcompile.verify import scoring, verdict
from hcompile.verify.backends import TARGET_OF, ModelUnderTest
from hcompile.verify.chance import chance_check
from hcompile.verify.comparison import FLOAT, INTEGER, agreement, gives_gates
from hcompile.verify.matching import match
from hcompile.verify.measurement import Measured
from hcompile.verify.report import Check, HeadResult


class Assessment(NamedTuple):
    heads: dict[str, HeadResult]
    checks: dict[str, list[Check]]  # by head
    accepting: float | None  # the least --max-drop with which no head fails
    passing: float | None  # and with which all pass


def suspects(model: ModelUnderTest) -> str:
    return verdict.HEAD_SUSPECTS if model.program.manifest.bands else verdict.NETWORK_SUSPECTS


def assess(
    model: ModelUnderTest,
    names: Sequence[str],
    measured: Measured,
    samples: Sequence[Sample] | None,
    category_ids: Sequence[int],
    max_drop: float,
) -> Assessment:
    """`samples` is None where there are no labels."""
    specs, gates = model.program.manifest.outputs, gives_gates(model.decoder())
    spread = agreement(measured.by_head[FLOAT], model.band_sizes, specs=specs)
    heads: dict[str, HeadResult] = {}
    compared: dict[str, HeadResult] = {}
    checks: dict[str, list[Check]] = {FLOAT: []}
    for name in names:
        own = measured.by_head[name]
        if name in TARGET_OF and INTEGER in heads and not any(each.mismatches for each in own):
            heads[name] = msgspec.structs.replace(heads[INTEGER])  # it gave the same numbers on every image
            continue
        result = heads[name] = HeadResult()
        if name != FLOAT:
            compared[name] = result
            result.agreement = agreement(own, model.band_sizes, verdict.widening(spread.class_logit_error), specs)
            result.limits = verdict.agreement_limits(result.agreement, spread, max_drop, gates)
            checks[name] = [verdict.agreement_check(name, result.limits)]
        if not samples:
            continue
        detections = [each.detections for each in own]
        matches = match(samples, category_ids, detections)
        by_class = scoring.class_precisions(matches)
        result.coco, result.operating_point = scoring.coco_figures(matches, by_class), scoring.operating_point(matches)
        result.mAP = max(result.coco["AP"], 0)
        result.class_AP = [None if np.isnan(ap) else float(ap) for ap in by_class.mean(axis=1)]
        if name == FLOAT:
            float_matches, float_maps, float_ap = matches, scoring.resampled_maps(matches), result.class_AP
            checks[name] = chance_check(result.mAP, matches, samples, category_ids, detections, suspects(model))
        elif not checks[FLOAT]:
            result.interval = scoring.paired_interval(float_maps, scoring.resampled_maps(matches), float_matches)
    accepting, passing = (verdict.least_max_drop([*compared.values()], spread, gates, x) for x in (False, True))
    for name, result in compared.items():
        if result.interval and result.agreement:
            needed = scoring.images_needed(result.interval, result.agreement, float_matches, float_ap, max_drop)
            checks[name].append(verdict.map_check(name, result.interval, len(own), max_drop, passing, needed))
    is_scored = any(result.interval for result in compared.values())
    return Assessment(heads, checks, accepting, passing if is_scored else None)
