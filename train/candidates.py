"""The heads that the arena ranks: built-in ones, and users' own modules."""

import copy
import runpy
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import msgspec
import torch
from torch import nn

from hcompile.compiler.detector import Band, NotAHead
from hcompile.compiler.frontend.exported.outputs import IN_ORDER
from hcompile.compiler.frontend.head import read_head
from hcompile.compiler.frontend.tracing import trace
from hcompile.errors import InputError
from hcompile.heads.base import BuiltInHead, Layout
from hcompile.heads.models import LAYOUTS, find_layout
from hcompile.runtime.decode import Decoder
from hcompile.settings import FRAME_LOGITS, Settings
from hcompile.terminal import complain
from hcompile.train.examples import Examples
from hcompile.train.trainer import seeded

ALL = "all"
CustomHead = nn.Module | Callable[[int, int], nn.Module]  # a module, or what makes one for so many channels and classes


def find_candidates(
    heads: Sequence[str | CustomHead] | Mapping[str, str | CustomHead],
) -> tuple[dict[str, Layout | CustomHead], list[str]]:
    """With the names of those that only the word `all` brought in."""
    if not isinstance(heads, Mapping):
        listed = heads.split(",") if isinstance(heads, str) else heads
        names = [x.strip() if isinstance(x, str) else getattr(x, "__name__", type(x).__name__) for x in listed]
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise InputError(f"two heads have the name {repeated}")
        heads = dict(zip(names, listed, strict=True))
    if not heads:
        raise InputError("there are no heads to rank")
    named = {name: _find(head) for name, head in heads.items() if not (isinstance(head, str) and head.strip() == ALL)}
    rest = {name: layout for name, layout in LAYOUTS.items() if name not in named and len(named) < len(heads)}
    return {**rest, **named}, list(rest)


def _find(given: str | CustomHead) -> Layout | CustomHead:
    """A built-in head's name, or FILE.py:CLASS. The file is run, as an import would run it."""
    if not isinstance(given, str):
        return given
    file, _, name = given.strip().rpartition(":")
    if not file:
        return find_layout(name)
    if not (file.endswith(".py") and Path(file).is_file()):
        raise InputError(f"the head {given} should be FILE.py:CLASS, and there is no Python file {file}")
    maker = runpy.run_path(file).get(name)
    if not callable(maker):
        raise InputError(f"{file} defines no class or function {name}")
    return maker


def make_custom(
    own: CustomHead, examples: Examples, settings: Settings, seed: int
) -> tuple[nn.Module, Settings, Decoder]:
    """A fresh module, which is checked now, before any training."""
    classes = len(examples.category_ids)
    try:
        with seeded(seed):
            module = copy.deepcopy(own) if isinstance(own, nn.Module) else own(examples.channels, classes)
    except TypeError as error:
        raise InputError(f"it must take the numbers of channels and classes: {error}") from error
    if not (isinstance(module, nn.Module) and any(each.requires_grad for each in module.parameters())):
        raise InputError("it is not an nn.Module with parameters to train")
    if (box_form := getattr(module, "BOX_FORM", "logs")) not in ("logs", FRAME_LOGITS):
        raise InputError(f"its BOX_FORM must be logs or {FRAME_LOGITS}, not {box_form!r}")
    settings = msgspec.structs.replace(settings, box_form=box_form)
    trace(module, (examples.channels, *examples.features.grid))  # its checkpoint will need that
    with torch.no_grad():
        outputs = module.cpu().eval()(examples.image(0).contiguous())
    found = [tuple(getattr(each, "shape", ())) for each in outputs] if isinstance(outputs, tuple | list) else []
    if not (found and len(found[0]) == 3 and found[1:] == [(*found[0][:2], 4), found[0][:2]]):
        raise InputError("it must return class logits [N, L, K], box logs [N, L, 4] and centerness logits [N, L]")
    if found[0][2] != classes:
        raise InputError(f"it has {found[0][2]} classes, and {examples.features.label} has {classes}")
    bands = _bands(module, examples, settings, found[0][1])
    return module, settings, Decoder(msgspec.structs.asdict(settings), bands)


def _bands(module: nn.Module, examples: Examples, settings: Settings, locations: int) -> list[Band]:
    """As the compiler finds them. A module that it refuses can still be ranked, if its locations leave no doubt."""
    grid = examples.features.grid
    try:
        head = read_head(module, {"outputs": IN_ORDER, "box_form": settings.box_form})
        return head.on_grid(grid, examples.channels).detector.bands
    except NotAHead:
        raise
    except InputError as error:
        pyramids = (BuiltInHead.bands(Layout(count), grid) for count in range(1, min(grid).bit_length() + 1))
        fitting = (each for each in pyramids if sum(band.rows * band.columns for band in each) == locations)
        if not (bands := [Band(1, 1, locations)] if settings.box_form == FRAME_LOGITS else next(fitting, None)):
            raise
        complain(f"{error}; it will be ranked in float alone")
        return bands
