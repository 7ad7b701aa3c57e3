"""A tiny detector in FastestDet's manner, as an ONNX file, with images and labels that it finds."""

import json

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from PIL import Image
from scenery import write_images

SIDE, CLASSES, SIZE = 32, 3, (60, 40)


def write_detector(path, seed=0, shape=("batch", 3, SIDE, SIDE)):
    """Its outputs are `maps` [N, 8, 4, 4], and its hidden layer as `features/out`."""
    random = np.random.default_rng(seed)
    weights = {
        "w1": random.normal(0, 0.12, (8, 3, 8, 8)),
        "b1": random.normal(0.5, 0.2, 8),
        "w2": random.normal(0, 0.5, (5 + CLASSES, 8, 1, 1)),
        "b2": random.normal(0, 0.2, 5 + CLASSES),
    }
    weights["w1"] -= weights["w1"].mean(axis=(1, 2, 3), keepdims=True)
    nodes = [
        helper.make_node("Conv", ["image:0", "w1", "b1"], ["sums"], strides=[8, 8]),
        helper.make_node("Relu", ["sums"], ["features/out"]),
        helper.make_node("Conv", ["features/out", "w2", "b2"], ["raw"]),
        helper.make_node("Split", ["raw"], ["o", "boxes", "c"], axis=1, split=[1, 4, CLASSES]),
        helper.make_node("Sigmoid", ["o"], ["objectness"]),
        helper.make_node("Sigmoid", ["c"], ["classes"]),
        helper.make_node("Concat", ["objectness", "boxes", "classes"], ["maps"], axis=1),
    ]
    graph = helper.make_graph(
        nodes,
        "tiny",
        [helper.make_tensor_value_info("image:0", TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info("maps", TensorProto.FLOAT, [shape[0], 5 + CLASSES, None, None])],
        [numpy_helper.from_array(np.float32(x), name) for name, x in weights.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)], ir_version=7), path)


def run_onnx(path, x):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {session.get_inputs()[0].name: x})


def prepared(folder):
    """BGR, stretched, from 0 to 1."""
    images = (Image.open(path).resize((SIDE, SIDE), Image.Resampling.BILINEAR) for path in sorted(folder.iterdir()))
    return np.stack([np.asarray(image)[..., ::-1].transpose(2, 0, 1) for image in images]) / np.float32(255)


def write_sets(folder, size=SIZE, count=12):
    """`calib` and `val`, of different images."""
    names = [f"{k:03}.png" for k in range(16 + count)]
    write_images(folder / "calib", names, size)
    (folder / "val").mkdir()
    for name in names[16:]:
        (folder / "calib" / name).rename(folder / "val" / name)


def write_labels(path, results, size=SIZE, classes=CLASSES, best=4):
    """Each image's best COCO results become its labels."""
    names = {each["image_id"]: each["file_name"] for each in results}
    labels = {
        "images": [{"id": k, "file_name": name, "width": size[0], "height": size[1]} for k, name in names.items()],
        "categories": [{"id": k, "name": f"kind {k}"} for k in range(classes)],
        "annotations": [
            each for k in names for each in [x for x in results if x["image_id"] == k and inside(x, size)][:best]
        ],
    }
    path.write_text(json.dumps(labels))


def inside(result, size):
    x, y, width, height = result["bbox"]
    return 0 < x + width / 2 < size[0] and 0 < y + height / 2 < size[1] and x + width < size[0] and y + height < size[1]
