"""From a model's outputs to boxes in the original image. Needs only numpy.

decoder = Decoder.from_manifest("manifest.json")
rows = decoder.decode([output[0] for output in outputs], (width, height))
"""

import json
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

MANIFEST = Path(__file__).with_name("manifest.json")
NMS_BLOCK = 192
LARGEST_LOG = 10
LARGEST_GROWTH = float(np.log(1000 / 16))  # of an anchor, as in Detectron and torchvision

# From one image's outputs to its boxes [L, 4], as x1, y1, x2, y2 in the frame, and their scores [L, K].
DecodingFunction = Callable[..., tuple[Any, Any]]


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


def image_ids(names: Sequence[str]) -> Sequence[int]:
    """The files' names where those are distinct numbers, as in COCO; else their positions."""
    numbers = [int(stem) for name in names if (stem := PurePosixPath(name).stem).isdecimal() and len(stem) < 19]
    return numbers if len(set(numbers)) == len(names) else range(len(names))


def coco_results(image_id: int | str, detections: np.ndarray, category_ids: Sequence[int]) -> list[dict[str, object]]:
    return [
        {
            "image_id": image_id,
            "category_id": category_ids[int(index)],
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "score": score,
        }
        for x1, y1, x2, y2, score, index in detections.tolist()
    ]


def _cells(rows: int, columns: int) -> np.ndarray:
    """Each location's column and row."""
    return np.indices((rows, columns), np.float32).reshape(2, -1).T[:, ::-1]


class BaseDecoder:
    """What all decoders share: the threshold, the way back to the image, and NMS."""

    settings: Mapping[str, Any]
    frame: tuple[int, int]
    clipping = "before NMS"  # of boxes to the image
    quotas: Sequence[int] = ()  # the locations at which a further `max_candidates` begin

    @staticmethod
    def from_manifest(path: str | Path = MANIFEST, function: DecodingFunction | None = None) -> Any:
        """`function` is for a model that was compiled with a decoder of your own."""
        manifest = json.loads(Path(path).read_bytes())
        if manifest["bands"]:
            return Decoder(manifest["settings"], manifest["bands"])
        if not manifest["decoding"]:
            raise ValueError("this model was compiled without a decoder")
        return make_decoder(manifest["settings"], manifest["decoding"], function)

    def read(self, outputs: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """One image's scores [L, K], and its boxes as `corners` takes them."""
        raise NotImplementedError

    def corners(self, boxes: np.ndarray, locations: np.ndarray) -> np.ndarray:
        """x1, y1, x2 and y2 in the frame, for the boxes at these locations."""
        return boxes

    def eligible(self, scores: np.ndarray) -> np.ndarray:
        """With 0 for those that cannot be detections."""
        return scores

    def decode(self, outputs: Sequence[np.ndarray], size: tuple[int, int]) -> np.ndarray:
        """From one image's outputs and its width and height, rows of x1, y1, x2, y2, score and class, best first."""
        return self.from_scores(*self.read(outputs), *size)

    def from_scores(self, every_score: np.ndarray, boxes: np.ndarray, width: int, height: int) -> np.ndarray:
        """Equal scores keep the order of their locations, then of their classes."""
        flat, class_count = self.eligible(every_score).ravel(), every_score.shape[1]
        ends = [0, *(each * class_count for each in self.quotas), len(flat)]
        chosen = np.concatenate([start + self._best(flat[start:stop]) for start, stop in pairwise(ends)])
        chosen = chosen[np.argsort(-flat[chosen], kind="stable")]
        locations, classes = np.divmod(chosen, class_count)
        corners, limits = self._in_image(self.corners(boxes[locations], locations), width, height), [width, height] * 2
        rows = np.column_stack([corners, flat[chosen], classes]).astype(np.float32)
        if self.clipping == "none":
            return self._suppress(rows)
        clipped = np.clip(rows[:, :4], 0, limits)
        if self.clipping == "before NMS":
            rows[:, :4] = clipped
        # A box that lay wholly in the letterbox's padding is clipped to nothing.
        kept = self._suppress(rows[(clipped[:, 2] > clipped[:, 0]) & (clipped[:, 3] > clipped[:, 1])])
        kept[:, :4] = np.clip(kept[:, :4], 0, limits)
        return kept

    def _best(self, scores: np.ndarray) -> np.ndarray:
        chosen, most = np.flatnonzero(scores > self.settings["score_threshold"]), self.settings["max_candidates"]
        if len(chosen) <= most:
            return chosen
        chosen = chosen[scores[chosen] >= np.partition(scores[chosen], -most)[-most]]
        return chosen[np.argsort(-scores[chosen], kind="stable")[:most]]

    def _in_image(self, corners: np.ndarray, width: int, height: int) -> np.ndarray:
        if self.settings.get("resize") == "stretch":
            return corners * np.tile(np.divide([width, height], self.frame), 2)
        scale, left, top = placement(width, height, self.frame, self.settings["letterbox"])
        return (corners - [left, top, left, top]) / scale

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


class Decoder(BaseDecoder):
    """For a head's three outputs. `bands` holds each band's reduction, rows and columns."""

    def __init__(self, settings: Mapping[str, Any], bands: Sequence[tuple[float, int, int]]) -> None:
        self.settings = settings
        self.frame = frame_of(settings)
        strides = [np.full((h * w, 1), settings["stride"] * reduction, np.float32) for reduction, h, w in bands]
        self.strides = np.concatenate(strides)
        self.centres = (np.concatenate([_cells(h, w) for _, h, w in bands]) + 0.5) * self.strides

    def __call__(
        self, class_logits: np.ndarray, box_logs: np.ndarray, centerness_logits: np.ndarray, width: int, height: int
    ) -> np.ndarray:
        """As `decode`. `box_logs` holds the boxes in whatever form the setting `box_form` names."""
        return self.decode((class_logits, box_logs, centerness_logits), (width, height))

    def read(self, outputs: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        class_logits, box_logs, centerness_logits = outputs
        if class_logits.shape[:-1] != self.centres.shape[:1]:
            raise ValueError(f"give one image's outputs, [{len(self.centres)}, K], not {list(class_logits.shape)}")
        return self.scores(class_logits, centerness_logits), box_logs

    def scores(self, class_logits: np.ndarray, centerness_logits: np.ndarray) -> np.ndarray:
        """A head compiled for decisions gives gates of 0 or 1 as its class logits, and centerness ranks them."""
        if self.settings.get("decisions"):
            least = self.settings["decision_threshold"]
            return class_logits * (least + (1 - least) * sigmoid(centerness_logits))[..., None]
        return sigmoid(class_logits) * sigmoid(centerness_logits)[..., None]

    def corners(self, boxes: np.ndarray, locations: np.ndarray) -> np.ndarray:
        if (form := self.settings.get("box_form") or "logs") == "cxcywh-logits":  # shares of the frame
            centres, sizes = np.hsplit(sigmoid(boxes) * np.array(self.frame * 2, np.float32), 2)
            return _around(centres, np.tile(sizes / 2, 2))
        distances = _distances(boxes, form)
        if self.settings["box_units"] == "strides":
            distances *= self.strides[locations]
        return _around(self.centres[locations], distances)


def _distances(boxes: np.ndarray, coding: str) -> np.ndarray:
    """To the left, top, right and bottom sides."""
    if coding == "distribution":
        bins = boxes.reshape(len(boxes), 4, boxes.shape[1] // 4)
        weights = np.exp(bins - bins.max(axis=2, keepdims=True))
        return weights @ np.arange(bins.shape[2], dtype=np.float32) / weights.sum(axis=2)
    return np.exp(np.clip(boxes, -LARGEST_LOG, LARGEST_LOG)) if coding == "logs" else boxes.clip(0, 2**16)


def _around(points: np.ndarray, distances: np.ndarray) -> np.ndarray:
    return np.hstack([points - distances[:, :2], points + distances[:, 2:]])


def read_field(outputs: Sequence[np.ndarray], sources: Sequence[Mapping[str, Any]]) -> np.ndarray:
    """A field, such as the classes, as [L, its width] from the parts of the outputs that hold it."""
    parts = []
    for source in sources:
        ordered = np.reshape(outputs[source["output"]], source["shape"]).transpose(source["axes"])
        parts.append(ordered.reshape(-1, ordered.shape[-1])[:, source["start"] : source["stop"]])
    return np.concatenate(parts, dtype=np.float32)


class NetworkDecoder(BaseDecoder):
    """For any outputs, as the manifest's `decoding` describes them. Each anchor counts as a location."""

    def __init__(self, settings: Mapping[str, Any], decoding: Mapping[str, Any]) -> None:
        self.settings, self.decoding = settings, decoding
        self.frame, self.clipping = tuple(decoding["frame"]), decoding["clipping"]
        places = []
        for level in decoding["levels"]:
            points = (_cells(*level["grid"]) + decoding["centre"]) * level["stride"]
            parts = np.broadcast_arrays(points[:, None], np.array(level["stride"]), np.array(level["anchors"]))
            places.append(np.concatenate(parts, axis=2, dtype=np.float32).reshape(-1, 6))
        self.points, self.strides, self.anchors = np.split(np.concatenate(places), 3, axis=1)
        self.level_starts = np.cumsum([len(each) for each in places])[:-1].tolist()
        self.quotas = self.level_starts if decoding["candidates"] == "by level" else ()

    def read(self, outputs: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        fields = {name: read_field(outputs, sources) for name, sources in self.decoding["fields"].items()}
        fields |= {name: sigmoid(fields[name]) for name in self.decoding["logits"]}
        scores, (class_power, objectness_power) = fields.pop("classes").clip(0, 1), self.decoding["powers"]
        scores = scores**class_power * fields.pop("objectness", np.float32(1)).clip(0, 1) ** objectness_power
        if "sizes" in fields:
            return scores, np.hstack([fields.get("offsets", np.full_like(fields["sizes"], 0.5)), fields["sizes"]])
        return scores, fields["boxes"]

    def eligible(self, scores: np.ndarray) -> np.ndarray:
        if self.decoding["candidates"] == "best class":
            return scores * (np.arange(scores.shape[1]) == scores.argmax(axis=1)[:, None])
        if self.decoding["candidates"] != "peaks":
            return scores
        highest = []
        for level, part in zip(self.decoding["levels"], np.split(scores, self.level_starts), strict=True):
            around = np.pad(part.reshape(*level["grid"], -1), [(1, 1), (1, 1), (0, 0)])
            around = np.maximum(np.maximum(around[:-2], around[1:-1]), around[2:])
            highest.append(np.maximum(np.maximum(around[:, :-2], around[:, 1:-1]), around[:, 2:]).reshape(part.shape))
        return scores * (scores == np.concatenate(highest))

    def corners(self, boxes: np.ndarray, locations: np.ndarray) -> np.ndarray:
        points, strides, anchors = self.points[locations], self.strides[locations], self.anchors[locations]
        shift, size = boxes[:, :2], boxes[:, 2:]
        match coding := self.decoding["box_coding"]:
            case "corners":
                return boxes * np.tile(anchors, 2)
            case "centres":
                centres, sizes = shift * anchors, size * anchors
            case "offsets":
                centres, sizes = points + shift * strides, size * strides
            case "deltas":
                centres, sizes = points + shift * anchors, np.exp(size.clip(max=LARGEST_GROWTH)) * anchors
            case "yolov5":
                centres, sizes = points + 2 * shift * strides, (2 * size) ** 2 * anchors
            case "fastestdet":
                centres, sizes = points + np.tanh(shift) * strides, sigmoid(size) * self.frame
            case _:
                return _around(points, _distances(boxes, coding) * np.tile(anchors, 2))
        return _around(centres, np.tile(sizes / 2, 2))


class FunctionDecoder(BaseDecoder):
    def __init__(self, settings: Mapping[str, Any], frame: Sequence[int], function: DecodingFunction) -> None:
        self.settings, self.frame, self.function = settings, (frame[0], frame[1]), function

    def read(self, outputs: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        boxes, scores = (np.asarray(each, np.float32) for each in self.function(*map(np.copy, outputs)))
        return scores, boxes


def make_decoder(
    settings: Mapping[str, Any], decoding: Mapping[str, Any], function: DecodingFunction | None = None
) -> BaseDecoder:
    if decoding["box_coding"] != "function":
        return NetworkDecoder(settings, decoding)
    if function is None:
        raise ValueError(f"this model's decoder is the function {settings['decoder']}, which has to be given")
    return FunctionDecoder(settings, decoding["frame"], function)
