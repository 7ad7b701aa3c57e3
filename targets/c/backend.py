"""Writes the folder, and runs it."""

import json
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import ParamSpec, TypeVar

import numpy as np
from platformdirs import user_cache_path

from hcompile.compiler import ir
from hcompile.compiler.ir.interpreter import Outputs
from hcompile.compiler.passes.patterns import joined
from hcompile.errors import InputError, TargetError
from hcompile.targets.base import Description, RunOptions
from hcompile.targets.c import Options, standalone
from hcompile.targets.c.interface import interface

OPS = ir.OPS
FOLLOWS_SPECS = True

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def emit(graph: ir.Graph, description: Description, options: Options, folder: Path) -> None:
    from hcompile.targets.c.emitter import files

    for name, data in files(replace(joined(graph)[0], specs=graph.specs), description, options.prefix).items():
        (folder / name).write_bytes(data)
    (folder / standalone.INTERFACE).write_text(json.dumps(interface(graph)))
    shutil.copyfile(standalone.__file__, folder / "head.py")


class LibraryRunner:
    def __init__(self, folder: Path, graph: ir.Graph, options: RunOptions, all_paths: bool = False) -> None:
        cache = user_cache_path("hcompile") / "c"
        self.library = _with_our_errors(
            standalone.Library, folder, options.threads, interface=interface(graph), cache=cache, all_paths=all_paths
        )

    def __call__(self, *inputs: np.ndarray) -> Outputs:
        return self.with_extremes(*inputs)[0]

    def with_extremes(self, *inputs: np.ndarray) -> tuple[Outputs, np.ndarray]:
        """The outputs, and [N, 2, C]: each channel's least and greatest float, widened to hold 0, or NaN."""
        return _with_our_errors(self.library.outcome, *inputs)[:2]

    def close(self) -> None:
        self.library.close()


start = LibraryRunner


def runtime(options: RunOptions) -> str:
    return f"generated C, built by {Path(_with_our_errors(standalone.compiler)[0]).name}"


def _with_our_errors(call: Callable[Arguments, Result], *given: Arguments.args, **named: Arguments.kwargs) -> Result:
    try:
        return call(*given, **named)
    except standalone.UnusableInput as error:
        raise InputError(str(error)) from error
    except standalone.LibraryFailure as error:
        raise TargetError(str(error)) from error
