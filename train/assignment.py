"""Which box, if any, each location should predict."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hcompile.data.dataset import Sample
from hcompile.runtime.decode import Decoder, placement

REACH = 2.0  # a band takes the boxes whose farthest side is within this many of its strides; the last takes the rest
RADIUS = 2.5  # in strides, around a box's centre
HEAT_SPREAD = 1 / 6  # a Gaussian's deviation, as a share of its box's side
LEAST_HEAT = 0.05


class Assigned(NamedTuple):
    """One entry a location."""

    class_index: np.ndarray  # -1 for background
    box_logs: np.ndarray  # what a perfect head would put out
    quality: np.ndarray  # centerness, or heat


def boxes_in_frame(sample: Sample, category_ids: Sequence[int], decoder: Decoder) -> tuple[np.ndarray, np.ndarray]:
    """Corners and class indices, smallest box first. Crowds are left out."""
    class_of = {category: index for index, category in enumerate(category_ids)}
    boxes = [box for box in sample.boxes if box.category in class_of and not box.crowd]
    corners = np.array([(box.x, box.y, box.x + box.width, box.y + box.height) for box in boxes]).reshape(-1, 4)
    scale, left, top = placement(*sample.size, decoder.frame, decoder.settings["letterbox"])
    corners = np.clip(corners, 0, sample.size * 2) * scale + (left, top) * 2
    order = np.argsort((corners[:, 2:] - corners[:, :2]).prod(axis=1), kind="stable")
    return corners[order].astype(np.float32), np.array([class_of[box.category] for box in boxes], int)[order]


def assign_fcos(corners: np.ndarray, classes: np.ndarray, decoder: Decoder, radius: float = RADIUS) -> Assigned:
    """The smallest box that holds the location near its centre, and whose size suits the location's band."""
    sides = _distances(corners, decoder)
    offsets = np.abs(sides[:2] - sides[2:]) / 2
    near = offsets.max(axis=0) < radius * decoder.strides.T
    assigned = _choose(
        (sides.min(axis=0) > 0) & near & _suits_band(sides.max(axis=0), decoder), sides, classes, decoder
    )
    across = np.abs(assigned.box_logs[:, :2] - assigned.box_logs[:, 2:]).sum(axis=1)
    return assigned._replace(quality=np.exp(-across / 2) * (assigned.class_index >= 0))


def assign_heat(corners: np.ndarray, classes: np.ndarray, decoder: Decoder) -> Assigned:
    """Each box is a Gaussian on the one band that suits its size, scaled to peak at 1. The hottest box wins."""
    sides, size = _distances(corners, decoder), (corners[:, 2:] - corners[:, :2]).T[:, :, None]
    deviations = (sides[:2] - sides[2:]) / 2 / np.maximum(size * HEAT_SPREAD, 1e-3)
    heat = np.exp(-(deviations**2).sum(axis=0) / 2) * (sides.min(axis=0) > 0)
    heat *= _suits_band(size.max(axis=0) / 2, decoder)
    heat /= np.maximum(heat.max(axis=1, keepdims=True), 1e-30)
    return _choose(heat * (heat > LEAST_HEAT), sides, classes, decoder)


def _distances(corners: np.ndarray, decoder: Decoder) -> np.ndarray:
    """[left top right bottom, box, location]"""
    centres, corners = decoder.centres.T[:, None], corners.T[:, :, None]
    return np.concatenate([centres - corners[:2], corners[2:] - centres])


def _suits_band(reach: np.ndarray, decoder: Decoder) -> np.ndarray:
    strides, band = np.unique(decoder.strides[:, 0], return_inverse=True)
    return np.searchsorted(REACH * strides[:-1], reach) == band


def _choose(claims: np.ndarray, sides: np.ndarray, classes: np.ndarray, decoder: Decoder) -> Assigned:
    """Each location goes to the first of the boxes with the strongest claim on it."""
    count = len(decoder.centres)
    assigned = Assigned(np.full(count, -1), np.zeros((count, 4), np.float32), np.zeros(count, np.float32))
    if len(claimed := np.flatnonzero(claims.any(axis=0))):
        box = claims[:, claimed].argmax(axis=0)
        unit = decoder.strides[claimed] if decoder.settings["box_units"] == "strides" else 1
        assigned.class_index[claimed] = classes[box]
        assigned.box_logs[claimed] = np.log(sides[:, box, claimed].T / unit)
        assigned.quality[claimed] = claims[box, claimed]
    return assigned
