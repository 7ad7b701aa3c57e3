"""Computes the features that the other benchmarks read: one float16 .npy a set, in its annotation file's order."""

import shutil

import numpy as np
from common import annotations, features_path, make_parser

import hcompile
from hcompile.data.features import open_features
from hcompile.data.labels import read_dataset
from hcompile.data.rows import rows_in
from hcompile.outputs import replacing_file

GRIDS = {"small": 32, "base": 40}
# Each set, by a head that reads it and its split.
SETS = {
    **{f"{size}_{split}": (f"{size}/box32", split) for size in GRIDS for split in ("calib", "val")},
    **{f"{size}_train": (f"{size}/box32", "train") for size in GRIDS},
    "aq_val": ("small/aquarium_box32", "val"),
    "aq_train": ("small/aquarium_box32", "train"),
}


def compute(arguments, head, split):
    """Through a cache, so that an interrupted set resumes."""
    size, labels, output = (
        head.partition("/")[0],
        annotations(arguments, head, split),
        features_path(arguments, head, split),
    )
    images, cache = labels.parent if "aquarium" in head else labels.parent / split, output.with_suffix(".cache")
    options = {"annotations": labels, "grid": GRIDS[size], "limit": arguments.limit, "progress": True}
    hcompile.extract_features(images, f"facebook/dinov2-{size}", cache, **options)
    cached = open_features(cache, None)
    rows = [row for _, row in rows_in(read_dataset(labels), cached)]
    with replacing_file(output) as draft, draft.open("wb") as file:
        header = {"descr": "<f2", "fortran_order": False, "shape": (len(rows), *cached[0].shape)}
        np.lib.format.write_array_header_1_0(file, header)
        file.writelines(cached[row].tobytes() for row in rows)
    shutil.rmtree(cache)
    print(f"{output}: {list(header['shape'])}")


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS), help="those already there are kept")
    parser.add_argument("--limit", type=int, help="only the first images of each, to try the script")
    arguments = parser.parse_args()
    for head, split in map(SETS.get, arguments.sets):
        count = len(read_dataset(annotations(arguments, head, split)).samples[: arguments.limit])
        path = features_path(arguments, head, split)
        if not path.exists() or len(open_features(path, None)) < count:
            compute(arguments, head, split)


if __name__ == "__main__":
    main()
