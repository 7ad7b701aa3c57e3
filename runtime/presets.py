"""The decoders that --decoder names, each with its model family's usual preprocessing and thresholds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from hcompile.runtime.descriptions import BoxCoding, Candidates, Clipping, Field

Anchors = Sequence[tuple[float, float]]  # of one level: widths and heights


@dataclass(frozen=True, kw_only=True)
class Preset:
    fields: tuple[Field, ...]  # in the order of --outputs, where each has outputs of its own
    box_coding: BoxCoding | None  # None for --box-form
    settings: dict[str, Any] = field(default_factory=dict)
    packed: tuple[Field, ...] = ()  # their order in an output that holds them all
    optional: Field | None = None
    anchors: Callable[[float], Anchors] | None = None  # the usual ones for a stride, if it takes --anchors
    probabilities: bool = False  # the model has applied its own sigmoid or softmax
    channels_first: bool | None = None  # of a flat output, if the family fixes it
    powers: tuple[float, float] = (1, 1)
    centre: float = 0.5
    candidates: Candidates = "all"
    clipping: Clipping = "before NMS"
    whole_strides: bool = False  # the frame's side over the grid's, rounded down

    @property
    def is_decoded(self) -> bool:
        return self.box_coding in ("centres", "corners")


def _retinanet_anchors(stride: float) -> Anchors:
    sizes = [int(4 * stride * 2 ** (third / 3)) for third in range(3)]
    return [
        (2 * round(size / ratio**0.5 / 2), 2 * round(size * ratio**0.5 / 2)) for ratio in (0.5, 1, 2) for size in sizes
    ]


YOLOV5_ANCHORS = {
    8.0: [(10, 13), (16, 30), (33, 23)],
    16.0: [(30, 61), (62, 45), (59, 119)],
    32.0: [(116, 90), (156, 198), (373, 326)],
}
_TORCHVISION = {"resize": "letterbox", "mean": [0.485, 0.456, 0.406], "deviation": [0.229, 0.224, 0.225]}
_YOLO = {"resize": "letterbox", "letterbox": "center", "fill": 114, "pixel_scale": 255}
_YOLO |= {"score_threshold": 0.001, "max_candidates": 30_000, "max_detections": 300}
_WITH_OBJECTNESS: tuple[Field, ...] = ("classes", "boxes", "objectness")

_YOLOV5 = Preset(
    fields=_WITH_OBJECTNESS,
    packed=("boxes", "objectness", "classes"),
    box_coding="centres",
    probabilities=True,
    channels_first=False,
    clipping="after NMS",
    settings=_YOLO | {"nms_iou": 0.6},
)
_YOLOV8 = replace(
    _YOLOV5,
    fields=("classes", "boxes"),
    packed=("boxes", "classes"),
    channels_first=True,
    settings=_YOLO | {"nms_iou": 0.7},
)

PRESETS = {
    "fcos": Preset(fields=_WITH_OBJECTNESS, optional="objectness", box_coding=None),
    "torchvision-fcos": Preset(
        fields=_WITH_OBJECTNESS,
        box_coding="distances",
        anchors=lambda stride: [(stride, stride)],
        powers=(0.5, 0.5),
        centre=0,
        candidates="by level",
        whole_strides=True,
        settings=_TORCHVISION | {"score_threshold": 0.2, "nms_iou": 0.6},
    ),
    "retinanet": Preset(
        fields=("classes", "boxes"),
        box_coding="deltas",
        anchors=_retinanet_anchors,
        centre=0,
        candidates="by level",
        whole_strides=True,
        settings=_TORCHVISION | {"max_detections": 300},
    ),
    "centernet": Preset(
        fields=("classes", "sizes", "offsets"),
        optional="offsets",
        box_coding="offsets",
        centre=0,
        candidates="peaks",
        settings={"resize": "letterbox", "letterbox": "center", "channel_order": "bgr"}
        | {"mean": [0.408, 0.447, 0.470], "deviation": [0.289, 0.274, 0.278]}
        | {"score_threshold": 0, "max_candidates": 100, "nms_iou": 1},
    ),
    "fastestdet": Preset(
        fields=_WITH_OBJECTNESS,
        packed=("objectness", "boxes", "classes"),
        box_coding="fastestdet",
        probabilities=True,
        powers=(0.4, 0.6),
        centre=0,
        candidates="best class",
        clipping="none",
        settings={"resize": "stretch", "channel_order": "bgr", "score_threshold": 0.001, "nms_iou": 0.45},
    ),
    "yolov5": _YOLOV5,
    "yolov5-raw": replace(
        _YOLOV5,
        box_coding="yolov5",
        anchors=lambda stride: YOLOV5_ANCHORS.get(stride, ()),
        probabilities=False,
        centre=-0.5,
    ),
    "yolov8": _YOLOV8,
    "yolov8-raw": replace(
        _YOLOV8,
        box_coding="distribution",
        probabilities=False,
        channels_first=None,
        settings=_YOLOV8.settings | {"box_bins": 16},
    ),
    "yolox": replace(
        _YOLOV5,
        box_coding="deltas",
        probabilities=False,
        centre=0,
        candidates="best class",
        settings={"resize": "letterbox", "fill": 114, "channel_order": "bgr", "pixel_scale": 1}
        | {"score_threshold": 0.01, "nms_iou": 0.65, "max_candidates": 30_000},
    ),
    "corners": Preset(fields=("classes", "boxes"), packed=("boxes", "classes"), box_coding="corners"),
}
