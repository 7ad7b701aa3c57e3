"""Writing results so that a reader sees the old ones or the new ones, and nobody else's files are touched."""

import hashlib
import json
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from filelock import FileLock
from platformdirs import user_cache_path

from hcompile.errors import InputError, reading

T = TypeVar("T")

LISTING = ".hcompile-files"
LITTER = {"__pycache__", ".DS_Store", "Thumbs.db"}


def read_json(path: Path) -> Any:
    with reading(path):
        return json.loads(path.read_bytes())


def read_versioned(path: Path, kind: type[T], version: int) -> T:
    fields = read_json(path)
    if (found := fields.get("format_version") if isinstance(fields, dict) else None) != version:
        raise InputError(f"{path} has format version {found}; this hcompile reads {version}")
    with reading(path, msgspec.ValidationError):
        return msgspec.convert(fields, kind)


def write_json(path: Path, value: object) -> None:
    path.write_bytes(msgspec.json.format(msgspec.json.encode(value), indent=1) + b"\n")


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with reading(path), path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def files_in(folder: Path) -> list[str]:
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.as_posix() for path in paths if LITTER.isdisjoint(path.parts) and path.name != LISTING)


def check_replaceable(folder: Path, kind: str) -> None:
    """Refuse a folder that holds anything but an earlier result of this `kind`."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise InputError(f"the output {folder} is a file, not a folder")
    listing = read_json(folder / LISTING) if (folder / LISTING).exists() else {}
    ours = listing.get(kind, []) if isinstance(listing, dict) else []
    if foreign := sorted(set(files_in(folder)) - set(ours)):
        more = f" and {len(foreign) - 1} more" if len(foreign) > 1 else ""
        raise InputError(
            f"the output folder {folder} holds {foreign[0]}{more}, which this command did not write; "
            "move that away, or choose another folder with -o"
        )
    if folder.resolve() == Path.cwd():
        raise InputError("the output folder is replaced whole, so it cannot be the current folder; name another")


@contextmanager
def replacing_folder(folder: Path, kind: str) -> Iterator[Path]:
    """Yield an empty folder that takes `folder`'s place if the block succeeds."""
    check_replaceable(folder, kind)
    destination = folder.resolve()
    draft, retired = (_beside(destination) for _ in range(2))
    try:
        draft.mkdir(parents=True)
        yield draft
        write_json(draft / LISTING, {"format_version": 1, kind: files_in(draft)})
        with lock(destination):
            check_replaceable(folder, kind)
            try:
                if destination.exists():
                    destination.rename(retired)
                draft.rename(destination)
            finally:
                if retired.exists() and not destination.exists():
                    retired.rename(destination)
        shutil.rmtree(retired, ignore_errors=True)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """Yield a path that takes `path`'s place if the block succeeds."""
    draft = _beside(path)
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def lock(path: Path) -> FileLock:
    """A lock on `path` among this user's processes. It lives in the cache, to leave no litter beside results."""
    name = hashlib.sha256(bytes(path.resolve())).hexdigest()[:32]
    return FileLock(user_cache_path("hcompile", ensure_exists=True) / "locks" / name)


def _beside(path: Path) -> Path:
    return path.with_name(f".{path.stem}.{uuid.uuid4().hex[:8]}.partial{path.suffix}")
