"""The feature cache: an index, and one float16 .npy [C, H, W] an image, so that any interruption costs one image."""

import hashlib
import re
from pathlib import Path

import msgspec

from hcompile.errors import InputError
from hcompile.files import files_in, read_versioned

FORMAT_VERSION = 1
INDEX = "cache.json"


class Row(msgspec.Struct, frozen=True):
    name: str
    size: tuple[int, int]  # width, height
    sha256: str  # of the image file


class Index(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    backbone: str
    grid: tuple[int, int]
    letterbox: str
    folder: str  # of the images, relative to the cache
    images: list[Row]


def read_index(folder: Path) -> Index:
    if not (folder / INDEX).exists():
        raise InputError(f"{folder} is not a feature cache: it has no {INDEX}")
    return read_versioned(folder / INDEX, Index, FORMAT_VERSION)


def row_path(folder: Path, row: Row) -> Path:
    """Named by content: an edited image gets new features, and a renamed one keeps its own."""
    return folder / f"{hashlib.sha256(f'{row.sha256} {row.size}'.encode()).hexdigest()[:24]}.npy"


def check_resumable(folder: Path, wanted: Index) -> None:
    if folder.is_file():
        raise InputError(f"the output {folder} is a file, not a folder")
    if not (folder / INDEX).exists():
        if others := [name for name in files_in(folder) if not re.fullmatch(r"\.cache\.\w+\.partial\.json", name)]:
            raise InputError(f"the output folder {folder} holds {others[0]} and is not a feature cache; choose another")
        return
    found = read_index(folder)
    for setting in ("backbone", "grid", "letterbox"):
        if getattr(found, setting) != getattr(wanted, setting):
            raise InputError(
                f"the cache {folder} was made with the {setting} {getattr(found, setting)}, "
                f"not {getattr(wanted, setting)}; choose another folder with -o"
            )
