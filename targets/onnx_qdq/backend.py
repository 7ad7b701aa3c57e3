"""Writes the folder, and runs it."""

import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from hcompile.compiler import ir
from hcompile.targets.base import Description
from hcompile.targets.onnx_int8.backend import MODEL
from hcompile.targets.onnx_int8.backend import runtime as runtime
from hcompile.targets.onnx_int8.backend import start as start

if TYPE_CHECKING:
    from hcompile.compiler.ir.floatgraph import FloatGraph

EXACT, FOLLOWS_SPECS = False, True


def emit(graph: "FloatGraph", description: Description, options: None, folder: Path) -> None:
    from hcompile.targets.onnx_qdq.model import build_model

    (folder / MODEL).write_bytes(build_model(graph).SerializeToString())
    shutil.copyfile(Path(__file__).with_name("README.md"), folder / "README.md")


def notes(graph: ir.Graph, options: None, folder: Path) -> list[str]:
    inputs = ["Its weights are int8. Its activations stay in float, as only --calib can give them scales."]
    exactness = "This model is not bit-exact: each runtime rounds it in its own way. onnx-int8 is exact."
    return [exactness, *inputs * any(isinstance(op, ir.Exponent) for op in graph.ops)]
