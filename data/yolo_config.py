"""Reads what describes a YOLO set: Ultralytics' data.yaml, Darknet's obj.data, and lists of class names."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

import msgspec
import yaml
from msgspec import Meta

from hcompile.data.dataset import ClassName
from hcompile.data.paths import SPLITS, absolute, first_existing, folders_near, splits_in
from hcompile.data.splits import ANY_SPLIT
from hcompile.errors import InputError, reading
from hcompile.files import read_text

DATA_SUFFIXES = (".yaml", ".yml", ".data")  # Ultralytics' and Darknet's
DATA_FILES = ("data.yaml", "dataset.yaml", "obj.data")
NAME_FILES = ("classes.txt", "obj.names", "_darknet.labels", "classes.names")

Names = dict[int, str]
Count = Annotated[int, Meta(ge=1, le=100_000)]


class _Fields(msgspec.Struct):
    """Aliases can make a small YAML file vast. Only these fields are looked into, and none of them nests."""

    names: list[ClassName] | dict[Annotated[int, Meta(ge=0)], ClassName] = []
    nc: Count | None = None
    kpt_shape: tuple[Count, Count] | None = None
    path: str = ""
    train: str | list[str] = ""
    val: str | list[str] = ""


@dataclass(frozen=True)
class DataFile:
    path: Path
    fields: _Fields

    @property
    def names(self) -> Names:
        names = self.fields.names
        return dict(sorted(names.items()) if isinstance(names, dict) else enumerate(names))

    def sources(self, split: str) -> dict[str, Path | None]:
        """Each folder or list that it names for the split, and where that is on this machine."""
        named = getattr(self.fields, split)
        return {
            each: _find(each, self.path, self.fields.path)
            for each in ([named] if isinstance(named, str) else named)
            if each
        }


def read_data_file(path: Path) -> DataFile:
    with reading(f"{path} as a YOLO data file", yaml.YAMLError, msgspec.ValidationError, OverflowError):
        # BaseLoader keeps a class named no, or 007, as text.
        content = _darknet_fields(path) if path.suffix == ".data" else yaml.load(read_text(path), yaml.BaseLoader)
        if not isinstance(content, dict) or "backbone" in content or not content.keys() & {"names", "nc", "kpt_shape"}:
            raise ValueError("it has no list of classes (names) and no count of them (nc), or it describes a model")
        given = {key: value for key, value in content.items() if value not in ("", "null", "~")}
        splits = {split: given[key] for key in given for split in SPLITS if re.fullmatch(f"(?i){SPLITS[split]}", key)}
        fields = msgspec.convert(splits | given, _Fields, strict=False)
        if fields.names and fields.nc not in (None, len(fields.names)):
            raise ValueError(f"it has {len(fields.names)} names, but its count of classes (nc) is {fields.nc}")
    return DataFile(path, fields)


def data_file_in(folder: Path) -> DataFile | None:
    """One with a usual name; else the only file there that reads as one."""
    if usual := first_existing(folder / name for name in DATA_FILES):
        return read_data_file(usual)
    found = [read_data_file(file) for file in _files_with(folder, "names|nc|kpt_shape")]
    if any(each.fields != found[0].fields for each in found):
        names = ", ".join(each.path.name for each in found)
        raise InputError(f"{folder} has several data files, {names}; name the one to use")
    return found[0] if found else None


def read_names(path: Path) -> Names:
    """From a data file, or from one name a line."""
    if path.suffix.lower() in DATA_SUFFIXES:
        return read_data_file(path).names
    return dict(enumerate(line.strip() for line in read_text(path).splitlines() if line.strip()))


def classes_and_keypoints(labels: Path, data: DataFile | None) -> tuple[Names, int]:
    """The class names, and how many numbers follow each box, from the nearest files that say."""
    places, inner = folders_near(labels), rf"(?i)labels|images|obj.*|data|{ANY_SPLIT}[\d_-]*"
    root = next((at for at, place in enumerate(places) if at and not re.fullmatch(inner, place.name)), len(places))
    names = data.names if data else {}
    for at, place in enumerate(places):
        # Above the set's own folder, a file of an unusual name describes some other set.
        if not (data or names) and (at <= root or first_existing(place / name for name in DATA_FILES)):
            data = data_file_in(place)
        file = first_existing(place / name for name in NAME_FILES)
        names = names or (data.names if data else {}) or (read_names(file) if file else {})
    shape = data.fields.kpt_shape if data else None
    # A pose.yaml may lie beside the file that names the classes.
    for file in (file for place in places[: root + 1] for file in _files_with(place, "kpt_shape") if not shape):
        shape = read_data_file(file).fields.kpt_shape
    counted = {id_: f"class {id_}" for id_ in range(data.fields.nc or 0)} if data else {}
    return names or counted, math.prod(shape or [0])


def _find(named: str, data_file: Path, root: str = "") -> Path | None:
    """A data file's paths start from its own folder, or from where the trainer ran, perhaps on another machine."""
    here, above = data_file.parent, absolute(data_file).parent.parent
    own = PurePosixPath(named.replace("\\", "/"))
    whole = root.replace("\\", "/") / own
    # Roboflow writes ../valid/images for a folder that lies beside the file. No ending drops a split's name.
    endings = [Path(*whole.parts[start:]) for start in range(1, len(whole.parts))]
    endings = [each for each in endings if splits_in(each) >= splits_in(own.parts[-2:]) and each.parts[0] != ".."]
    elsewhere = [start / whole for start in (here / "datasets", above, above / "datasets", Path())]
    nearest = [here / whole, here / own, here / str(own).removeprefix("../")]
    return first_existing([*nearest, *elsewhere, *(here / each for each in endings)])


def _darknet_fields(path: Path) -> dict[str, Any]:
    fields: dict[str, Any] = dict(re.findall(r"(?m)^\s*(\w+)[ \t]*=[ \t]*(.*?)\s*(?:#.*)?$", read_text(path)))
    file = _find(fields["names"], path) if fields.get("names") else None
    return fields | {"nc": fields.get("classes", ""), "names": list(read_names(file).values()) if file else []}


def _files_with(folder: Path, keys: str) -> Iterator[Path]:
    """Data files that set one of these keys. Other YAML lies about too: a trainer's settings, or a model."""
    for file in sorted(file for suffix in DATA_SUFFIXES for file in folder.glob(f"[!.]*{suffix}")):
        with suppress(InputError):
            if re.search(rf"(?m)^({keys})\s*[:=]", text := read_text(file)) and not re.search("(?m)^backbone:", text):
                yield file
