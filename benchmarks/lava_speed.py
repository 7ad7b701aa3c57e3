"""Time an image on Lava's simulator."""

import tempfile
from pathlib import Path

import common
import numpy as np
import psutil

import hcompile
from hcompile.compiler.ir import interpreter
from hcompile.targets.lava.building import read_network

# head, calibrated, options, stock models, images in a batch
RUNS = [
    ("base/box32", True, {}, False, 16),
    ("base/box32", False, {}, False, 16),
    ("base/box32", True, {}, True, 2),
    ("base/box32", True, {"time_steps": 10}, True, 8),
    ("base/prototype", True, {"spikes": "binary"}, False, 16),
]


def timed(call, *arguments, **options):
    """The result, and the CPU seconds of this process and all below it."""

    def now():
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        return sum(sum(each.cpu_times()[:2]) for each in family)

    start = now()
    return call(*arguments, **options), now() - start


def main():
    arguments = common.make_parser(__doc__).parse_args()
    rows = [["head", "spikes", "models", "steps", "batch", "CPU s an image", "CPU s to start"]]
    with tempfile.TemporaryDirectory() as scratch:
        for head, calibrated, options, stock_models, batch in RUNS:
            folder = Path(scratch, f"{head.replace('/', '_')}_{calibrated}")
            if not folder.exists():
                common.compile_head(arguments, head, "onnx-int8", folder, calibrated)
            artifact = hcompile.compile_head(folder, "lava", Path(scratch, "run"), **options)
            features = np.float32(common.features(arguments, head, "val")[:batch])
            runner, start = timed(hcompile.load, artifact.folder, stock_models=stock_models)
            with runner:
                outputs, seconds = timed(runner, features)
            wanted = interpreter.run(artifact.program.graph, features[-1:])
            assert all(np.array_equal(found[-1:], each) for found, each in zip(outputs, wanted, strict=True))
            steps = read_network(artifact.folder, quick=not stock_models).strips.steps
            setup = (options.get("spikes", "graded"), "stock" if stock_models else "vectorised", steps, batch)
            rows.append([common.label(head, calibrated), *setup, f"{seconds / batch:.3f}", f"{start:.1f}"])
    common.publish(arguments, "results/lava.md", "speed", rows, f"{common.hardware()}; 768 x 40 x 40 features.")


if __name__ == "__main__":
    main()
