"""Matches detections with labels, once, by pycocotools. Every figure and every resampling is then a sum over this."""

import contextlib
import io
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pycocotools import mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval, Params

from hcompile.verify.dataset import Box, Sample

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

    def by_class(self) -> list[slice]:
        edges = np.searchsorted(self.class_index, np.arange(self.labels.shape[1] + 1))
        return [slice(start, stop) for start, stop in itertools.pairwise(edges)]


def match(samples: Sequence[Sample], category_ids: Sequence[int], detections: Sequence[np.ndarray]) -> Matches:
    """`detections` holds each sample's rows of x1, y1, x2, y2, score and class index."""
    class_of = {category: index for index, category in enumerate(category_ids)}
    rows = np.concatenate(detections).astype(float)
    starts = np.cumsum([0, *map(len, detections)])
    image, classes = np.repeat(np.arange(len(samples)), np.diff(starts)), rows[:, 5].astype(int)
    boxes = np.hstack([rows[:, :2], rows[:, 2:4] - rows[:, :2]])
    grouped = np.lexsort((-rows[:, 4], classes, image))
    group = (image * len(category_ids) + classes)[grouped]
    rank = (np.arange(len(rows)) - np.searchsorted(group, group))[np.argsort(grouped)]

    # A detection that overlaps no label of its class is unmatched whatever the rest do, so pycocotools is spared it.
    labels = np.zeros((len(AREAS), len(category_ids), len(samples)), np.int32)
    contests: list[tuple[list[Box], np.ndarray]] = []
    for position, sample in enumerate(samples):
        truths = [box for box in sample.boxes if box.category in class_of]
        if not truths:
            continue
        table = np.array([(class_of[box.category], *box[1:]) for box in truths], float)
        kinds = table[:, 0].astype(int)
        np.add.at(labels[:, :, position].T, kinds, _within_areas(table[:, 5]) & (table[:, 6:] == 0))
        own = np.arange(starts[position], starts[position + 1])
        if len(own):
            overlap = mask.iou(boxes[own], np.ascontiguousarray(table[:, 1:5]), table[:, 6].astype(np.uint8))
            close = (
                (overlap >= PROTOCOL.iouThrs[0])
                & (classes[own, None] == kinds)
                & (rank[own, None] < PROTOCOL.maxDets[-1])
            )
            for kind in np.unique(kinds[close.any(axis=0)]):
                contested = close & (kinds == kind)
                contests.append(
                    ([truths[k] for k in np.flatnonzero(contested.any(axis=0))], own[contested.any(axis=1)])
                )

    hit = np.zeros((len(rows), len(AREAS), len(PROTOCOL.iouThrs)), bool)
    ignored = np.repeat(~_within_areas(boxes[:, 2] * boxes[:, 3])[:, :, None], len(PROTOCOL.iouThrs), axis=2)
    for result in _evaluate(contests, boxes, rows[:, 4]):
        at = np.array(result["dtIds"]) - 1, PROTOCOL.areaRng.index(result["aRng"])
        ignored[at] = result["dtIgnore"].T
        hit[at] = (result["dtMatches"].T > 0) & ~result["dtIgnore"].T

    id_order = np.argsort(np.argsort(np.array([sample.id for sample in samples]), kind="stable"))
    order = np.lexsort((id_order[image], -rows[:, 4], classes))
    return Matches(image[order], classes[order], rows[order, 4], rank[order], hit[order], ignored[order], labels)


def _within_areas(areas: np.ndarray) -> np.ndarray:
    return (areas[:, None] >= AREAS[:, 0]) & (areas[:, None] <= AREAS[:, 1])


def _evaluate(
    contests: list[tuple[list[Box], np.ndarray]], boxes: np.ndarray, scores: np.ndarray
) -> list[dict[str, Any]]:
    """Each contest is an image of one category. Ids are new and start from 1: pycocotools reads 0 as no match."""
    if not contests:
        return []
    truths: list[dict[str, Any]] = []
    found = []
    for number, (labels, rows) in enumerate(contests):
        shared = {"image_id": number, "category_id": 1}
        for box in labels:
            truths.append(
                {**shared, "id": len(truths) + 1, "bbox": list(box[1:5]), "area": box.area, "iscrowd": int(box.crowd)}
            )
        for row in rows.tolist():
            bbox = boxes[row].tolist()
            found.append({**shared, "id": row + 1, "bbox": bbox, "area": bbox[2] * bbox[3], "score": scores[row]})
    images = [{"id": number} for number in range(len(contests))]
    with contextlib.redirect_stdout(io.StringIO()):
        sides = COCO(), COCO()
        for side, annotations in zip(sides, (truths, found), strict=True):
            side.dataset = {"images": images, "categories": [{"id": 1}], "annotations": annotations}
            side.createIndex()
        evaluation = COCOeval(*sides, "bbox")
        evaluation.evaluate()
    return evaluation.evalImgs
