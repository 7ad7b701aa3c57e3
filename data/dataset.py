"""Labelled images, whatever file they came from, and how they line up with a head and with features."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Meta

from hcompile.data.features import Features
from hcompile.data.images import Size, same_shape
from hcompile.errors import InputError
from hcompile.runtime.artifact import Program

ClassName = Annotated[str, Meta(max_length=1000)]


class Box(NamedTuple):
    category: int
    x: float
    y: float
    width: float
    height: float
    area: float
    crowd: bool = False


@dataclass(frozen=True)
class Sample:
    id: int | str
    name: str
    size: Size
    boxes: list[Box]


@dataclass(frozen=True)
class Dataset:
    path: Path
    samples: list[Sample]
    categories: dict[int, str]  # by rising id
    image_folder: Path
    lists_categories: bool = True  # if not, they are only the class numbers that its labels use

    @property
    def sizes(self) -> dict[str, Size]:
        return {sample.name: sample.size for sample in self.samples}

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
                stranger = self.categories[min((used or set(listed)) - set(by_name.values()))]
                raise InputError(
                    f"the head has no class {stranger!r}, and {self.path} has {class_names[k]!r} in another place, "
                    "so neither names nor order match them; rename the classes on one side"
                )
        return ids

    def _ids_by_name(self, class_names: Sequence[str], used: set[int]) -> dict[int, int]:
        """By class index. Roboflow's parent of all categories often has the name of one, so a used one wins."""
        ranked = sorted(self.categories.items(), key=lambda item: item[0] in used) if self.lists_categories else []
        ids, own = {_spelling(name): id_ for id_, name in ranked}, [_spelling(name) for name in class_names]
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
        """The samples that have features, and where."""
        if features.names is None or features.size is None:
            if len(features) != len(self.samples):
                raise InputError(
                    f"{features.label} has {len(features)} images and {self.path} has {len(self.samples)}; "
                    "a plain array must have one row for each, in order"
                )
            return list(zip(self.samples, range(len(features)), strict=True))
        rows = {name: row for row, name in enumerate(features.names)}
        if not any(sample.name in rows for sample in self.samples):
            rows = _by_file_name([sample.name for sample in self.samples], features.names)
        pairs = [(sample, rows[sample.name]) for sample in self.samples if sample.name in rows]
        if not pairs:
            raise InputError(f"{features.label} has none of the images of {self.path}")
        for sample, row in pairs:
            if not same_shape(sample.size, features.size(row)):
                raise InputError(
                    f"{sample.name} is {sample.size} in {self.path}, but {features.size(row)} in {features.label}; "
                    "make the features with --annotations"
                )
        return pairs


def rows_of(features: Features, dataset: Dataset | None, frame: Size) -> list[tuple[Sample, int]]:
    """Each image to score, and its row of the features. Images of unknown size fill the `frame`."""
    return dataset.rows_in(features) if dataset else unlabelled_rows(features, frame)


def unlabelled_rows(features: Features, frame: Size) -> list[tuple[Sample, int]]:
    """Ids are the files' names where those are distinct numbers, as in COCO; else their positions."""
    names = features.names or [str(row) for row in range(len(features))]
    numbers = [int(stem) for name in names if (stem := PurePosixPath(name).stem).isdecimal() and len(stem) < 19]
    ids = numbers if len(set(numbers)) == len(names) else range(len(names))
    sizes = [features.size(row) if features.size else frame for row in range(len(names))]
    return [(Sample(ids[row], name, sizes[row], []), row) for row, name in enumerate(names)]


def _spelling(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


def _by_file_name(wanted: list[str], present: list[str]) -> dict[str, int]:
    """For labels and features that name their images from different folders."""
    wanted_files, present_files = ([PurePosixPath(name).name for name in names] for names in (wanted, present))
    counts = Counter(wanted_files) + Counter(present_files)
    rows = {file: row for row, file in enumerate(present_files)}
    return {
        name: rows[file] for name, file in zip(wanted, wanted_files, strict=True) if file in rows and counts[file] == 2
    }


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
