"""From images to a feature cache."""

from collections.abc import Sequence
from pathlib import Path

from hcompile.data.backbone import BackboneLike, parse_blocks
from hcompile.data.cache import INDEX, read_index
from hcompile.data.extraction import fill_cache
from hcompile.data.sources import FeatureReader, Requirements, open_labels
from hcompile.files import StrPath
from hcompile.settings import Given


def extract_features(
    images: StrPath | None,
    backbone: BackboneLike | None = None,
    output: StrPath = "features",
    *,
    annotations: StrPath | None = None,
    grid: int | str | tuple[int, int] | None = None,
    letterbox: str | None = None,
    blocks: str | Sequence[int] | None = None,
    views: int = 1,
    compiled: bool | None = None,
    limit: int | None = None,
    progress: bool = False,
) -> int:
    """Cache the features of a folder's images, or of those in `annotations`. Returns how many had to be computed.

    A cache that is already there supplies the backbone, the grid, the letterbox, the blocks and `compiled`, if
    they are left out.
    """
    given, folder = Given({"grid": grid, "letterbox": letterbox}), Path(output)
    needs = Requirements(given.get("letterbox"), given.get("grid"), blocks=parse_blocks(blocks))
    if (folder / INDEX).is_file():
        index = read_index(folder)
        record = index.record if backbone is None else None
        letterbox, stacked = needs.letterbox or index.letterbox, needs.blocks or index.record.blocks
        needs = Requirements(letterbox, needs.grid, record, index.grid, blocks=stacked)
        compiled = index.record.compiled if compiled is None else compiled
    source, _ = FeatureReader(backbone).open(needs, None, images, open_labels(annotations), limit, lenient=True)
    if not compiled:
        return fill_cache(source, folder, progress, views)
    from hcompile.compiled_backbone import CompiledBackbone  # Brevitas takes a second to import

    with CompiledBackbone(source, progress) as in_c:
        return fill_cache(in_c(source), folder, progress, views)
