"""Writes the folder, and runs it."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir import host
from hcompile.compiler.ir.interpreter import Outputs
from hcompile.errors import TargetError
from hcompile.files import write_json
from hcompile.targets.base import Description, RunOptions
from hcompile.targets.lava import Options
from hcompile.targets.lava.bundle.simulator import LavaError, Simulator
from hcompile.targets.lava.widths import facts as facts

BUNDLE = Path(__file__).with_name("bundle")
OPS = (ir.Constant, ir.Gather)  # a convolution's shifted copies cost no neurons, so it needs no rule of its own
FOLLOWS_SPECS = ONE_INPUT = True


def emit(graph: ir.Graph, description: Description, options: Options, folder: Path) -> None:
    from hcompile.targets.lava.building import build_network, graded_links, quick_steps
    from hcompile.targets.lava.bundle.network import NETWORK, QUICK_NETWORK, save
    from hcompile.targets.lava.grouping import assign_groups

    for source in [*BUNDLE.glob("*.py"), *BUNDLE.glob("*.md"), Path(host.__file__)]:
        shutil.copyfile(source, folder / source.name)
    network = build_network(graph, options.spikes, options.time_steps)
    assign_groups(network)
    save(network, folder / NETWORK.name)
    if not options.time_steps and (steps := quick_steps(graph, options.spikes)) < network.strips.steps:
        save(build_network(graph, options.spikes, steps), folder / QUICK_NETWORK.name)
    if options.spikes == "binary":
        links = [link._asdict() for link in graded_links(network)]
        write_json(folder / "graded_links.json", {"format_version": 1, "links": links})


def notes(graph: ir.Graph, options: Options, folder: Path) -> list[str]:
    from hcompile.targets.lava.building import fit_network, read_network
    from hcompile.targets.lava.cost import find_violations
    from hcompile.targets.lava.loihi import lay_out

    network = read_network(folder)
    best = emitted = lay_out(network)
    if options.time_steps and emitted.chips > 1:
        best = fit_network(graph, options.spikes)[1]
    reasons = find_violations(graph, options, network, emitted, best, 1)
    return [f"it runs on Lava's simulator, but does not fit a Loihi 2 chip: {each}" for each in reasons]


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
    if options.stock_models:
        return "Lava 0.10.0, simulated on stock process models, in the layout that ships"
    return "Lava 0.10.0, simulated on vectorised process models, in the folder's layout of fewest time steps"


def second_runtime(options: RunOptions) -> RunOptions | None:
    return None if options.stock_models else replace(options, stock_models=True)


def trace(folder: Path, graph: ir.Graph, features: np.ndarray) -> dict[ir.Value, np.ndarray]:
    from hcompile.targets.lava.building import read_network
    from hcompile.targets.lava.playback import probe

    return probe(read_network(folder, quick=True), features)
