"""--target nir: head.nir, read by the nir package and run by NIRTorch."""

from importlib.metadata import version
from pathlib import Path

from hcompile.compiler import ir
from hcompile.settings import Settings
from hcompile.targets.base import Runner, RunOptions
from hcompile.targets.integer_io import require_extra, write_host

MODEL = "head.nir"


def emit(graph: ir.Graph, settings: Settings, folder: Path) -> None:
    require_extra("nir", "nir")
    import nir

    from hcompile.targets.nir.lowering import build_graph

    nir.write(folder / MODEL, build_graph(graph))
    write_host(graph, folder)


def start(folder: Path, options: RunOptions) -> Runner:
    require_extra("nir", "nir", "nirtorch")
    from hcompile.targets.nir.consumer import Consumer

    return Consumer(folder / MODEL)


def runtime(options: RunOptions) -> str:
    require_extra("nir", "nir", "nirtorch")
    return f"NIRTorch {version('nirtorch')}, simulated"
