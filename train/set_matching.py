"""Set matching, as in DETR: each box is learned by the one query that the cheapest pairing gives it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from hcompile.data.dataset import Sample
from hcompile.heads.base import Outputs
from hcompile.runtime.decode import Decoder
from hcompile.train.alignment import decoder_scores, overlap, quality_focal_loss
from hcompile.train.assignment import boxes_in_frame
from hcompile.train.objectives import FOCAL_ALPHA

CLASS_WEIGHT, DISTANCE_WEIGHT, OVERLAP_WEIGHT = 2.0, 5.0, 2.0
LEAST_QUALITY = 0.1  # so that a query learns its class even while its box misses


@dataclass(frozen=True)
class SetMatching:
    """L1 and generalised IoU for boxes. Quality focal loss on the decoder's own score, towards the root of the IoU."""

    category_ids: Sequence[int]
    decoder: Decoder

    def image_losses(self, outputs: Outputs, samples: Sequence[Sample]) -> Tensor:
        class_logits, box_logits, centerness = outputs
        scores, pairs = decoder_scores(class_logits, centerness), []
        for sample, own_scores, boxes in zip(samples, scores, box_logits.sigmoid(), strict=True):
            corners, classes = boxes_in_frame(sample, self.category_ids, self.decoder)
            wanted, chosen = boxes.new_tensor(corners / (self.decoder.frame * 2)), own_scores[:, classes]
            query, box = match(chosen, boxes, wanted)
            pairs.append((chosen[query, box], boxes[query], wanted[box]))
        own, found, wanted = map(torch.cat, zip(*pairs, strict=True))
        quality = overlap(_corners(found.T.detach()), wanted.T).sqrt().clamp(min=LEAST_QUALITY)
        losses = CLASS_WEIGHT * quality_focal_loss(scores, own, quality), _box_costs(found.T, wanted.T).sum()
        return torch.stack(losses) / max(len(own), 1)


@torch.no_grad()
def match(scores: Tensor, found: Tensor, wanted: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """The query and the box of each pair. `scores` is [query, box], and a pair costs the focal loss that it adds."""
    as_object = -FOCAL_ALPHA * (1 - scores).square() * scores.clamp(min=1e-30).log()
    as_background = -(1 - FOCAL_ALPHA) * scores.square() * torch.log1p(-scores)
    costs = CLASS_WEIGHT * (as_object - as_background) + _box_costs(found.T[..., None], wanted.T[:, None])
    query, box = linear_sum_assignment(costs.nan_to_num().cpu().numpy())  # the trainer reports a loss that is NaN
    return query, box


def _box_costs(found: Tensor, wanted: Tensor) -> Tensor:
    """Along their first axes, `found` has centres and sizes, and `wanted` has corners."""
    distance = (found - torch.cat([(wanted[:2] + wanted[2:]) / 2, wanted[2:] - wanted[:2]])).abs().sum(0)
    return DISTANCE_WEIGHT * distance + OVERLAP_WEIGHT * (1 - overlap(_corners(found), wanted, generalised=True))


def _corners(boxes: Tensor) -> Tensor:
    return torch.cat([boxes[:2] - boxes[2:] / 2, boxes[:2] + boxes[2:] / 2])
