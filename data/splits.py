"""Chooses an export's training or validation split, by the names of its folders or by a text file that lists it."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from hcompile.data.images import SUFFIXES, images_among
from hcompile.data.paths import SPLITS, absolute, first_existing, folders_near, match_names, splits_in, without_suffix
from hcompile.errors import InputError
from hcompile.files import read_text
from hcompile.terminal import complain

LIST_FOLDERS = ("ImageSets/Main/", "ImageSets/", "lists/", "splits/")
ANY_SPLIT = f"({'|'.join(SPLITS.values())})"
AFTER_IMAGE = re.compile(rf"(?i)({'|'.join(map(re.escape, SUFFIXES))})\s.*")
MAX_LIST_BYTES = 256 << 20


def folder_of(split: str, export: Path) -> Path:
    """The folder that is named for the split; the export itself if it has no such folders."""
    inner = [each for pattern in ("*", "images/*") for each in sorted(export.glob(pattern)) if each.is_dir()]
    named = [each for each in inner if re.fullmatch(rf"(?i){ANY_SPLIT}[\d_-]*", each.name)]
    own = [each for each in named if split in splits_in(each.name)]
    if len(own) == 1:
        return own[0]
    if named:
        found = ", ".join(str(each.relative_to(export)) for each in named)
        raise InputError(f"{export} has no one {split} split, but {found}; name the folder to use")
    return export


def has_list(split: str, export: Path) -> bool:
    return any(split in splits_in(file.stem) for file in _lists_in(export))


def read_list(file: Path) -> list[str]:
    """Some trainers put more after an image's path: its label file, or its boxes."""
    lines = (line.strip().strip('"').replace("\\", "/") for line in read_text(file, MAX_LIST_BYTES).splitlines())
    paths = (line if images_among([line]) else AFTER_IMAGE.sub(r"\1", line) for line in lines)
    return list(dict.fromkeys(path for path in paths if path and not path.startswith("#")))


def root_of(file: Path) -> Path:
    """The folder that holds a list's images."""
    above = (folder.parent for folder in absolute(file).parents[:2] if f"{folder.name}/" in LIST_FOLDERS)
    return next(above, file.parent)


def in_split(folder: Path, names: list[str], split: str) -> list[str]:
    """Of a folder's images or label files, those of the split: all, unless a list nearby has only some."""
    last = absolute(folder).parts[-2 if folder.name.lower() in ("images", "annotations") else -1 :]
    own = splits_in([part for part in last if re.fullmatch(rf"(?i)(obj_)?{ANY_SPLIT}(_data|[\d_-]*)", part)])
    lists = _lists_of(folder, names, own, split)
    chosen = [file for file in lists if split in splits_in(file.stem)]
    chosen = chosen or [file for file in lists if own & splits_in(file.stem)]
    if len({tuple(lists[file][0]) for file in chosen}) == 1:
        found = _checked(chosen[0], folder, *lists[chosen[0]])
        if len(found) < len(names):
            complain(f"{chosen[0]} lists {len(found)} of the {len(names)} images in {folder}; only those are used")
        return found
    if any(len(found) < len(names) for found, _ in lists.values()):
        files = ", ".join(map(str, chosen or lists))
        raise InputError(f"{folder} has no one list of its {split} split, but {files}; name the list to use")
    return names


def check_one_split(folder: Path, images: list[str]) -> None:
    folders = sorted({str(PurePosixPath(name).parent) for name in images})
    firsts = {next((each for each in folders if split in splits_in(each)), "") for split in SPLITS} - {""}
    if len(firsts) > 1:
        raise InputError(f"{folder} holds several splits, {' and '.join(sorted(firsts))}; name the folder to use")


def in_list(file: Path, folder: Path, names: list[str]) -> list[str]:
    """Of a folder's images or label files, those that `file` lists."""
    return _checked(file, folder, *_matched(file, read_list(file), folder, names))


def _checked(file: Path, folder: Path, found: list[str], missing: list[str]) -> list[str]:
    if not found:
        example = f", such as {missing[0]}," if missing else ""
        raise InputError(f"nothing that {file} lists{example} is in {folder}; a list has an image's path on each line")
    if missing:
        complain(f"images of {file} that are not in {folder} are left out: {len(missing)}, such as {missing[0]}")
    return found


def _lists_of(folder: Path, names: list[str], own: set[str], split: str) -> dict[Path, tuple[list[str], list[str]]]:
    """What each list that concerns the folder finds there, and misses. `own` is the split in the folder's name."""
    stems, places, lists = {PurePosixPath(name).stem for name in names}, folders_near(folder), {}
    for file in dict.fromkeys(file for place in places for file in _lists_in(place)):
        entries = [] if file.stem in stems else read_list(file)
        if file.stem in stems or (entries and re.fullmatch(r"\d+(\s+[\d.e-]+){4,}", entries[0])):
            continue  # the label file of an image such as train_1.jpg
        foreign = own and own.isdisjoint(splits_in(file.stem))  # so a bare name in it means another folder's image
        found, missing = _matched(file, [x for x in entries if not foreign or own & splits_in(x)], folder, names)
        is_meant = not foreign and split in splits_in(file.stem) and absolute(root_of(file)) in places[: 2 + len(own)]
        if found or (is_meant and (missing or not entries)):
            lists[file] = found, missing
    return lists


def _lists_in(folder: Path) -> Iterator[Path]:
    """VOC also has a list for each class, such as cat_val.txt, which is no split."""
    for within, prefix in (("", r"(\w+[_-])?"), ("images/", "autosplit_"), *((each, "") for each in LIST_FOLDERS)):
        pattern = rf"(?i){prefix}{ANY_SPLIT}([_-]?(list|images|files|dev))?[\d_-]*\.txt"
        yield from sorted(file for file in folder.glob(f"{within}*.txt") if re.fullmatch(pattern, file.name))


def _matched(file: Path, entries: list[str], folder: Path, names: list[str]) -> tuple[list[str], list[str]]:
    """The names that the entries mean, and the entries that mean none. Suffixes do not count, since VOC has none."""
    if images_among(names[:1]):
        entries = [entry for entry in entries if not _is_beside(folder, file.parent, entry)]
    wanted = {without_suffix(x) if images_among([x]) else x: x for x in entries}
    found = match_names(list(wanted), list(dict.fromkeys(map(without_suffix, names))), folder, file)
    kept = set(found.values())
    return [name for name in names if without_suffix(name) in kept], [wanted[x] for x in wanted if x not in found]


def _is_beside(folder: Path, root: Path, entry: str) -> bool:
    """Whether the image is in the export, but in another of its folders."""
    place = absolute(root / entry)
    elsewhere = place.is_relative_to(absolute(root)) and not place.is_relative_to(absolute(folder))
    return elsewhere and bool(first_existing([place]))
