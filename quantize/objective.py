"""What a loss of precision costs a detector."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from hcompile.compiler.detector import BOXES, CENTERNESS, CLASSES

SURE_SCORE = 0.25


@dataclass(frozen=True)
class DetectionObjective:
    """What a loss of precision costs in mAP, for the quantizer."""

    box_size: float = 1  # a usual distance, where boxes are distances: an error counts as a share of it
    tuned_outputs = (BOXES, CENTERNESS)  # tuning the class logits flattens the few high ones that matter

    @property
    def output_weights(self) -> Mapping[str, float]:
        return {CLASSES: 1, BOXES: 15 / self.box_size**2, CENTERNESS: 3}

    @staticmethod
    def salience(outputs: Mapping[str, Tensor]) -> Tensor:
        scores = outputs[CLASSES].amax(-1, keepdim=True).sigmoid() * outputs[CENTERNESS].sigmoid()
        return (scores / SURE_SCORE).square().clamp(max=1)
