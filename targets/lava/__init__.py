"""--target lava: a Python package that holds the head as stock Lava processes."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from hcompile.compiler import host, ir
from hcompile.compiler.interpreter import Outputs
from hcompile.errors import TargetError
from hcompile.settings import Settings
from hcompile.targets.base import RunOptions
from hcompile.targets.lava.bundle.simulator import LavaError, Simulator

BUNDLE = Path(__file__).with_name("bundle")


def emit(graph: ir.Graph, settings: Settings, folder: Path, steps: int | None = None) -> None:
    from hcompile.targets.lava.packing import pack

    for source in [*BUNDLE.glob("*.py"), *BUNDLE.glob("*.md"), Path(host.__file__)]:
        shutil.copyfile(source, folder / source.name)
    np.savez_compressed(folder / "network.npz", **pack(graph, steps))  # type: ignore[arg-type]


@contextmanager
def _reporting_faults() -> Iterator[None]:
    try:
        yield
    except (ImportError, LavaError) as error:
        raise TargetError(str(error)) from error


class Simulation:
    def __init__(self, folder: Path, options: RunOptions) -> None:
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


def trace(folder: Path, graph: ir.Graph, features: np.ndarray) -> dict[ir.Value, np.ndarray]:
    with _reporting_faults(), Simulator(folder, probes=True) as simulator:
        return simulator.probe(features)
