"""From labelled features to a checkpoint, in closed form."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from hcompile.data.dataset import Dataset
from hcompile.data.features import FeaturesLike
from hcompile.errors import InputError
from hcompile.files import StrPath
from hcompile.heads.base import Layout
from hcompile.heads.expanded import NEIGHBOURS, Expanded
from hcompile.heads.models import LAYOUTS, count_parameters, decoder_for, make_head, settings_for
from hcompile.settings import Given, Settings
from hcompile.train import circuits, saving
from hcompile.train.examples import HELD_OUT, Examples, labelled_categories, open_training_set
from hcompile.train.expansion import prepare
from hcompile.train.recipe import parse_recipe
from hcompile.train.ridge import RIDGE, gather, solve

LINEAR_HEADS = [name for name, layout in LAYOUTS.items() if layout.is_standard and not layout.hidden]
MOST_MULTIPLIED, MOST_FOURIER = 64, 2048  # X'X grows as the square of the inputs


@dataclass(frozen=True)
class FittedCircuit:
    """A circuit, and how its decisions score on images that were held out of its fit."""

    channels: list[int]
    gates: int
    images: int
    f1: float
    precision: float
    recall: float


@dataclass(frozen=True)
class Fitted:
    path: Path
    parameters: int
    class_names: list[str]
    circuit: FittedCircuit | None = None


def fit_head(
    output: StrPath = "model.pt",
    *,
    annotations: StrPath,
    features: FeaturesLike,
    head: str | None = None,
    neighbours: str | Sequence[str] | None = None,
    products: int | None = None,
    fourier: int | None = None,
    projections: int | None = None,
    ridge: float | None = None,
    circuit: str | None = None,
    channels: int | None = None,
    search: str | None = None,
    limit: int | None = None,
    seed: int | None = None,
    progress: bool = False,
    **settings: Any,
) -> Fitted:
    """Solve for a linear head; or, for the class named by `circuit`, for a threshold unit on a few `channels`."""
    path, seed = Path(output), parse_recipe("sampled", {"seed": seed, "device": "cpu"}).seed
    counts = {"products": products, "fourier": fourier, "projections": projections}
    for_heads = {"head": head, "neighbours": neighbours, **counts, "ridge": ridge}
    for_circuits = {"channels": channels, "search": search}
    for name, value in (for_circuits if circuit is None else for_heads).items():
        if value is not None:
            raise InputError(f"--{name} {'needs' if circuit is None else 'does not go with'} --circuit")
    categories = labelled_categories if circuit is None else partial(_category_named, circuit)
    given = Given(settings)
    given.refuse(["activation"], "a fitted head has no hidden layer")
    if given.get("box_units", "strides") != "strides":
        raise InputError("a fitted head's boxes count strides, so box_units cannot be another")
    examples, resolved = open_training_set(annotations, features, given, limit, categories)
    resolved = msgspec.structs.replace(resolved, box_units="strides")
    saving.check_output(path, "fit")
    if circuit is not None:
        count = min(20, examples.channels) if channels is None else channels
        return _fit_circuit(path, examples, resolved, count, search or "greedy", seed, progress)

    layout = _expanded(_layout(head or "prototype", neighbours or ()), counts, examples.channels)
    ridge = RIDGE if ridge is None else ridge
    if not 0 < ridge < 1e6:
        raise InputError(f"--ridge must be above 0 and below a million, not {ridge}")
    module = make_head(layout, examples.channels, len(examples.category_ids), settings_for(layout, resolved))
    if isinstance(module, Expanded):
        prepare(module, examples, seed, progress)
    solve(module, *gather(module, examples, seed, progress), ridge)
    record = {"command": "fit", "images": len(examples), "ridge": ridge, "seed": seed}
    saving.save_head(path, module, examples, resolved, record)
    return Fitted(path, count_parameters(module), examples.class_names)


def _fit_circuit(
    path: Path, examples: Examples, settings: Settings, count: int, search: str, seed: int, progress: bool
) -> Fitted:
    if not 1 <= count <= examples.channels:
        raise InputError(f"--channels must be from 1 to the features' {examples.channels}, not {count}")
    if search not in circuits.SEARCHES:
        raise InputError(f"there is no search {search!r}; choose from {', '.join(circuits.SEARCHES)}")
    (seen, held_out), decoder = examples.split(HELD_OUT, seed), decoder_for(Layout(bands=1), settings)
    moments = circuits.ClassMoments(seen, decoder, progress)
    module = moments.circuit(circuits.SEARCHES[search](moments, count, seed))
    score = circuits.score_unit(module, held_out, decoder)
    unit = FittedCircuit(module.channels, circuits.GATES_A_CHANNEL * count, len(held_out), *score)
    record = {"command": "fit", "images": len(seen), "search": search, "circuit": msgspec.to_builtins(unit)}
    saving.save_head(path, module, seen, settings, record)
    return Fitted(path, count_parameters(module), examples.class_names, unit)


def _layout(head: str, neighbours: str | Sequence[str]) -> Layout:
    if head not in LINEAR_HEADS:
        raise InputError(f"{head!r} has no closed form; choose from {', '.join(LINEAR_HEADS)}")
    wanted = {name.strip() for name in (neighbours.split(",") if isinstance(neighbours, str) else neighbours)}
    if unknown := wanted - NEIGHBOURS.keys():
        raise InputError(f"--neighbours takes {' and '.join(NEIGHBOURS)}, not {min(unknown)!r}")
    return replace(LAYOUTS[head], neighbours=tuple(name for name in NEIGHBOURS if name in wanted))


def _expanded(layout: Layout, counts: Mapping[str, Any], channels: int) -> Layout:
    limits = {"products": min(MOST_MULTIPLIED, channels), "fourier": MOST_FOURIER, "projections": channels}
    given: dict[str, Any] = {}
    for name, count in counts.items():
        if count is not None:
            if isinstance(count, bool) or count not in range(1, limits[name] + 1):
                most = f"the features' {channels} channels" if limits[name] == channels else limits[name]
                raise InputError(f"--{name} must be a whole number from 1 to {most}, not {count!r}")
            given[name] = int(count)
    return replace(layout, **given)


def _category_named(name: str, dataset: Dataset) -> list[int]:
    ids = labelled_categories(dataset)
    known = dict(zip(dataset.names_of(ids), ids, strict=True))
    if name not in known:
        listed = ", ".join(list(known)[:8]) + (", ..." if len(known) > 8 else "")
        raise InputError(f"{dataset.path} has no class {name!r}; it has {listed}")
    return [known[name]]
