"""A head's detections on labelled images, through the one decoder and the one scorer."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from hcompile.runtime.decode import Decoder
from hcompile.train.examples import Examples
from hcompile.verify.matching import Matches, match
from hcompile.verify.scoring import class_precisions


@torch.no_grad()
def evaluate(head: Callable[[torch.Tensor], Any], examples: Examples, decoder: Decoder) -> Matches:
    """`head` is a module, or a compiled head."""
    detections = []
    for index, sample in enumerate(examples.samples):
        classes, boxes, centerness = (np.asarray(output[0]) for output in head(examples.image(index)))
        detections.append(decoder(classes, boxes, centerness, *sample.size))
    return match(examples.samples, examples.category_ids, detections)


def mean_precision(matches: Matches) -> float:
    precisions = class_precisions(matches)
    return float(np.nansum(precisions) / max(np.isfinite(precisions).sum(), 1))
