"""The one place where the features that a user names are opened, and checked against the head and the images."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import msgspec

from hcompile.compiler import ir
from hcompile.compiler.ir.host import TensorSpec
from hcompile.data.backbone import Backbone, BackboneLike, open_backbone
from hcompile.data.dataset import Dataset
from hcompile.data.features import (
    Features,
    FeaturesLike,
    find_images,
    from_pixels,
    is_folder,
    is_image_folder,
    open_features,
)
from hcompile.data.images import Size
from hcompile.data.inputs import open_arrays, open_inputs
from hcompile.data.labels import read_dataset
from hcompile.data.rows import Rows, rows_in, sizes_in, unlabelled_rows
from hcompile.errors import InputError, prefixed, refuse_unused
from hcompile.files import StrPath, sha256
from hcompile.provenance import LAST, BackboneRecord, Provenance, format_blocks
from hcompile.runtime.artifact import Program
from hcompile.runtime.decode import frame_of
from hcompile.runtime.descriptions import Preprocessing
from hcompile.settings import DEFAULT_GRID, Settings
from hcompile.terminal import complain

T = TypeVar("T")
OneOrEach: TypeAlias = T | list[T] | None


@dataclass(frozen=True)
class Requirements:
    """What a head asks of its features. None stands for anything."""

    letterbox: str | None = None
    grid: ir.Grid | None = None
    backbone: BackboneRecord | None = None
    default_grid: ir.Grid | None = None  # for images and tokens, which have none of their own
    frame: Size = (1, 1)  # the size of an image whose own is unknown
    blocks: list[int] | None = None  # of the backbone, where no head's record says
    inputs: Sequence[TensorSpec] = ()  # of a model that takes something other than a backbone's features
    preprocessing: Preprocessing | None = None  # if that is images

    @classmethod
    def of_head(cls, settings: Settings, provenance: Provenance) -> "Requirements":
        grid = settings.grid if "grid" in provenance.given else None
        return cls(settings.letterbox, grid, provenance.backbone, settings.grid)

    @classmethod
    def of_compiled(cls, settings: Settings, provenance: Provenance) -> "Requirements":
        frame = frame_of(msgspec.structs.asdict(settings))
        return cls(settings.letterbox, settings.grid, provenance.backbone, frame=frame)

    @classmethod
    def of_program(cls, program: Program) -> "Requirements":
        manifest = program.manifest
        if manifest.settings.grid and not manifest.preprocessing:
            return cls.of_compiled(manifest.settings, manifest.provenance)
        steps, decoding = manifest.preprocessing, manifest.decoding
        frame = steps.size if steps else decoding.frame if decoding else (1, 1)
        return cls(backbone=manifest.provenance.backbone, frame=frame, inputs=program.inputs, preprocessing=steps)


class FeatureReader:
    """Serves one command, so that its backbone is loaded once."""

    def __init__(self, backbone: BackboneLike | None = None) -> None:
        self.backbone, self._is_used, self._load = backbone, False, cache(open_backbone)

    def open(
        self,
        needs: Requirements,
        features: FeaturesLike | None,
        images: StrPath | None = None,
        dataset: Dataset | None = None,
        limit: int | None = None,
        lenient: bool = False,
    ) -> tuple[Features, Rows]:
        """Stored `features`, or else those of the images. If `lenient`, a bad image is left to the caller."""
        if limit is not None and limit < 1:
            raise InputError(f"--limit must be at least 1, not {limit}")
        folder = Path(images) if images else dataset and dataset.image_folder
        if needs.inputs and is_folder(features):
            if is_image_folder(features):
                raise InputError(f"{features} is a folder of images, so give it as --images")
            if not (needs.preprocessing and folder):
                wanted = "images; give --images" if needs.preprocessing else "its own input as an array"
                raise InputError(f"{features} is a folder of features, but this model takes {wanted}")
            refuse_unused("features", "this model takes images, and not their features")
            features = None
        if features is not None:
            source = self._stored(needs, features, images)
        elif folder:
            source = self._from_images(needs, folder, sizes_in(dataset, folder) if dataset else {}, limit, lenient)
        else:
            needs_backbone = not (self.backbone or needs.backbone or needs.inputs)
            raise InputError("give --features, or --images" + " and --backbone" * needs_backbone)
        rows = (rows_in(dataset, source) if dataset else unlabelled_rows(source, needs.frame))[:limit]
        if not lenient and (fault := next((sample.fault for sample, _ in rows if sample.fault), None)):
            raise InputError(fault)
        if dataset and len(rows) < min(count := len(dataset.samples), limit or count):
            complain(
                f"{source.label} has only {len(rows)} of the {count} images of {dataset.path}; the rest are left out"
            )
        return (_with_images(source, rows, dataset, bool(images)) if source.is_stored else source), rows

    def open_data(self, needs: Requirements, source: FeaturesLike, limit: int | None = None) -> Features:
        """For an option that takes stored features or a folder of images."""
        stored, images = (None, str(source)) if is_image_folder(source) else (source, None)
        return self.open(needs, stored, images, limit=limit)[0]

    def check_backbone(self, record: BackboneRecord | None) -> None:
        """After the last `open`. A backbone that no image or cache has met can still be compared with the head's."""
        if self.backbone is None or self._is_used:
            return
        if record:
            self._compare(record, "the head is for")
        else:
            refuse_unused("backbone", "no images are read, and nothing records a backbone to compare it with")

    @cached_property
    def given(self) -> Backbone:
        assert self.backbone is not None
        return open_backbone(self.backbone)

    def _compare(self, record: BackboneRecord, whose: str) -> None:
        self._is_used = True
        if self.backbone != record.name:
            self.given.check_gives(record, whose)

    def _from_images(
        self, needs: Requirements, folder: Path, sizes: Mapping[str, Size | None], limit: int | None, lenient: bool
    ) -> Features:
        if needs.inputs and not needs.preprocessing:
            raise InputError(
                "this model was compiled without preprocessing, so it cannot read images; give its own input as "
                "--features, or compile it with a --decoder or with --resize and the other preprocessing settings"
            )
        prepared = find_images(folder, sizes, limit, lenient)
        if needs.preprocessing:
            return prepared(needs.preprocessing)
        backbone, letterbox = self.backbone_for(needs, f"the images in {folder}"), needs.letterbox or "top-left"
        grid = needs.grid or backbone.own_grid or needs.default_grid or DEFAULT_GRID
        features = from_pixels(prepared(backbone.preprocessing(grid, letterbox)), backbone)
        return replace(features, grid=grid, backbone=backbone, describe=cache(lambda: backbone.record(grid, letterbox)))

    def backbone_for(self, needs: Requirements, purpose: str) -> Backbone:
        record = needs.backbone
        if self.backbone is not None:
            backbone, self._is_used = self.given, True
        elif record and record.loadable:
            with prefixed("the head's own backbone is not at hand, so name it with --backbone"):
                backbone = self._load(record.name)
        else:
            advice = f"pass the head's own backbone, {record.name}, from Python" if record else "name a --backbone"
            raise InputError(f"to use {purpose}, {advice}" + "; or give stored features" * (not needs.inputs))
        if record:
            backbone.check_gives(record, "the head is for")
        return backbone.with_blocks(needs.blocks or (record.blocks if record else [LAST]))

    def _stored(self, needs: Requirements, features: FeaturesLike, images: StrPath | None) -> Features:
        if needs.inputs:
            source = open_inputs(open_arrays(features), needs.inputs)
        else:
            source = open_features(features, needs.grid, needs.default_grid)
        if record := source.record:
            if needs.letterbox not in (None, record.letterbox):
                raise InputError(
                    f"{source.label} has the letterbox {record.letterbox}, but the head's is {needs.letterbox}; "
                    f"make a new cache with --letterbox {needs.letterbox}"
                )
            if needs.backbone and not needs.backbone.matches(record):
                raise InputError(
                    f"{source.label} holds features of {record}, but the head is for other ones, of {needs.backbone}; "
                    "make a new cache with that backbone"
                    + f" and --blocks {format_blocks(needs.backbone.blocks)}"
                    * (needs.backbone.blocks != record.blocks)
                )
            if self.backbone is not None:
                self._compare(record, f"{source.label} holds")
        if images and not Path(images).is_dir():
            raise InputError(f"{images} is not a folder of images")
        return replace(source, folder=Path(images)) if images else source


def _with_images(source: Features, rows: Rows, dataset: Dataset | None, named: bool) -> Features:
    """Compares a cache with the image files that are at hand. A plain array takes its hashes from them."""
    labelled = {each.id: dataset.image_folder / each.name for each in dataset.samples} if dataset and not named else {}
    files: dict[int, Path] = {}
    for sample, row in rows:
        places = filter(None, (source.folder and source.folder / sample.name, labelled.get(sample.id)))
        for file in {place.resolve(): place for place in places if os.path.isfile(place)}.values():  # noqa: PTH113
            files[row] = file
            if source.names and sha256(file) != source.file_hash(row):
                raise InputError(
                    f"{os.path.normpath(file)} is not the image that {source.label} has features of under that name; "
                    "run `hcompile features` on its folder: into the same cache if it was edited, else into a new one"
                )
    if named and not files:
        advice = "" if source.names or dataset else "; a plain array needs --annotations to name them"
        refuse_unused("images", f"none of the images of {source.label} is in {source.folder}{advice}")
    return source if source.names else replace(source, file_hash=lambda row: sha256(files[row]) if row in files else "")


def open_labels(annotations: StrPath | None) -> Dataset | None:
    return read_dataset(Path(annotations)) if annotations else None


def each_set(**options: Any) -> list[dict[str, Any]]:
    """Options by set, where each is a list with a value for every set, or one value for all."""
    lists = {name: value if isinstance(value, list) else [value] for name, value in options.items()}
    count = max(map(len, lists.values()))
    if odd := next((name for name, values in lists.items() if len(values) not in (1, count)), None):
        raise InputError(
            f"there are {count} sets, but {len(lists[odd])} values for {odd}; give one, or one for each set"
        )
    return [{name: values[k % len(values)] for name, values in lists.items()} for k in range(count)]
