"""Finds files by the names that labels give them, which may have been written on another machine."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from hcompile.errors import InputError, reading
from hcompile.outputs import LISTING

SPLITS = {"train": "train(ing)?", "val": "val(id|idation)?", "test": "test(ing)?", "trainval": "trainval"}
IMAGE_FOLDERS = ("images", "JPEGImages", "Images")

Parts = tuple[str, ...]


def list_files(folder: Path) -> list[str]:
    """At any depth and through links, bar hidden files. A folder that is reached twice counts once."""
    found, pending, seen = [], [folder], set(folder.resolve().parents)  # a link upwards would bring in other splits
    while pending:
        if (real := (place := pending.pop()).resolve()) in seen:
            continue
        seen.add(real)
        within = place.relative_to(folder)
        with reading(f"the folder {place}"), os.scandir(place) as entries:
            for entry in sorted(entries, key=lambda each: each.name):
                if entry.name.startswith("."):
                    continue
                if not os.path.isdir(entry):  # noqa: PTH112 - it never raises
                    found.append((within / entry.name).as_posix())
                elif not Path(entry, LISTING).exists():  # pictures that `run` drew are no input
                    pending.insert(0 if entry.is_symlink() else len(pending), Path(entry))  # real names come first
    return sorted(found)


def absolute(path: Path) -> Path:
    """Not resolved: a folder of images or labels may be a link, and is known by its own name."""
    return Path(os.path.normpath(path.absolute()))


def folders_near(folder: Path) -> list[Path]:
    """Where an export keeps the files that describe a folder: in it, or up to three above."""
    return [absolute(folder), *absolute(folder).parents[:3]]


def parallel_folder(folder: Path, kinds: Sequence[str], others: Sequence[str]) -> Path:
    """The same place under one of `others` as `folder` is under one of `kinds`; else the folder itself."""
    parts = absolute(folder).parts
    places = [at for at in reversed(range(len(parts))) if parts[at] in kinds]
    return first_existing(Path(*parts[:at], other, *parts[at + 1 :]) for at in places for other in others) or folder


def first_existing(places: Iterable[Path]) -> Path | None:
    return next((place for place in places if os.path.exists(place)), None)  # noqa: PTH110 - it never raises


def without_suffix(name: str) -> str:
    return name.removesuffix(PurePosixPath(name).suffix)


def splits_in(name: object) -> set[str]:
    """Those that it mentions as words, like val in images/val2017 or obj_valid_data."""
    return {split for split, word in SPLITS.items() if re.search(rf"(?i)(?<![a-z]){word}(?![a-z])", str(name))}


def match_names(wanted: Sequence[str], present: Sequence[str], folder: Path | None, source: Path) -> dict[str, str]:
    """The name in `present`, relative to `folder`, for each name that `source` gives and that has one.

    Equal names match first. The others match by the longest ending of their paths, in one way for the whole set, so
    that an image is never taken for its namesake in another folder.
    """
    found = {name: name for name in set(wanted).intersection(present)}
    if found.keys() >= set(wanted):
        return found
    above = _parts(str(absolute(folder))) if folder else ()
    theirs = {name: _parts(name) for name in present if name not in found}
    endings: dict[Parts, list[str]] = defaultdict(list)
    for name, parts in theirs.items():
        for start in range(len(above + parts)):
            endings[(above + parts)[start:]].append(name)

    # By what the two paths do not share: nothing of the present one, nothing of the wanted one, or the start of both.
    ways: dict[tuple[Parts, ...], list[tuple[int, str, list[str]]]] = defaultdict(list)
    for name in dict.fromkeys(name for name in wanted if name not in found):
        own = _parts(name)
        if ending := next((own[start:] for start in range(len(own)) if own[start:] in endings), None):
            others = endings[ending]
            ours, rest = own[: -len(ending)], min((theirs[other][: -len(ending)] for other in others), key=len)
            if not (ours and rest and _are_other_splits(ours[-2:], rest[-2:])):
                ways[(ours, rest) if ours and rest else ((),) if rest else ()].append((len(ending), name, others))
    way = () if found else min(ways, key=lambda way: (len(way), len(way[0]) if way else 0, -len(ways[way])), default=())

    claims: dict[str, list[tuple[int, str]]] = defaultdict(list)
    for length, name, others in ways[way]:
        claims[_closest(name, others, source, f"{source} names {name}, which could be")].append((length, name))
    for other, own_claims in claims.items():
        names = [name for length, name in own_claims if length == max(own_claims)[0]]
        found[_closest(other, names, folder, f"{other} could be what {source} names")] = other
    return found


def _parts(name: str) -> Parts:
    """Alike for Windows paths and web addresses, and for accents as macOS and as Linux store them."""
    name = re.sub(r"^(https?://[^?]*)\?(?!d=).*|\?d=", lambda match: match[1] or "", name)  # ?d= is Label Studio's
    parts = unicodedata.normalize("NFC", unquote(name)).casefold().replace("\\", "/").split("/")
    return tuple(part for part in parts if part not in ("", ".", ".."))


def _are_other_splits(a: Parts, b: Parts) -> bool:
    return bool(splits_in(a) and splits_in(b)) and splits_in(a).isdisjoint(splits_in(b))


def _closest(name: str, others: list[str], place: Path | None, doubt: str) -> str:
    """Of several with the same ending, the one spelled most like `name`, or the one in the split of `place`."""
    if len(others) == 1:
        return others[0]
    split = splits_in(place.name) if place else set()
    merits = {
        other: (_parts(other) == _parts(name), name.endswith(Path(other).name), bool(split & splits_in(other)))
        for other in others
    }
    if Counter(merits.values())[best := max(merits.values())] > 1:
        rivals = " or ".join([other for other in others if merits[other] == best][:2])
        raise InputError(f"{doubt} {rivals}; take the images from the one folder that was labelled")
    return max(merits, key=merits.__getitem__)
