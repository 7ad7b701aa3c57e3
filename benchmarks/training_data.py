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
COCO, AQUARIUM = "small/box32", "small/aquarium_box32"


def start(description):
    torch.set_num_threads(1)
    return common.make_parser(description).parse_args()


def labelled(arguments, split, head=COCO):
    return {
        "annotations": common.annotations(arguments, head, split),
        "features": common.features_path(arguments, head, split),
    }


@contextmanager
def timed():
    clock, before = SimpleNamespace(), time.process_time()
    yield clock
    clock.seconds = f"{time.process_time() - before:.0f}"


def validation(arguments, head=COCO):
    return open_training_set(*labelled(arguments, "val", head).values(), Given({}))[0]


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


def measured_on():
    return f"One thread of an {common.hardware()}."
