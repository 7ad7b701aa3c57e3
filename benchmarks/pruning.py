"""How few nonzero parameters keep 95% of a head's mAP, by each method of pruning."""

import json
import tempfile
import time
from pathlib import Path

import common
import numpy as np
import torch

import hcompile
from hcompile.train.bisection import METHODS, SEARCH
from hcompile.train.plots import plot_sparsity

COCO, LEARNED = "small/box32", 500  # whose features are read, and how many training images the head learns from


def unseen(arguments, folder):
    """The other training images and the validation images, as one set."""
    train, val = (json.loads(common.annotations(arguments, COCO, x).read_text()) for x in ("train", "val"))
    images = train["images"][LEARNED:] + val["images"]
    ids = {image["id"] for image in images}
    boxes = [
        box | {"id": k} for k, box in enumerate(train["annotations"] + val["annotations"]) if box["image_id"] in ids
    ]
    (folder / "unseen.json").write_text(json.dumps(val | {"images": images, "annotations": boxes}))
    features = [common.features(arguments, COCO, "train")[LEARNED:], common.features(arguments, COCO, "val")]
    return {"annotations": folder / "unseen.json", "features": np.concatenate(features)}


def main(arguments, folder):
    training = {"annotations": common.annotations(arguments, COCO, "train"), "limit": LEARNED}
    features, labelled = common.features(arguments, COCO, "train"), unseen(arguments, folder)
    head = hcompile.train_head("box32", folder / "model.pt", features=features, **training).path
    rows, curves = [], {}
    for method in METHODS:
        start, extra = time.process_time(), {"tune_features": features[:LEARNED]} if method == "tuned" else {}
        pruned = hcompile.prune_head(head, folder / "sparse.pt", **labelled, method=method, **extra)
        headings, before, after = pruned.table()
        rows = rows or [["method", *headings[1:], "CPU seconds"], ["none", *before[1:], ""]]
        rows.append([f"`{method}`", *after[1:], f"{time.process_time() - start:.0f}"])
        curves[method] = [(trial.nonzero, trial.mAP) for trial in pruned.trials if trial.images == SEARCH]
    common.publish(arguments, "results/few-bits.md", "pruning", rows, common.on_one_thread())
    if arguments.write:
        (common.DOCS / "results/pruning.png").write_bytes(plot_sparsity(curves, 0.95))


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        main(common.make_parser(__doc__).parse_args(), Path(scratch))
