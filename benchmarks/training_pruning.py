"""How few nonzero parameters keep 95% of the sample box32's mAP, by each method of pruning."""

import tempfile
from pathlib import Path

import common
from training_data import COCO, PAGE, labelled, measured_on, start, timed

import hcompile
from hcompile.train.bisection import SEARCH
from hcompile.train.plots import plot_sparsity

METHODS = ("joint", "per-tensor", "tuned")


def main(arguments, path):
    rows, curves = [], {}
    for method in METHODS:
        extra = {"tune_features": common.features_path(arguments, COCO, "train")} if method == "tuned" else {}
        with timed() as clock:
            pruned = hcompile.prune_head(
                common.checkpoint(arguments, COCO),
                path,
                **labelled(arguments, "val"),
                method=method,
                activation="gelu",
                **extra,
            )
        headings, before, after = pruned.table()
        rows = rows or [["method", *headings[1:], "CPU seconds"], ["none", *before[1:], ""]]
        rows.append([f"`{method}`", *after[1:], clock.seconds])
        curves[method] = [(trial.nonzero, trial.mAP) for trial in pruned.trials if trial.images == SEARCH]
    common.publish(arguments, PAGE, "pruning", rows, measured_on())
    if arguments.write:
        (common.DOCS / "results/pruning.png").write_bytes(plot_sparsity(curves, 0.95))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(start(__doc__), Path(folder, "sparse.pt"))
