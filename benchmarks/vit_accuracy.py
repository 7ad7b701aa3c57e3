"""Compiles a vision transformer, and holds it and the sample heads on it against the float ones.

Writes docs/results/vit.md. Each run takes one backbone, so that the peak of memory is that backbone's.
"""

import tempfile
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import common
import numpy as np
import torch
from msgspec import structs

from hcompile.compiler.frontend.exported.convert import convert_network
from hcompile.compiler.frontend.tracing import trace
from hcompile.compiler.ir import interpreter
from hcompile.data.backbone import open_backbone
from hcompile.data.backbone_models import PixelBackbone
from hcompile.data.images import open_image
from hcompile.job import prepare
from hcompile.pipeline import make_planner
from hcompile.quantize.lowering import lower
from hcompile.quantize.network import quantize_network
from hcompile.runtime.preprocess import letterboxed
from hcompile.settings import Settings
from hcompile.targets.c import Options, backend, standalone

PAGE = "results/vit.md"
FOLDERS = {"coco": "data/coco/val", "aquarium": "data/aquarium/valid"}


class Case(NamedTuple):
    name: str
    grid: int
    calibration_images: int
    images: int


CASES = {
    "small": Case("facebook/dinov2-small", 32, 48, 12),
    "base": Case("facebook/dinov2-base", 40, 4, 3),
    "vit": Case("google/vit-base-patch16-224", 14, 24, 12),
}


def pixels(folder, count, side):
    """uint8 [N, 3, H, W], spread over the folder."""
    paths = sorted(folder.glob("*.jpg"))
    chosen = (open_image(path) for path in paths[:: len(paths) // count][:count])
    return np.stack([letterboxed(image, (side, side), "top-left") for image in chosen]).transpose(0, 3, 1, 2).copy()


def compiled(module, calibration, folder):
    """The C library, by the steps that --with-backbone takes."""
    graph, specs = convert_network(trace(module, calibration.shape[1:]))
    graph = replace(graph, ops=(replace(graph.input, is_pixels=True), *graph.ops[1:]))
    network = quantize_network(graph, calibration, Settings(), progress=True)
    backend.emit(replace(network.graph, specs=specs), SimpleNamespace(bands=[], sizes={}), Options(), folder)
    return standalone.Library(folder)


def rms(x):
    return float(np.sqrt(np.mean(np.square(x, dtype=float))))


def head_row(arguments, head, wanted, found):
    """The float head on float features, against the integer head on each kind."""
    calibration = common.features(arguments, head, "calib")
    job = prepare(common.checkpoint(arguments, head), {"activation": "gelu"}, calib=calibration)
    planner = make_planner(replace(job, settings=structs.replace(job.settings, with_backbone=True)))
    graph, exact = lower(planner.graph, planner.plan()), job.graph(wanted)
    errors = ([rms(a - b) for a, b in zip(exact, interpreter.run(graph, x), strict=True)] for x in (found, wanted))
    return [f"`{head}`", *(f"{error:.3f}" for each in errors for error in each[:2])]


def main():
    parser = common.make_parser(__doc__)
    parser.add_argument("backbone", choices=CASES)
    arguments = parser.parse_args()
    case, heads = CASES[arguments.backbone], [x for x in common.HEADS if x.startswith(f"{arguments.backbone}/")]
    backbone = open_backbone(case.name)
    module, side = PixelBackbone(backbone, (case.grid, case.grid)), case.grid * backbone.patch_size
    calibration = pixels(arguments.data / "data/coco/calib", case.calibration_images, side)
    sets = {"aquarium" if "aquarium" in head else "coco" for head in heads} | {"coco"}
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        start = time.process_time()
        library = compiled(module, calibration, Path(folder))
        seconds, memory = time.process_time() - start, common.peak_mb() / 1024
        features = {}
        for name in sets:
            images = pixels(arguments.data / FOLDERS[name], case.images, side).astype(np.float32)
            features[name] = np.concatenate([module(torch.tensor(x[None])) for x in images]), library(images)[0]

    wanted, found = features["coco"]
    rows = [
        ["backbone", "tokens", "calibration images", "images", "features' error", "compiling", "peak memory"],
        [f"`{case.name}`", f"{case.grid**2 + 1:,}", len(calibration), case.images],
    ]
    rows[1] += [f"{rms(found - wanted) / rms(wanted):.1%}", f"{seconds:.0f} CPU s", f"{memory:.1f} GB"]
    common.publish(arguments, PAGE, arguments.backbone, rows, f"On {common.hardware()}.")
    if heads:
        rows = [["head", "class error", "box error", "class error, head alone", "box error, head alone"]]
        rows += [head_row(arguments, x, *features["aquarium" if "aquarium" in x else "coco"]) for x in heads]
        common.publish(arguments, PAGE, f"{arguments.backbone} heads", rows)


if __name__ == "__main__":
    main()
