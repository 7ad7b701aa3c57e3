"""Counts the outputs of ONNX Runtime and Lava that differ from the interpreter's, for every head."""

import sys
import tempfile
from contextlib import closing
from pathlib import Path

import common
import numpy as np

import hcompile
from hcompile.compiler.ir import interpreter
from hcompile.targets import get_target
from hcompile.targets.base import RunOptions

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from reference import extreme_features, mismatches

IN_FULL = "small/box32"
IMAGES, BATCH, STOCK_IMAGES = 10, 20, 1
RUNS = {"ONNX Runtime": ("onnx-int8", False), "Lava, vectorised": ("lava", False), "Lava, stock": ("lava", True)}


def count(arguments, name, calibrated, scratch):
    real = common.features(arguments, name, "val")[: None if name == IN_FULL and calibrated else IMAGES]
    onnx = scratch / "onnx-int8"
    graph = common.compile_head(arguments, name, "onnx-int8", onnx, calibrated).program.graph
    hcompile.compile_head(onnx, "lava", scratch / "lava")
    batches = [extreme_features(graph), *(real[start : start + BATCH] for start in range(0, len(real), BATCH))]
    wanted = [interpreter.run(graph, batch) for batch in batches]
    cells = []
    for target, stock in RUNS.values():
        if stock and not (calibrated or name == IN_FULL):
            cells.append("-")
            continue
        with closing(get_target(target).start(scratch / target, graph, RunOptions(stock_models=stock))) as run:
            pairs = list(zip(batches, wanted, strict=True))
            if stock:  # these take seconds an image
                pairs = [(x[:STOCK_IMAGES], [each[:STOCK_IMAGES] for each in y]) for x, y in pairs[:2]]
            found = sum(mismatches(run(x.astype(np.float32)), y) for x, y in pairs)
        cells.append(found)
    return [f"`{name}`", "yes" if calibrated else "no", f"{len(real)} + {len(batches[0])}", *cells]


def main():
    parser = common.make_parser(__doc__)
    parser.add_argument("--heads", nargs="+", default=common.HEADS)
    arguments = parser.parse_args()
    rows = [["head", "calibrated", "real + extreme images", *RUNS]]
    for name in arguments.heads:
        for calibrated in (True, False):
            with tempfile.TemporaryDirectory() as scratch:
                rows.append(count(arguments, name, calibrated, Path(scratch)))
            print(*rows[-1], file=sys.stderr, flush=True)
    common.publish(arguments, "results/accuracy.md", "exactness", rows, f"{common.hardware()}. Lava is simulated.")


if __name__ == "__main__":
    main()
