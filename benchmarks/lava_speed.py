"""Seconds an image on Lava's simulator, beside a bare stock Dense from 768 channels to 85."""

import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import common
import numpy as np

import hcompile
from hcompile.compiler.ir import interpreter

# head, calibrated, spikes, stock models, images in a batch
RUNS = [
    ("base/box32", True, "graded", True, 16),
    ("base/box32", True, "graded", False, 16),
    ("base/box32", False, "graded", True, 8),
    ("base/box32", False, "graded", False, 16),
    ("base/prototype", True, "binary", True, 2),
    ("base/prototype", True, "binary", False, 16),
    ("base/cofiber_linear", True, "binary", False, 4),
    ("base/box32", True, "binary", False, 4),
]
HEAVY = ("base/box32", True, "binary", True, 1)


def timed(call, *arguments, **options):
    start = time.perf_counter()
    return call(*arguments, **options), time.perf_counter() - start


def bare_dense(images=3, locations=1600):
    """One location a step, from a ring buffer, with nothing read back."""
    from hcompile.targets.lava.bundle.lava_setup import prepare_lava

    prepare_lava()
    from lava.magma.core.run_conditions import RunSteps
    from lava.magma.core.run_configs import Loihi2SimCfg
    from lava.proc.dense.process import Dense
    from lava.proc.io import sink, source

    random = np.random.default_rng(0)
    dense = Dense(weights=2 * random.integers(-127, 128, (85, 768)), weight_exp=-1, num_message_bits=16)
    source.RingBuffer(data=random.integers(-128, 128, (768, locations))).s_out.connect(dense.s_in)
    dense.a_out.connect(sink.RingBuffer(shape=(85,), buffer=locations).a_in)
    configuration = Loihi2SimCfg(select_tag="fixed_pt")
    dense.run(RunSteps(1), configuration)
    seconds = [timed(dense.run, RunSteps(locations), configuration)[1] for _ in range(images)]
    dense.stop()
    return float(np.median(seconds))


def main():
    parser = common.make_parser(__doc__)
    parser.add_argument(
        "--heavy", action="store_true", help="add binary box32 on stock models: gigabytes, and many minutes"
    )
    arguments = parser.parse_args()
    with ProcessPoolExecutor(1) as apart:  # Lava changes the process that imports it
        baseline = apart.submit(bare_dense).result()
    rows = [["head", "spikes", "models", "batch", "s an image", "x bare Dense", "one image alone, s", "start, s"]]
    rows.append(["bare 768 -> 85 `Dense`", "graded", "stock", "", f"{baseline:.2f}", "1.00", "", ""])
    with tempfile.TemporaryDirectory() as scratch:
        for head, calibrated, spikes, stock_models, batch in RUNS + [HEAVY] * arguments.heavy:
            folder = Path(scratch, f"{head.replace('/', '_')}_{calibrated}")
            if not folder.exists():
                calib = common.features(arguments, head, "calib") if calibrated else None
                hcompile.compile_head(
                    common.checkpoint(arguments, head), "lava", folder, calib=calib, activation="gelu"
                )
            artifact = hcompile.compile_head(folder, "lava", Path(scratch, "run"), spikes=spikes)
            features = np.float32(common.features(arguments, head, "val")[:batch])
            runner, start = timed(hcompile.load, artifact.folder, stock_models=stock_models)
            with runner:
                _, first = timed(runner, features[:1])
                _, alone = timed(runner, features[:1])
                outputs, seconds = timed(runner, features)
            wanted = interpreter.run(artifact.program.graph, features[-1:])
            assert all(np.array_equal(found[-1:], each) for found, each in zip(outputs, wanted, strict=True))
            name = f"`{head}`" + ("" if calibrated else ", uncalibrated")
            figures = (f"{seconds / batch:.3f}", f"{seconds / batch / baseline:.2f}", f"{alone:.2f}")
            models = "stock" if stock_models else "vectorised"
            rows.append([name, spikes, models, batch, *figures, f"{start + max(first - alone, 0):.1f}"])
    common.publish(arguments, "lava.md", "speed", rows, f"{common.hardware()}; 768 x 40 x 40 features.")


if __name__ == "__main__":
    main()
