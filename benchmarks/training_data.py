"""What the training benchmarks share: their data, and scoring on the validation images."""

import time
from contextlib import contextmanager
from types import SimpleNamespace

import common
import torch

import hcompile
from hcompile.compiler.frontend.checkpoint import read_checkpoint
from hcompile.compiler.frontend.head import read_head
from hcompile.heads.loading import load_head
from hcompile.settings import Given
from hcompile.train.evaluation import evaluate
from hcompile.train.examples import make_decoder, open_training_set

PAGE = "results/training.md"
COCO, BACKBONE = "small/box32", "facebook/dinov2-small"
SETS = {
    "aquarium": {split: (f"aquarium/{x}", f"aquarium/{x}") for split, x in (("train", "train"), ("val", "valid"))},
    "COCO": {split: (f"coco/instances_{split}.json", f"coco/{split}") for split in ("train", "val")},
}


def start(description):
    torch.set_num_threads(1)
    return common.make_parser(description).parse_args()


def cached(arguments, purpose, name, split, **options):
    """A set's labels, and a cache of its features. Making one is slow, so it is kept."""
    labels, images = (arguments.data / "data" / each for each in SETS[name][split])
    folder = arguments.features / purpose / name.lower() / split
    if not (done := folder.with_suffix(".done")).exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        hcompile.extract_features(images, BACKBONE, folder, annotations=labels, progress=True, **options)
        done.touch()
    return {"annotations": labels, "features": folder}


def labelled(arguments, split):
    return {
        "annotations": common.annotations(arguments, COCO, split),
        "features": common.features_path(arguments, COCO, split),
    }


@contextmanager
def timed():
    clock, before = SimpleNamespace(), time.process_time()
    yield clock
    clock.seconds = f"{time.process_time() - before:.0f}"


def validation(arguments):
    return open_training_set(*labelled(arguments, "val").values(), Given({}))[0]


def float_matches(checkpoint, examples, **given):
    settings = read_head(checkpoint, {"grid": examples.features.grid, **given}).settings
    head = load_head(read_checkpoint(checkpoint), settings)
    return evaluate(head, examples, make_decoder(settings, head.layout.bands))


def compiled(arguments, checkpoint, **settings):
    calib = common.features(arguments, COCO, "calib")
    folder = checkpoint.with_suffix("")
    return hcompile.load(
        hcompile.compile_head(checkpoint, "onnx-int8", folder, calib=calib, **settings).folder, threads=1
    )
