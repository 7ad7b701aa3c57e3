"""Writes the folder, and runs it."""

from pathlib import Path

from hcompile.compiler import ir
from hcompile.targets.base import Description, Runner, RunOptions
from hcompile.targets.integer_io import port_facts, write_host
from hcompile.targets.verilog.lowering import build_netlist
from hcompile.targets.verilog.simulation import SOURCES, Simulation, call, verilator
from hcompile.templates import renderer


def emit(graph: ir.Graph, description: Description, options: None, folder: Path) -> None:
    netlist, render = build_netlist(graph), renderer(__file__)
    readers = netlist.readers()
    patience = 4 * sum(stream.words + 1 for stream in readers)  # enough if only one word moves at a time
    fields = vars(netlist) | port_facts(graph) | {"readers": readers, "patience": patience}
    files = {name: render(name, fields) for name in (*SOURCES, "cells.ys", "stimulus.py", "README.md")} | netlist.roms
    (folder / "rom").mkdir()
    for name, text in files.items():
        (folder / name).write_bytes(text.encode())
    write_host(graph, folder)


def start(folder: Path, graph: ir.Graph, options: RunOptions) -> Runner:
    return Simulation(folder, graph)


def runtime(options: RunOptions) -> str:
    return f"{' '.join(call([verilator(), '--version']).split()[:2])}, simulated"
