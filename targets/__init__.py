"""The emitters. Each is one package with what `base.Target` lists, and one line here."""

import importlib
from typing import TYPE_CHECKING, cast

from hcompile.errors import InputError

if TYPE_CHECKING:
    from hcompile.targets.base import Target

# The name after --target, and the name of its column in a parity report.
TARGETS = {
    "onnx-int8": "onnx",
    "lava": "spiking",
    "c": "c",
    "nir": "nir",
    "qonnx": "qonnx",
    "verilog": "verilog",
}


def column_of(name: str) -> str:
    if name not in TARGETS:
        raise InputError(f"there is no target {name!r}; choose from {', '.join(TARGETS)}")
    return TARGETS[name]


def get_target(name: str) -> "Target":
    column_of(name)  # refuses an unknown name
    return cast("Target", importlib.import_module(f"{__name__}.{name.replace('-', '_')}"))
