"""What the targets share whose model takes and gives integers, and leaves the scaling on both sides to a host."""

import shutil
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir import host
from hcompile.compiler.ir.interpreter import Outputs
from hcompile.compiler.ir.ranges import output_grids, prove
from hcompile.compiler.passes.patterns import aligned_parts
from hcompile.errors import check_version, reading

FORMAT_VERSION = 1
CONSTANTS = "host.npz"


def output_ports(graph: ir.Graph) -> dict[str, ir.Part]:
    """A port for each part of each output, as NAME_0, NAME_1 and so on. The first parts of all come first."""
    return {f"{name}_{k}": part for k, parts in enumerate(aligned_parts(graph)) for name, part in parts.items()}


def write_host(graph: ir.Graph, folder: Path) -> None:
    shutil.copyfile(host.__file__, folder / "host.py")
    arrays = {
        "format_version": FORMAT_VERSION,
        "grids": next(iter(output_grids(graph).values())),
        **graph.input_format._asdict(),
        **{port: part.scale.ravel() for port, part in output_ports(graph).items()},
    }
    np.savez(folder / CONSTANTS, **arrays)


class Host:
    """With the constants that the folder holds. `shapes` has each port's rows, columns and channels."""

    def __init__(self, folder: Path, graph: ir.Graph) -> None:
        path, ranges, ports = folder / CONSTANTS, prove(graph), output_ports(graph)
        with reading(path, KeyError, zipfile.BadZipFile), np.load(path) as arrays:
            check_version(path, arrays["format_version"], FORMAT_VERSION)
            self.input_format = host.InputFormat(*(arrays[field] for field in host.InputFormat._fields))
            self.scales = {port: arrays[port].reshape(part.scale.shape) for port, part in ports.items()}
        self.input_name = graph.input.name
        self.shapes = {port: (*(ranges[x].grid or ()), ranges[x].channels) for port, (x, _) in ports.items()}
        self.outputs = [[f"{name}_{k}" for k in range(len(output))] for name, output in graph.outputs.items()]

    def dequantize(self, integers: Mapping[str, np.ndarray]) -> Outputs:
        """Each port's integers, in the order image, row, column, channel."""
        # Through int32, since a float that carries 0 may be -0.
        shaped = {port: integers[port].astype(np.int32).reshape(-1, *shape) for port, shape in self.shapes.items()}
        return tuple(
            host.dequantize([shaped[port] for port in ports], [self.scales[port] for port in ports])
            for ports in self.outputs
        )
