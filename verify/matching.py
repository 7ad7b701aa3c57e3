"""Matches detections with labels, once, by COCO's rules. Every figure and every resampling is then a sum over this."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from pycocotools import mask
from pycocotools.cocoeval import Params

from hcompile.data.dataset import Sample

PROTOCOL = Params("bbox")
AREAS = np.array(PROTOCOL.areaRng)  # all, small, medium, large


@dataclass(frozen=True)
class Matches:
    """Detections lie class by class, and best first within a class; ties go by image id, as in pycocotools."""

    image: np.ndarray
    class_index: np.ndarray
    score: np.ndarray
    rank: np.ndarray  # among its image's detections of its class
    hit: np.ndarray  # [detection, area range, IoU threshold]
    ignored: np.ndarray  # likewise
    labels: np.ndarray  # [area range, class, image]: how many there are to find

    @property
    def hits(self) -> int:
        """At IoU 0.5."""
        return int(self.hit[:, 0, 0].sum())

    def by_class(self) -> list[slice]:
        edges = np.searchsorted(self.class_index, np.arange(self.labels.shape[1] + 1))
        return [slice(start, stop) for start, stop in itertools.pairwise(edges)]


class _Pairs(NamedTuple):
    """Detections and labels of one image and class that overlap enough to match."""

    detection: np.ndarray
    truth: np.ndarray
    overlap: np.ndarray


def match(samples: Sequence[Sample], category_ids: Sequence[int], detections: Sequence[np.ndarray]) -> Matches:
    """`detections` holds each sample's rows of x1, y1, x2, y2, score and class index."""
    class_of = {category: index for index, category in enumerate(category_ids)}
    rows = np.concatenate(detections).astype(float)
    starts = np.cumsum([0, *map(len, detections)])
    image, classes = np.repeat(np.arange(len(samples)), np.diff(starts)), rows[:, 5].astype(int)
    boxes = np.hstack([rows[:, :2], rows[:, 2:4] - rows[:, :2]])
    rank = _ranks(image * len(category_ids) + classes, -rows[:, 4])

    listed = [
        (position, class_of[box.category], *box[1:])
        for position, sample in enumerate(samples)
        for box in sample.boxes
        if box.category in class_of
    ]
    truths = np.array(listed, float).reshape(-1, 8)
    truth_image, truth_class, crowd = truths[:, 0].astype(int), truths[:, 1].astype(int), truths[:, 7] > 0
    wanted = _within_areas(truths[:, 6]) & ~crowd[:, None]
    labels = np.zeros((len(AREAS), len(category_ids), len(samples)), np.int32)
    np.add.at(labels.T, (truth_image, truth_class), wanted)

    pairs = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0))]
    truth_starts = np.searchsorted(truth_image, np.arange(len(starts)))
    for position in np.flatnonzero(np.diff(starts) * np.diff(truth_starts)):
        own, theirs = slice(*starts[position : position + 2]), slice(*truth_starts[position : position + 2])
        overlap = mask.iou(boxes[own], truths[theirs, 2:6].copy(), crowd[theirs].astype(np.uint8))
        eligible = (classes[own, None] == truth_class[theirs]) & (rank[own, None] < PROTOCOL.maxDets[-1])
        at = np.nonzero(eligible & (overlap >= PROTOCOL.iouThrs[0]))
        pairs.append((at[0] + own.start, at[1] + theirs.start, overlap[at]))

    hit = np.zeros((len(rows), len(AREAS), len(PROTOCOL.iouThrs)), bool)
    ignored = np.repeat(~_within_areas(boxes[:, 2] * boxes[:, 3])[:, :, None], len(PROTOCOL.iouThrs), axis=2)
    for choosers, matched, counts in _choose(
        _Pairs(*map(np.concatenate, zip(*pairs, strict=True))), rank, wanted, crowd
    ):
        hit[choosers], ignored[choosers] = counts, np.where(matched, ~counts, ignored[choosers])

    id_order = np.argsort(np.argsort(np.array([sample.id for sample in samples]), kind="stable"))
    order = np.lexsort((id_order[image], -rows[:, 4], classes))
    return Matches(image[order], classes[order], rows[order, 4], rank[order], hit[order], ignored[order], labels)


def _choose(
    pairs: _Pairs, rank: np.ndarray, wanted: np.ndarray, crowd: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Detections take labels greedily. Those of one rank never compete, so they all choose at once.

    Yields them, whether each found a label, and whether that label counts, by area range and IoU threshold.
    """
    taken = np.zeros((len(crowd), len(AREAS), len(PROTOCOL.iouThrs)), bool)
    order = np.lexsort((pairs.truth, pairs.overlap, pairs.detection))
    turns = rank[pairs.detection[order]]
    for turn in np.unique(turns):
        detection, truth, overlap = (each[order[turns == turn]] for each in pairs)
        choosers, firsts, sizes = np.unique(detection, return_index=True, return_counts=True)
        free = (overlap[:, None, None] >= PROTOCOL.iouThrs) & ~taken[truth]
        # A label that counts beats one that does not; then the larger overlap wins, and then the later label.
        merit = free * (np.arange(1, len(truth) + 1)[:, None] + len(truth) * wanted[truth])[:, :, None]
        best = np.maximum.reduceat(merit, firsts)
        taken[truth] |= free & (merit == best.repeat(sizes, axis=0)) & ~crowd[truth, None, None]
        yield choosers, best > 0, best > len(truth)


def _ranks(groups: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Each element's place within its group, by rising key."""
    order, ranks = np.lexsort((keys, groups)), np.empty(len(groups), int)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return ranks


def _within_areas(areas: np.ndarray) -> np.ndarray:
    return (areas[:, None] >= AREAS[:, 0]) & (areas[:, None] <= AREAS[:, 1])
