"""The error of onnx-qdq against the float head, in ONNX Runtime and in OpenVINO with its default settings."""

import tempfile

import common
import numpy as np
import openvino
import peers

import hcompile

IMAGES = 8


def errors(arguments, head, calibrated, folder):
    path, calibration = common.checkpoint(arguments, head), common.features(arguments, head, "calib")
    features = common.features(arguments, head, "val")[:IMAGES].astype(np.float32)
    data = {"calib": calibration} if calibrated else {"grid": features.shape[2]}
    hcompile.compile_head(path, "onnx-qdq", folder, activation="gelu", **data)
    wanted = peers.start("torch", path, calibration, None)(features)
    in_openvino = openvino.Core().compile_model(f"{folder}/model.onnx", "CPU")(features).to_tuple()
    return [
        " / ".join(f"{np.sqrt(np.mean((found[k] - np.asarray(wanted[k])) ** 2)):.3f}" for k in (0, 1))
        for found in (hcompile.load(folder)(features), in_openvino)
    ]


def main():
    arguments = common.make_parser(__doc__).parse_args()
    rows = [["head", "ONNX Runtime", "OpenVINO", "ONNX Runtime, uncalibrated", "OpenVINO, uncalibrated"]]
    with tempfile.TemporaryDirectory() as scratch:
        for head in common.HEADS:
            cells = (errors(arguments, head, calibrated, f"{scratch}/head") for calibrated in (True, False))
            rows.append([f"`{head}`", *(cell for pair in cells for cell in pair)])
    common.publish(
        arguments, "results/onnx-qdq.md", "errors", rows, f"{common.hardware()}; OpenVINO {openvino.__version__}."
    )


if __name__ == "__main__":
    main()
