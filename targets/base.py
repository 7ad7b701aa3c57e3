"""What every target provides."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from hcompile.compiler import ir
from hcompile.compiler.ir.interpreter import Outputs


class Runner(Protocol):
    """An emitted folder in its own runtime. It takes the graph's inputs for N > 0 images, and checks nothing.

    It may have `with_extremes(features)` too, which adds each channel's least and greatest feature to the outputs.
    """

    def __call__(self, *inputs: Any, **_: Any) -> Outputs: ...
    def close(self) -> None: ...


@dataclass(frozen=True)
class RunOptions:
    threads: int | None = None
    stock_models: bool = False  # for Lava: its own process models, in place of the vectorised ones


class Description(Protocol):
    """What the graph is for. A target may pass this on to its users, and does not act on it."""

    @property
    def sizes(self) -> Mapping[str, int]: ...
    @property
    def bands(self) -> Sequence[tuple[float, int, int]]: ...


class Target(Protocol):
    """A target's `backend` module. It may have these too:

    `trace(folder, graph, features)` gives the values that it can show.
    `second_runtime(options)` gives the options of a slower runtime, which `verify` checks on a sample.
    `facts(graph)` gives lines for `inspect`, and `notes(graph, options, folder)` lines to print after compiling.
    `OPS` lists the ops beyond `ir.BASIC_OPS` that it has rules for. The others are decomposed or refused for it.
    `FOLLOWS_SPECS = True` says that its files take and give tensors as `Graph.specs` has them. Else it sees no specs.
    Such a target takes several inputs, unless it has `ONE_INPUT = True`.
    `EXACT = False` says that it emits the fake-quantized float graph, and is only close to the integer one.
    """

    emit: Callable[[Any, Description, Any, Path], None]  # from the graph, and the target's own Options
    start: Callable[[Path, ir.Graph, RunOptions], Runner]
    runtime: Callable[[RunOptions], str]  # what runs it, in words for a report
