"""Reads YOLO folders: images, a text file of boxes for each, and class names in data.yaml or classes.txt."""

import os
from pathlib import Path
from typing import Annotated, Any

import msgspec
import yaml

from hcompile.data.dataset import Box, ClassName, Dataset, Sample
from hcompile.data.images import Size, image_size, list_images
from hcompile.errors import InputError, reading
from hcompile.files import read_text

YAML_SUFFIXES = (".yaml", ".yml")
NAME_FILES = ("data.yaml", "dataset.yaml", "classes.txt", "obj.names", "_darknet.labels")
SLACK = 0.01  # labelling programs round a little past the edge
MAX_LABEL_BYTES = 16 << 20

Names = dict[int, str]


class _DataFile(msgspec.Struct):
    """Aliases can make a small YAML file vast. Only these fields are looked into, and none of them nests."""

    names: list[ClassName] | dict[Annotated[int, msgspec.Meta(ge=0)], ClassName]
    path: str = ""
    train: Any = None
    val: Any = None
    kpt_shape: Any = None


def read_yolo(path: Path, split: str) -> Dataset:
    """From a split of data.yaml, from a folder that holds images/ and labels/, or from a folder within either."""
    named = not path.is_dir()
    folder = _split_folder(path, split) if named else path
    images = _twin(folder / "images" if (folder / "labels").is_dir() else folder, "images")
    labels = _twin(images, "labels")
    files = {
        file.relative_to(labels).with_suffix(""): file
        for file in labels.rglob("*.[tT][xX][tT]")
        if file.name not in NAME_FILES and not file.name.startswith(".")
    }
    stems = {name: Path(name).with_suffix("") for name in list_images(images)} if files else {}
    # Beside the images there may be other text files. In a folder of labels, each must have its image.
    if labels != images and (unclaimed := files.keys() - stems.values()):
        raise InputError(f"{files[min(unclaimed)]} labels an image that is not in {images}")
    if files.keys().isdisjoint(stems.values()):
        raise InputError(f"{path} holds neither COCO annotations nor YOLO labels; name the annotation file")
    nearby = (place / name for place in (labels, *labels.absolute().parents[:3]) for name in NAME_FILES)
    names = next((read_names(file) for file in ([path] if named else nearby) if file.is_file()), None)
    samples = []
    for position, (name, stem) in enumerate(stems.items()):
        size = image_size(images / name)
        samples.append(Sample(position, name, size, _boxes(files[stem], size, names) if stem in files else []))
    used = sorted({box.category for sample in samples for box in sample.boxes})
    return Dataset(path, samples, names or {id_: f"class {id_}" for id_ in used}, images, bool(names))


def data_file_with_splits(folder: Path) -> Path | None:
    files = (folder / name for name in NAME_FILES if name.endswith(YAML_SUFFIXES) and (folder / name).is_file())
    return next((file for file in files if (content := _read_data_file(file)).train and content.val), None)


def is_stale(data_file: Path, split: str) -> bool:
    """Whether it names a folder that is not here, as a file from another machine does."""
    return _named_folder(data_file, split)[1] is None


def read_names(path: Path) -> Names:
    """From a data file, or from one name a line."""
    if path.suffix.lower() not in YAML_SUFFIXES:
        return dict(enumerate(line.strip() for line in read_text(path).splitlines() if line.strip()))
    names = _read_data_file(path).names
    return dict(sorted(names.items()) if isinstance(names, dict) else enumerate(names))


def _twin(folder: Path, kind: str) -> Path:
    """The same place under images/ or labels/; the folder itself where both lie together."""
    parts = Path(os.path.normpath(folder.absolute())).parts  # not resolved: either may be a link
    for at in reversed(range(len(parts))):
        if parts[at] in ("images", "labels") and (twin := Path(*parts[:at], kind, *parts[at + 1 :])).is_dir():
            return folder if parts[at] == kind else twin
    return folder


def _read_data_file(path: Path) -> _DataFile:
    with reading(f"{path} as a YOLO data file", yaml.YAMLError, msgspec.ValidationError, OverflowError):
        # BaseLoader keeps a class named no, or 007, as text.
        content = msgspec.convert(yaml.load(read_text(path), yaml.BaseLoader), _DataFile, strict=False)
    if content.kpt_shape:
        raise InputError(f"{path} describes keypoints, which would be misread as polygons; export boxes alone")
    return content


def _split_folder(path: Path, split: str) -> Path:
    named, folder = _named_folder(path, split)
    if folder is None:
        raise InputError(f"{path}: there is no {split} folder {named}; name the folder of images itself")
    return folder


def _named_folder(path: Path, split: str) -> tuple[str, Path | None]:
    """What the data file says, and where that is."""
    content = _read_data_file(path)
    named = getattr(content, split)
    named = named[0] if isinstance(named, list) and len(named) == 1 else named
    if not isinstance(named, str) or not named:
        raise InputError(f"{path} does not name one {split} folder; name the folder of images itself")
    named, root = (each.replace("\\", "/") for each in (named, content.path))
    # Roboflow writes ../valid/images for a folder that lies beside the file.
    places = [base / each for base in (path.parent / root, path.parent) for each in (named, named.removeprefix("../"))]
    return named, next((place for place in places if os.path.isdir(place)), None)  # noqa: PTH112 - it never raises


def _boxes(path: Path, size: Size, names: Names | None) -> list[Box]:
    boxes = []
    for number, line in enumerate(read_text(path, MAX_LABEL_BYTES).splitlines(), start=1):
        if line.strip():
            with reading(f"{path}, line {number}"):
                boxes.append(_box(line, size, names))
    return boxes


def _box(line: str, size: Size, names: Names | None) -> Box:
    category, *values = map(float, line.split())
    if not category.is_integer() or category < 0 or (names and category not in names):
        raise ValueError(f"there is no class {category:g}")
    if len(values) < 4 or len(values) % 2 or not all(-SLACK <= value <= 1 + SLACK for value in values):
        raise ValueError("expected a class, then centre x, centre y, width and height (or a polygon) from 0 to 1")
    if len(values) == 4:
        width, height = max(values[2], 0), max(values[3], 0)
        x, y = values[0] - width / 2, values[1] - height / 2
    else:
        x, y = min(values[::2]), min(values[1::2])
        width, height = max(values[::2]) - x, max(values[1::2]) - y
    width, height = width * size[0], height * size[1]
    return Box(int(category), x * size[0], y * size[1], width, height, width * height)
