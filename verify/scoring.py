"""COCO's figures from a set of matches, and a paired interval for the change in mAP."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import sparse

from hcompile.verify.matching import PROTOCOL, Matches
from hcompile.verify.report import Agreement, Interval, OperatingPoint

OPERATING_SCORE = 0.3
CONFIDENCE = 0.99
RESAMPLINGS = 1000
CELLS_AT_ONCE = 500_000
UNSEEN_HITS = 3
# A normal distribution's 99% and 99.9%. The upper end fails a build, and rare classes give mAP heavy tails.
DEVIATIONS_BELOW, DEVIATIONS_ABOVE = 2.58, 3.29
DEVIATIONS_TO_SPARE = 2  # for good odds that a larger set clears the limit, though the deviation is itself estimated


def average_precisions(matches: Matches, weights: np.ndarray, area: int = 0) -> np.ndarray:
    """[row of weights, class, IoU threshold], with each image counted `weights` times. NaN where there is no label."""
    by_image = np.ascontiguousarray(weights.T, np.int32)
    label_counts = sparse.csr_array(matches.labels[area]) @ by_image
    result = np.zeros((len(weights), len(label_counts), len(PROTOCOL.iouThrs)))
    for index, rows in enumerate(matches.by_class()):
        counted = rows.start + np.flatnonzero(matches.rank[rows] < PROTOCOL.maxDets[-1])
        image, hit, ignored = matches.image[counted], matches.hit[counted, area], matches.ignored[counted, area]
        if not hit.any():
            continue
        # Precision matters only at hits. The detections between two that are ever hit or ignored make one sum.
        end = np.flatnonzero(hit.any(axis=1))[-1] + 1
        events = np.flatnonzero((hit | ignored)[:end].any(axis=1))
        runs = sparse.csr_array((np.ones(end, np.int32), image[:end], [0, *(events + 1)]), (len(events), len(by_image)))
        step = max(1, CELLS_AT_ONCE // len(events))
        for batch in (slice(start, start + step) for start in range(0, len(weights), step)):
            seen = (runs @ by_image[:, batch]).cumsum(axis=0, dtype=np.int32)
            counts, labels = by_image[image[events], batch], np.maximum(label_counts[index, batch], 1)
            for threshold in np.flatnonzero(hit.any(axis=0)):
                hits, skipped = np.flatnonzero(hit[events, threshold]), np.flatnonzero(ignored[events, threshold])
                judged = seen[hits]
                if len(skipped):
                    before = np.searchsorted(skipped, hits)
                    judged -= counts[skipped].cumsum(axis=0, dtype=np.int32)[before - 1] * (before > 0)[:, None]
                result[batch, index, threshold] = _area_under_curve(counts[hits].cumsum(axis=0), judged, labels)
    result[label_counts.T == 0] = np.nan
    return result


def _area_under_curve(found: np.ndarray, judged: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """COCO's mean over recall levels of the best precision from there on. Arrays are [hit, row of weights]."""
    best_from_here = np.maximum.accumulate((found / (judged + np.spacing(1)))[::-1])[::-1]
    recall = found / labels
    nearest = np.rint(recall * (len(PROTOCOL.recThrs) - 1)).astype(int)
    levels = nearest + (recall >= PROTOCOL.recThrs[nearest])  # the levels are rounded floats, so they are looked up
    return (best_from_here[0] * levels[0] + (best_from_here[1:] * np.diff(levels, axis=0)).sum(axis=0)) / len(
        PROTOCOL.recThrs
    )


def class_precisions(matches: Matches, area: int = 0) -> np.ndarray:
    return average_precisions(matches, np.ones((1, matches.labels.shape[2]), np.int8), area)[0]


def coco_figures(matches: Matches, overall: np.ndarray | None = None) -> dict[str, float]:
    """The 12 figures of pycocotools' summary, in its order. -1 means that there is no label to score.

    `overall` is `class_precisions(matches)`, if the caller has it already.
    """

    def mean(values: np.ndarray) -> float:
        return float(np.nanmean(values)) if np.isfinite(values).any() else -1.0

    def recall(area: int, cap: int) -> float:
        hits = matches.hit[:, area].mean(axis=1) * (matches.rank < cap)
        labels = matches.labels[area].sum(axis=1)
        return mean(np.bincount(matches.class_index, hits, len(labels))[labels > 0] / labels[labels > 0])

    overall = class_precisions(matches) if overall is None else overall
    sizes = dict(enumerate(PROTOCOL.areaRngLbl[1:], start=1))
    return {
        "AP": mean(overall),
        "AP50": mean(overall[:, 0]),
        "AP75": mean(overall[:, 5]),
        **{f"AP_{size}": mean(class_precisions(matches, area)) for area, size in sizes.items()},
        **{f"AR{cap}": recall(0, cap) for cap in PROTOCOL.maxDets},
        **{f"AR_{size}": recall(area, PROTOCOL.maxDets[-1]) for area, size in sizes.items()},
    }


def operating_point(matches: Matches) -> OperatingPoint:
    counted = (matches.score >= OPERATING_SCORE) & ~matches.ignored[:, 0, 0] & (matches.rank < PROTOCOL.maxDets[-1])
    hits = int(matches.hit[counted, 0, 0].sum())
    return OperatingPoint(hits / max(int(counted.sum()), 1), hits / max(int(matches.labels[0].sum()), 1), hits)


def resampled_maps(matches: Matches, resamplings: int = RESAMPLINGS) -> np.ndarray:
    """mAP on the images as they are, then on each resampling of them. Seeded: all heads get the same resamplings."""
    images = matches.labels.shape[2]
    draws = np.random.default_rng(0).multinomial(images, np.full(images, 1 / images), resamplings)
    precisions = average_precisions(matches, np.vstack([np.ones(images, np.int32), draws], dtype=np.int32))
    return np.nansum(precisions, axis=(1, 2)) / np.maximum(np.isfinite(precisions).sum(axis=(1, 2)), 1)


def paired_interval(reference: np.ndarray, other: np.ndarray, matches: Matches) -> Interval | None:
    """For other / reference - 1, from `resampled_maps` of each and the reference's matches. None if its mAP is 0."""
    if reference[0] <= 0:
        return None
    change = other[0] / reference[0] - 1
    usable = reference > 0
    changes = np.where(usable, other / np.where(usable, reference, 1) - 1, change)[1:]
    low, high = np.quantile(changes, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    # Resampling cannot show a change that these images happen not to hold. So allow for one image or a few hits,
    # and where a few changes of one sign skew the resamplings, for as many of the other sign.
    least = _least_reach(matches)
    low = min(low, change - max(least, DEVIATIONS_BELOW * changes.std()))
    high = max(high, change + max(least, DEVIATIONS_ABOVE * changes.std()))
    return Interval(float(change), float(low), float(high), CONFIDENCE, float(changes.std()))


def _least_reach(matches: Matches) -> float:
    return max(1 / matches.labels.shape[2], UNSEEN_HITS / matches.hits)


def _squared_shares(class_ap: Sequence[float | None], matches: Matches) -> float:
    """The sum of the squares of each hit's share of the mAP. A rare class's few hits make most of it."""
    shares = np.nan_to_num(np.array(class_ap, float))
    hits = np.bincount(matches.class_index, matches.hit[:, 0, 0], len(shares))
    return float(((shares / shares.sum()) ** 2 / np.maximum(hits, 1)).sum())


def images_needed(
    interval: Interval, found: Agreement, matches: Matches, class_ap: Sequence[float | None], max_drop: float
) -> tuple[float, float]:
    """How many images would put the interval on one side of `max_drop`: for any likely change, and for none.

    `matches` and `class_ap` are the float head's. The deviation falls with the square root of the count, and the
    least reach with the count itself.
    """
    # Few images may hold no change at all. The head's errors say how often a hit changes in a larger set.
    rate = (found.score_error or 0) + (found.box_shift or 0)
    variance = interval.deviation**2 + rate * (1 / matches.hits + _squared_shares(class_ap, matches))

    def needed(change: float) -> float:
        if not (margin := abs(change + max_drop)):
            return math.inf
        deviations = (DEVIATIONS_BELOW if change > -max_drop else DEVIATIONS_ABOVE) + DEVIATIONS_TO_SPARE
        growth = max(deviations**2 * variance / margin**2, 2 * _least_reach(matches) / margin, 2)
        return growth * matches.labels.shape[2]

    likely = -min(found.estimated_drop or 0, max_drop / 2)
    return max(map(needed, (interval.change, likely, 0))), needed(0)
