"""The features that `train` makes for itself when it is given none."""

import itertools
import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from hcompile.data.cache import INDEX, check_cache_output, resumed
from hcompile.data.extraction import fill_cache, index_for
from hcompile.data.features import Features, open_features
from hcompile.errors import InputError, writing
from hcompile.terminal import say
from hcompile.train.examples import Examples

FOLDER = "hcompile_cache"
WANTED_VIEWS, MOST_VIEWS = 1800, 8  # of all the images, and of one


def default_views(images: int) -> int:
    return min(math.ceil(WANTED_VIEWS / images), MOST_VIEWS)


def cache_sets(
    training: Examples, validation: Examples | None, folder: Path, views: int | None, compiled: bool, progress: bool
) -> tuple[Examples, Examples | None]:
    """The same images, read from a cache where a backbone was to make their features."""
    if not training.features.backbone and not (validation and validation.features.backbone):
        return training, validation
    from hcompile.compiled_backbone import CompiledBackbone  # Brevitas takes a second to import

    with CompiledBackbone(training.features, progress) as in_c:

        def stored(examples: Examples, name: str, count: int) -> Examples:
            if not (images := examples.features).backbone:
                return examples
            return _cached(examples, in_c(images) if compiled else images, folder, name, count, progress)

        training = stored(training, "train", default_views(len(training)) if views is None else views)
        return training, validation and stored(validation, "val", 1)


def _cached(examples: Examples, images: Features, folder: Path, name: str, views: int, progress: bool) -> Examples:
    """From the first of `name`, `name`-2 and so on that is new, or has such features of these images."""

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
