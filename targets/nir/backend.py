"""Writes the folder, and runs it."""

from importlib.metadata import version
from pathlib import Path

from hcompile.compiler import ir
from hcompile.errors import require
from hcompile.targets.base import Description, Runner, RunOptions
from hcompile.targets.integer_io import port_facts, write_host

MODEL = "head.nir"


def emit(graph: ir.Graph, description: Description, options: None, folder: Path) -> None:
    require("the nir target", "nir")
    import nir

    from hcompile.targets.nir.lowering import Lowering
    from hcompile.templates import renderer

    model, has_neurons = Lowering(graph).run()
    nir.write(folder / MODEL, model)
    facts = port_facts(graph) | {"has_neurons": has_neurons, "outputs": graph.outputs}
    (folder / "README.md").write_bytes(renderer(__file__)("README.md", facts).encode())
    write_host(graph, folder)


def start(folder: Path, graph: ir.Graph, options: RunOptions) -> Runner:
    require("the nir target", "nir", "nirtorch")
    from hcompile.targets.nir.consumer import Consumer

    return Consumer(folder / MODEL, graph)


def runtime(options: RunOptions) -> str:
    require("the nir target", "nir", "nirtorch")
    return f"NIRTorch {version('nirtorch')}, simulated"
