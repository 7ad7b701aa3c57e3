"""Mismatches of the NIR, QONNX and Verilog targets on trained heads, by `hcompile verify` on real images."""

import json
import tempfile
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import common
import numpy as np

from hcompile import cli

HEADS = ("small/prototype", "small/cofiber_linear")
TARGETS = ("nir", "qonnx", "verilog")


def mismatches(arguments, head, calibrated, work):
    """By target. NIR is left out for a head with a norm, which it refuses."""
    np.save(images := work / "images.npy", common.features(arguments, head, "val")[: arguments.images])
    common.compile_head(arguments, head, "qonnx", work / "head", calibrated)
    targets = [name for name in arguments.targets if name != "nir" or head.endswith(("prototype", "cofiber_linear"))]
    command = ["verify", work / "head", "--features", images, "--heads", ",".join(targets), "-o", work / "report"]
    with redirect_stdout(StringIO()):
        cli.run([str(each) for each in command])
    return json.loads((work / "report/report.json").read_text())["mismatches"]


def main():
    parser = common.make_parser(__doc__)
    parser.add_argument("--heads", nargs="+", default=HEADS)
    parser.add_argument("--targets", nargs="+", default=TARGETS, choices=TARGETS)
    parser.add_argument("--images", type=int, default=1)
    arguments, found = parser.parse_args(), {}
    for head in arguments.heads:
        for calibrated in (True, False):
            with tempfile.TemporaryDirectory() as work:
                found[head, calibrated] = mismatches(arguments, head, calibrated, Path(work))
            print(head, "calibrated" if calibrated else "uncalibrated", found[head, calibrated], flush=True)
    rows = [[common.label(*case), *(own.get(x, "refused") for x in arguments.targets)] for case, own in found.items()]
    note = f"Integer outputs that differ. Images a head: {arguments.images}."
    common.publish(arguments, "results/hardware.md", "exactness", [["head", *arguments.targets], *rows], note)


if __name__ == "__main__":
    main()
