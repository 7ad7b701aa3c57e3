"""What a head is trained towards, and the objectives whose targets are fixed for each location."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hcompile.data.dataset import Sample
from hcompile.heads.base import Outputs
from hcompile.runtime.decode import Decoder
from hcompile.train.assignment import Assigned, assign_fcos, assign_heat, boxes_in_frame

FOCAL_ALPHA = 0.25


class Objective(Protocol):
    def image_losses(self, outputs: Outputs, samples: Sequence[Sample]) -> Tensor:
        """For a batch of whole images: the losses of classes, of boxes and, if it has its own, of centerness."""


@dataclass(frozen=True)
class Fcos:
    """Focal loss for classes, generalised IoU for boxes, and cross-entropy for centerness."""

    category_ids: Sequence[int]
    decoder: Decoder

    def assign(self, sample: Sample) -> Assigned:
        return assign_fcos(*boxes_in_frame(sample, self.category_ids, self.decoder), self.decoder)

    def targets(self, sample: Sample) -> tuple[Tensor, Tensor]:
        """[L, T] for one image, and which of its locations hold something."""
        assigned = self.assign(sample)
        return torch.from_numpy(np.column_stack(assigned)).float(), torch.from_numpy(assigned.class_index >= 0)

    def losses(self, outputs: Outputs, targets: Tensor, weights: Tensor) -> Tensor:
        """On any set of locations, each of which stands for `weights` of its kind."""
        class_logits, box_logs, centerness = outputs
        at = torch.nonzero(targets[:, 0] >= 0)[:, 0]
        own, quality = class_logits[at, targets[at, 0].long()], targets[at, 5]
        # Every logit is first charged as background, which needs no one-hot array; then the few others are put right.
        background = weights @ _focal(class_logits).sum(1) - _focal(own).sum()
        boxes = quality @ giou_loss(box_logs[at], targets[at, 1:5]) / quality.sum().clamp(min=1e-6)
        classes, centerness = self.scoring_losses(background, own, centerness[at], quality)
        return torch.stack([classes, boxes, centerness])

    def image_losses(self, outputs: Outputs, samples: Sequence[Sample]) -> Tensor:
        classes, boxes, centerness = (each.flatten(0, 1) for each in outputs)
        targets = torch.cat([self.targets(sample)[0] for sample in samples]).to(classes.device)
        return self.losses((classes, boxes, centerness), targets, targets.new_ones(len(targets)))

    def scoring_losses(self, background: Tensor, own: Tensor, centerness: Tensor, quality: Tensor) -> Tensor:
        classes = (1 - FOCAL_ALPHA) * background + FOCAL_ALPHA * _focal(-own).sum()
        centred = F.binary_cross_entropy_with_logits(centerness, quality, reduction="sum")
        return torch.stack([classes, centred]) / max(len(own), 1)


class Heatmap(Fcos):
    """CenterNet's focal loss: a peak is the one positive, and its slopes are background that counts for less."""

    def assign(self, sample: Sample) -> Assigned:
        return assign_heat(*boxes_in_frame(sample, self.category_ids, self.decoder), self.decoder)

    def scoring_losses(self, background: Tensor, own: Tensor, centerness: Tensor, quality: Tensor) -> Tensor:
        peaks = (quality == 1).float()
        classes = background + (1 - quality) ** 4 @ _focal(own) + peaks @ _focal(-own)
        return F.pad(classes[None] / peaks.sum().clamp(min=1), (0, 1))


def giou_loss(box_logs: Tensor, wanted_logs: Tensor) -> Tensor:
    """For boxes given as log distances from one point."""

    def area(sides: Tensor) -> Tensor:
        return (sides[:, 0] + sides[:, 2]) * (sides[:, 1] + sides[:, 3])

    found, wanted = box_logs.clamp(-10, 10).exp(), wanted_logs.exp()
    shared, hull = area(torch.minimum(found, wanted)), area(torch.maximum(found, wanted))
    union = area(found) + area(wanted) - shared
    return 2 - shared / union - union / hull


def _focal(logits: Tensor) -> Tensor:
    """Of logits that should be low, with gamma 2."""
    return logits.sigmoid().square() * F.softplus(logits)
