"""Compiles tiny detection heads into exact Lava networks and ONNX int8 models."""

import importlib
from typing import TYPE_CHECKING, Any

from hcompile.errors import HcompileError, InputError, RangeError, SkippedImagesError, TargetError

if TYPE_CHECKING:
    from hcompile.api.arena import run_arena as run_arena
    from hcompile.api.budget import compile_within as compile_within
    from hcompile.api.compile import compile_head as compile_head
    from hcompile.api.cost import cost_head as cost_head
    from hcompile.api.features import extract_features as extract_features
    from hcompile.api.fit import fit_head as fit_head
    from hcompile.api.inspect import inspect_head as inspect_head
    from hcompile.api.prune import prune_head as prune_head
    from hcompile.api.run import run_head as run_head
    from hcompile.api.train import train_head as train_head
    from hcompile.api.verify import assert_parity as assert_parity
    from hcompile.api.verify import verify_head as verify_head
    from hcompile.runtime.loader import load as load

__all__ = ["HcompileError", "InputError", "RangeError", "SkippedImagesError", "TargetError"]
__version__ = "0.1.0"

# Imported on first use: torch alone takes seconds, and running an artifact does not need it.
_HOMES = {
    "compile_head": "api.compile",
    "extract_features": "api.features",
    "inspect_head": "api.inspect",
    "run_head": "api.run",
    "assert_parity": "api.verify",
    "verify_head": "api.verify",
    "compile_within": "api.budget",
    "cost_head": "api.cost",
    "train_head": "api.train",
    "fit_head": "api.fit",
    "prune_head": "api.prune",
    "run_arena": "api.arena",
    "load": "runtime.loader",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'hcompile' has no attribute {name!r}")
    return getattr(importlib.import_module(f"hcompile.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*__all__, *_HOMES])
