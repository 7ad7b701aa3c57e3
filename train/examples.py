"""Labelled features to learn from, and the checks that their labels must pass."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np
import torch

from hcompile.data.dataset import Box, Dataset, Sample
from hcompile.data.features import Features, FeaturesLike
from hcompile.data.labels import read_dataset
from hcompile.data.leakage import Hashes, hashes_of
from hcompile.data.rows import Rows
from hcompile.data.sources import FeatureReader, Requirements
from hcompile.errors import InputError
from hcompile.files import StrPath
from hcompile.heads.base import Layout
from hcompile.heads.models import decoder_for
from hcompile.provenance import BackboneRecord
from hcompile.runtime.decode import Decoder
from hcompile.settings import NETWORK_ONLY, Given, Settings
from hcompile.terminal import complain

GRID = (32, 32)  # for images, where none is given
HELD_OUT = 0.2  # of the images, where no others are given to score on
OVERHANG = 0.02  # of the image's side: labelling tools leave this much by rounding


@dataclass(frozen=True)
class Examples:
    features: Features
    rows: Rows
    category_ids: list[int]
    class_names: list[str]
    channels: int

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def samples(self) -> list[Sample]:
        return [sample for sample, _ in self.rows]

    @cached_property
    def hashes(self) -> list[Hashes]:
        return [hashes_of(self.features, row) for _, row in self.rows]

    def digest(self, *choices: object) -> str:
        """Differs when the features, the labels or the `choices` do."""
        images = [
            (sample.size, sample.boxes, each.features) for sample, each in zip(self.samples, self.hashes, strict=True)
        ]
        return hashlib.sha256(repr([images, self.category_ids, self.class_names, choices]).encode()).hexdigest()[:8]

    def image(self, index: int) -> torch.Tensor:
        return self.subset([index]).images()

    def images(self) -> torch.Tensor:
        """[N, C, H, W], with channels last in memory, where convolution, pooling and upsampling are quickest."""
        batch = torch.empty(len(self), *self.features.grid, self.channels)
        for place, (sample, row) in zip(batch, self.rows, strict=True):
            place.copy_(self._stored(sample, row).flatten(1).T.contiguous().view_as(place))
            if not place.sum().isfinite():
                raise InputError(f"{self.features.label}: the features of {sample.name} hold NaN or infinity")
        return batch.permute(0, 3, 1, 2)

    def _stored(self, sample: Sample, row: int) -> torch.Tensor:
        stored = self.features[row]
        if len(stored) != self.channels:
            raise InputError(f"{self.features.label} has {len(stored)} channels for {sample.name}, not {self.channels}")
        return torch.from_numpy(stored.astype(stored.dtype.newbyteorder("="), copy=False))

    def with_views(self) -> "Examples":
        """Each augmented view that is stored becomes an image of its own, with its own boxes."""
        source = self.features
        views = [(sample, row, view) for sample, row in self.rows for view in (None, *source.views(row))]

        def read(index: int) -> np.ndarray:
            _, row, view = views[index]
            return source.read_view(row, view) if view and source.read_view else source[row]

        rows = [(view.label(sample) if view else sample, index) for index, (sample, _, view) in enumerate(views)]
        return replace(self, features=Features(source.label, len(views), read, source.grid), rows=rows)

    def spread(self, count: int) -> "Examples":
        """So many images at most, evenly spaced."""
        return replace(self, rows=self.rows[:: max(1, len(self) // count)][:count])

    def subset(self, indices: Sequence[int] | np.ndarray) -> "Examples":
        return replace(self, rows=[self.rows[index] for index in indices])

    def unlike(self, other: "Examples") -> "Examples":
        """Less the images that `other` has too."""
        taken = {each for hashes in other.hashes for each in hashes} - {""}
        return self.subset([index for index, hashes in enumerate(self.hashes) if taken.isdisjoint(hashes)])

    def apart_from(self, training: "Examples") -> "Examples":
        """For validation images: less those that are learned, and a note counts those."""
        rest, where = self.unlike(training), f"in {training.features.label} too, where heads learn"
        if not rest:
            raise InputError(f"every validation image is {where} it")
        if len(rest) < len(self):
            complain(
                f"{len(self) - len(rest)} of the {len(self)} validation images are left out: they are {where} them"
            )
        return rest

    def split(self, share: float, seed: int) -> tuple["Examples", "Examples"]:
        """The rest, and a random `share` of the images."""
        if len(self) < 2:
            raise InputError(f"{self.features.label} has one labelled image, and some must be held out")
        order, count = np.random.default_rng(seed).permutation(len(self)), max(1, round(share * len(self)))
        return self.subset(np.sort(order[count:])), self.subset(np.sort(order[:count]))


def labelled_categories(dataset: Dataset) -> list[int]:
    """A class for every category, bar an unused category 0 in a COCO file: Roboflow's parent of the others."""
    ids = list(dataset.categories)
    if not dataset.lists_categories:
        return list(range(max(ids, default=0) + 1))
    parent = dataset.path.suffix.lower() == ".json" and ids[:1] == [0]
    return ids[1:] if parent and all(box.category for sample in dataset.samples for box in sample.boxes) else ids


def open_examples(
    annotations: StrPath,
    features: FeaturesLike | None,
    needs: Requirements,
    limit: int | None = None,
    categories: Callable[[Dataset], list[int]] = labelled_categories,
    training: bool = False,
    images: StrPath | None = None,
    reader: FeatureReader | None = None,
) -> Examples:
    """Of a whole export, `training` chooses between the train and the validation split."""
    dataset = read_dataset(Path(annotations), training)
    source, rows = (reader or FeatureReader()).open(needs, features, images, dataset, limit)
    _check_labels(dataset, [sample for sample, _ in rows])
    ids = categories(dataset)
    return Examples(source, rows, ids, dataset.names_of(ids), len(source[rows[0][1]]))


def open_training_set(
    annotations: StrPath,
    features: FeaturesLike | None,
    given: Given,
    limit: int | None = None,
    categories: Callable[[Dataset], list[int]] = labelled_categories,
    backbone: BackboneRecord | None = None,
    images: StrPath | None = None,
    reader: FeatureReader | None = None,
    blocks: list[int] | None = None,
) -> tuple[Examples, Settings]:
    """With a new head's settings. Those take their grid from the features, and their letterbox too from a cache."""
    given.refuse(["channels", "outputs"], "it is for reading someone else's head")
    given.refuse([*NETWORK_ONLY, "with_backbone"], "it is for compiling")
    if given.get("box_form", "logs") != "logs":
        raise InputError("a head that is made here gives logs of distances unless it has queries; leave out box_form")
    default_grid = GRID if features is None else None
    needs = Requirements(given.get("letterbox"), given.get("grid"), backbone, default_grid, blocks=blocks)
    examples = open_examples(annotations, features, needs, limit, categories, True, images, reader)
    source = examples.features
    if not needs.grid:
        source.check_layout()
    letterbox = source.record.letterbox if source.record else given.settings.letterbox
    return examples, msgspec.structs.replace(given.settings, grid=source.grid, letterbox=letterbox, box_form="logs")


def open_validation_set(
    annotations: StrPath,
    features: FeaturesLike | None,
    training: Examples,
    settings: Settings,
    images: StrPath | None = None,
    reader: FeatureReader | None = None,
) -> Examples:
    """With the classes of `training`, and features like its own."""
    names, needs = training.class_names, Requirements(settings.letterbox, settings.grid, training.features.record)
    if features is None and not needs.backbone:
        raise InputError(f"{training.features.label} does not say what backbone made it, so give --val-features too")
    examples = open_examples(
        annotations, features, needs, None, lambda each: each.category_ids(len(names), names), False, images, reader
    )
    examples.features.check_channels(training.channels)
    return examples


def _check_labels(dataset: Dataset, samples: Sequence[Sample]) -> None:
    """Names each kind of flaw that training works around."""
    flawed: dict[str, list[str]] = {}
    usable = 0
    for sample in samples:
        width, height = sample.size
        for box in sample.boxes:
            entry = f"the box [{box.x:g}, {box.y:g}, {box.width:g}, {box.height:g}] of {sample.name}"
            if _is_empty(box):
                flawed.setdefault("is empty, and is not learned", []).append(entry)
            elif max(-box.x / width, -box.y / height, *_far_overhangs(box, width, height)) > OVERHANG:
                flawed.setdefault("reaches outside its image, and is clipped", []).append(entry)
            usable += not (box.crowd or _is_empty(box))
    notes = [
        f"{dataset.path}: {entries[0]} {flaw}" + (f" (as are {len(entries) - 1} more)" if entries[1:] else "")
        for flaw, entries in flawed.items()
    ]
    if not usable:
        raise InputError("; ".join([f"{dataset.path} has no box to learn from in its {len(samples)} images", *notes]))
    complain(*notes)


def make_decoder(settings: Settings, bands: int) -> Decoder:
    return decoder_for(Layout(bands), settings)


def _is_empty(box: Box) -> bool:
    return min(box.width, box.height) <= 0 or max(box.width, box.height) <= 1


def _far_overhangs(box: Box, width: int, height: int) -> tuple[float, float]:
    return (box.x + box.width) / width - 1, (box.y + box.height) / height - 1
