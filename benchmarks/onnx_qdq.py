"""The error of onnx-qdq against the float model, in ONNX Runtime and in OpenVINO with its default settings."""

import tempfile
import warnings

import common
import numpy as np
import openvino
import peers

import hcompile
from hcompile.data.labels import read_dataset
from hcompile.runtime.preprocess import letterboxed, read_image

PAGE, IMAGES = "results/onnx-qdq.md", 8
WHOLE, BACKBONE, GRID, SIDE = "small/box32", "facebook/dinov2-small", 32, 448


def errors(arguments, head, folder, inputs=None):
    """In each runtime. The inputs are the head's features, unless others are given."""
    path, calibration = common.checkpoint(arguments, head), common.features(arguments, head, "calib")
    features = common.features(arguments, head, "val")[:IMAGES].astype(np.float32)
    wanted, inputs = peers.start("torch", path, calibration, None)(features), features if inputs is None else inputs
    in_openvino = openvino.Core().compile_model(f"{folder}/model.onnx", "CPU")(inputs).to_tuple()
    return [
        " / ".join(f"{np.sqrt(np.mean((found[k] - np.asarray(wanted[k])) ** 2)):.3f}" for k in (0, 1))
        for found in (hcompile.load(folder)(inputs), in_openvino)
    ]


def heads(arguments, folder):
    yield ["head", "ONNX Runtime", "OpenVINO", "ONNX Runtime, uncalibrated", "OpenVINO, uncalibrated"]
    for head in common.HEADS:
        row = [f"`{head}`"]
        for calibrated in (True, False):
            common.compile_head(arguments, head, "onnx-qdq", folder, calibrated)
            row += errors(arguments, head, folder)
        yield row


def detectors(arguments, folder):
    coco, options = arguments.data / "data/coco", {"with_backbone": True, "backbone": BACKBONE, "grid": GRID}
    path = common.checkpoint(arguments, WHOLE)
    hcompile.compile_head(path, "onnx-qdq", folder, activation="gelu", calib=coco / "calib", **options)
    samples = read_dataset(common.annotations(arguments, WHOLE, "val")).samples[:IMAGES]
    images = [read_image(coco / "val" / sample.name, warnings.warn) for sample in samples]
    pixels = np.stack([letterboxed(image, (SIDE, SIDE), "top-left") for image in images])
    yield ["detector", "ONNX Runtime", "OpenVINO"]
    yield [f"DINOv2-small and `{WHOLE}`", *errors(arguments, WHOLE, folder, pixels)]


def main():
    parser, tables = common.make_parser(__doc__), {"errors": heads, "detectors": detectors}
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    arguments = parser.parse_args()
    for name in arguments.tables:
        with tempfile.TemporaryDirectory() as scratch:
            rows = list(tables[name](arguments, f"{scratch}/model"))
        common.publish(arguments, PAGE, name, rows, common.measured_with("onnxruntime", "openvino"))


if __name__ == "__main__":
    main()
