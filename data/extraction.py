"""Fills a feature cache."""

import os
import shutil
import statistics
import time
from contextlib import nullcontext
from pathlib import Path

import msgspec
from tqdm import tqdm

from hcompile.data.cache import INDEX, MOST_VIEWS, Index, Row, check_cache_output, resumed, row_path
from hcompile.data.features import Features
from hcompile.data.views import View
from hcompile.errors import InputError, SkippedImagesError, writing
from hcompile.files import write_array, write_json
from hcompile.outputs import DRAFTS, replacing_file, sole_writer
from hcompile.runtime import shards
from hcompile.terminal import counted, format_duration, say

TIMED = 5  # images

Work = dict[Path, tuple[int, View | None]]  # for each file: an image's position, and the view of it


def fill_cache(images: Features, folder: Path, progress: bool, views: int = 1) -> int:
    """Returns how many images were not in it yet. Those that cannot be read are left out, and raised at the end."""
    check_cache_output(folder)
    index, positions, unread = index_for(images, folder, views)
    with writing(folder), sole_writer(folder) if shards.is_first() else nullcontext():
        if (folder / INDEX).exists():
            index = resumed(folder, index)
        elif shards.is_first():
            _write_index(folder, index)
        for leftover in folder.glob(DRAFTS) if shards.is_first() else ():
            leftover.unlink()
        shards.gather(None)  # the others wait until the folder is ready
        own = dict(zip(positions, index.images, strict=False))
        files = {
            row_path(folder, row, view): (position, view)
            for position, row in own.items()
            for view in (index.view(row, number) for number in range(row.views))
        }
        work = {path: files[path] for path in shards.mine(list(files)) if not path.exists()}
        total = sum(shards.gather(len(work)))
        faults = _compute(images, work, total, folder, progress and shards.is_first())
        faults = {position: fault for each in shards.gather(faults) for position, fault in each.items()}
        computed = {position for each in shards.gather([*work.values()]) for position, _ in each} - faults.keys()
        faulty = {row_path(folder, own[position]) for position in faults}
        if faulty >= {row_path(folder, row) for row in own.values()}:
            raise InputError([*unread, *faults.values()][0])
        rows = [row for row in index.images if row_path(folder, row) not in faulty]
        if shards.is_first():  # only now, so that an earlier cache stays whole while it grows
            _write_index(folder, msgspec.structs.replace(index, images=rows))
    if unread or faults:
        done = f"the cache {folder} has {len(rows)} images"
        raise SkippedImagesError(done, [*unread, *faults.values()], len(computed))
    return len(computed)


def index_for(images: Features, folder: Path, views: int) -> tuple[Index, list[int], list[str]]:
    """With the position of each of its images, and the faults of those that it leaves out."""
    if not 1 <= views <= MOST_VIEWS:
        raise InputError(f"--views must be from 1 to {MOST_VIEWS}, not {views}")
    assert images.names and images.size and images.folder and images.record
    record, rows, faults = images.record, {}, []
    for position, name in enumerate(images.names):
        try:
            rows[position] = Row(name, images.size(position), images.file_hash(position), views)
        except InputError as error:
            faults.append(str(error))
    if not rows:
        raise InputError(faults[0])
    index = Index(
        images=list(rows.values()),
        backbone=record.name,
        probe=record.probes["{}x{}".format(*images.grid)],
        grid=images.grid,
        letterbox=record.letterbox,
        folder=Path(os.path.relpath(images.folder.resolve(), folder.resolve())).as_posix(),
        recipe=record,
    )
    return index, list(rows), faults


def _compute(images: Features, work: Work, total: int, folder: Path, progress: bool) -> dict[int, str]:
    """This process's share of `total` grids. Returns each image's fault. The first few show what the rest will take."""
    assert images.read_view
    faults: dict[int, str] = {}
    seconds: list[float] = []
    if work:
        images.start()
    for path, (position, view) in counted("features", work.items(), progress):
        started = time.monotonic()
        try:
            features = images.read_view(position, view) if view else images[position]
        except InputError as error:
            faults[position] = str(error)
            continue
        seconds.append(time.monotonic() - started)
        needed = total * features.nbytes
        if len(seconds) == 1 and needed > (free := shutil.disk_usage(folder).free):
            raise InputError(
                f"the cache {folder} needs {_size(needed)} more, and its disk has {_size(free)} free; "
                "put it on another disk, or use a lower --limit"
            )
        if progress and len(seconds) == min(TIMED, len(work)):
            wait = format_duration(len(work) * statistics.median(seconds))  # the first may be unlike the rest
            with tqdm.external_write_mode():
                say(f"Caching {total:,} feature grids in {folder}: {_size(needed)} of disk, and {wait}")
        with replacing_file(path) as draft:
            write_array(draft, features)
    return faults


def _size(count: int) -> str:
    return tqdm.format_sizeof(count, "B")


def _write_index(folder: Path, index: Index) -> None:
    folder.mkdir(exist_ok=True)
    with replacing_file(folder / INDEX) as draft:
        write_json(draft, index)
