"""Labelled features for the commands that make heads."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from hcompile.data.dataset import Dataset
from hcompile.data.features import FeaturesLike, open_features
from hcompile.data.labels import read_dataset
from hcompile.data.sources import open_scored_features
from hcompile.files import StrPath
from hcompile.settings import Settings, parse_settings
from hcompile.terminal import complain
from hcompile.train.examples import Examples, check_labels, labelled_categories


def open_examples(
    annotations: StrPath,
    features: FeaturesLike,
    limit: int | None,
    given: Mapping[str, Any],
    categories: Callable[[Dataset], list[int]] = labelled_categories,
    training: bool = True,
) -> tuple[Examples, Settings]:
    """The settings take their grid from the features, and their letterbox too if a cache records it.

    Of a whole export, `training` chooses between the train and the validation split.
    """
    dataset, settings = read_dataset(Path(annotations), training), parse_settings(given)
    if not given.get("letterbox"):
        settings = parse_settings({**given, "letterbox": open_features(features, settings.grid).letterbox})
    source = open_scored_features(features, None, None, dataset, settings, settings.grid, limit)
    rows = dataset.rows_in(source)
    for note in check_labels(dataset, [sample for sample, _ in rows], limit):
        complain(note)
    ids = categories(dataset)
    names = dataset.names_of(ids)
    examples = Examples(source, rows[:limit], ids, names, len(source[rows[0][1]]))
    return examples, msgspec.structs.replace(settings, grid=source.grid)
