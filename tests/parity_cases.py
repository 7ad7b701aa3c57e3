"""Labelled sets for the `tiny` head, and pycocotools as an oracle."""

import contextlib
import copy
import io
import json
import shutil

import numpy as np
import onnx
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from reference import CLASSES, features_like_a_backbone, forward

from hcompile.runtime.decode import Decoder

SIZE = (384, 256)
HOSTILE = [
    '<script>document.title="taken"</script>',
    '"><img src=x onerror=alert(1)>',
    "a | b\n# [link](x) **bold** `code`",
    "]]> &amp; <!-- \x00\x1b[31m",
    "{{ 7 * 7 }} \\| ![x](y)",
    "猫 $x$ ~~gone~~",
]


def coco_evaluation(truth, results):
    with contextlib.redirect_stdout(io.StringIO()):
        labels = COCO()
        labels.dataset = copy.deepcopy(truth) | {"info": {}}
        labels.createIndex()
        evaluation = COCOeval(labels, labels.loadRes(results) if results else COCO(), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return evaluation


def as_results(truth, detections):
    ids = [each["id"] for each in truth["categories"]]
    return [
        {"image_id": image["id"], "category_id": ids[int(kind)], "bbox": [x1, y1, x2 - x1, y2 - y1], "score": score}
        for image, rows in zip(truth["images"], detections, strict=True)
        for x1, y1, x2, y2, score, kind in rows.tolist()
    ]


def float_detections(tiny, features):
    decoder = Decoder.from_manifest(tiny / "onnx/manifest.json")
    outputs = (each.astype(np.float32) for each in forward(torch.load(tiny / "model.pt"), features))
    return [decoder(*own, *SIZE) for own in zip(*outputs, strict=True)]


def write_set(tiny, folder, count, seed=3, names=None):
    """Features, and labels near the float head's best boxes. Returns them as options of `verify_head`."""
    folder.mkdir(parents=True, exist_ok=True)
    features, random = features_like_a_backbone(count, seed=seed), np.random.default_rng(seed)
    boxes = [
        (image, int(kind), np.array([x1, y1, x2 - x1, y2 - y1]) + random.uniform(0, 8, 4))
        for image, rows in enumerate(float_detections(tiny, features))
        for x1, y1, x2, y2, _, kind in rows[:6].tolist()
    ]
    truth = {
        "images": [{"id": k, "file_name": f"{k}.png", "width": SIZE[0], "height": SIZE[1]} for k in range(count)],
        "categories": [{"id": 2 * k + 1, "name": names[k] if names else f"kind {k}"} for k in range(CLASSES)],
        "annotations": [
            {
                "id": k,
                "image_id": image,
                "category_id": 2 * kind + 1,
                "bbox": [*box],
                "area": box[2] * box[3],
                "iscrowd": 0,
            }
            for k, (image, kind, box) in enumerate(boxes, start=1)
        ],
    }
    (folder / "labels.json").write_text(json.dumps(truth))
    np.save(folder / "features.npy", features)
    return {"annotations": folder / "labels.json", "features": folder / "features.npy"}


def flags(options):
    return [word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", value)]


def edited_copy(artifact, folder):
    """The ONNX artifact with one weight of its largest byte matrix changed."""
    shutil.copytree(artifact, folder)
    model = onnx.load(folder / "model.onnx")
    used = {name for node in model.graph.node if "MatMul" in node.op_type for name in node.input}
    tensor = max((each for each in model.graph.initializer if each.name in used), key=lambda each: np.prod(each.dims))
    weights = onnx.numpy_helper.to_array(tensor).copy()
    weights.flat[0] ^= 4
    tensor.CopyFrom(onnx.numpy_helper.from_array(weights, tensor.name))
    onnx.save(model, folder / "model.onnx")
    return folder


def check_named(report, name):
    (check,) = (each for each in report.sets[0].checks if each.name == name)
    return check


def failures(report):
    return [check.name for each in report.sets for check in each.checks if check.verdict == "fail"]


DEFAULTS = {
    "stride": 16,
    "letterbox": "top-left",
    "box_units": "pixels",
    "score_threshold": 0.05,
    "max_candidates": 1000,
    "nms_iou": 0.5,
    "max_detections": 100,
}


def decoder_for(grid, bands=1, **settings):
    return Decoder(DEFAULTS | {"grid": grid} | settings, [(2**k, grid[0] >> k, grid[1] >> k) for k in range(bands)])
