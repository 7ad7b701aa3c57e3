"""From what was measured on each image to each head's figures, and the checks on its accuracy."""

from collections.abc import Sequence

import msgspec
import numpy as np

from hcompile.data.dataset import Sample
from hcompile.verify import scoring, verdict
from hcompile.verify.backends import TARGET_OF, ModelUnderTest
from hcompile.verify.comparison import FLOAT, INTEGER, agreement, gives_gates
from hcompile.verify.matching import match
from hcompile.verify.measurement import Measured
from hcompile.verify.report import Check, HeadResult


def assess(
    model: ModelUnderTest,
    names: Sequence[str],
    measured: Measured,
    samples: Sequence[Sample] | None,
    category_ids: Sequence[int],
    max_drop: float,
) -> tuple[dict[str, HeadResult], dict[str, list[Check]]]:
    """Figures and checks, by head. `samples` is None where there are no labels."""
    spread = agreement(measured.by_head[FLOAT], model.band_sizes)
    gates = gives_gates(model.program.decoder())
    heads: dict[str, HeadResult] = {}
    checks: dict[str, list[Check]] = {}
    for name in names:
        own = measured.by_head[name]
        if name in TARGET_OF and INTEGER in heads and not any(each.mismatches for each in own):
            heads[name] = msgspec.structs.replace(heads[INTEGER])  # it gave the same numbers on every image
            continue
        result = heads[name] = HeadResult()
        if name != FLOAT:
            result.agreement = agreement(own, model.band_sizes)
            result.limits = verdict.agreement_limits(result.agreement, spread, max_drop, gates)
            checks[name] = [verdict.agreement_check(name, result.limits)]
        if not samples:
            continue
        matches = match(samples, category_ids, [each.detections for each in own])
        result.coco, result.operating_point = scoring.coco_figures(matches), scoring.operating_point(matches)
        result.mAP = max(result.coco["AP"], 0)
        result.class_AP = [None if np.isnan(ap) else float(ap) for ap in scoring.class_precisions(matches).mean(axis=1)]
        if name == FLOAT:
            float_matches, float_maps = matches, scoring.resampled_maps(matches)
        else:
            result.interval = scoring.paired_interval(float_maps, scoring.resampled_maps(matches), float_matches)
            checks[name].append(verdict.map_check(name, result.interval, len(own), max_drop))
    return heads, checks
