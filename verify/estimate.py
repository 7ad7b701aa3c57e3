"""Estimates the drop in mAP without labels, from the errors at the detections.

Rounding error gathers where a head detects, and an average over the background hides it.
"""

from typing import NamedTuple

import numpy as np

from hcompile.runtime.decode import LARGEST_LOG, BaseDecoder, Decoder
from hcompile.settings import FRAME_LOGITS

LEAST_ODDS = 1e-4
LEAST_DISTANCE = 0.5  # pixels; a box with no area has no overlap to measure
# At these a detection is as good as lost, and a larger error costs no more.
LOST_SCORE_ERROR, LOST_BOX_SHIFT = 1.0, 0.5


class Estimate(NamedTuple):
    """The fields of `report.Agreement` that this fills."""

    score_error: float
    box_shift: float
    box_growth: float
    estimated_drop: float
    drop_by_class: list[float]


def error_sums(
    scores: np.ndarray, boxes: np.ndarray, reference: tuple[np.ndarray, ...], decoder: BaseDecoder
) -> np.ndarray:
    """One image's weights, squared score errors, squared box shifts and box growths, summed by class: [4, K].

    `reference` is the float head's scores and boxes. A detection is a location and class that either head would keep.
    """
    float_scores, float_boxes = reference
    # A head of gates has no box where it does not fire, and a gate that flips has its own limit.
    score = (np.minimum if decoder.settings.get("decisions") else np.maximum)(
        *map(decoder.eligible, (scores, float_scores))
    )
    at = locations, classes = np.divmod(np.flatnonzero(score > decoder.settings["score_threshold"]), score.shape[1])
    ours, theirs = (_distances(each[locations], locations, decoder) for each in (boxes, float_boxes))
    own, other, shared = map(_area, (ours, theirs, np.minimum(ours, theirs)))
    score_error = np.fmin(abs(_log_odds(scores[at]) - _log_odds(float_scores[at])), LOST_SCORE_ERROR)
    shift = np.fmin(1 - shared / (own + other - shared), LOST_BOX_SHIFT)
    growth = np.nan_to_num(np.log(own / other) / 2).clip(-LOST_BOX_SHIFT, LOST_BOX_SHIFT)
    weights = score[at].astype(float) ** 2  # the best detections make most of a class's AP
    terms = (1, score_error**2, shift**2, growth)
    return np.array([np.bincount(classes, weights * term, score.shape[1]) for term in terms], np.float32)


def estimate(sums: np.ndarray, widening: float, pooled: bool = False) -> Estimate:
    """From `error_sums` over all images. Every class that is detected counts alike, as in mAP.

    Noise costs its square, since the float head is off the labels already. A change in all boxes' size costs in
    proportion. `widening` discounts the scores of a head whose logits spread more than usual.

    If `pooled`, classes count by their weights. Other detectors keep such low scores that every class is detected.
    """
    detected = sums[0] > 0
    means, shares = sums[1:] / np.where(detected, sums[0], 1), sums[0] if pooled else detected
    shares = shares / (shares.sum() or 1)
    score, shift, growth = (means @ shares).tolist()
    by_class = np.minimum(means[0] / (widening * LOST_SCORE_ERROR) ** 2 + means[1] / LOST_BOX_SHIFT**2, 1)
    drop = min(by_class @ shares + abs(growth), 1)
    return Estimate(score**0.5, shift**0.5, growth, float(drop), by_class.tolist())


def gives_distances(decoder: BaseDecoder) -> bool:
    return bool(decoder.settings.get("box_form") == "distances")


def _distances(boxes: np.ndarray, locations: np.ndarray, decoder: BaseDecoder) -> np.ndarray:
    """To each side, from a point that both heads share."""
    if not isinstance(decoder, Decoder) or decoder.settings.get("box_form") == FRAME_LOGITS:
        corners = decoder.corners(boxes, locations).astype(float)
        return np.hstack([-corners[:, :2], np.maximum(corners[:, 2:], corners[:, :2] + 2 * LEAST_DISTANCE)])
    distances = boxes.astype(float) if gives_distances(decoder) else np.exp(boxes.clip(max=LARGEST_LOG), dtype=float)
    unit = decoder.strides[locations] if decoder.settings["box_units"] == "strides" else 1
    return np.maximum(distances * unit, LEAST_DISTANCE)


def _area(distances: np.ndarray) -> np.ndarray:
    return (distances[:, :2] + distances[:, 2:]).clip(0).prod(axis=1)


def _log_odds(scores: np.ndarray) -> np.ndarray:
    scores = scores.clip(0, 1)  # a decoder of the user's own may give any
    return np.log((scores + LEAST_ODDS) / (1 - scores + LEAST_ODDS), dtype=float)
