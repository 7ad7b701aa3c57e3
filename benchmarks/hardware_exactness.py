"""Mismatches of the NIR, QONNX and Verilog targets on each trained head, by `hcompile verify` on real images."""

import json
import tempfile
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import common
import numpy as np

import hcompile
from hcompile import cli

TARGETS = ("nir", "qonnx", "verilog")


def mismatches(arguments, head, calibrated, work):
    """By target. NIR is left out for a head with a norm, which it refuses."""
    images, calibration = work / "images.npy", common.features(arguments, head, "calib") if calibrated else None
    np.save(images, features := common.features(arguments, head, "val")[: arguments.images])
    settings = {"grid": features.shape[2:], "activation": "gelu", "calib": calibration}
    hcompile.compile_head(common.checkpoint(arguments, head), "qonnx", work / "head", **settings)
    targets = [name for name in arguments.targets if name != "nir" or head.endswith(("prototype", "cofiber_linear"))]
    command = ["verify", work / "head", "--features", images, "--heads", ",".join(targets), "-o", work / "report"]
    with redirect_stdout(StringIO()):
        cli.run([str(each) for each in command])
    return json.loads((work / "report/report.json").read_text())["mismatches"]


def main():
    parser = common.make_parser(__doc__)
    parser.add_argument("--heads", nargs="+", default=common.HEADS)
    parser.add_argument("--targets", nargs="+", default=TARGETS, choices=TARGETS)
    parser.add_argument("--images", type=int, default=1)
    arguments, found = parser.parse_args(), {}
    for head in arguments.heads:
        for calibrated in (True, False):
            with tempfile.TemporaryDirectory() as work:
                found[head, calibrated] = mismatches(arguments, head, calibrated, Path(work))
            print(head, "calibrated" if calibrated else "uncalibrated", found[head, calibrated], flush=True)
    for target in arguments.targets:
        rows = [
            [f"`{head}`", found[head, True][target], found[head, False][target]]
            for head in arguments.heads
            if target in found[head, True]
        ]
        note = f"Integer outputs that differ from the interpreter's, in simulation. Images a head: {arguments.images}."
        common.publish(arguments, f"{target}.md", "exactness", [["head", "calibrated", "uncalibrated"], *rows], note)


if __name__ == "__main__":
    main()
