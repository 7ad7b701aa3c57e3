"""Writes the folder, and runs it."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir import host
from hcompile.compiler.ir.interpreter import Outputs
from hcompile.errors import TargetError, reading
from hcompile.files import write_json
from hcompile.targets.base import Description, RunOptions
from hcompile.targets.lava import Options
from hcompile.targets.lava.bundle.simulator import LavaError, Simulator
from hcompile.targets.lava.widths import facts as facts

BUNDLE = Path(__file__).with_name("bundle")
NETWORK = "network.npz"


def emit(graph: ir.Graph, description: Description, options: Options, folder: Path) -> None:
    from hcompile.targets.lava.building import build_network, graded_links
    from hcompile.targets.lava.bundle.network import save
    from hcompile.targets.lava.grouping import assign_groups

    for source in [*BUNDLE.glob("*.py"), *BUNDLE.glob("*.md"), Path(host.__file__)]:
        shutil.copyfile(source, folder / source.name)
    network = build_network(graph, options.spikes, options.time_steps)
    assign_groups(network)
    save(network, folder / NETWORK)
    if options.spikes == "binary":
        links = [link._asdict() for link in graded_links(network)]
        write_json(folder / "graded_links.json", {"format_version": 1, "links": links})


@contextmanager
def _reporting_faults() -> Iterator[None]:
    try:
        yield
    except (ImportError, LavaError) as error:
        raise TargetError(str(error)) from error


class Simulation:
    def __init__(self, folder: Path, graph: ir.Graph, options: RunOptions) -> None:
        with _reporting_faults():
            self.simulator = Simulator(folder, options.stock_models)

    def __call__(self, features: np.ndarray) -> Outputs:
        with _reporting_faults():
            return self.simulator(features)

    def close(self) -> None:
        self.simulator.close()


start = Simulation


def runtime(options: RunOptions) -> str:
    return f"Lava 0.10.0, simulated on {'stock' if options.stock_models else 'vectorised'} process models"


def second_runtime(options: RunOptions) -> RunOptions | None:
    return None if options.stock_models else replace(options, stock_models=True)


def trace(folder: Path, graph: ir.Graph, features: np.ndarray) -> dict[ir.Value, np.ndarray]:
    from hcompile.targets.lava.bundle.network import load
    from hcompile.targets.lava.playback import probe

    with reading(folder / NETWORK, LookupError, TypeError, BadZipFile):
        return probe(load(folder / NETWORK), features)
