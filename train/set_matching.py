"""Set matching, as in DETR: each box is learned by the one query that the cheapest pairing gives it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from hcompile.data.dataset import Sample
from hcompile.heads.base import Outputs
from hcompile.runtime.decode import Decoder
from hcompile.train.alignment import BELOW_ONE, overlap
from hcompile.train.assignment import boxes_in_frame
from hcompile.train.objectives import FOCAL_ALPHA

CLASS_WEIGHT, DISTANCE_WEIGHT, OVERLAP_WEIGHT = 2.0, 5.0, 2.0


@dataclass(frozen=True)
class SetMatching:
    """Focal loss on the decoder's own score; L1 and generalised IoU for boxes. A pair costs the loss it adds."""

    category_ids: Sequence[int]
    decoder: Decoder

    def image_losses(self, outputs: Outputs, samples: Sequence[Sample]) -> Tensor:
        class_logits, box_logits, centerness = outputs
        scores = class_logits.sigmoid() * (centerness.sigmoid() * BELOW_ONE)[..., None]
        # Every score is first charged as background. A pair's cost then puts its own score right.
        background, pairs = CLASS_WEIGHT * _as_background(scores).sum(), []
        for sample, own_scores, boxes in zip(samples, scores, box_logits.sigmoid(), strict=True):
            corners, classes = boxes_in_frame(sample, self.category_ids, self.decoder)
            wanted, chosen = boxes.new_tensor(corners / (self.decoder.frame * 2)), own_scores[:, classes]
            with torch.no_grad():  # a loss that is not finite is reported later, and scipy would refuse it
                costs = pair_costs(chosen, boxes.T[:, :, None], wanted.T[:, None]).sum(0).nan_to_num(0, 0, 0)
            query, box = linear_sum_assignment(costs.cpu().numpy())
            pairs.append(pair_costs(chosen[query, box], boxes[query].T, wanted[box].T))
        matched = torch.cat(pairs, 1)
        return torch.stack([background + matched[0].sum(), matched[1].sum()]) / max(matched.shape[1], 1)


def pair_costs(scores: Tensor, found: Tensor, wanted: Tensor) -> Tensor:
    """Of the class and of the box. Along their first axes, `found` has centres and sizes, and `wanted` has corners."""
    as_object = -FOCAL_ALPHA * (1 - scores).square() * scores.clamp(min=1e-30).log()
    distance = (found - torch.cat([(wanted[:2] + wanted[2:]) / 2, wanted[2:] - wanted[:2]])).abs().sum(0)
    corners = torch.cat([found[:2] - found[2:] / 2, found[:2] + found[2:] / 2])
    boxes = DISTANCE_WEIGHT * distance + OVERLAP_WEIGHT * (1 - overlap(corners, wanted, generalised=True))
    return torch.stack([CLASS_WEIGHT * (as_object - _as_background(scores)), boxes])


def _as_background(scores: Tensor) -> Tensor:
    return -(1 - FOCAL_ALPHA) * scores.square() * torch.log1p(-scores)
