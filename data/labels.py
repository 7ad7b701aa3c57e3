"""Reads COCO JSON, Roboflow exports, YOLO folders and lists of class names."""

import math
import re
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from hcompile.data.dataset import Box, ClassName, Dataset, Sample
from hcompile.data.yolo import YAML_SUFFIXES, data_file_with_splits, is_stale, read_names, read_yolo
from hcompile.errors import InputError, reading
from hcompile.files import read_json

ROBOFLOW_FILE = "_annotations.coco.json"
SPLIT_NAMES = {"train": "train(ing)?", "val": "val(id|idation)?", "test": "test(ing)?"}
MAX_COCO_BYTES = 2 << 30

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
    name: ClassName | int = ""


class _Coco(msgspec.Struct):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation] = []


def read_dataset(path: Path, training: bool = False) -> Dataset:
    """Of a whole export, the validation split, or the training split."""
    split = "train" if training else "val"
    if path.is_dir() and not (path / ROBOFLOW_FILE).is_file():
        path = _place_of(split, path)
    if not path.is_dir():
        return read_yolo(path, split) if path.suffix.lower() in YAML_SUFFIXES else _read_coco(path)
    if (path / ROBOFLOW_FILE).is_file():
        return _read_coco(path / ROBOFLOW_FILE)
    dataset = read_yolo(path, split)
    folders = sorted({str(PurePosixPath(sample.name).parent) for sample in dataset.samples})
    found = [[x for x in folders if re.search(rf"(?i)(?<![a-z]){name}(?![a-z])", x)] for name in SPLIT_NAMES.values()]
    if len(merged := sorted({own[0] for own in found if own})) > 1:
        raise InputError(f"{path} holds several splits, {' and '.join(merged)}; name the folder to use")
    return dataset


def _place_of(split: str, export: Path) -> Path:
    """The data file that says where the split is, or the folder that is named for it."""
    data_file = data_file_with_splits(export)
    if data_file and not is_stale(data_file, split):
        return data_file
    inner = sorted(each for pattern in ("*", "images/*") for each in export.glob(pattern) if each.is_dir())
    splits = {
        name: [each for each in inner if re.fullmatch(rf"{pattern}[\d_-]*", each.name, re.IGNORECASE)]
        for name, pattern in SPLIT_NAMES.items()
    }
    if len(splits[split]) == 1:
        return splits[split][0]
    if found := [str(each.relative_to(export)) for own in splits.values() for each in own]:
        raise InputError(f"{export} has no one {split} split, but {', '.join(found)}; name the folder to use")
    return data_file or export


def read_class_names(path: Path, class_count: int) -> tuple[list[str], list[int] | None]:
    """Names, and category ids if the file has them: from an annotation file, a JSON list, or one name a line."""
    is_json = path.suffix.lower() == ".json"
    content = _read_json(path) if is_json else None
    if isinstance(content, dict) or path.is_dir():
        dataset = _as_dataset(content, path) if is_json else read_dataset(path)
        ids = dataset.category_ids(class_count)
        return dataset.names_of(ids), ids
    with reading(f"{path} as a list of class names", msgspec.ValidationError):
        names = msgspec.convert(content if is_json else list(read_names(path).values()), list[ClassName | int])
    if len(names) != class_count:
        raise InputError(f"the head has {class_count} classes, but {path} names {len(names)}")
    return [str(name) for name in names], None


def _read_json(path: Path) -> object:
    return read_json(path, MAX_COCO_BYTES, object_hook=_without_outline)


def _without_outline(fields: dict[str, Any]) -> dict[str, Any]:
    """Outlines are most of a COCO file, and boxes need none of them."""
    fields.pop("segmentation", None)
    return fields


def _read_coco(path: Path) -> Dataset:
    if path.suffix.lower() in (".xml", ".csv", ".txt"):
        raise InputError(f"{path} is not COCO JSON; name such a file, a Roboflow export, or a YOLO folder or data.yaml")
    return _as_dataset(_read_json(path), path)


def _as_dataset(content: object, path: Path) -> Dataset:
    with reading(f"{path} as COCO annotations", msgspec.ValidationError):
        coco = msgspec.convert(content, _Coco, strict=False)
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
        if area < 0:
            raise InputError(f"{path}: annotations[{position}] has the area {area}; leave out an unknown area")
        samples[str(each.image_id)].boxes.append(Box(each.category_id, x, y, width, height, area, bool(each.iscrowd)))
    return Dataset(path, list(samples.values()), categories, path.parent)
