"""The heads that the arena ranks: built-in ones, and users' own modules."""

import copy
import runpy
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import msgspec
import torch
from torch import nn

from hcompile.compiler.frontend.head import read_head
from hcompile.errors import InputError
from hcompile.heads.base import Layout
from hcompile.heads.models import find_layout
from hcompile.runtime.decode import Decoder
from hcompile.settings import Settings
from hcompile.train.examples import Examples
from hcompile.train.trainer import seeded

CustomHead = nn.Module | Callable[[int, int], nn.Module]  # a module, or what makes one for so many channels and classes


def find_candidates(
    heads: Sequence[str | CustomHead] | Mapping[str, str | CustomHead],
) -> dict[str, Layout | CustomHead]:
    if not isinstance(heads, Mapping):
        listed = heads.split(",") if isinstance(heads, str) else heads
        names = [x.strip() if isinstance(x, str) else getattr(x, "__name__", type(x).__name__) for x in listed]
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise InputError(f"two heads have the name {repeated}")
        heads = dict(zip(names, listed, strict=True))
    if not heads:
        raise InputError("there are no heads to rank")
    return {name: _find(head) for name, head in heads.items()}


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


def make_custom(own: CustomHead, examples: Examples, settings: Settings, seed: int) -> tuple[nn.Module, Decoder]:
    """A fresh module. It is traced now, so that one which would not compile is refused before any training."""
    classes = len(examples.category_ids)
    try:
        with seeded(seed):
            module = copy.deepcopy(own) if isinstance(own, nn.Module) else own(examples.channels, classes)
    except TypeError as error:
        raise InputError(f"it must take the numbers of channels and classes: {error}") from error
    if not (isinstance(module, nn.Module) and any(each.requires_grad for each in module.parameters())):
        raise InputError("it is not an nn.Module with parameters to train")
    head = read_head(module, {"outputs": "0,1,2", "box_form": "logs"})
    _, detector, _ = head.on_grid(settings.grid, examples.channels)
    if detector.class_count != classes:
        raise InputError(f"it has {detector.class_count} classes, and {examples.features.label} has {classes}")
    image = examples.image(0).contiguous()
    with torch.no_grad():
        outputs = module.cpu().eval()(image)
    decoder = Decoder(msgspec.structs.asdict(settings), detector.bands)
    shapes = [(1, len(decoder.centres), *width) for width in ((classes,), (4,), ())]
    if not isinstance(outputs, tuple | list) or [getattr(each, "shape", None) for each in outputs] != shapes:
        raise InputError("it must return class logits [N, L, K], box logs [N, L, 4] and centerness logits [N, L]")
    return module, decoder
