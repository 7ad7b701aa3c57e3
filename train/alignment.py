"""Task-aligned learning: a box is learned at the locations that already find it best, and scored by how well."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hcompile.data.dataset import Sample
from hcompile.heads.base import Outputs
from hcompile.runtime.decode import LARGEST_LOG, Decoder
from hcompile.train.assignment import boxes_in_frame

CHOSEN = 9  # locations a box
SCORE_POWER, OVERLAP_POWER = 0.5, 4
BOX_WEIGHT, SPREAD_WEIGHT = 2.0, 1.0
BELOW_ONE = 1 - 1e-6


class Labels(NamedTuple):
    """The boxes of a batch of images, one entry each."""

    image: Tensor
    class_index: Tensor
    corners: Tensor  # [4, boxes], in the frame


@dataclass(frozen=True)
class Aligned:
    """Quality focal loss on the decoder's own score, which takes in the centerness; generalised IoU for boxes."""

    category_ids: Sequence[int]
    decoder: Decoder

    def image_losses(self, outputs: Outputs, samples: Sequence[Sample]) -> Tensor:
        class_logits, box_logs, centerness = outputs
        labels, centres = self._labels(samples, box_logs.device), box_logs.new_tensor(self.decoder.centres)
        scores = decoder_scores(class_logits, centerness)
        units = box_logs.new_tensor(self.decoder.strides) if self.decoder.settings["box_units"] == "strides" else 1
        distances = box_logs.clamp(-LARGEST_LOG, LARGEST_LOG).exp() * units
        found = torch.cat([centres - distances[..., :2], centres + distances[..., 2:]], 2).permute(2, 0, 1)

        def box_loss(box: Tensor, location: Tensor) -> Tensor:
            return 1 - overlap(found[:, labels.image[box], location], labels.corners[:, box], generalised=True)

        with torch.no_grad():
            nearness = _nearness(labels.corners, centres, float(self.decoder.strides.min()))
            overlaps = overlap(found[:, labels.image], labels.corners[..., None]) * (nearness > 0)
            box, location, quality = choose(scores[labels.image, :, labels.class_index], overlaps, labels.image)
        own, total = scores[labels.image[box], location, labels.class_index[box]], quality.sum().clamp(min=1)
        # The chosen few are too few to learn boxes from a small set, so all that lie in a box learn it a little.
        inside = nearness.nonzero(as_tuple=True)
        spread = box_loss(*inside) @ nearness[inside] / max(len(nearness), 1)
        boxes = BOX_WEIGHT * box_loss(box, location) @ quality / total + SPREAD_WEIGHT * spread
        return torch.stack([quality_focal_loss(scores, own, quality) / total, boxes])

    def _labels(self, samples: Sequence[Sample], device: torch.device) -> Labels:
        corners, classes = zip(*(boxes_in_frame(x, self.category_ids, self.decoder) for x in samples), strict=True)
        image = np.repeat(np.arange(len(samples)), [len(each) for each in classes])
        columns = image, np.concatenate(classes), np.concatenate(corners).T
        return Labels(*(torch.as_tensor(each, device=device) for each in columns))


def decoder_scores(class_logits: Tensor, centerness: Tensor) -> Tensor:
    return class_logits.sigmoid() * (centerness.sigmoid() * BELOW_ONE)[..., None]


def quality_focal_loss(scores: Tensor, own: Tensor, quality: Tensor) -> Tensor:
    """`own` are those of the scores that should equal `quality`. The others should be 0."""
    # Every score is first charged as background, which needs no array of targets. Then a few are put right.
    background = _background(scores) - _background(own)
    return background + F.binary_cross_entropy(own, quality, reduction="none") @ (own - quality).square()


def choose(scores: Tensor, overlaps: Tensor, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Pairs of a box and a location, and the score that each should have. The arguments have a row for each box."""
    locations = scores.shape[1]
    merit, location = (scores**SCORE_POWER * overlaps**OVERLAP_POWER).topk(min(CHOSEN, locations), 1)
    overlaps = overlaps.gather(1, location)
    quality = merit / merit[:, :1].clamp(min=1e-30) * overlaps.amax(1, keepdim=True)
    # A location that several boxes choose goes to the one that it overlaps most.
    places, place = (image[:, None] * locations + location).unique(return_inverse=True)
    most = overlaps.new_zeros(len(places)).scatter_reduce(0, place.flatten(), overlaps.flatten(), "amax")
    box, rank = ((overlaps == most[place]) & (overlaps > 0)).nonzero(as_tuple=True)
    # Of a box that is labelled twice, one counts.
    first = torch.full_like(places, len(image)).scatter_reduce(0, place[box, rank], box, "amin")
    box, rank = (each[first[place[box, rank]] == box] for each in (box, rank))
    return box, location[box, rank], quality[box, rank]


def overlap(a: Tensor, b: Tensor, generalised: bool = False) -> Tensor:
    """Intersection over union, of corners along the first axis."""

    def area(low: Tensor, high: Tensor) -> Tensor:
        width, height = (high - low).clamp(min=0)
        return width * height

    shared = area(torch.maximum(a[:2], b[:2]), torch.minimum(a[2:], b[2:]))
    union = area(a[:2], a[2:]) + area(b[:2], b[2:]) - shared + 1e-6
    if not generalised:
        return shared / union
    return shared / union - 1 + union / (area(torch.minimum(a[:2], b[:2]), torch.maximum(a[2:], b[2:])) + 1e-6)


def _nearness(corners: Tensor, centres: Tensor, stride: float) -> Tensor:
    """[box, location]: a Gaussian within each box, which adds up to 1. A box counts as a stride wide at least."""
    middle, half = (corners[2:] + corners[:2]) / 2, ((corners[2:] - corners[:2]) / 2).clamp(min=stride / 2)
    across, down = ((centres.T[:, None] - middle[..., None]) / half[..., None]).square()
    weights = torch.exp(-2 * (across + down).clamp(max=2)) * (torch.maximum(across, down) <= 1)
    return weights / weights.sum(1, keepdim=True).clamp(min=1e-9)


def _background(scores: Tensor) -> Tensor:
    return -(scores.square() * torch.log1p(-scores)).sum()
