"""Fits a graph to what a target supports, or refuses it."""

from collections.abc import Sequence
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
    refuse_unsupported(name, graph.ops, graph.labels)
    return decompose(graph if _follows_specs(name) else replace(graph, specs={}), _own_ops(name))


def refuse_unsupported(name: str, ops: Sequence[ir.Op], labels: Sequence[str]) -> None:
    """For the ops of a threshold graph, or of the float graph that is about to become one."""
    if not is_exact(name):
        return
    names = [op.name for op in ops if hasattr(op, "name")]  # only inputs have one
    if names[1:] and not _takes_several_inputs(name):
        others = " or ".join(filter(_takes_several_inputs, TARGETS))
        raise UnsupportedOp(f"{name} does not support several inputs ({', '.join(names)}); choose {others}")
    for kind, purpose in PURPOSES.items():
        places = [label for op, label in zip(ops, labels, strict=True) if isinstance(op, kind)]
        if places and kind not in _own_ops(name):
            others = " or ".join(other for other in TARGETS if kind in _own_ops(other))
            raise UnsupportedOp(f"{name} does not support {purpose} ({kind.__name__}, at {places[0]}); choose {others}")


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


def _takes_several_inputs(name: str) -> bool:
    return _follows_specs(name) and not getattr(get_target(name), "ONE_INPUT", False)


def _follows_specs(name: str) -> bool:
    return getattr(get_target(name), "FOLLOWS_SPECS", False)
