"""Writing results whole or not at all, without touching anyone else's files."""

import hashlib
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from hcompile.errors import InputError, writing
from hcompile.files import read_versioned, write_json

LISTING, LISTING_VERSION = ".hcompile-files", 1
LITTER = {"__pycache__", ".DS_Store", "Thumbs.db", "desktop.ini"}
DRAFTS = ".*.partial*"  # what `replacing_file` leaves if it is killed
PATIENCE = 20  # seconds to wait for another run that is writing to the same place


def files_in(folder: Path) -> list[str]:
    return sorted(_walk(folder))


def _walk(folder: Path) -> Iterator[str]:
    for root, folders, names in os.walk(folder):
        folders[:] = sorted(set(folders) - LITTER)
        links = [name for name in folders if Path(root, name).is_symlink()]
        for name in sorted({*names, *links} - LITTER - {LISTING}):
            yield Path(root, name).relative_to(folder).as_posix()


def check_replaceable(folder: Path, kind: str) -> None:
    """Refuse a folder that holds anything but an earlier result of this `kind`."""
    with writing(folder):
        if blocker := next((each for each in (folder, *folder.parents) if each.exists() and not each.is_dir()), None):
            raise InputError(f"the output {blocker} is a file, not a folder")
    ours = set()
    if (folder / LISTING).exists():
        listing = read_versioned(folder / LISTING, dict[str, int | set[str]], LISTING_VERSION)
        ours = names if isinstance(names := listing.get(kind), set) else set()
    # A folder that is not ours may be a whole home folder, so stop at the first stranger.
    if foreign := next((name for name in _walk(folder) if name not in ours), None):
        raise InputError(
            f"the output folder {folder} holds {foreign}, which this command did not write; "
            "move that away, or choose another folder with -o"
        )
    if Path.cwd().is_relative_to(folder.resolve()) or os.path.ismount(folder):
        raise InputError(
            f"the output folder {folder} is replaced whole, so it cannot be the current folder or a mount point; "
            "name a folder inside it"
        )


@contextmanager
def replacing_folder(folder: Path, kind: str) -> Iterator[Path]:
    """Yield an empty folder that takes `folder`'s place if the block succeeds."""
    destination = folder.resolve()
    draft, retired = (_hidden_beside(destination, role) for role in ("partial", "retired"))

    def tidy() -> None:
        if retired.exists() and not destination.exists():
            retired.rename(destination)
        for leftover in (draft, retired):
            shutil.rmtree(leftover, ignore_errors=True)

    with writing(folder), sole_writer(folder):
        tidy()  # after a run that was killed
        check_replaceable(folder, kind)
        try:
            draft.mkdir()
            yield draft
            write_json(draft / LISTING, {"format_version": LISTING_VERSION, kind: files_in(draft)})
            check_replaceable(folder, kind)
            if destination.exists():
                shutil.copymode(destination, draft)  # a private folder stays private
                destination.rename(retired)
            draft.rename(destination)
        finally:
            tidy()


@contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """Yield a path that takes `path`'s place if the block succeeds."""
    draft = path.with_name(f".{path.stem}.{uuid.uuid4().hex[:8]}.partial{path.suffix}")
    with writing(path):
        try:
            yield draft
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def sole_writer(output: Path) -> Iterator[None]:
    """The lock lies beside the output, so that it holds between users and containers, and needs no home folder."""
    marker = _hidden_beside(output.resolve(), "lock")
    marker.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(marker).acquire(timeout=PATIENCE)
    except Timeout as error:
        raise InputError(f"another run is writing {output}; wait for it, or choose another folder with -o") from error
    with held:
        try:
            yield
        finally:
            with suppress(OSError):
                marker.unlink()


def lock(path: Path) -> FileLock:
    """A lock on `path` among this user's processes. It lives in the cache, to leave no litter beside results."""
    name = hashlib.sha256(bytes(path.resolve())).hexdigest()[:32]
    return FileLock(user_cache_path("hcompile", ensure_exists=True) / "locks" / name)


def _hidden_beside(path: Path, role: str) -> Path:
    return path.parent / f".{path.name}.hcompile-{role}"
