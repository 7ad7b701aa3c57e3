"""What the targets share whose model takes and gives integers, and leaves the scaling on both sides to a host."""

import shutil
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir import host
from hcompile.compiler.ir.interpreter import Outputs
from hcompile.compiler.ir.ranges import output_grids, prove
from hcompile.compiler.passes.patterns import aligned_parts
from hcompile.errors import InputError, check_version, reading

FORMAT_VERSION = 1
CONSTANTS = "host.npz"
EXPONENT = "exponent"


def input_ports(graph: ir.Graph) -> list[str]:
    """Of values 0 and 1: the input, and its exponent if it has one."""
    name = graph.input.name
    if name == EXPONENT or name in output_ports(graph):
        raise InputError(f"an input named {name} is not supported by this target, where another port has that name")
    return [name, EXPONENT] if graph.input_format.max_exponent else [name]


def output_ports(graph: ir.Graph) -> dict[str, ir.Part]:
    """A port for each part of each output, as NAME_0, NAME_1 and so on. The first parts of all come first."""
    return {f"{name}_{k}": part for k, parts in enumerate(aligned_parts(graph)) for name, part in parts.items()}


def output_sizes(graph: ir.Graph) -> dict[str, tuple[int, ...]]:
    """Each port's rows, columns and channels."""
    ranges = prove(graph)
    return {port: (*(ranges[x].grid or ()), ranges[x].channels) for port, (x, _) in output_ports(graph).items()}


def port_facts(graph: ir.Graph) -> dict[str, Any]:
    """For a folder's templates."""
    shape = (len(graph.input.scale), *graph.input.grid)
    return {"input_names": input_ports(graph), "input_shape": shape, "output_sizes": output_sizes(graph)}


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
    """With the constants that the folder holds."""

    def __init__(self, folder: Path, graph: ir.Graph) -> None:
        path, ports = folder / CONSTANTS, output_ports(graph)
        with reading(path, KeyError, zipfile.BadZipFile), np.load(path) as arrays:
            check_version(path, arrays["format_version"], FORMAT_VERSION)
            self.input_format = host.InputFormat(*(arrays[field] for field in host.InputFormat._fields))
            self.scales = {port: arrays[port].reshape(part.scale.shape) for port, part in ports.items()}
        self.input_names, self.shapes = input_ports(graph), output_sizes(graph)
        self.outputs = [[f"{name}_{k}" for k in range(len(output))] for name, output in graph.outputs.items()]

    def quantize(self, features: np.ndarray) -> dict[str, np.ndarray]:
        """Each input port's integers, in the order image, row, column, channel."""
        integers, exponents = self.input_format.quantize(features)
        return dict(zip(self.input_names, (integers, exponents.reshape(-1, 1, 1, 1)), strict=False))

    def dequantize(self, integers: Mapping[str, np.ndarray]) -> Outputs:
        """Each output port's integers, in that order too."""
        # Through int32, since a float that carries 0 may be -0.
        shaped = {port: integers[port].astype(np.int32).reshape(-1, *shape) for port, shape in self.shapes.items()}
        return tuple(
            host.dequantize([shaped[port] for port in ports], [self.scales[port] for port in ports])
            for ports in self.outputs
        )
