"""The Verilog target's size by Yosys, and its clocks an image by Verilator."""

import re
import tempfile
from contextlib import closing
from pathlib import Path

import common

from hcompile.targets.verilog.simulation import Simulation, call

HEADS = ("small/prototype", "small/cofiber_linear")


def measure(arguments, head, folder):
    graph = common.compile_head(arguments, head, "verilog", folder).program.graph
    totals = call(["yosys", "cells.ys"], folder).rpartition("=== design hierarchy ===")[2]
    cells = {name: int(count) for name, count in re.findall(r"^\s+\$_(\w+)_\s+(\d+)$", totals, re.MULTILINE)}
    flip_flops = sum(count for name, count in cells.items() if "DFF" in name)
    memory = int(re.search(r"Number of memory bits:\s+(\d+)", totals)[1])
    with closing(Simulation(folder, graph)) as simulation:
        simulation(common.features(arguments, head, "val")[:1])
    return [f"{count:,}" for count in (sum(cells.values()) - flip_flops, flip_flops, memory, simulation.clocks)]


def main():
    parser = common.make_parser(__doc__)
    parser.add_argument("--heads", nargs="+", default=HEADS)
    arguments = parser.parse_args()
    rows = [["head, calibrated", "gates", "flip-flops", "memory bits", "clocks for one image"]]
    for head in arguments.heads:
        with tempfile.TemporaryDirectory() as work:
            rows.append([f"`{head}`", *measure(arguments, head, Path(work, "head"))])
        print(rows[-1], flush=True)
    versions = " and ".join(" ".join(call([tool, "-V"]).split()[:2]) for tool in ("yosys", "verilator"))
    common.publish(arguments, "results/hardware.md", "cells", rows, f"Synthesised and simulated by {versions}.")


if __name__ == "__main__":
    main()
