"""Labelled images, whatever file they came from, and how they line up with a head and with features."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Meta

from hcompile.data.features import Features
from hcompile.data.images import Size, image_size, images_among, same_shape
from hcompile.data.paths import first_existing, list_files, match_names
from hcompile.errors import InputError
from hcompile.runtime.artifact import Program
from hcompile.terminal import complain

MAX_LABEL_BYTES = 16 << 20  # of one image's file
UNKNOWN_SIZE = (0, 0)  # until the image or its features are found
SLACK = 0.01  # of an image's side: labelling programs round a little past the edge
FAR = 0.1  # of an image's side: more than an object that the edge cuts off explains
STRAY_SHARE = 0.01  # large public sets have a few boxes that miss their images

Pixels = Annotated[float, Meta(ge=0, le=1e6)]
ClassName = Annotated[str, Meta(max_length=1000)]


class Box(NamedTuple):
    category: int
    x: float
    y: float
    width: float
    height: float
    area: float
    crowd: bool = False

    @classmethod
    def around(cls, category: int, xs: Sequence[float], ys: Sequence[float], crowd: bool = False) -> "Box":
        width, height = max(xs) - min(xs), max(ys) - min(ys)
        return cls(category, min(xs), min(ys), width, height, width * height, crowd)


@dataclass(frozen=True)
class Sample:
    id: int | str
    name: str
    size: Size
    boxes: list[Box]
    fault: str = ""  # why its image cannot be read, if that leaves its size unknown


@dataclass(frozen=True)
class Dataset:
    path: Path
    samples: list[Sample]
    categories: dict[int, str]  # by rising id
    image_folder: Path
    lists_categories: bool = True  # if not, they are only the class numbers that its labels use

    def sizes_in(self, folder: Path) -> dict[str, Size | None]:
        """Each image's name in `folder`, and the size that its boxes refer to."""
        return {each.name: None if each.size == UNKNOWN_SIZE else each.size for each in self._on_disk(folder)}

    def names_of(self, ids: Sequence[int]) -> list[str]:
        return [self.categories.get(id_, f"class {id_}") for id_ in ids]

    def category_ids(self, class_count: int, class_names: Sequence[str] | None = None) -> list[int]:
        """The category of each of a head's classes: by name if one side has all the other's, else by order."""
        used = {box.category for sample in self.samples for box in sample.boxes}
        by_name = self._ids_by_name(class_names or [], used)
        in_order = len(listed := list(self.categories)) == class_count and all(listed[k] == by_name[k] for k in by_name)
        covered = len(by_name) == class_count or (used or set(listed)) <= set(by_name.values())
        if by_name and covered and not in_order:
            return [by_name.get(k, -1 - k) for k in range(class_count)]
        ids = self._ids_by_order(class_count, used, bool(class_names))
        # Where some names are shared, they must bear the order out.
        for k, id_ in by_name.items():
            if class_names and ids[k] != id_:
                unmatched = self.categories[min((used or set(listed)) - set(by_name.values()))]
                raise InputError(
                    f"the head has no class {unmatched!r}, and {self.path} has {class_names[k]!r} in another place, "
                    "so neither names nor order match them; rename the classes on one side"
                )
        return ids

    def _ids_by_name(self, class_names: Sequence[str], used: set[int]) -> dict[int, int]:
        """By class index. Roboflow's parent of all categories often has the name of one, so a used one wins."""
        ranked = sorted(self.categories.items(), key=lambda item: item[0] in used) if self.lists_categories else []
        ids, own = {_comparable(name): id_ for id_, name in ranked}, [_comparable(name) for name in class_names]
        counts = Counter(own)
        return {k: ids[name] for k, name in enumerate(own) if name in ids and counts[name] == 1}

    def _ids_by_order(self, class_count: int, used: set[int], named: bool) -> list[int]:
        ids, names = list(self.categories), list(self.categories.values())
        if not self.lists_categories:
            if max(ids, default=0) >= class_count:
                raise InputError(f"the head has {class_count} classes, counted from 0, but {self.path} uses {max(ids)}")
            return list(range(class_count))
        if len(ids) == class_count:
            return ids
        if len(ids) == class_count + 1 and ids[0] == 0 and 0 not in used:  # Roboflow's parent of all categories
            return ids[1:]
        advice = "their names differ too, so these labels seem to be for another head"
        raise InputError(
            f"the head has {class_count} classes, but {self.path} has {len(ids)} categories ({', '.join(names[:3])}, "
            f"...); {advice if named else 'compile it with its own class names, by --classes, to match them by name'}"
        )

    def classes_for(self, program: Program) -> tuple[list[int], list[str]]:
        """The category and the name of each of a compiled head's classes."""
        own = program.manifest.class_names
        ids = self.category_ids(program.class_count, own)
        return ids, own or self.names_of(ids)

    def rows_in(self, features: Features) -> list[tuple[Sample, int]]:
        """The samples that have features, under the features' names for them, and their rows."""
        folder = features.folder if features.folder and features.folder.is_dir() else self.image_folder
        in_doubt = any(sample.size == UNKNOWN_SIZE or _looks_rotated(sample) for sample in self.samples)
        samples = self._on_disk(folder) if in_doubt or (features.folder and not features.names) else self.samples
        if features.names and features.size:
            pairs = self._rows_by_name(samples, features)
        elif len(features) == len(samples):
            pairs = list(zip(samples, range(len(features)), strict=True))
        else:
            raise InputError(
                f"{features.label} has {len(features)} images and {self.path} has {len(samples)}; "
                "a plain array must have one row for each, in order"
            )
        self._check_boxes([sample for sample, _ in pairs if not sample.fault], folder)
        return pairs

    def _rows_by_name(self, samples: list[Sample], features: Features) -> list[tuple[Sample, int]]:
        assert features.names and features.size
        size, rows = features.size, {name: row for row, name in enumerate(features.names)}
        found = match_names([sample.name for sample in samples], features.names, features.folder, self.path)
        if not found:
            raise InputError(
                f"{features.label} has none of the images of {self.path}: "
                f"it has names like {features.names[0]}, and the labels have {samples[0].name}"
            )
        samples = [replace(sample, name=found[sample.name]) for sample in samples if sample.name in found]
        pairs = [(sample, rows[sample.name]) for sample in _with_true_sizes(samples, lambda name: size(rows[name]))]
        for sample, row in pairs:
            if not sample.fault and not same_shape(sample.size, size(row)):
                rotated = ", as after an EXIF rotation" if same_shape(sample.size[::-1], size(row)) else ""
                raise InputError(
                    f"{sample.name} is {_format_size(sample.size)} for {self.path}, but {_format_size(size(row))} in "
                    f"{features.label}{rotated}; make the features again, with these labels as --annotations"
                )
        return pairs

    def _on_disk(self, folder: Path) -> list[Sample]:
        """The samples, under their files' names where `folder` has them."""
        found = {sample.name: sample.name for sample in self.samples}
        # A folder that the user names comes before the absolute paths in the labels.
        overruled = folder != self.image_folder and any(Path(name).is_absolute() for name in found)
        if overruled or not all(first_existing([folder / name]) for name in found):
            present = images_among(list_files(folder)) if folder.is_dir() else []
            found |= match_names(list(found), present, folder, self.path)
        samples = [replace(sample, name=found[sample.name]) for sample in self.samples]
        return _with_true_sizes(
            samples, lambda name: image_size(file) if (file := first_existing([folder / name])) else None
        )

    def _check_boxes(self, samples: list[Sample], folder: Path) -> None:
        """Boxes that mostly miss their images are in other units, or another orientation, than they claim."""
        if unknown := next((sample for sample in samples if sample.size == UNKNOWN_SIZE), None):
            raise InputError(
                f"{self.path} gives no width and height for {unknown.name}, and that image is not in {folder}; "
                "put it there, or use a feature cache, which records sizes"
            )
        far = [sample for sample in samples if not _fits(sample.boxes, sample.size, FAR)]
        if far and all(_looks_rotated(sample) and not first_existing([folder / sample.name]) for sample in far):
            raise InputError(
                f"{self.path}: the boxes of {far[0].name} fit {_format_size(far[0].size[::-1])}, not its stated "
                f"{_format_size(far[0].size)}, as if that were its size before an EXIF rotation; "
                f"put the images in {folder}, or swap the width and height of each rotated one"
            )
        boxes = [(sample, box) for sample in samples for box in sample.boxes]
        if strays := [(sample, box) for sample, box in boxes if not _is_centred_in(box, sample.size)]:
            sample, box = strays[0]
            fault = (
                f"{self.path}: the box [{box.x:g}, {box.y:g}, {box.width:g}, {box.height:g}] of {sample.name} has its "
                f"centre outside that {_format_size(sample.size)} image ({len(strays)} of {len(boxes)} boxes do)"
            )
            if len(strays) > STRAY_SHARE * len(boxes):
                raise InputError(f"{fault}; a box is x, y, width and height, in the pixels of the stated size")
            complain(fault)
        if any(box.width for _, box in boxes) and all(max(box[1:5]) <= 1 for _, box in boxes):
            raise InputError(f"{self.path}: every box lies within one pixel; give them in pixels, not from 0 to 1")


def stated_size(width: float | None, height: float | None) -> Size:
    """Tools write null, or 0, for an image that they did not open."""
    size = round(width or 0), round(height or 0)
    return size if all(size) else UNKNOWN_SIZE


def with_size(sample: Sample, upright_size: Callable[[str], Size | None]) -> Sample:
    """With its image's size, if its own is unknown; or with the fault that hides that."""
    if sample.size != UNKNOWN_SIZE or sample.fault:
        return sample
    try:
        return replace(sample, size=upright_size(sample.name) or UNKNOWN_SIZE)
    except InputError as error:
        return replace(sample, fault=str(error))


def unlabelled_rows(features: Features, frame: Size) -> list[tuple[Sample, int]]:
    """Ids are the files' names where those are distinct numbers, as in COCO; else their positions.

    Images of unknown size fill the `frame`.
    """
    names = features.names or [str(row) for row in range(len(features))]
    numbers = [int(stem) for name in names if (stem := PurePosixPath(name).stem).isdecimal() and len(stem) < 19]
    ids = numbers if len(set(numbers)) == len(names) else range(len(names))
    size, rows = features.size or (lambda _: frame), {name: row for row, name in enumerate(names)}
    samples = (with_size(Sample(ids[rows[name]], name, UNKNOWN_SIZE, []), lambda x: size(rows[x])) for name in names)
    return list(zip(samples, range(len(names)), strict=True))


def _comparable(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name)).strip().casefold()


def _format_size(size: Size) -> str:
    return f"{size[0]} x {size[1]}"


def _is_centred_in(box: Box, size: Size) -> bool:
    return 0 <= box.x + box.width / 2 <= size[0] and 0 <= box.y + box.height / 2 <= size[1]


def _fits(boxes: list[Box], size: Size, slack: float = SLACK) -> bool:
    width, height = size[0] * (1 + slack), size[1] * (1 + slack)
    return all(box.x + box.width <= width and box.y + box.height <= height for box in boxes)


def _looks_rotated(sample: Sample) -> bool:
    return not _fits(sample.boxes, sample.size) and _fits(sample.boxes, sample.size[::-1])


def _with_true_sizes(samples: list[Sample], upright_size: Callable[[str], Size | None]) -> list[Sample]:
    """Fills in unknown sizes, and corrects a tool that drew boxes on upright images but noted their stored sizes.

    One image whose boxes fit only upright gives the tool away, for the images whose boxes fit both ways too.
    """

    def is_rotated(sample: Sample) -> bool:
        fits = not sample.fault and _fits(sample.boxes, sample.size[::-1])
        size = with_size(replace(sample, size=UNKNOWN_SIZE), upright_size).size if fits else UNKNOWN_SIZE
        return not same_shape(size, sample.size) and same_shape(size, sample.size[::-1])

    samples = [with_size(sample, upright_size) for sample in samples]
    if not any(_looks_rotated(sample) and is_rotated(sample) for sample in samples):
        return samples
    return [replace(sample, size=sample.size[::-1]) if is_rotated(sample) else sample for sample in samples]


def coco_results(image_id: int | str, detections: np.ndarray, category_ids: Sequence[int]) -> list[dict[str, object]]:
    return [
        {
            "image_id": image_id,
            "category_id": category_ids[int(index)],
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "score": score,
        }
        for x1, y1, x2, y2, score, index in detections.tolist()
    ]
