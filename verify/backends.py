"""Starts each head of a parity report in its own runtime."""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from hcompile.compiler.ir import interpreter
from hcompile.compiler.ir.interpreter import Outputs
from hcompile.emission import emit
from hcompile.errors import InputError
from hcompile.runtime.artifact import Program
from hcompile.targets import TARGETS, is_exact
from hcompile.targets.base import RunOptions
from hcompile.targets.support import start
from hcompile.verify.comparison import FLOAT, INTEGER

TARGET_OF = {backend: target for target, backend in TARGETS.items()}
BACKENDS = (FLOAT, INTEGER, *TARGET_OF)


@dataclass(frozen=True)
class ModelUnderTest:
    """What is being verified. `folder` is the artifact that ships, if there is one."""

    program: Program
    float_head: Callable[..., Outputs]
    folder: Path | None = None
    faults: Sequence[str] = ()  # known before anything runs
    checkpoint_hash: str = ""  # the hash of the float head's checkpoint, if it may not be the manifest's

    @property
    def band_sizes(self) -> list[int]:
        return [rows * columns for _, rows, columns in self.program.manifest.bands]

    def decoder(self) -> Any:
        """None if it was compiled without one."""
        return self.program.decoder() if self.program.class_count else None


def is_inexact(name: str) -> bool:
    """Whether this backend rounds in its own way, and so need not equal the integer head."""
    return name in TARGET_OF and not is_exact(TARGET_OF[name])


def parse_backends(wanted: str | Sequence[str] | None) -> list[str] | None:
    names = [name.strip() for name in wanted.split(",")] if isinstance(wanted, str) else list(wanted or ())
    names = [TARGETS.get(name, name) for name in names]  # a target's name stands for its backend
    if unknown := [name for name in names if name not in BACKENDS]:
        raise InputError(f"there is no head {unknown[0]!r}; choose from {', '.join(BACKENDS)}")
    return names or None


class Backends(ExitStack):
    def __init__(self, model: ModelUnderTest, options: RunOptions) -> None:
        super().__init__()
        self.model, self.options = model, options
        self._folders: dict[str, Path] = {}
        self._heads: dict[str, Callable[..., Outputs]] = {
            FLOAT: model.float_head,
            INTEGER: partial(interpreter.run, model.program.graph),
        }

    def folder(self, name: str) -> Path:
        """The artifact that ships, or one emitted from its graph."""
        model, target = self.model, TARGET_OF[name]
        if model.folder and model.program.manifest.target == target:
            return model.folder
        if name not in self._folders:
            self._folders[name] = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="hcompile-")), "head")
            emit(model.program, target, self._folders[name])
        return self._folders[name]

    def head(self, name: str) -> Callable[..., Outputs]:
        if name not in self._heads:
            runner = start(TARGET_OF[name], self.folder(name), self.model.program.graph, self.options)
            self._heads[name] = self.enter_context(closing(runner))
        return self._heads[name]
