"""The built-in heads by name."""

import re
from typing import Any

import msgspec
from torch import nn

from hcompile.errors import InputError
from hcompile.heads import mutual_attention, prototypes, pyramids, queries, readouts, windows
from hcompile.heads.base import BuiltInHead, Layout
from hcompile.heads.cofiber_family import Adaptive, CenterNet, CofiberHead
from hcompile.heads.dilated import Dilated
from hcompile.heads.expanded import Expanded
from hcompile.runtime.decode import Decoder
from hcompile.settings import Settings

DEFAULT_HEAD = "dilated"

SMALL = {
    "dilated": Dilated.LAYOUT,
    "prototype": Layout(bands=1, norm=False),
    "cofiber_linear": Layout(norm=False),
    "linear": Layout(),
    "box32": Layout(hidden=32),
    **{f"dim{width}": Layout(bottleneck=width, hidden=16) for width in (20, 15, 10, 5)},
    "scale5": Layout(bands=5),
    "adaptive": Adaptive.LAYOUT,
    "centernet": CenterNet.LAYOUT,
}
KINDS = prototypes, pyramids, readouts, windows, mutual_attention, queries
MODULES: list[type[BuiltInHead]] = [Dilated, Adaptive, CenterNet, *(each for kind in KINDS for each in kind.HEADS)]
VARIANTS = {str(each.LAYOUT.variant): each for each in MODULES}
LAYOUTS = SMALL | {name: each.LAYOUT for name, each in VARIANTS.items()}


def find_layout(name: str) -> Layout:
    if width := re.fullmatch(r"dim([1-9]\d{0,3})", name):
        return Layout(bottleneck=int(width[1]), hidden=16)
    if name not in LAYOUTS:
        raise InputError(f"there is no head {name!r}; choose from {', '.join(LAYOUTS)}, or any dimN")
    return LAYOUTS[name]


def settings_for(layout: Layout, settings: Settings) -> Settings:
    if settings.bands not in (None, layout.bands):
        raise InputError(f"this head has {layout.bands} bands, not {settings.bands}")
    module = module_of(layout)
    activation = (settings.activation or module.ACTIVATION) if layout.hidden else None
    return msgspec.structs.replace(settings, activation=activation, box_form=module.BOX_FORM)


def count_parameters(module: nn.Module) -> int:
    return sum(each.numel() for each in module.parameters())


def module_of(layout: Layout) -> type[BuiltInHead]:
    if layout.variant:
        return VARIANTS[layout.variant]
    return CofiberHead if layout.is_standard else Expanded


def make_head(layout: Layout, channels: int, classes: int, settings: Settings) -> Any:
    if (layout.bottleneck or 0) > channels:
        raise InputError(f"a bottleneck of {layout.bottleneck} is wider than the features' {channels} channels")
    module = module_of(layout)
    return module(layout, channels * len(module.choose_blocks(layout.blocks)) // layout.blocks, classes, settings)


def decoder_for(layout: Layout, settings: Settings) -> Decoder:
    assert settings.grid
    return Decoder(msgspec.structs.asdict(settings), module_of(layout).bands(layout, settings.grid))
