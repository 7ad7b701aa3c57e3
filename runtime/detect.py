"""Detects objects in images with the model in this folder, and prints COCO results as JSON."""

import argparse
import importlib
import json
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from hcompile.runtime.decode import MANIFEST, Decoder, coco_results, image_ids
from hcompile.runtime.preprocess import FAULTS, preprocess, read_image

FOLDER = Path(__file__).resolve().parent
OWN_DECODER = "custom_decoder"

Model = Callable[[np.ndarray], Sequence[np.ndarray]]


def start(manifest: dict[str, Any], stack: ExitStack) -> Model:
    """The model, in its target's own runtime."""
    if manifest["target"].startswith("onnx"):
        import onnxruntime

        session = onnxruntime.InferenceSession(FOLDER / "model.onnx", providers=["CPUExecutionProvider"])
        (port,) = session.get_inputs()
        batch = port.shape[0] if isinstance(port.shape[0], int) else 1
        return lambda x: [y[: len(y) // batch] for y in session.run(None, {port.name: x.repeat(batch, axis=0)})]
    if manifest["target"] == "c":
        library = importlib.import_module("head").Library(FOLDER, threads=os.cpu_count())
        return stack.enter_context(closing(library))
    if manifest["target"] == "lava":
        return stack.enter_context(importlib.import_module("run").load("simulator").Simulator(FOLDER))
    return stack.enter_context(importlib.import_module("hcompile").load(FOLDER))  # it drives the other simulators


def complain(message: object) -> None:
    print(f"detect.py: {message}", file=sys.stderr)


def detect(paths: Sequence[Path]) -> tuple[list[dict[str, object]], int]:
    """The results, and how many images could not be read."""
    manifest, function = json.loads(MANIFEST.read_bytes()), None
    if (FOLDER / f"{OWN_DECODER}.py").exists():
        function = getattr(importlib.import_module(OWN_DECODER), manifest["settings"]["decoder"].rpartition(":")[2])
    decoder, warn = Decoder.from_manifest(function=function), cache(complain)
    category_ids = manifest["category_ids"] or range(len(json.loads((FOLDER / "classes.json").read_bytes())))
    results: list[dict[str, object]] = []
    unread = 0
    with ExitStack() as stack:
        model = start(manifest, stack)
        for path, image_id in zip(paths, image_ids([path.name for path in paths]), strict=True):
            try:
                image = read_image(path, warn)
            except FAULTS as error:
                complain(f"cannot read the image {path}: {getattr(error, 'strerror', None) or error}")
                unread += 1
                continue
            outputs = model(preprocess(image, manifest["preprocessing"])[None])
            rows = decoder.decode([y[0] if len(y) == 1 else y for y in outputs], image.size)
            results += [each | {"file_name": path.name} for each in coco_results(image_id, rows, category_ids)]
    return results, unread


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", metavar="IMAGE", type=Path, nargs="+")
    paths = parser.parse_args().images
    try:
        results, unread = detect(paths)
    except Exception as error:  # the runtimes' errors share no base class
        sys.exit(f"detect.py: {error}")
    print(json.dumps(results))
    sys.exit(2 if unread else 0)


if __name__ == "__main__":
    main()
