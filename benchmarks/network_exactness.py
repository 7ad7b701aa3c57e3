"""Counts where whole detectors differ from the interpreter, and their cost on Loihi 2. Writes docs/results/lava.md."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import common
import msgspec
import numpy as np
from PIL import Image

import hcompile
from hcompile.compiler.ir import interpreter
from hcompile.runtime.artifact import read_artifact
from hcompile.runtime.preprocess import preprocess
from hcompile.targets.lava.building import read_network
from hcompile.targets.lava.loihi import lay_out


class Case(NamedTuple):
    options: tuple[str, ...]
    stock_images: int


CASES = {
    "fastestdet": Case(("--decoder", "fastestdet"), 1),
    "resnet18": Case(("--with-backbone",), 0),
    "resnet18_small": Case(("--with-backbone", "--grid", "4"), 1),
}


def compile_for_lava(arguments, name, folder):
    model = arguments.data / "models/FastestDet.onnx" if name == "fastestdet" else arguments.head
    command = [model, "--target", "lava", "--calib", arguments.data / "data/coco/calib", *CASES[name].options]
    return common.run_hcompile(*command, "-o", folder)


def mismatches(folder, images, wanted, **options):
    with hcompile.load(folder, **options) as run:
        found = run(images)
    count = sum(np.count_nonzero(a != b[: len(images)]) for a, b in zip(found, wanted, strict=True))
    return f"{count} in {len(images)}"


def measure(arguments, name, scratch):
    _, seconds, megabytes = compile_for_lava(arguments, name, scratch / "lava")
    program, network = read_artifact(scratch / "lava"), read_network(scratch / "lava")
    steps, layout = msgspec.to_builtins(program.manifest.preprocessing), lay_out(network)
    paths = sorted((arguments.data / "data/coco/val").iterdir())[: arguments.images]
    images = np.stack([preprocess(Image.open(path).convert("RGB"), steps) for path in paths])
    wanted = [np.concatenate(x) for x in zip(*(interpreter.run(program.graph, x[None]) for x in images), strict=True)]
    for target in ("onnx-int8", "c"):
        hcompile.compile_head(scratch / "lava", target, scratch / target)
    counts = [mismatches(scratch / target, images, wanted) for target in ("onnx-int8", "c", "lava")]
    sample = images[: CASES[name].stock_images]
    stock = mismatches(scratch / "lava", sample, wanted, stock_models=True) if len(sample) else "not run"
    sizes = (f"{x:,}" for x in (layout.steps, layout.neurons, layout.synapses, layout.chips))
    bits = max(layer.bits for layer in network.layers)
    return [name, steps["size"][0], *counts, stock, *sizes, bits, f"{seconds:.0f} s, {megabytes:,.0f} MB"]


def main():
    parser = common.make_parser(__doc__)
    parser.add_argument("--head", type=Path, required=True, help="a head that was trained on ResNet-18")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--images", type=int, default=20)
    arguments = parser.parse_args()
    runtimes = ["ONNX Runtime", "C", "Lava, vectorised", "Lava, stock"]
    rows = [["detector", "pixels", *runtimes, "steps", "neurons", "synapses", "chips", "bits", "compiling"]]
    for name in arguments.cases:
        with tempfile.TemporaryDirectory() as scratch:
            rows.append(measure(arguments, name, Path(scratch)))
            print(*rows[-1], sep=" | ", flush=True)
    common.publish(arguments, "results/lava.md", "detectors", rows, f"{common.hardware()}.")


if __name__ == "__main__":
    main()
