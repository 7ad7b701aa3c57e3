"""Reads labels that have a file for each image and name their classes: Pascal VOC's XML, and labelme's JSON."""

import math
from pathlib import Path
from typing import Annotated, Any
from xml.etree import ElementTree

import msgspec
from msgspec import Meta

from hcompile.data.dataset import MAX_LABEL_BYTES, Box, ClassName, Dataset, Pixels, Sample, stated_size
from hcompile.data.images import UNSUPPORTED, images_among
from hcompile.data.paths import (
    IMAGE_FOLDERS,
    first_existing,
    folders_near,
    list_files,
    match_names,
    parallel_folder,
    without_suffix,
)
from hcompile.data.splits import in_list, in_split
from hcompile.data.yolo_config import read_names
from hcompile.errors import InputError, reading
from hcompile.files import read_json, read_text
from hcompile.terminal import complain

LABEL_FOLDERS = ("Annotations", "annotations", "labels", "xmls")
NAME_FILES = ("classes.txt", "labels.txt", "label_list.txt", "labelmap.txt")
CORNERS = ("xmin", "ymin", "xmax", "ymax")

Coordinate = Annotated[float, Meta(ge=-1e7, le=1e7)]


class _Shape(msgspec.Struct):
    label: Annotated[ClassName, Meta(min_length=1)]
    points: Annotated[list[tuple[Coordinate, Coordinate]], Meta(min_length=1)]
    shape_type: str | None = None
    difficult: bool | None = None


class _Labels(msgspec.Struct, rename="camel"):
    """One image's, in labelme's own form."""

    shapes: list[_Shape]
    image_path: str = ""
    image_width: Pixels | None = None
    image_height: Pixels | None = None
    database: str | None = None  # VOC's alone


def read_voc(path: Path, folder: Path, split: str) -> Dataset | None:
    """`path` is the folder, a list of some of its images, or one label file. None if there are no such labels."""
    labels = first_existing(folder / name for name in LABEL_FOLDERS) or parallel_folder(
        folder, IMAGE_FOLDERS, LABEL_FOLDERS
    )
    one = path.suffix.lower() in (".xml", ".json") and not path.is_dir()
    labels, files = (folder, [path.name]) if one else (labels, _label_files(labels))
    if not files:
        return None
    if len(sets := sorted({name.partition("Annotations/")[0] for name in files if "Annotations/" in name})) > 1:
        raise InputError(f"{folder} holds several sets, {' and '.join(sets[:2])}; name the folder to use")
    if sets and sets[0]:  # as in VOCdevkit/VOC2007
        return read_voc(path, labels / sets[0], split)
    chosen = files if one else in_split(labels, files, split) if path.is_dir() else in_list(path, labels, files)
    contents = [_read_labels(labels / name) for name in chosen]
    images = parallel_folder(labels, LABEL_FOLDERS, (*IMAGE_FOLDERS, "data"))
    present = {without_suffix(name): name for name in images_among(list_files(images))}
    found = match_names(list(map(without_suffix, files)), list(present), images, labels)
    unlabelled = {stem: present[stem] for stem in sorted(present.keys() - found.values())}
    ids = {name: id_ for id_, name in enumerate(_class_names(labels, contents))}
    corners = [value for each in contents for shape in each.shapes for point in shape.points for value in point]
    whole = all(value >= 1 and value.is_integer() for value in corners)
    samples = []
    for position, (file, each) in enumerate(zip(chosen, contents, strict=True)):
        # The name within the file is often from before the image was renamed.
        stem = without_suffix(file)
        name = present[found[stem]] if stem in found else _image_name(stem, each.image_path, unlabelled)
        boxes = [_box(shape, ids[shape.label], *_origin(each.database, whole)) for shape in each.shapes]
        samples.append(Sample(position, name, stated_size(each.image_width, each.image_height), boxes))
    if unlabelled and not one:
        example = min(unlabelled.values())
        complain(f"images in {images} with no label file are left out: {len(unlabelled)}, such as {example}")
    return Dataset(path, samples, dict(enumerate(ids)), images)


def _label_files(folder: Path) -> list[str]:
    """Any XML file, or JSON files that are named after images."""
    files = list_files(folder)
    images = parallel_folder(folder, LABEL_FOLDERS, IMAGE_FOLDERS)
    stems = set(map(without_suffix, images_among(files if images == folder else list_files(images))))
    xml = [name for name in files if name.lower().endswith(".xml")]
    return xml or [name for name in files if name.endswith(".json") and without_suffix(name) in stems]


def _image_name(stem: str, stated: str, unlabelled: dict[str, str]) -> str:
    own = Path(stated.replace("\\", "/"))
    suffix = own.suffix if images_among([own.name]) or UNSUPPORTED.search(own.name) else ".jpg"
    return unlabelled.pop(own.stem, stem + suffix)


def _read_labels(path: Path) -> _Labels:
    with reading(path, msgspec.ValidationError, ElementTree.ParseError):
        content = _read_xml(path) if path.suffix.lower() == ".xml" else read_json(path)
        labels = msgspec.convert(content, _Labels, strict=False)
    if marks := [shape for shape in labels.shapes if shape.shape_type in ("point", "points", "line", "linestrip")]:
        complain(f"{path}: the {marks[0].shape_type} {marks[0].label!r} is no object with an area, and is left out")
    return msgspec.structs.replace(labels, shapes=[shape for shape in labels.shapes if shape not in marks])


def _read_xml(path: Path) -> dict[str, Any]:
    text = read_text(path, MAX_LABEL_BYTES)
    if "<!ENTITY" in text:  # these can make a small file vast, or name other files
        raise ValueError("XML entities are not supported")
    root = ElementTree.fromstring(text.lstrip())
    if root.tag != "annotation":
        raise ValueError(
            "it is not Pascal VOC, and other XML, such as CVAT's own, is not supported; export COCO or VOC"
        )
    shapes = []
    for number, each in enumerate(root.iterfind("object"), start=1):
        if lacking := [tag for tag in ("name", *(f"bndbox/{corner}" for corner in CORNERS)) if not _text(each, tag)]:
            raise ValueError(f"object {number} has no <{lacking[0]}>")
        x1, y1, x2, y2 = (float(_text(each, f"bndbox/{corner}")) for corner in CORNERS)
        if not (x1 <= x2 and y1 <= y2):
            raise ValueError(f"object {number} runs from ({x1:g}, {y1:g}) back to ({x2:g}, {y2:g})")
        difficult = _text(each, "difficult").lower() in ("1", "true", "yes")
        shapes.append({"label": _text(each, "name"), "points": [(x1, y1), (x2, y2)], "difficult": difficult})
    size = {f"image{side.title()}": _text(root, f"size/{side}") or None for side in ("width", "height")}
    return {"shapes": shapes, "imagePath": _text(root, "filename"), "database": _text(root, "source/database"), **size}


def _text(element: ElementTree.Element, tag: str) -> str:
    return element.findtext(tag, "").strip()


def _class_names(folder: Path, contents: list[_Labels]) -> list[str]:
    """Those of a list nearby, then the others in alphabetical order, which is VOC's own."""
    file = first_existing(place / name for place in folders_near(folder)[:3] for name in NAME_FILES)
    listed = list(read_names(file).values()) if file else []
    if file and file.name == "labelmap.txt":  # CVAT's lines are name:colour:parts:actions
        listed = [line.partition(":")[0] for line in listed if not line.startswith("#")]
    used = sorted({shape.label for each in contents for shape in each.shapes})
    listed = [name for name in listed if name in used or name.strip("_") not in ("background", "ignore")]
    return list(dict.fromkeys(listed + used))


def _origin(database: str | None, whole: bool) -> tuple[int, int]:
    """What the near and the far corner add to a box's edges.

    VOC counts whole pixels from 1 and includes both ends. Roboflow adds 1 to each edge. labelImg, whose database is
    Unknown, writes the edges themselves, as do the tools that write a 0 or a fraction.
    """
    if database and "roboflow" in database.lower():
        return 1, 1
    return (1, 0) if whole and database not in (None, "Unknown") else (0, 0)


def _box(shape: _Shape, category: int, near: int, far: int) -> Box:
    xs, ys = zip(*shape.points, strict=True)
    if shape.shape_type == "circle":  # its centre, and a point on it
        radius = math.dist(shape.points[0], shape.points[-1])
        xs, ys = (xs[0] - radius, xs[0] + radius), (ys[0] - radius, ys[0] + radius)
    return Box.around(category, (min(xs) - near, max(xs) - far), (min(ys) - near, max(ys) - far), bool(shape.difficult))
