"""The feature cache: an index, and one float16 .npy [C, H, W] a view of an image, so that an interruption costs one."""

import hashlib
import os
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from hcompile.data.views import View, choose_view
from hcompile.errors import InputError
from hcompile.files import read_versioned, sha256
from hcompile.outputs import DRAFTS, files_in
from hcompile.provenance import BackboneRecord, Number
from hcompile.settings import Side

FORMAT_VERSION = 2
INDEX = "cache.json"
MOST_VIEWS = 100

Pixels = Annotated[int, Meta(ge=1, le=1_000_000)]


class Row(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    size: tuple[Pixels, Pixels]  # width, height
    sha256: str  # of the image file
    views: Annotated[int, Meta(ge=1, le=MOST_VIEWS)] = 1  # the first is the image as it is


class Index(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    backbone: str
    probe: list[Number]  # some of the backbone's features of a fixed picture
    grid: tuple[Side, Side]
    letterbox: str
    folder: str  # of the images, relative to the cache
    images: list[Row]
    recipe: BackboneRecord | None = None  # 0.1.0 wrote none

    @property
    def record(self) -> BackboneRecord:
        probes, loadable = {"{}x{}".format(*self.grid): self.probe}, "/" in self.backbone
        return self.recipe or BackboneRecord(
            name=self.backbone, letterbox=self.letterbox, probes=probes, loadable=loadable
        )

    def view(self, row: Row, number: int) -> View | None:
        frame = self.record.input_size
        return choose_view(row.sha256, row.size, frame, number) if number and frame else None


def read_index(folder: Path) -> Index:
    if not (folder / INDEX).exists():
        raise InputError(f"{folder} is not a feature cache: it has no {INDEX}")
    return read_versioned(folder / INDEX, Index, FORMAT_VERSION)


def row_path(folder: Path, row: Row, view: View | None = None) -> Path:
    """Named by content: an edited image gets new features, and a renamed one keeps its own."""
    content = f"{row.sha256} {row.size}" + (f" {tuple(view)}" if view else "")
    return folder / f"{hashlib.sha256(content.encode(errors='replace')).hexdigest()[:24]}.npy"


def view_paths(folder: Path, index: Index, row: Row) -> list[Path]:
    return [row_path(folder, row, index.view(row, number)) for number in range(row.views)]


def check_cache_output(folder: Path) -> None:
    if folder.is_file():
        raise InputError(f"the output {folder} is a file, not a folder")
    others = [name for name in files_in(folder) if not Path(name).match(DRAFTS)]
    if others and INDEX not in others:
        raise InputError(f"the output folder {folder} holds {others[0]} and is not a feature cache; choose another")


def resumed(folder: Path, wanted: Index) -> Index:
    """`wanted`, followed by the cache's other images that are still as they were. No image loses views."""
    found = read_index(folder)
    _check_same_features(folder, found, wanted)
    names, contents = {row.name for row in wanted.images}, {row.sha256 for row in wanted.images}
    if found.folder != wanted.folder and not contents.issuperset(row.sha256 for row in found.images):
        earlier = os.path.normpath(folder / found.folder)
        raise InputError(f"the cache {folder} holds the images of {earlier}; choose another folder with -o")

    def is_unchanged(row: Row) -> bool:
        image = folder / wanted.folder / row.name
        is_whole = all(path.exists() for path in view_paths(folder, found, row))
        return is_whole and image.is_file() and sha256(image) == row.sha256

    views = {(row.sha256, row.size): row.views for row in found.images}
    rows = [replace(row, views=max(row.views, views.get((row.sha256, row.size), 1))) for row in wanted.images]
    others = [row for row in found.images if row.name not in names and is_unchanged(row)]
    return replace(wanted, images=rows + others)


def _check_same_features(folder: Path, found: Index, wanted: Index) -> None:
    for setting in ("grid", "letterbox"):
        if getattr(found, setting) != getattr(wanted, setting):
            raise InputError(
                f"the cache {folder} was made with the {setting} {getattr(found, setting)}, "
                f"not {getattr(wanted, setting)}; choose another folder with -o"
            )
    if not wanted.record.matches(found.record):
        raise InputError(
            f"the cache {folder} was made with {found.record}, which gives other features than {wanted.record}; "
            "choose another folder with -o"
        )
    if wanted.record.compiled != found.record.compiled:
        how = "with" if found.record.compiled else "without"
        raise InputError(f"the cache {folder} was made {how} --compiled; choose another folder with -o")
