"""From several heads and data sets to a ranking."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hcompile.data.features import FeaturesLike
from hcompile.data.sources import OneOrEach, each_set
from hcompile.errors import InputError
from hcompile.files import StrPath
from hcompile.heads.base import Layout
from hcompile.heads.models import SMALL, module_of
from hcompile.outputs import check_replaceable
from hcompile.terminal import complain
from hcompile.train import arena
from hcompile.train.candidates import CustomHead, find_candidates
from hcompile.train.ranking import Ranking
from hcompile.train.recipe import split_options
from hcompile.train.trainer import check_recipe, samples_locations


def run_arena(
    heads: Sequence[str | CustomHead] | Mapping[str, str | CustomHead] | None = None,
    output: StrPath = "arena",
    *,
    annotations: OneOrEach[StrPath],
    features: OneOrEach[FeaturesLike],
    val_annotations: OneOrEach[StrPath] = None,
    val_features: OneOrEach[FeaturesLike] = None,
    limit: int | None = None,
    progress: bool = False,
    **options: Any,
) -> Ranking:
    """Train, compile and score each head on each set. A list gives a value a set; `options` are `train_head`'s.

    A head is a built-in name, an nn.Module (which is copied), or what makes one from the numbers of channels and
    classes. The name `all` stands for every built-in head that the features and the recipe allow.
    """
    recipe, given = split_options(options)
    able = [name for name, layout in SMALL.items() if recipe.batch or samples_locations(layout)]
    candidates, optional = find_candidates(able if heads is None else heads)
    for name, candidate in candidates.items():
        if name not in optional:
            check_recipe(recipe, name, candidate)
    if not any(isinstance(each, Layout) and each.hidden for each in candidates.values()):
        given.refuse(["activation"], "no built-in head among these has a hidden layer")
    if all(isinstance(each, Layout) and module_of(each).BOX_FORM != "logs" for each in candidates.values()):
        given.refuse(["box_form", "box_units"], "the boxes of these heads are shares of the frame")
    check_replaceable(Path(output), arena.KIND)
    sets = each_set(
        annotations=annotations, features=features, val_annotations=val_annotations, val_features=val_features
    )
    datasets = [arena.open_dataset(limit, given, recipe.seed, **files) for files in sets]
    for name in optional:
        try:
            check_recipe(recipe, name, candidates[name])
            for dataset in datasets:
                arena.prepare(candidates[name], dataset, recipe)
        except InputError as error:
            complain(f"{name} is left out: {error}")
            del candidates[name]
    return arena.rank(candidates, datasets, recipe, Path(output), progress)
