"""From images to a feature cache."""

from pathlib import Path

from hcompile.data.backbone import BackboneLike, backbone_name
from hcompile.data.extraction import fill_cache
from hcompile.data.sources import open_labels, open_scored_features
from hcompile.files import StrPath
from hcompile.settings import parse_settings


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
    dataset = open_labels(annotations)
    source = open_scored_features(None, images, backbone, dataset, settings, None, limit)
    return fill_cache(source, backbone_name(backbone), Path(output), progress)
