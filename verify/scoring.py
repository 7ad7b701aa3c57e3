"""COCO's figures from a set of matches, and a paired interval for the change in mAP."""

import numpy as np

from hcompile.verify.matching import PROTOCOL, Matches
from hcompile.verify.report import Interval, OperatingPoint

OPERATING_SCORE = 0.3
CONFIDENCE = 0.99
RESAMPLINGS = 1000
CELLS_AT_ONCE = 2_000_000
UNSEEN_HITS = 3


def average_precisions(matches: Matches, weights: np.ndarray, area: int = 0) -> np.ndarray:
    """[row of weights, class, IoU threshold], with each image counted `weights` times. NaN where there is no label."""
    result = np.full((len(weights), *matches.labels.shape[1:2], len(PROTOCOL.iouThrs)), np.nan)
    label_counts = weights.astype(float) @ matches.labels[area].T
    for index, rows in enumerate(matches.by_class()):
        within_cap = matches.rank[rows] < PROTOCOL.maxDets[-1]
        image, hit = matches.image[rows][within_cap], matches.hit[rows, area][within_cap]
        ignored = matches.ignored[rows, area][within_cap]
        labelled = np.flatnonzero(label_counts[:, index])
        result[labelled, index] = 0
        if not hit.any():
            continue
        end = np.flatnonzero(hit.any(axis=1))[-1] + 1  # what follows the last hit changes nothing
        for batch in np.array_split(labelled, max(1, len(labelled) * end // CELLS_AT_ONCE)):
            counts = weights[batch].take(image[:end], axis=1)
            seen = counts.cumsum(axis=1, dtype=np.int32)
            for threshold in np.flatnonzero(hit.any(axis=0)):
                hits, skipped = np.flatnonzero(hit[:, threshold]), np.flatnonzero(ignored[:end, threshold])
                found = counts[:, hits].cumsum(axis=1)
                not_counted = np.pad(counts[:, skipped].cumsum(axis=1), ((0, 0), (1, 0)))[
                    :, np.searchsorted(skipped, hits)
                ]
                precision = found / (seen[:, hits] - not_counted + np.spacing(1))
                best_from_here = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
                levels = np.searchsorted(PROTOCOL.recThrs, found / label_counts[batch, index, None], side="right")
                total = (best_from_here * np.diff(levels, prepend=0)).sum(axis=1)
                result[batch, index, threshold] = total / len(PROTOCOL.recThrs)
    return result


def class_precisions(matches: Matches, area: int = 0) -> np.ndarray:
    return average_precisions(matches, np.ones((1, matches.labels.shape[2]), np.int8), area)[0]


def coco_figures(matches: Matches) -> dict[str, float]:
    """The 12 figures of pycocotools' summary, in its order. -1 means that there is no label to score."""

    def mean(values: np.ndarray) -> float:
        return float(np.nanmean(values)) if np.isfinite(values).any() else -1.0

    def recall(area: int, cap: int) -> float:
        hits = matches.hit[:, area].mean(axis=1) * (matches.rank < cap)
        labels = matches.labels[area].sum(axis=1)
        return mean(np.bincount(matches.class_index, hits, len(labels))[labels > 0] / labels[labels > 0])

    overall, sizes = class_precisions(matches), dict(enumerate(PROTOCOL.areaRngLbl[1:], start=1))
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


def resampled_maps(matches: Matches) -> np.ndarray:
    """mAP on the images as they are, then on each resampling of them. Seeded: all heads get the same resamplings."""
    images = matches.labels.shape[2]
    draws = np.random.default_rng(0).multinomial(images, np.full(images, 1 / images), RESAMPLINGS)
    precisions = average_precisions(matches, np.vstack([np.ones(images), draws]).astype(np.int8))
    return np.nansum(precisions, axis=(1, 2)) / np.maximum(np.isfinite(precisions).sum(axis=(1, 2)), 1)


def paired_interval(reference: np.ndarray, other: np.ndarray, matches: Matches) -> Interval | None:
    """For other / reference - 1, from `resampled_maps` of each and the reference's matches. None if its mAP is 0."""
    if reference[0] <= 0:
        return None
    change = other[0] / reference[0] - 1
    usable = reference > 0
    changes = np.where(usable, other / np.where(usable, reference, 1) - 1, change)[1:]
    low, high = np.quantile(changes, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    # Resampling cannot show a loss that these images happen not to hold: allow for one image, or a few hits.
    least = max(1 / matches.labels.shape[2], UNSEEN_HITS / matches.hit[:, 0, 0].sum())
    return Interval(float(change), float(min(low, change - least)), float(max(high, change + least)), CONFIDENCE)
