"""The latency of each command and call, on a small job and on one ten times its size, each in a process of its own."""

import importlib
import itertools
import json
import multiprocessing
import os
import re
import shutil
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from common import annotations, checkpoint, features, hardware, make_parser, peak_mb, publish, run_hcompile

import hcompile

HEAD = "base/box32"
SCALES = (1, 10)
GELU = {"activation": "gelu"}
SMALL_BACKBONE = {"backbone": "facebook/dinov2-small", "grid": 32}
FUNCTIONS = {"compile": "compile_head", "features": "extract_features", "run": "run_head", "verify": "verify_head"}


def commands(arguments, scale):
    """Jobs that have both a command and a function: the command, its first argument and its options."""
    images, output = arguments.data / "data/coco/val", {"output": f"out{scale}"}
    onnx = {"target": "onnx-int8", **GELU}
    scored = {"features": f"val{scale}.npy", "annotations": f"val{scale}.json"}
    return {
        "compile, calibrated on 48 images": ("compile", "model1.pt", {**onnx, "calib": f"calib{scale}.npy"}),
        "compile, uncalibrated, 80 classes": ("compile", f"model{scale}.pt", onnx),
        "features of DINOv2-small, 3 images": ("features", images, {**SMALL_BACKBONE, "limit": 3 * scale}),
        "run, 30 images": ("run", "onnx-int8", scored | output),
        "run with pictures, 30 images": ("run", "onnx-int8", {**scored, **output, "images": images}),
        "verify float and ONNX, 30 images": ("verify", "onnx-int8", {**scored, **output, "heads": "float,onnx"}),
    }


def prepare(arguments):
    """Inputs of both sizes, in the current folder."""
    import torch

    state, coco = torch.load(checkpoint(arguments, HEAD)), json.loads(annotations(arguments, HEAD, "val").read_bytes())
    for scale in SCALES:
        classes = {name: torch.cat([state[name]] * scale) for name in ("cls_weight", "cls_bias")}
        torch.save(state | classes, f"model{scale}.pt")
        np.save(f"calib{scale}.npy", np.concatenate([features(arguments, HEAD, "calib")] * scale))
        np.save(f"val{scale}.npy", features(arguments, HEAD, "val")[: 30 * scale])
        ids = {image["id"] for image in coco["images"][: 30 * scale]}
        labels = [each for each in coco["annotations"] if each["image_id"] in ids]
        subset = coco | {"images": coco["images"][: 30 * scale], "annotations": labels}
        Path(f"val{scale}.json").write_text(json.dumps(subset))
    hcompile.compile_head("model1.pt", "onnx-int8", "onnx-int8", calib="calib1.npy", **GELU)
    hcompile.compile_head("onnx-int8", "c", "c")
    hcompile.load("c").close()  # builds it


def function_of(command, first, options):
    function = getattr(hcompile, FUNCTIONS[command])
    for module in {"compile": ["hcompile.pipeline"], "features": ["transformers.modeling_utils"]}.get(command, []):
        importlib.import_module(module)
    return lambda: function(first, **options)


def loading(scale):
    hcompile.load("onnx-int8")
    return lambda: [hcompile.load("onnx-int8").close() for _ in range(scale)]


def calling(target, dtype):
    def job(scale):
        head, images = hcompile.load(target, threads=1), np.load("val1.npy").astype(dtype)
        return lambda: [head(images[k % 30, None]) and None for k in range(100 * scale)]

    return job


def interpreting(scale):
    from hcompile.compiler.ir import interpreter

    graph, images = hcompile.load("onnx-int8").program.graph, np.load("val1.npy")
    return lambda: [interpreter.run(graph, image[None]) and None for image in images[: 3 * scale]]


def decoding(grown):
    def job(scale):
        from hcompile.runtime.decode import Decoder

        head = hcompile.load("onnx-int8")
        locations, classes = (scale, 1) if grown == "locations" else (1, scale)
        logits, boxes, centerness = (each[0] for each in head(np.load("val1.npy")[:1]))
        outputs = np.tile(logits, (locations, classes)), np.tile(boxes, (locations, 1)), np.tile(centerness, locations)
        decoder = Decoder(head.decoder.settings, head.program.manifest.bands * locations)
        return lambda: [decoder(*outputs, 640, 426) for _ in range(100)]

    return job


def scoring(scale):
    from hcompile.data.features import open_features
    from hcompile.data.labels import read_dataset
    from hcompile.verify.matching import match
    from hcompile.verify.scoring import coco_figures

    dataset, head, images = (
        read_dataset(Path("val10.json")),
        hcompile.load("onnx-int8"),
        open_features("val10.npy", None),
    )
    found = [head.detect(images[k][None], [sample.size])[0] for k, sample in enumerate(dataset.samples)]
    return lambda: coco_figures(match(dataset.samples * scale, dataset.category_ids(80), found * scale))


# Jobs that only the API has: each prepares its inputs, and returns the call to time.
CALLS = {
    "load, once": loading,
    "a loaded ONNX head, 100 images": calling("onnx-int8", np.float32),
    "a loaded C head, 100 images": calling("c", np.float32),
    "a loaded C head, 100 images in float16": calling("c", np.float16),
    "the interpreter, 3 images": interpreting,
    "100 decodings with NMS, 2,100 locations": decoding("locations"),
    "100 decodings with NMS, 80 classes": decoding("classes"),
    "scoring, 300 images": scoring,
}


def time_call(arguments, name, scale):
    """In a fresh process."""
    call = CALLS[name](scale) if name in CALLS else function_of(*commands(arguments, scale)[name])
    start = arguments.clock()
    call()
    seconds = arguments.clock() - start
    return seconds, peak_mb()


def time_command(arguments, *words):
    usage = run_hcompile(*words)
    return usage.seconds if arguments.clock is time.perf_counter else usage.cpu_seconds, usage.peak_mb


def elsewhere(function, *values):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *values).result()


def measure(arguments, name, interface, scale):
    for leftover in ("features", "out1", "out10"):  # or a cache would be resumed
        shutil.rmtree(leftover, ignore_errors=True)
    if interface == "API":
        return elsewhere(time_call, arguments, name, scale)
    command, first, options = commands(arguments, scale)[name]
    return time_command(arguments, command, first, *(f"--{option}={value}" for option, value in options.items()))


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--only", default="", help="only the jobs whose names match this pattern")
    parser.add_argument(
        "--cpu-time", dest="clock", action="store_const", const=time.process_time, default=time.perf_counter
    )
    arguments = parser.parse_args()
    arguments.data, arguments.features = arguments.data.resolve(), arguments.features.resolve()
    rows = [("job", "through", "seconds", "peak MB", "x10: seconds", "x10: peak MB")]

    def add(name, interface, *figures):
        cells = [cell for seconds, peak in figures for cell in (f"{seconds:.3g}", f"{peak:,.0f}")]
        rows.append((name, interface, *cells, "", "")[:6])
        print(*rows[-1], sep="  ", file=sys.stderr)

    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        elsewhere(prepare, arguments)
        for word, runs in (("--help", 5), ("demo", 1)):
            if re.search(arguments.only, word):
                add(
                    f"`hcompile {word}`",
                    "command",
                    sorted(time_command(arguments, word) for _ in range(runs))[runs // 2],
                )
        jobs = [*itertools.product(commands(arguments, 1), ("command", "API")), *((name, "API") for name in CALLS)]
        for name, interface in jobs:
            if re.search(arguments.only, f"{name} {interface}"):
                add(name, interface, *(measure(arguments, name, interface, scale) for scale in SCALES))
    clock = "Wall-clock" if arguments.clock is time.perf_counter else "Processor"
    publish(arguments, "results/latency.md", "latency", rows, f"{clock} time on {hardware()}.")


if __name__ == "__main__":
    main()
