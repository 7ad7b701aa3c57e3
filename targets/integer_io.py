"""What the targets share whose model takes and gives integers, and leaves the scaling on both sides to a host."""

import shutil
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir import host
from hcompile.compiler.ir.interpreter import Outputs
from hcompile.compiler.ir.ranges import band_layout
from hcompile.errors import check_version, reading

FORMAT_VERSION = 1
CONSTANTS = "host.npz"


def named_outputs(graph: ir.Graph) -> dict[str, ir.Output]:
    """Band by band: class_logits_0, box_logs_0, centerness_logits_0, class_logits_1..."""
    return {
        f"{name}_{number}": output
        for number, band in enumerate(graph.bands)
        for name, output in zip(ir.OUTPUT_NAMES, band.outputs, strict=True)
    }


def write_host(graph: ir.Graph, folder: Path) -> None:
    shutil.copyfile(host.__file__, folder / "host.py")
    arrays = {
        "format_version": FORMAT_VERSION,
        "grids": [grid for _, *grid in band_layout(graph)],
        **graph.input_format._asdict(),
        **{name: output.scale for name, output in named_outputs(graph).items()},
    }
    np.savez(folder / CONSTANTS, **arrays)


class Host:
    """`shapes` has each output's rows, columns and channels, in the order of `named_outputs`."""

    def __init__(self, folder: Path) -> None:
        path = folder / CONSTANTS
        with reading(path, KeyError, zipfile.BadZipFile), np.load(path) as arrays:
            check_version(path, arrays["format_version"], FORMAT_VERSION)
            self.input_format = host.InputFormat(*(arrays[field] for field in host.InputFormat._fields))
            self.grids = [tuple(grid) for grid in arrays["grids"].tolist()]
            self.names = [[f"{role}_{band}" for band in range(len(self.grids))] for role in ir.OUTPUT_NAMES]
            self.scales = [[arrays[name] for name in names] for names in self.names]
        self.shapes = {
            names[band]: (*grid, len(scales[band]))
            for band, grid in enumerate(self.grids)
            for names, scales in zip(self.names, self.scales, strict=True)
        }

    def dequantize(self, integers: Mapping[str, np.ndarray]) -> Outputs:
        """Each output's integers, in the order image, row, column, channel."""
        # Through int32, since a float that carries 0 may be -0.
        shaped = {name: integers[name].astype(np.int32).reshape(-1, *shape) for name, shape in self.shapes.items()}
        return host.dequantize([[shaped[name] for name in names] for names in self.names], self.scales)
