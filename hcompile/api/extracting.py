"""From images to a feature cache."""

from pathlib import Path

from hcompile.api.compiling import StrPath
from hcompile.api.data import open_scored_features
from hcompile.runtime.backbone import BackboneLike, backbone_name
from hcompile.runtime.extraction import fill_cache
from hcompile.settings import parse_settings
from hcompile.verify.labels import read_dataset


def extract_features(
    images: StrPath | None,
    backbone: BackboneLike,
    output: StrPath = "features",
    *,
    annotations: StrPath | None = None,
    grid: int | str | tuple[int, int] | None = None,
    letterbox: str | None = None,
    limit: int | None = None,
    progress: bool = False,
) -> int:
    """Cache the features of a folder's images, or of those in `annotations`. Returns how many had to be computed."""
    settings = parse_settings({"grid": grid, "letterbox": letterbox})
    dataset = read_dataset(Path(annotations)) if annotations else None
    source = open_scored_features(None, images, backbone, dataset, settings, None, limit)
    return fill_cache(source, backbone_name(backbone), Path(output), progress)
