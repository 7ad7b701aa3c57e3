"""Fits a graph to what a target supports, or refuses it."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.interpreter import Outputs
from hcompile.compiler.passes.decompose import decompose
from hcompile.errors import InputError
from hcompile.targets import TARGETS, get_target, is_exact
from hcompile.targets.base import Runner, RunOptions

PURPOSES: dict[type[ir.Op], str] = {
    ir.MatMul: "attention",
    ir.Constant: "a constant that differs by location",
    ir.Gather: "a rearrangement of locations",
}


class UnsupportedOp(InputError):
    pass


def supported_graph(name: str, graph: ir.Graph) -> ir.Graph:
    """What the target's functions are given."""
    if not is_exact(name):
        return graph
    own = _own_ops(name)
    for kind, purpose in PURPOSES.items():
        labels = [label for op, label in zip(graph.ops, graph.labels, strict=True) if isinstance(op, kind)]
        if labels and kind not in own:
            others = " or ".join(other for other in TARGETS if kind in _own_ops(other))
            raise UnsupportedOp(f"{name} does not support {purpose} ({kind.__name__}, at {labels[0]}); choose {others}")
    return decompose(graph if _follows_specs(name) else replace(graph, specs={}), own)


def start(name: str, folder: Path, graph: ir.Graph, options: RunOptions) -> Runner:
    """A runner that takes and gives tensors as the graph's specs say."""
    runner = get_target(name).start(folder, supported_graph(name, graph), options)
    return _SpecifiedRunner(runner, graph) if graph.specs and not _follows_specs(name) else runner


@dataclass(frozen=True)
class _SpecifiedRunner:
    runner: Runner
    graph: ir.Graph

    def __call__(self, *inputs: np.ndarray) -> Outputs:
        maps = (np.ascontiguousarray(x, np.float32) for x in self.graph.as_maps(inputs))
        return self.graph.as_specified(self.runner(*maps))

    def close(self) -> None:
        self.runner.close()


def _own_ops(name: str) -> tuple[type[ir.Op], ...]:
    return getattr(get_target(name), "OPS", ())


def _follows_specs(name: str) -> bool:
    return getattr(get_target(name), "FOLLOWS_SPECS", False)
