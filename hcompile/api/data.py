"""The features that a head is run or scored on."""

from dataclasses import replace
from pathlib import Path

from hcompile.api.compiling import StrPath
from hcompile.compiler import ir
from hcompile.errors import InputError
from hcompile.runtime.backbone import BackboneLike
from hcompile.runtime.sources import Features, FeaturesLike, from_images, open_features
from hcompile.settings import DEFAULT_GRID, Settings
from hcompile.verify.dataset import Dataset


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
    return from_images(folder, backbone, grid, settings.letterbox, dataset.sizes if dataset else None, limit)
