"""A network: an ONNX file, a .pt2 file or a module, with whatever inputs and outputs it has."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hcompile.compiler.frontend import tracing
from hcompile.compiler.frontend.exported.archive import is_archive, read_archive
from hcompile.compiler.frontend.exported.calls import Exported
from hcompile.compiler.frontend.exported.convert import Network, convert_network
from hcompile.compiler.frontend.head import module_origin, origin_of
from hcompile.compiler.ir.interpreter import Outputs
from hcompile.errors import prefixed
from hcompile.files import sha256
from hcompile.settings import Origin

Shapes = Sequence[Sequence[int]]  # of each input, for one image


@dataclass(frozen=True)
class TrainedNetwork:
    origin: Origin
    inputs: Mapping[str, Sequence[int | None]]  # None for a size that is open. A module states nothing
    convert: Callable[[Shapes], Network]
    own_runtime: Callable[..., Outputs] | None = None


def is_onnx(model: object) -> bool:
    return isinstance(model, str | PathLike) and Path(model).suffix.lower() == ".onnx"


def is_program(model: object) -> bool:
    return isinstance(model, str | PathLike) and (Path(model).suffix.lower() == ".pt2" or is_archive(Path(model)))


def read_network(model: Any, outputs: str | None) -> TrainedNetwork:
    """`outputs` names the tensors to keep."""
    keep = [name.strip() for name in outputs.split(",")] if outputs else None
    if is_onnx(model):
        from hcompile.compiler.frontend.onnx.convert import convert_onnx
        from hcompile.compiler.frontend.onnx.file import OnnxFile

        file = OnnxFile(Path(model), keep)
        sizes = {name: [x if isinstance(x, int) else None for x in each.shape] for name, each in file.inputs.items()}
        return TrainedNetwork(file.origin, sizes, lambda shapes: convert_onnx(file, dict(enumerate(shapes))), file)
    if isinstance(model, torch.nn.Module):
        origin = module_origin(model)
        return TrainedNetwork(origin, {}, partial(_convert, origin, partial(_trace, model), keep))
    program = read_archive(Path(model), model)
    origin = origin_of(str(model), sha256(Path(model)), list(program.tensors.values()))
    sizes = {each.name: each.shape for each in program.listing.inputs}
    return TrainedNetwork(origin, sizes, partial(_convert, origin, lambda _: program, keep))


def run_float(network: Network, *inputs: np.ndarray) -> Outputs:
    """With the tensors as callers hold them."""
    graph, specs = network
    rows = graph([specs[op.name].to_maps(x, op.grid) for op, x in zip(graph.inputs.values(), inputs, strict=True)])
    return tuple(specs[name].from_rows(y) for name, y in zip(graph.outputs, rows, strict=True))


def _trace(module: torch.nn.Module, shapes: Shapes) -> Exported:
    """A module takes any number of images, though it is traced on one."""
    program = tracing.trace(module, shapes)
    for each in program.listing.inputs:
        each.shape[0] = None
    return program


def _convert(origin: Origin, record: Callable[[Shapes], Exported], keep: list[str] | None, shapes: Shapes) -> Network:
    with prefixed(origin.path):
        return convert_network(record(shapes), keep, shapes)
