"""Runs an emitted folder's test bench."""

import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.interpreter import Outputs
from hcompile.errors import InputError, TargetError, reading
from hcompile.targets.integer_io import Host

SOURCES = ("units.v", "head.v", "bench.v")
INSTALL = "apt-get install verilator make g++, or brew install verilator"


def call(command: Sequence[str | Path], folder: Path | None = None) -> str:
    done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
    output = done.stdout.decode(errors="replace")
    if done.returncode:
        raise TargetError(f"{Path(command[0]).name} failed: {output.strip()}")
    return output


def verilator() -> str:
    if missing := [program for program in ("verilator", "make") if not shutil.which(program)]:
        raise InputError(f"simulating Verilog needs {' and '.join(missing)}: {INSTALL}")
    return "verilator"


def verilate(folder: Path, work: Path) -> list[str | Path]:
    """Builds the test bench in `work`, and returns the command that runs it."""
    design = ["--top-module", "bench", "--unroll-count", "4096", "-Wno-fatal", *SOURCES]
    # Building takes as long as many images do, and these levels halve it.
    build = ["--binary", "-O3", "--no-MMD", "--Mdir", str(work), "-MAKEFLAGS", "-s OPT_FAST=-O1 OPT_GLOBAL=-O0"]
    call([verilator(), *build, "--output-split", "0", *design], folder)
    return [work / "Vbench"]


class Simulation:
    """`clocks` is how many the last batch took. `stall` is the percentage of clocks on which each port pauses."""

    def __init__(
        self, folder: Path, graph: ir.Graph, build: Callable[[Path, Path], list[str | Path]] = verilate, stall: int = 0
    ) -> None:
        self.folder, self.host, self.stall, self.clocks = folder.resolve(), Host(folder, graph), stall, 0
        self._work = tempfile.TemporaryDirectory(prefix="hcompile-verilog-")
        try:
            self.command = build(self.folder, Path(self._work.name))
        except BaseException:
            self.close()
            raise

    def __call__(self, features: np.ndarray) -> Outputs:
        with tempfile.TemporaryDirectory(dir=self._work.name) as name:
            data = Path(name)
            for port, words in self.host.quantize(features).items():
                (data / f"{port}.hex").write_text(words.astype(">i4").tobytes().hex("\n", 4) + "\n")
            arguments = [f"+images={len(features)}", f"+data={data}", f"+stall={self.stall}"]
            log = call([*self.command, *arguments], self.folder)
            # A simulator only warns of a table that it cannot read, and goes on with zeros.
            finished = re.search(r"(\d+) clocks\n", log)
            if not finished or re.search("warning|error", log, re.IGNORECASE):
                raise TargetError(f"the simulation of {self.folder} failed: {log.strip()}")
            self.clocks = int(finished[1])
            with reading(f"the simulated outputs of {self.folder}"):
                return self.host.dequantize(
                    {port: np.loadtxt(data / f"{port}.txt", np.int32) for port in self.host.shapes}
                )

    def close(self) -> None:
        self._work.cleanup()
