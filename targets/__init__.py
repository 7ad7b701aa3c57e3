"""The emitters. Each is one package, whose `backend` module has what `base.Target` lists, and one line here."""

import importlib
from contextlib import suppress
from typing import TYPE_CHECKING, Any, cast

import msgspec

from hcompile.errors import InputError

if TYPE_CHECKING:
    from hcompile.compiler import ir
    from hcompile.targets.base import Target

# The name after --target, and the name of its column in a parity report.
TARGETS = {
    "onnx-int8": "onnx",
    "onnx-qdq": "qdq",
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
    return cast("Target", importlib.import_module(f"{_package(name)}.backend"))


def is_exact(name: str) -> bool:
    return getattr(get_target(name), "EXACT", True)


def option_types() -> dict[str, type[msgspec.Struct]]:
    """By target, for those whose package declares `Options`. They change the emitted files, and never the integers."""
    packages = {name: importlib.import_module(_package(name)) for name in TARGETS}
    return {name: package.Options for name, package in packages.items() if hasattr(package, "Options")}


def options_of(name: str, settings: object) -> Any:
    kind = option_types().get(name)
    return kind and msgspec.convert(settings, kind, from_attributes=True)


def target_facts(graph: "ir.Graph") -> dict[str, str]:
    """What each target that has a `facts` function says of a graph that it supports."""
    from hcompile.targets.support import UnsupportedOp, supported_graph

    found: dict[str, str] = {}
    for name in TARGETS:
        if facts := getattr(get_target(name), "facts", None):
            with suppress(UnsupportedOp):
                found |= facts(supported_graph(name, graph))
    return found


def _package(name: str) -> str:
    column_of(name)  # refuses an unknown name
    return f"{__name__}.{name.replace('-', '_')}"
