"""Parameters, float and integer mAP and processor time of each head on each set."""

import tempfile
from pathlib import Path

import common
import torch
from training_data import PAGE, SETS, cached, timed

import hcompile
from hcompile.compiler.frontend.checkpoint import read_checkpoint
from hcompile.heads.loading import load_head
from hcompile.heads.models import DEFAULT_HEAD, LAYOUTS
from hcompile.settings import Given
from hcompile.train import caching
from hcompile.train.blocks import default_blocks
from hcompile.train.evaluation import evaluate, mean_precision
from hcompile.train.examples import open_training_set
from hcompile.verify.scoring import class_precisions
from hcompile.verify.tables import percentage

GRID, DEPTH, CALIBRATION_IMAGES = 32, 12, 48
IMAGES = {"aquarium": 300, "COCO": 1000}
STEPS = {"dilated": None, "prototype": 600, "box32": 2000}  # fewer than the default, to keep this script short


def features(arguments, name, split):
    """As `train --backbone --compiled` makes them. Those that are scored come from the float backbone."""
    options = {"grid": GRID, "blocks": default_blocks(LAYOUTS[DEFAULT_HEAD], DEPTH)}
    if split == "train":
        options |= {"views": caching.default_views(IMAGES[name]), "compiled": True}
    return cached(arguments, "training", name, split, **options)


def examples(data):
    return open_training_set(*data.values(), Given({}))[0]


def measure(arguments, name, run, folder):
    training, path = features(arguments, name, "train"), folder / f"{name}-{run}.pt"
    with timed() as clock:
        trained = hcompile.train_head(run, path, **training, steps=STEPS[run], progress=True)
    calib = examples(training).spread(CALIBRATION_IMAGES).images().contiguous().numpy()
    compiled = hcompile.compile_head(path, "onnx-int8", path.with_suffix(""), calib=calib)
    scored = examples(features(arguments, name, "val"))
    with hcompile.load(compiled.folder, threads=1) as head:
        module = load_head(read_checkpoint(path), head.program.manifest.settings)
        floats, integers = (evaluate(each, scored, head.decoder) for each in (module, head))
    at_half = class_precisions(integers)[:, 0]
    shares = map(percentage, (mean_precision(floats), mean_precision(integers), at_half[at_half >= 0].mean()))
    row = [f"`{run}`", name, f"{trained.parameters:,}", *shares, f"{len(trained.losses):,}", clock.seconds]
    print(*row, flush=True)
    return row


def main():
    parser = common.make_parser(__doc__)
    parser.add_argument("--heads", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--keep", type=Path, help="a folder to keep the heads in")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    rows = [["head", "set", "parameters", "float mAP %", "integer mAP %", "integer AP50 %", "steps", "CPU seconds"]]
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        rows += [measure(arguments, name, run, folder) for run in arguments.heads for name in arguments.sets]
    common.publish(arguments, PAGE, "heads", rows, common.on_one_thread())


if __name__ == "__main__":
    main()
