"""Labelled images, whatever file they came from, and how their categories line up with a head's classes."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, NamedTuple

from msgspec import Meta

from hcompile.data.images import Size
from hcompile.errors import InputError
from hcompile.runtime.artifact import Program

MAX_LABEL_BYTES = 16 << 20  # of one image's file
UNKNOWN_SIZE = (0, 0)  # until the image or its features are found
SLACK = 0.01  # of an image's side: labelling programs round a little past the edge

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


def _comparable(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name)).strip().casefold()
