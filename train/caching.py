"""The features that `train` makes for itself when it is given none."""

import itertools
import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from hcompile.data.cache import INDEX, check_cache_output, resumed
from hcompile.data.extraction import fill_cache, index_for
from hcompile.data.features import open_features
from hcompile.errors import InputError, writing
from hcompile.provenance import LAST
from hcompile.terminal import say
from hcompile.train.examples import Examples

FOLDER = "hcompile_cache"
WANTED_VIEWS, MOST_VIEWS = 1800, 8  # of all the images, and of one


def default_blocks(depth: int) -> list[int]:
    """A middle block knows where an object ends, and the last knows what it is."""
    return [depth // 2 - 1, LAST] if depth > 1 else [LAST]


def default_views(images: int) -> int:
    return min(math.ceil(WANTED_VIEWS / images), MOST_VIEWS)


def cached(examples: Examples, folder: Path, name: str, views: int, progress: bool) -> Examples:
    """From the first of `name`, `name`-2 and so on that is new, or has such features of these images."""
    if not (images := examples.features).backbone:
        return examples

    def suits(place: Path) -> bool:
        wanted = index_for(images, place, views)[0]
        with suppress(InputError):
            check_cache_output(place)
            return not (place / INDEX).exists() or bool(resumed(place, wanted))
        return False

    place = next(filter(suits, (folder / (f"{name}-{k}" if k > 1 else name) for k in itertools.count(1))))
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    if not fill_cache(images, place, progress, views) and progress:
        say(f"Using the features in {place}")
    stored = open_features(place, images.grid)
    rows = {name: row for row, name in enumerate(stored.names or ())}
    features = replace(stored, views=lambda row: stored.views(row)[: views - 1])
    return replace(examples, features=features, rows=[(sample, rows[sample.name]) for sample in examples.samples])
