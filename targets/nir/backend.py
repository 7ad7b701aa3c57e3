"""Writes the folder, and runs it."""

from importlib.metadata import version
from pathlib import Path

from hcompile.compiler import ir
from hcompile.errors import require
from hcompile.targets.base import Description, Runner, RunOptions
from hcompile.targets.integer_io import write_host

MODEL = "head.nir"


def emit(graph: ir.Graph, description: Description, options: None, folder: Path) -> None:
    require("the nir target", "nir")
    import nir

    from hcompile.targets.nir.lowering import build_graph

    nir.write(folder / MODEL, build_graph(graph))
    write_host(graph, folder)


def start(folder: Path, graph: ir.Graph, options: RunOptions) -> Runner:
    require("the nir target", "nir", "nirtorch")
    from hcompile.targets.nir.consumer import Consumer

    return Consumer(folder / MODEL, graph)


def runtime(options: RunOptions) -> str:
    require("the nir target", "nir", "nirtorch")
    return f"NIRTorch {version('nirtorch')}, simulated"
