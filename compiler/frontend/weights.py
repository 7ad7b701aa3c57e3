"""Finds the head's tensors among all that a trainer saves."""

import re
from collections.abc import Iterator, Mapping
from os.path import commonprefix
from typing import Any

import torch

from hcompile.compiler.frontend.roles import without_prefix, words
from hcompile.compiler.frontend.tensorfile import WAY_OUT, Skipped
from hcompile.errors import InputError

CONTAINERS = ("state_dict", "model_state_dict", "head_state_dict", "head", "model", "module", "net", "weights")
AVERAGED = {"averaged", "average", "avg", "shadow"}  # alone or beside OF_WEIGHTS, unlike avg_loss or exp_avg
OF_WEIGHTS = {"moving", "params", "parameters", *words(" ".join(CONTAINERS))}
COUNTERS = {"n_averaged", "steps", "step", "updates", "num_updates", "initted", "decay"}  # that averaging keeps
BACKBONES = r"(frozen_)?backbone|dino(_?v\d)?|vit|clip|siglip\d?|radio|eupe|vision_(model|tower)"
# Any other backbone is known by having both of these.
EMBEDDINGS, ATTENTION = r"patch_embed|cls_token|class_token", r"attn|attention"
MAX_NESTING = 8

Keys = tuple[str, ...]
State = dict[str, torch.Tensor]


def find_weights(content: Mapping[Any, Any]) -> tuple[State, list[str]]:
    """And notes on the choices made."""
    places, notes = dict(_mappings(content, (), set())), []
    sets, backbones = _sets_of_weights(places)
    if not sets:
        if skipped := [x for place in places.values() for x in place.values() if isinstance(x, Skipped)]:
            raise InputError(f"it holds a pickled {skipped[0]}, and loading that would run its code; {WAY_OUT}")
        raise InputError(f"it holds no tensors{' but a backbone' if backbones else ''}, so no head")
    if backbones:
        notes.append(f"skipped the backbone under {backbones[0]}")
    averaged = {keys: state for keys, state in sets.items() if _averaging(keys) or "n_averaged" in places.get(keys, ())}
    plain = {keys: state for keys, state in sets.items() if keys not in averaged}
    if plain and any(_is_zero(x) for place in places.values() for n, x in place.items() if "n_averaged" in str(n)):
        averaged = {}  # averaging had not begun, so those are the weights that training began with
        plain = {keys: plain[keys] for keys in plain if keys == ("current_model_state",)} or plain
    # mmengine swaps the two as it saves, and Lightning too puts the averaged ones under state_dict.
    is_swapped = "steps" in places.get(("ema_state_dict",), ()) or ("current_model_state",) in sets
    is_swapped = is_swapped and ("state_dict",) in plain
    keys = _best(plain if is_swapped or not averaged else averaged)
    state = sets[keys]
    if keys in averaged and plain:  # buffers and frozen layers may be left out of the average
        whole, state = without_prefix(plain[min(plain, key=_rank)]), without_prefix(state)
        state = whole | state if state.keys() < whole.keys() else state
    where = ".".join(keys) or "its top"
    if neck := next((key for key in plain if key != keys and {"neck", "fpn"} & set(words(".".join(key)))), None):
        raise InputError(f"a neck, {'.'.join(neck)}, is unsupported in a state dict; export it and the head as a .pt2")
    for name, x in places.get(keys, {}).items():
        if isinstance(x, Skipped) and {"weight", "bias", "scale", "scales"} & set(words(str(name))):
            raise InputError(f"{name} is a pickled {x}, not a tensor; {WAY_OUT}")
    if keys in averaged or is_swapped:
        notes.append(f"took the averaged weights, under {where}")
    elif shadow := _unnamed_average(places, state):
        state = shadow
        notes.append("took the averaged weights, under shadow_params")
    elif unread := [n for place in places.values() for n, x in place.items() if _is_unread_average(str(n), x)]:
        notes.append(f"took the weights under {where}, since the averaged ones under {unread[0]} cannot be read")
    elif len(sets) > 1:
        others = ", ".join(".".join(each) or "its top" for each in sets if each != keys)
        notes.append(f"took the weights under {where}, not those under {others}")
    return state, notes


def _mappings(content: Mapping[Any, Any], keys: Keys, seen: set[int]) -> Iterator[tuple[Keys, Mapping[Any, Any]]]:
    """Apart from an optimiser's."""
    if len(keys) <= MAX_NESTING and id(content) not in seen and "param_groups" not in content:
        seen.add(id(content))
        yield keys, content
        for key, inner in content.items():
            if isinstance(inner, Mapping):
                yield from _mappings(inner, (*keys, str(key)), seen)


def _sets_of_weights(places: Mapping[Keys, Mapping[Any, Any]]) -> tuple[dict[Keys, State], list[str]]:
    """By the keys that lead to each; a prefix that marks averaged weights counts as keys. And the backbones' names."""
    tensors = {
        (keys, str(name)): x
        for keys, place in places.items()
        for name, x in place.items()
        if isinstance(x, torch.Tensor) and not (str(name).rpartition(".")[2] in COUNTERS and x.numel() == 1)
    }
    paths = {(keys, name): (*keys, *name.split(".")) for keys, name in tensors}
    backbones = _backbones(list(paths.values()))
    sets: dict[Keys, State] = {}
    for (keys, name), path in paths.items():
        if not any(path[: len(each)] == each for each in backbones):
            end = max((k + 1 for k, part in enumerate(path[:-1]) if _averaging((part,))), default=0)
            sets.setdefault(max(keys, path[:end], key=len), {})[name] = tensors[keys, name]
    with_matrices = {keys: state for keys, state in sets.items() if any(x.ndim > 1 for x in state.values())}
    has_pickles = any(isinstance(x, Skipped) for place in places.values() for x in place.values())
    return with_matrices or ({} if has_pickles else sets), [".".join(each) for each in backbones]


def _backbones(paths: list[Keys]) -> list[Keys]:
    found = [path[: k + 1] for path in paths for k, part in enumerate(path[:-1]) if re.fullmatch(BACKBONES, part)]
    attention = [path for path in paths if re.search(ATTENTION, ".".join(path))]
    for path in (path for path in paths if re.search(EMBEDDINGS, ".".join(path))):
        shared = max((tuple(commonprefix([path, other])) for other in attention), key=len, default=())  # noqa: RUF071
        found.append(shared)
    # A name before every tensor is the whole detector's.
    return [each for each in dict.fromkeys(found) if any(path[: len(each)] != each for path in paths)]


def _averaging(keys: Keys) -> int:
    said = (set(words(key)) - OF_WEIGHTS for key in keys)
    return sum(bool(each & {"ema", "swa"} or (each and each <= AVERAGED)) for each in said)


def _rank(keys: Keys) -> list[int]:
    """Known containers first, then the tensors beside them, then all else."""
    beside = len(CONTAINERS)
    return [-_averaging(keys), *(CONTAINERS.index(key) if key in CONTAINERS else beside + 1 for key in keys), beside]


def _best(sets: Mapping[Keys, State]) -> Keys:
    first, *rest = sorted(sets, key=_rank)
    if rest and _rank(first) == _rank(rest[0]):
        raise InputError(
            f"it holds weights under both {'.'.join(first)} and {'.'.join(rest[0])}; save the head's alone"
        )
    return first


def _unnamed_average(places: Mapping[Keys, Mapping[Any, Any]], state: State) -> State | None:
    """torch-ema and diffusers keep a list, in the order of the parameters. A backbone's may be among them."""
    wanted = [x.shape for x in state.values()]
    for listed in (x for place in places.values() if isinstance(x := place.get("shadow_params"), list)):
        shapes = [getattr(x, "shape", None) for x in listed]
        if len(starts := [at for at in range(len(shapes)) if shapes[at : at + len(wanted)] == wanted]) == 1:
            return dict(zip(state, listed[starts[0] :], strict=False))
    return None


def _is_unread_average(name: str, x: object) -> bool:
    return name == "shadow_params" or (isinstance(x, Skipped) and _averaging((name,)) > 0)


def _is_zero(count: object) -> bool:
    return isinstance(count, int | torch.Tensor) and not torch.as_tensor(count).any()
