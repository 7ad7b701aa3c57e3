"""From a head's three outputs to boxes in the original image. Needs only numpy.

decoder = Decoder.from_manifest("manifest.json")
rows = decoder(class_logits[0], box_logs[0], centerness_logits[0], width, height)
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

MANIFEST = Path(__file__).with_name("manifest.json")
NMS_BLOCK = 192
LARGEST_LOG = 10


def frame_of(settings: Mapping[str, Any]) -> tuple[int, int]:
    """The width and height, in the pixels that the head's boxes count."""
    rows, columns = settings["grid"]
    return columns * settings["stride"], rows * settings["stride"]


def placement(width: int, height: int, frame: tuple[int, int], letterbox: str) -> tuple[float, float, float]:
    """How an image lies in a frame (width, height): its scale, and its left and top edges."""
    scale = min(frame[0] / width, frame[1] / height)
    if letterbox == "center":
        return scale, (frame[0] - width * scale) / 2, (frame[1] - height * scale) / 2
    return scale, 0, 0


def sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-np.maximum(x, -80)))


def overlaps(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Intersection over union of each row of `a` with each of `b`; 0 for rows of different classes."""
    result = np.zeros((len(a), len(b)), a.dtype)
    rows, columns = np.nonzero(a[:, 5, None] == b[:, 5])
    a, b = a.T[:4].take(rows, axis=1), b.T[:4].take(columns, axis=1)
    sides = np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0)
    shared = sides[0] * sides[1]
    union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared
    result[rows, columns] = shared / np.maximum(union, 1e-30)
    return result


class Decoder:
    """`bands` holds each band's reduction, rows and columns."""

    def __init__(self, settings: Mapping[str, Any], bands: Sequence[tuple[float, int, int]]) -> None:
        self.settings = settings
        self.frame = frame_of(settings)
        strides = [np.full((h * w, 1), settings["stride"] * reduction, np.float32) for reduction, h, w in bands]
        self.strides = np.concatenate(strides)
        cells = np.concatenate([np.indices((h, w), np.float32).reshape(2, -1).T[:, ::-1] for _, h, w in bands])
        self.centres = (cells + 0.5) * self.strides

    @classmethod
    def from_manifest(cls, path: str | Path = MANIFEST) -> "Decoder":
        manifest = json.loads(Path(path).read_bytes())
        return cls(manifest["settings"], manifest["bands"])

    def __call__(
        self, class_logits: np.ndarray, box_logs: np.ndarray, centerness_logits: np.ndarray, width: int, height: int
    ) -> np.ndarray:
        """One image's rows of x1, y1, x2, y2, score and class index, best first.

        Where the setting `box_form` is "distances", `box_logs` holds the distances themselves.
        """
        if class_logits.shape[:-1] != self.centres.shape[:1]:
            raise ValueError(f"give one image's outputs, [{len(self.centres)}, K], not {list(class_logits.shape)}")
        return self.from_scores(self.scores(class_logits, centerness_logits), box_logs, width, height)

    def scores(self, class_logits: np.ndarray, centerness_logits: np.ndarray) -> np.ndarray:
        """A head compiled for decisions gives gates of 0 or 1 as its class logits, and centerness ranks them."""
        if self.settings.get("decisions"):
            least = self.settings["decision_threshold"]
            return class_logits * (least + (1 - least) * sigmoid(centerness_logits))[..., None]
        return sigmoid(class_logits) * sigmoid(centerness_logits)[..., None]

    def from_scores(self, every_score: np.ndarray, box_logs: np.ndarray, width: int, height: int) -> np.ndarray:
        """Equal scores keep the order of their locations, then of their classes."""
        flat, most = every_score.ravel(), self.settings["max_candidates"]
        chosen = np.flatnonzero(flat > self.settings["score_threshold"])
        if len(chosen) > most:
            chosen = chosen[flat[chosen] >= np.partition(flat[chosen], -most)[-most]]
        chosen = chosen[np.argsort(-flat[chosen], kind="stable")[:most]]
        locations, classes = np.divmod(chosen, every_score.shape[1])
        boxes, are_logs = box_logs[locations], self.settings.get("box_form") != "distances"
        distances = np.exp(np.clip(boxes, -LARGEST_LOG, LARGEST_LOG)) if are_logs else boxes.clip(0, 2**16)
        if self.settings["box_units"] == "strides":
            distances *= self.strides[locations]
        corners = np.hstack([self.centres[locations] - distances[:, :2], self.centres[locations] + distances[:, 2:]])
        scale, left, top = placement(width, height, self.frame, self.settings["letterbox"])
        corners = np.clip((corners - [left, top, left, top]) / scale, 0, [width, height, width, height])
        rows = np.column_stack([corners, flat[chosen], classes]).astype(np.float32)
        # A box that lay wholly in the letterbox's padding is clipped to nothing.
        return self._suppress(rows[(rows[:, 2] > rows[:, 0]) & (rows[:, 3] > rows[:, 1])])

    def _suppress(self, candidates: np.ndarray) -> np.ndarray:
        """Greedy NMS, a block at a time, since the best few hundred usually fill the quota."""
        kept, limit, most = candidates[:0], self.settings["nms_iou"], self.settings["max_detections"]
        for start in range(0, len(candidates), NMS_BLOCK):
            block = candidates[start : start + NMS_BLOCK]
            block = block[~(overlaps(block, kept) > limit).any(axis=1)]
            beats = np.triu(overlaps(block, block) > limit, 1)
            dropped = np.zeros(len(block), bool)
            for row in np.flatnonzero(beats.any(axis=1)):
                if not dropped[row]:
                    dropped |= beats[row]
            kept = np.vstack([kept, block[~dropped]])
            if len(kept) >= most:
                break
        return kept[:most]
