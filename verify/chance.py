"""Whether the float head finds these labels better than it finds those of other images: a permutation test."""

import math
from collections.abc import Sequence

import numpy as np

from hcompile.data.dataset import Sample
from hcompile.verify.matching import Matches, match
from hcompile.verify.report import Check
from hcompile.verify.tables import percentage
from hcompile.verify.verdict import HEAD_SUSPECTS

PAIRINGS = 500  # of an image's labels with another's detections
FEW_IMAGES = 10  # a working head may miss on all of them
# Above the first, the images may just be alike, as from a fixed camera. Below the second there is nothing to keep.
TRUSTED_MAP, LEAST_MAP = 0.1, 0.0005
CAUSES = (
    "Check that the features are these images', in the labels' order; that --classes lists the head's classes in its "
    "order; and {}"
)


def beats_chance(
    matches: Matches, samples: Sequence[Sample], category_ids: Sequence[int], detections: Sequence[np.ndarray]
) -> bool:
    """Whether the hits are clearly worth more than twice what they would be, if each image had another's detections."""
    order = np.random.default_rng(0).permutation(len(samples))
    turns = range(1, min(len(samples), math.ceil(PAIRINGS / len(samples)) + 1))
    pairs = [
        (samples[own], detections[other])
        for turn in turns
        for own, other in zip(order, np.roll(order, turn), strict=True)
        if samples[own].boxes != samples[other].boxes  # a copy of an image is not another image
    ]
    if not pairs:
        return True
    chance = _hit_weights(match([sample for sample, _ in pairs], category_ids, [rows for _, rows in pairs]))
    mean, deviation = chance.sum() / len(turns), math.sqrt(chance @ chance / len(turns))  # of a compound Poisson sum
    return bool(_hit_weights(matches).sum() > 2 * mean + (2 if len(samples) < FEW_IMAGES else 5) * deviation)


def _hit_weights(matches: Matches) -> np.ndarray:
    """Steadier than AP, where one lucky hit can make a rare class's. Chance hits have low scores and loose boxes."""
    return matches.hit[:, 0].sum(axis=1) * matches.score**2


def chance_check(
    found: float,
    matches: Matches,
    samples: Sequence[Sample],
    category_ids: Sequence[int],
    detections: list[np.ndarray],
    suspects: str = HEAD_SUSPECTS,
) -> list[Check]:
    """A failure, or nothing. `found` is the float head's mAP, and `matches` are those of its `detections`."""
    if found >= TRUSTED_MAP or (found >= LEAST_MAP and beats_chance(matches, samples, category_ids, detections)):
        return []
    if not matches.labels[0].any():
        detail = f"none of these {len(samples)} images has a label of one of the head's classes; give images that do"
    elif not len(matches.score):
        detail = f"it detects nothing above --score-threshold. {CAUSES.format(suspects)}"
    else:
        detail = f"that is little better than chance, or no better. {CAUSES.format(suspects)}"
    detail += ". Or score more images" * (len(samples) < FEW_IMAGES)
    detail = f"the float head's mAP is {percentage(found, 3)}%, so parity shows nothing: {detail}"
    return [Check("float head finds the labels", "fail", detail)]
