"""A trained head with its settings resolved: the user's first, then the checkpoint's, then the defaults."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.checkpoint import read_checkpoint
from hcompile.compiler.cofiber import build_head
from hcompile.compiler.floatgraph import FloatGraph
from hcompile.compiler.roles import assign_roles
from hcompile.errors import InputError, prefixed
from hcompile.settings import DEFAULT_GRID, Origin, Settings, parse_settings


@dataclass(frozen=True)
class Head:
    origin: Origin
    settings: Settings  # its grid is None until `on_grid`
    class_names: list[str] | None
    build: Callable[[ir.Grid], FloatGraph]

    def on_grid(self, data_grid: ir.Grid | None) -> tuple[FloatGraph, Settings]:
        grid = data_grid or self.settings.grid or DEFAULT_GRID
        with prefixed(self.origin.path):
            return self.build(grid), parse_settings(msgspec.structs.asdict(self.settings) | {"grid": grid})


def read_head(path: Path, given: Mapping[str, Any]) -> Head:
    checkpoint = read_checkpoint(path)
    parse_settings(given)
    stated = {name: value for name, value in given.items() if value is not None}
    settings = parse_settings(checkpoint.settings | stated, f"the settings in {path}")
    if (recorded := checkpoint.settings.get("activation")) and recorded != settings.activation:
        raise InputError(f"{path} records the activation {recorded}, not {settings.activation}")
    with prefixed(path):
        roles = assign_roles(checkpoint.tensors)
    tensors = checkpoint.tensors.values()
    origin = Origin(
        str(path), checkpoint.sha256, sum(t.size for t in tensors), sum(int(np.count_nonzero(t)) for t in tensors)
    )
    return Head(origin, settings, checkpoint.class_names, lambda grid: build_head(roles, grid, settings))
