"""Reads COCO JSON."""

import math
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from hcompile.data.dataset import Box, ClassName, Dataset, Pixels, Sample, stated_size
from hcompile.data.paths import absolute, first_existing
from hcompile.errors import InputError, reading
from hcompile.files import read_json

MAX_COCO_BYTES = 2 << 30

Side = Annotated[int, Meta(ge=1, le=60_000)]  # pycocotools counts a mask's pixels in 32 bits


class _Image(msgspec.Struct):
    id: int | str
    width: Pixels | None = None
    height: Pixels | None = None
    file_name: str = ""


class _Mask(msgspec.Struct):
    size: tuple[Side, Side]
    counts: list[Annotated[int, Meta(ge=0, lt=2**32)]] | Annotated[str, Meta(pattern=r"^[0-o]*[0-O]\Z")]


class _Annotation(msgspec.Struct):
    image_id: int | str
    category_id: int
    bbox: tuple[float, float, float, float] | None = None
    segmentation: list[list[float] | float] | _Mask | None = None
    area: float | None = None
    iscrowd: int | bool | None = None


class _Category(msgspec.Struct):
    id: int
    name: ClassName | int = ""


class _Coco(msgspec.Struct):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation] = []


def load_json(path: Path) -> object:
    return read_json(path, MAX_COCO_BYTES, object_hook=_box_or_outline)


def from_coco(content: object, path: Path) -> Dataset:
    if not isinstance(content, dict) or "images" not in content:
        raise InputError(
            f"{path} is not COCO JSON, which has images, annotations and categories. Detection results, and the own "
            "JSON of Label Studio, CreateML and other tools, are not supported; export the labels as COCO, YOLO or VOC"
        )
    with reading(f"{path} as COCO annotations", msgspec.ValidationError):
        coco = msgspec.convert(content, _Coco, strict=False)
    categories = {each.id: str(each.name or each.id) for each in sorted(coco.categories, key=lambda each: each.id)}
    samples = {
        str(x.id): Sample(x.id, x.file_name.replace("\\", "/") or str(x.id), stated_size(x.width, x.height), [])
        for x in coco.images
    }
    if len(samples) != len(coco.images) or len(categories) != len(coco.categories):
        raise InputError(f"{path}: two {'images' if len(samples) != len(coco.images) else 'categories'} share an id")
    if not samples:
        raise InputError(f"{path} lists no images")
    for position, each in enumerate(coco.annotations):
        entry = f"{path}: annotations[{position}]"
        x, y, width, height = bbox = each.bbox or _bounds(each.segmentation, entry)
        area = width * height if each.area is None else each.area
        if str(each.image_id) not in samples:
            raise InputError(f"{entry} is for image {each.image_id}, which is not listed")
        if each.category_id not in categories:
            raise InputError(f"{entry} has category {each.category_id}, which is not listed")
        if not math.isfinite(x + y + width + height + area) or min(width, height) < 0:
            raise InputError(f"{entry} has the box {list(bbox)}, not x, y, width, height")
        if area < 0:
            raise InputError(f"{entry} has the area {area}; leave out an unknown area")
        samples[str(each.image_id)].boxes.append(Box(each.category_id, x, y, width, height, area, bool(each.iscrowd)))
    return Dataset(path, list(samples.values()), categories, _image_folder(path, next(iter(samples.values())).name))


def _box_or_outline(fields: dict[str, Any]) -> dict[str, Any]:
    """Outlines are most of a COCO file, so one is kept only where it stands in for the box."""
    if "segmentation" in fields:
        outline, box = fields["segmentation"], fields.get("bbox")
        fields.pop("bbox" if not box or (outline and box == [0, 0, 0, 0]) else "segmentation", None)
    return fields


def _bounds(outline: list[list[float] | float] | _Mask | None, entry: str) -> tuple[float, ...]:
    if isinstance(outline, _Mask):
        from pycocotools import mask

        runs: Any = msgspec.to_builtins(outline)
        packed = runs if isinstance(outline.counts, str) else mask.frPyObjects(runs, *outline.size)
        return tuple(mask.toBbox(packed).tolist())
    values = [value for part in outline or [] for value in (part if isinstance(part, list) else [part])]
    if not values or len(values) % 2:
        raise InputError(f"{entry} has no bbox, and no segmentation of x, y pairs to take one from")
    return Box.around(0, values[::2], values[1::2])[1:5]


def _image_folder(path: Path, image: str) -> Path:
    """Beside the file, or where COCO itself, CVAT, FiftyOne or Label Studio puts the images."""
    split, here = path.stem.rpartition("_")[2], absolute(path).parent
    roots = [path.parent, here.parent] if here.name.lower() == "annotations" else [path.parent]
    places = [root / within for root in roots for within in ("", f"images/{split}", split, "images", "data")]
    for name in (image.lstrip("/"), Path(image).name):
        if place := next((place for place in places if first_existing([place / name])), None):
            return place
    return roots[-1]
