"""Fills a feature cache."""

import os
from pathlib import Path

import numpy as np
from tqdm import tqdm

from hcompile.files import replacing_file, sha256, write_json
from hcompile.runtime import shards
from hcompile.runtime.cache import INDEX, Index, Row, check_resumable, row_path
from hcompile.runtime.sources import Features


def fill_cache(images: Features, backbone: str, folder: Path, progress: bool) -> int:
    """Returns how many images were not in it yet."""
    assert images.names and images.size and images.folder and images.letterbox
    rows = [Row(name, images.size(k), sha256(images.folder / name)) for k, name in enumerate(images.names)]
    index = Index(
        backbone=backbone,
        grid=images.grid,
        letterbox=images.letterbox,
        folder=os.path.relpath(images.folder.resolve(), folder.resolve()),
        images=rows,
    )
    check_resumable(folder, index)
    wanted = [k for k in shards.mine(range(len(rows))) if not row_path(folder, rows[k]).exists()]
    if wanted:
        images[wanted[0]]  # a backbone that does not work must leave no cache in its name
    folder.mkdir(parents=True, exist_ok=True)
    with replacing_file(folder / INDEX) as draft:
        write_json(draft, index)
    for position in tqdm(wanted, "features", unit="image", disable=not (progress and shards.is_first())):
        with replacing_file(row_path(folder, rows[position])) as draft:
            np.save(draft, images[position])
    return sum(shards.gather(len(wanted)))
