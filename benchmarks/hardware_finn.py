"""FINN's estimates for the QONNX target, and whether its own execution of the layers is exact. Run .ci/tools first."""

import json
import sys
import tempfile
from pathlib import Path

import common
import numpy as np

from hcompile.compiler.ir import interpreter
from hcompile.pipeline import compile_model

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from finn_builds import build_with_finn
from reference import mismatches

CASES = (("small/prototype", True), ("small/prototype", False), ("small/cofiber_linear", True))
RESOURCES = ("LUT", "DSP", "BRAM_18K")


def main():
    arguments, cases = common.make_parser(__doc__).parse_args(), []
    for head, calibrated in CASES:
        image = common.features(arguments, head, "val")[:1].astype(np.float32)
        calibration = common.features(arguments, head, "calib") if calibrated else None
        compiled = compile_model(common.checkpoint(arguments, head), {"grid": image.shape[2:]}, calib=calibration)
        cases.append((compiled.program.graph, image))
    rows = [["head", "hardware layers", "left to the host", "mismatches", *RESOURCES, "images a second"]]
    with tempfile.TemporaryDirectory() as work:
        builds = build_with_finn(cases, Path(work))
        for (head, calibrated), case, (found, layers, reports) in zip(CASES, cases, builds, strict=True):
            used = json.loads((reports / "estimate_layer_resources.json").read_text())["total"]
            rate = json.loads((reports / "estimate_network_performance.json").read_text())["estimated_throughput_fps"]
            counts = len(layers["hardware"]), len(layers["host"]) - 1, mismatches(found, interpreter.run(*case))
            figures = (f"{x:,.0f}" for x in (*counts, *(used[name] for name in RESOURCES), rate))
            rows.append([common.label(head, calibrated), *figures])
    common.publish(arguments, "results/hardware.md", "finn", rows, "Estimated by finn-plus 1.6.1. Images a head: 1.")


if __name__ == "__main__":
    main()
