"""Writes the folder, and runs it."""

from importlib.metadata import version
from pathlib import Path

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.interpreter import Outputs
from hcompile.errors import InputError, TargetError, blaming, require
from hcompile.targets.base import Description, RunOptions
from hcompile.targets.integer_io import Host, port_facts, write_host

MODEL = "model.onnx"


def emit(graph: ir.Graph, description: Description, options: None, folder: Path) -> None:
    from hcompile.targets.qonnx.model import build_model
    from hcompile.templates import renderer

    model = build_model(graph)
    (folder / MODEL).write_bytes(model.SerializeToString())
    facts = port_facts(graph) | {"needs_float64": any(node.op_type == "Cast" for node in model.graph.node)}
    (folder / "README.md").write_bytes(renderer(__file__)("README.md", facts).encode())
    write_host(graph, folder)


class Execution:
    def __init__(self, folder: Path, graph: ir.Graph, options: RunOptions) -> None:
        require("the qonnx target", "qonnx")
        from qonnx.core.modelwrapper import ModelWrapper

        self.host = Host(folder, graph)
        with blaming(InputError, f"qonnx cannot load {folder / MODEL}"):
            self.model = ModelWrapper((folder / MODEL).read_bytes())

    def __call__(self, features: np.ndarray) -> Outputs:
        from qonnx.core.onnx_exec import execute_onnx

        inputs = self.host.quantize(features).items()
        with blaming(TargetError, "qonnx failed"):
            rows = [
                execute_onnx(self.model, {port: words[[k]].astype(np.float32) for port, words in inputs})
                for k in range(len(features))
            ]
            return self.host.dequantize({name: np.stack([row[name] for row in rows]) for name in rows[0]})

    def close(self) -> None:
        self.model = None


start = Execution


def runtime(options: RunOptions) -> str:
    require("the qonnx target", "qonnx")
    return f"qonnx {version('qonnx')}, simulated node by node"
