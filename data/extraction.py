"""Fills a feature cache."""

import os
from contextlib import nullcontext
from pathlib import Path

import numpy as np
from PIL import Image

from hcompile.compiler import ir
from hcompile.data.backbone import Backbone
from hcompile.data.cache import INDEX, Index, Row, check_cache_output, resumed, row_path
from hcompile.data.features import Features
from hcompile.errors import writing
from hcompile.files import sha256, write_array, write_json
from hcompile.outputs import DRAFTS, replacing_file, sole_writer
from hcompile.runtime import shards
from hcompile.terminal import counted

PROBE_VALUES = 64


def fill_cache(images: Features, backbone: str, folder: Path, progress: bool) -> int:
    """Returns how many images were not in it yet."""
    assert images.names and images.size and images.folder and images.letterbox and images.backbone
    check_cache_output(folder)
    index = Index(
        images=[Row(name, images.size(k), sha256(images.folder / name)) for k, name in enumerate(images.names)],
        backbone=backbone,
        probe=_probe(images.backbone(), images.grid),
        grid=images.grid,
        letterbox=images.letterbox,
        folder=Path(os.path.relpath(images.folder.resolve(), folder.resolve())).as_posix(),
    )
    paths = [row_path(folder, row) for row in index.images]
    distinct = list({path: position for position, path in enumerate(paths)}.values())
    with writing(folder), sole_writer(folder) if shards.is_first() else nullcontext():
        if (folder / INDEX).exists():
            index = resumed(folder, index)
        elif shards.is_first():
            _write_index(folder, index)
        for leftover in folder.glob(DRAFTS) if shards.is_first() else ():
            leftover.unlink()
        shards.gather(None)  # the others wait until the folder is ready
        wanted = [position for position in shards.mine(distinct) if not paths[position].exists()]
        for position in counted("features", wanted, progress and shards.is_first()):
            with replacing_file(paths[position]) as draft:
                write_array(draft, images[position])
        computed = sum(shards.gather(len(wanted)))
        if shards.is_first():
            _write_index(folder, index)  # only now, so that an earlier cache stays whole while it grows
    return computed


def _write_index(folder: Path, index: Index) -> None:
    folder.mkdir(exist_ok=True)
    with replacing_file(folder / INDEX) as draft:
        write_json(draft, index)


def _probe(backbone: Backbone, grid: ir.Grid) -> list[float]:
    picture = Image.fromarray((np.arange(48 * 48 * 3) ** 2 % 251).astype(np.uint8).reshape(48, 48, 3))
    values = backbone.features(picture, grid, "top-left").ravel()
    return values[:: len(values) // PROBE_VALUES | 1].tolist()
