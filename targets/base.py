"""What every target provides."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.interpreter import Outputs
from hcompile.settings import Settings


class Runner(Protocol):
    """An emitted folder in its own runtime. It takes float32 features [N, C, H, W], with N > 0, and checks nothing.

    It may have `with_extremes(features)` too, which adds each channel's least and greatest feature to the outputs.
    """

    def __call__(self, features: np.ndarray, /) -> Outputs: ...
    def close(self) -> None: ...


@dataclass(frozen=True)
class RunOptions:
    threads: int | None = None
    stock_models: bool = False  # for Lava: its own process models, in place of the vectorised ones


class Target(Protocol):
    """A target's package. It may have `trace(folder, graph, features)` too, for the values that it can show."""

    emit: Callable[[ir.Graph, Settings, Path], None]
    start: Callable[[Path, RunOptions], Runner]
    runtime: Callable[[RunOptions], str]  # what runs it, in words for a report
