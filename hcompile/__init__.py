"""Compiles tiny detection heads into exact Lava networks and ONNX int8 models."""

import importlib
from typing import TYPE_CHECKING, Any

from hcompile.errors import HcompileError, InputError, RangeError, TargetError

if TYPE_CHECKING:
    from hcompile.api.budgeting import compile_within as compile_within
    from hcompile.api.compiling import compile_head as compile_head
    from hcompile.api.costing import cost_head as cost_head
    from hcompile.api.extracting import extract_features as extract_features
    from hcompile.api.fitting import fit_head as fit_head
    from hcompile.api.inspecting import inspect_head as inspect_head
    from hcompile.api.pruning import prune_head as prune_head
    from hcompile.api.ranking import run_arena as run_arena
    from hcompile.api.running import run_head as run_head
    from hcompile.api.training import train_head as train_head
    from hcompile.api.verifying import assert_parity as assert_parity
    from hcompile.api.verifying import verify_head as verify_head
    from hcompile.runtime.loader import load as load

__all__ = ["HcompileError", "InputError", "RangeError", "TargetError"]
__version__ = "0.1.0"

# Imported on first use: torch alone takes seconds, and running an artifact does not need it.
_HOMES = {
    "compile_head": "api.compiling",
    "extract_features": "api.extracting",
    "inspect_head": "api.inspecting",
    "run_head": "api.running",
    "assert_parity": "api.verifying",
    "verify_head": "api.verifying",
    "compile_within": "api.budgeting",
    "cost_head": "api.costing",
    "train_head": "api.training",
    "fit_head": "api.fitting",
    "prune_head": "api.pruning",
    "run_arena": "api.ranking",
    "load": "runtime.loader",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'hcompile' has no attribute {name!r}")
    return getattr(importlib.import_module(f"hcompile.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*__all__, *_HOMES])
