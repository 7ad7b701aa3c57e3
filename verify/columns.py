"""Starts each head of a parity report in its own runtime."""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from hcompile.compiler.ir import interpreter
from hcompile.compiler.ir.floatgraph import FloatGraph
from hcompile.compiler.ir.interpreter import Outputs
from hcompile.emission import emit
from hcompile.errors import InputError
from hcompile.runtime.artifact import Program
from hcompile.targets import TARGETS, get_target
from hcompile.targets.base import RunOptions
from hcompile.verify.comparison import FLOAT, INTEGER

TARGET_OF = {column: target for target, column in TARGETS.items()}
COLUMNS = (FLOAT, INTEGER, *TARGET_OF)
DEFAULT_COLUMNS = (FLOAT, INTEGER, "onnx", "spiking")


@dataclass(frozen=True)
class Subject:
    """What is being verified. `folder` is the artifact that ships, if there is one."""

    program: Program
    float_head: FloatGraph
    folder: Path | None = None
    faults: Sequence[str] = ()  # known before anything runs
    float_mark: str = ""  # the hash of the float head's checkpoint, if it may not be the manifest's

    @property
    def band_sizes(self) -> list[int]:
        return [rows * columns for _, rows, columns in self.program.manifest.bands]


def parse_columns(wanted: str | Sequence[str] | None) -> list[str] | None:
    names = [name.strip() for name in wanted.split(",")] if isinstance(wanted, str) else list(wanted or ())
    names = [TARGETS.get(name, name) for name in names]  # a target's name stands for its column
    if unknown := [name for name in names if name not in COLUMNS]:
        raise InputError(f"there is no head {unknown[0]!r}; choose from {', '.join(COLUMNS)}")
    return names or None


def choose_columns(subject: Subject, wanted: Sequence[str] | None) -> list[str]:
    """The float head is the measure of all others, so it always runs."""
    shipped = TARGETS.get(subject.program.manifest.target)
    wanted = wanted or ([INTEGER, shipped] if shipped else DEFAULT_COLUMNS)
    return [name for name in COLUMNS if name == FLOAT or name in wanted]


class Columns(ExitStack):
    def __init__(self, subject: Subject, options: RunOptions) -> None:
        super().__init__()
        self.subject, self.options = subject, options
        self._folders: dict[str, Path] = {}
        self._heads: dict[str, Callable[[np.ndarray], Outputs]] = {
            FLOAT: subject.float_head,
            INTEGER: partial(interpreter.run, subject.program.graph),
        }

    def folder(self, name: str) -> Path:
        """The artifact that ships, or one emitted from its graph."""
        subject, target = self.subject, TARGET_OF[name]
        if subject.folder and subject.program.manifest.target == target:
            return subject.folder
        if name not in self._folders:
            self._folders[name] = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="hcompile-")), "head")
            emit(subject.program, target, self._folders[name])
        return self._folders[name]

    def head(self, name: str) -> Callable[[np.ndarray], Outputs]:
        if name not in self._heads:
            runner = get_target(TARGET_OF[name]).start(self.folder(name), self.subject.program.graph, self.options)
            self._heads[name] = self.enter_context(closing(runner))
        return self._heads[name]
