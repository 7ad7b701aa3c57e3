"""Reads COCO JSON, Roboflow exports, YOLO folders and lists of class names."""

import math
from pathlib import Path
from typing import Annotated, Any

import msgspec
import yaml
from msgspec import Meta

from hcompile.errors import InputError, reading
from hcompile.files import read_json
from hcompile.runtime.images import image_size, list_images
from hcompile.verify.dataset import Box, Dataset, Sample

ROBOFLOW_FILE = "_annotations.coco.json"
YAML_SUFFIXES = (".yaml", ".yml")

Pixels = Annotated[float, Meta(ge=1, le=1e6)]


class _Image(msgspec.Struct):
    id: int | str
    width: Pixels
    height: Pixels
    file_name: str = ""


class _Annotation(msgspec.Struct):
    image_id: int | str
    category_id: int
    bbox: tuple[float, float, float, float]
    area: float | None = None
    iscrowd: int | bool | None = None


class _Category(msgspec.Struct):
    id: int
    name: str | int = ""


class _Coco(msgspec.Struct):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation] = []


def read_dataset(path: Path) -> Dataset:
    if (path / ROBOFLOW_FILE).is_file():
        return _read_coco(path / ROBOFLOW_FILE)
    if path.is_dir() or path.suffix.lower() in YAML_SUFFIXES:
        return _read_yolo(path)
    return _read_coco(path)


def read_class_names(path: Path, class_count: int) -> tuple[list[str], list[int] | None]:
    """Names, and category ids if the file has them: from an annotation file, a JSON list, or one name a line."""
    suffix = path.suffix.lower()
    content = read_json(path) if suffix == ".json" else None
    if isinstance(content, dict) or path.is_dir():
        dataset = read_dataset(path)
        ids = dataset.category_ids(class_count)
        return [dataset.categories.get(id_, f"class {id_}") for id_ in ids], ids
    names = [str(name) for name in content] if isinstance(content, list) else list(_yolo_names(path).values())
    if len(names) != class_count:
        raise InputError(f"the head has {class_count} classes, but {path} names {len(names)}")
    return names, None


def _read_coco(path: Path) -> Dataset:
    with reading(f"{path} as COCO annotations", msgspec.ValidationError):
        coco = msgspec.convert(read_json(path), _Coco, strict=False)
    categories = {each.id: str(each.name or each.id) for each in sorted(coco.categories, key=lambda each: each.id)}
    samples = {
        str(image.id): Sample(
            image.id, image.file_name.replace("\\", "/") or str(image.id), (round(image.width), round(image.height)), []
        )
        for image in coco.images
    }
    if len(samples) != len(coco.images) or len(categories) != len(coco.categories):
        raise InputError(f"{path}: two {'images' if len(samples) != len(coco.images) else 'categories'} share an id")
    if not samples:
        raise InputError(f"{path} lists no images")
    for position, each in enumerate(coco.annotations):
        x, y, width, height = each.bbox
        area = width * height if each.area is None else each.area
        if str(each.image_id) not in samples:
            raise InputError(f"{path}: annotations[{position}] is for image {each.image_id}, which is not listed")
        if each.category_id not in categories:
            raise InputError(f"{path}: annotations[{position}] has category {each.category_id}, which is not listed")
        if not math.isfinite(x + y + width + height + area) or min(width, height) < 0:
            raise InputError(f"{path}: annotations[{position}] has the box {list(each.bbox)}, not x, y, width, height")
        samples[str(each.image_id)].boxes.append(Box(each.category_id, x, y, width, height, area, bool(each.iscrowd)))
    return Dataset(path, list(samples.values()), categories, path.parent)


def _read_yolo(path: Path) -> Dataset:
    """From data.yaml (its val split), from a folder that holds images/ and labels/, or from a folder within either."""
    images = (
        _val_images(path)
        if path.is_file()
        else _twin(path / "images" if (path / "labels").is_dir() else path, "images")
    )
    labels = _twin(images, "labels")
    if not any(file.name != "classes.txt" for file in labels.rglob("*.txt")):
        raise InputError(f"{path} holds neither {ROBOFLOW_FILE} nor YOLO labels")
    places = [labels, *labels.resolve().parents[:3]]
    name_files = (
        [path] if path.is_file() else [place / name for place in places for name in ("data.yaml", "classes.txt")]
    )
    names = next((_yolo_names(file) for file in name_files if file.is_file()), None)
    samples = []
    unclaimed = {file for file in labels.rglob("*.txt") if file.name != "classes.txt" and not file.name.startswith(".")}
    for position, name in enumerate(list_images(images)):
        size, file = image_size(images / name), (labels / name).with_suffix(".txt")
        unclaimed.discard(file)
        samples.append(Sample(position, name, size, _yolo_boxes(file, size, names) if file.exists() else []))
    if unclaimed and labels != images:
        raise InputError(f"{min(unclaimed)} labels an image that is not in {images}")
    used = sorted({box.category for sample in samples for box in sample.boxes})
    return Dataset(path, samples, names or {id_: f"class {id_}" for id_ in used}, images, names is not None)


def _twin(folder: Path, kind: str) -> Path:
    """The same place under images/ or labels/; the folder itself where both lie together."""
    parts = list(folder.parts)
    for at in reversed(range(len(parts))):
        if parts[at] in ("images", "labels") and (twin := Path(*parts[:at], kind, *parts[at + 1 :])).is_dir():
            return twin
    return folder


def _read_yaml(path: Path) -> dict[str, Any]:
    with reading(path, yaml.YAMLError):
        # BaseLoader keeps a class named no, or 007, as text.
        content = yaml.load(path.read_bytes(), yaml.BaseLoader)
    if not isinstance(content, dict):
        raise InputError(f"{path} is not a YOLO data file")
    return content


def _val_images(path: Path) -> Path:
    content = _read_yaml(path)
    if not isinstance(split := content.get("val"), str):
        raise InputError(f"{path} names no val folder")
    # Roboflow writes ../valid/images for a folder that lies beside the file.
    roots = [path.parent / str(content.get("path", "")), path.parent]
    for folder in (root / each for root in roots for each in (split, split.removeprefix("../"))):
        if folder.is_dir():
            return folder
    raise InputError(f"{path}: there is no val folder {split}")


def _yolo_names(path: Path) -> dict[int, str]:
    with reading(f"the class names in {path}", KeyError, msgspec.ValidationError):
        if path.suffix.lower() not in YAML_SUFFIXES:
            return dict(enumerate(line.strip() for line in path.read_text("utf-8-sig").splitlines() if line.strip()))
        names = msgspec.convert(_read_yaml(path)["names"], list[str] | dict[int, str], strict=False)
        return dict(sorted(names.items()) if isinstance(names, dict) else enumerate(names))


def _yolo_boxes(path: Path, size: tuple[int, int], names: dict[int, str] | None) -> list[Box]:
    with reading(path):
        lines = path.read_text("utf-8-sig").splitlines()
    boxes = []
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        with reading(f"{path}, line {number}"):
            category, *values = map(float, line.split())
            if not category.is_integer() or category < 0 or (names and category not in names):
                raise ValueError(f"there is no class {category:g}")
            if len(values) < 4 or len(values) % 2 or not all(-0.01 <= value <= 1.01 for value in values):
                raise ValueError(
                    "expected a class, then centre x, centre y, width and height (or a polygon) from 0 to 1"
                )
        if len(values) == 4:
            x, y, width, height = values[0] - values[2] / 2, values[1] - values[3] / 2, *values[2:]
        else:
            x, y = min(values[::2]), min(values[1::2])
            width, height = max(values[::2]) - x, max(values[1::2]) - y
        width, height = width * size[0], height * size[1]
        boxes.append(Box(int(category), x * size[0], y * size[1], width, height, width * height))
    return boxes
