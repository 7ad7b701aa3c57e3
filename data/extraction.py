"""Fills a feature cache."""

import os
from contextlib import nullcontext
from pathlib import Path

import msgspec

from hcompile.data.cache import INDEX, Index, Row, check_cache_output, resumed, row_path
from hcompile.data.features import Features
from hcompile.errors import InputError, SkippedImagesError, writing
from hcompile.files import write_array, write_json
from hcompile.outputs import DRAFTS, replacing_file, sole_writer
from hcompile.runtime import shards
from hcompile.terminal import counted


def fill_cache(images: Features, folder: Path, progress: bool) -> int:
    """Returns how many images were not in it yet. Those that cannot be read are left out, and raised at the end."""
    assert images.names and images.size and images.folder and images.record
    check_cache_output(folder)
    record, own, faults = images.record, {}, {}
    for position, name in enumerate(images.names):
        try:
            own[position] = Row(name, images.size(position), images.file_hash(position))
        except InputError as error:
            faults[Path(name)] = str(error)
    if not own:
        raise InputError(next(iter(faults.values())))
    index = Index(
        images=list(own.values()),
        backbone=record.name,
        probe=record.probes["{}x{}".format(*images.grid)],
        grid=images.grid,
        letterbox=record.letterbox,
        folder=Path(os.path.relpath(images.folder.resolve(), folder.resolve())).as_posix(),
        recipe=record,
    )
    paths = {position: row_path(folder, row) for position, row in own.items()}
    distinct = list({path: position for position, path in paths.items()}.values())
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
            try:
                features = images[position]
            except InputError as error:
                faults[paths[position]] = str(error)
                continue
            with replacing_file(paths[position]) as draft:
                write_array(draft, features)
        faults = {path: fault for each in shards.gather(faults) for path, fault in each.items()}
        computed = sum(shards.gather(sum(paths[position] not in faults for position in wanted)))
        if faults.keys() >= set(paths.values()):
            raise InputError(next(iter(faults.values())))
        rows = [row for row in index.images if row_path(folder, row) not in faults]
        if shards.is_first():  # only now, so that an earlier cache stays whole while it grows
            _write_index(folder, msgspec.structs.replace(index, images=rows))
    if faults:
        raise SkippedImagesError(f"the cache {folder} has {len(rows)} images", list(faults.values()), computed)
    return computed


def _write_index(folder: Path, index: Index) -> None:
    folder.mkdir(exist_ok=True)
    with replacing_file(folder / INDEX) as draft:
        write_json(draft, index)
