"""Features and labels as the user names them."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from hcompile.compiler import ir
from hcompile.data.backbone import BackboneLike
from hcompile.data.dataset import Dataset
from hcompile.data.features import Features, FeaturesLike, from_images, is_image_folder, open_features
from hcompile.data.labels import read_dataset
from hcompile.errors import InputError
from hcompile.files import StrPath
from hcompile.settings import DEFAULT_GRID, Settings, parse_settings

T = TypeVar("T")
OneOrEach: TypeAlias = T | list[T] | None


def open_scored_features(
    features: FeaturesLike | None,
    images: StrPath | None,
    backbone: BackboneLike | None,
    dataset: Dataset | None,
    settings: Settings,
    grid: ir.Grid | None,
    limit: int | None,
) -> Features:
    """Stored features, if given, with `images` only for pictures. `grid` is one that they must have."""
    if limit is not None and limit < 1:
        raise InputError(f"--limit must be at least 1, not {limit}")
    if features is not None:
        stored = open_features(features, grid)
        stored.check_letterbox(settings.letterbox)
        if images and not Path(images).is_dir():
            raise InputError(f"{images} is not a folder of images")
        return replace(stored, folder=Path(images)) if images else stored
    folder = Path(images) if images else dataset.image_folder if dataset and backbone else None
    if folder is None:
        raise InputError("give --features, or --images and --backbone")
    grid = grid or settings.grid or DEFAULT_GRID
    return from_images(folder, backbone, grid, settings.letterbox, dataset.sizes_in(folder) if dataset else None, limit)


def open_data(
    source: FeaturesLike, backbone: BackboneLike | None, settings: Settings, grid: ir.Grid | None
) -> Features:
    """Stored features, or a folder of images. `grid` is one that they must have; else the settings' is a default."""
    if is_image_folder(source):
        return from_images(Path(str(source)), backbone, grid or settings.grid or DEFAULT_GRID, settings.letterbox)
    features = open_features(source, grid)
    features.check_letterbox(settings.letterbox)
    return features


def stored_grid(source: FeaturesLike | None, given: Mapping[str, Any]) -> ir.Grid | None:
    """The grid to compile for, if stored features decide it."""
    return None if source is None or is_image_folder(source) else open_features(source, parse_settings(given).grid).grid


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
