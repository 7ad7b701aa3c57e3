"""Writes the folder, and runs it."""

import math
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.interpreter import Outputs
from hcompile.errors import InputError, TargetError, blaming
from hcompile.targets.base import Description, RunOptions

OPS, FOLLOWS_SPECS = ir.OPS, True
MODEL = "model.onnx"
FEATURES_AT_ONCE = 2**21  # small images share the cost of starting each node; more than this leaves the cache


def emit(graph: ir.Graph, description: Description, options: None, folder: Path) -> None:
    from hcompile.targets.onnx_int8.model import build_model

    (folder / MODEL).write_bytes(build_model(graph).SerializeToString())
    shutil.copyfile(Path(__file__).with_name("README.md"), folder / "README.md")


class Session:
    def __init__(self, folder: Path, graph: ir.Graph, options: RunOptions) -> None:
        import onnxruntime

        tuning = onnxruntime.SessionOptions()
        tuning.intra_op_num_threads = options.threads or 0
        tuning.log_severity_level = 4
        # Idle threads otherwise spin on, and slow whatever the caller does between runs.
        tuning.add_session_config_entry("session.force_spinning_stop", "1")
        with blaming(InputError, f"ONNX Runtime cannot load {folder / MODEL}"):
            self.session = onnxruntime.InferenceSession((folder / MODEL).read_bytes(), tuning, ["CPUExecutionProvider"])
        self.feeder = _Feeder(graph)

    def __call__(self, *inputs: np.ndarray) -> Outputs:
        with blaming(TargetError, "ONNX Runtime failed"):
            return self.feeder.run(self.session, None, inputs)

    def close(self) -> None:
        self.session = None


class _Feeder:
    """Hands a session any number of images: a few at a time, or just as many as a model of fixed batch takes."""

    def __init__(self, graph: ir.Graph) -> None:
        inputs = graph.inputs.values()
        self.names = [graph.specs[op.name].name if op.name in graph.specs else op.name for op in inputs]
        spec, size = graph.specs.get(graph.inputs[0].name), sum(math.prod(op.grid) * len(op.scale) for op in inputs)
        self.rows = spec.shape[0] if spec else 1  # of the first input, for one image
        self.fixed = spec.batch // self.rows if spec and isinstance(spec.batch, int) else 0
        self.count = self.fixed or max(1, FEATURES_AT_ONCE // size)

    def run(self, session: Any, outputs: list[str] | None, inputs: Sequence[np.ndarray]) -> Outputs:
        images, runs = len(inputs[0]) // self.rows, []
        for first in range(0, images, self.count):
            given = min(self.count, images - first)
            parts = [x[first * len(x) // images : (first + given) * len(x) // images] for x in inputs]
            if given < self.fixed:
                parts = [np.resize(x, (len(x) // given * self.fixed, *x.shape[1:])) for x in parts]
            found = session.run(outputs, dict(zip(self.names, parts, strict=True)))
            runs.append([y[: len(y) * given // (self.fixed or given)] for y in found])
        return tuple(runs[0] if len(runs) == 1 else map(np.concatenate, zip(*runs, strict=True)))


start = Session


def runtime(options: RunOptions) -> str:
    import onnxruntime

    return f"onnxruntime {onnxruntime.__version__}"


def trace(folder: Path, graph: ir.Graph, *inputs: np.ndarray) -> dict[ir.Value, np.ndarray]:
    """Runs the shipped model with the tensors that encode the graph's values as further outputs."""
    import onnx
    import onnxruntime

    from hcompile.targets.onnx_int8.model import Emitter
    from hcompile.targets.onnx_int8.saturation import without_branches

    model = without_branches(onnx.load(folder / MODEL))
    present = {name for node in model.graph.node for name in node.output}
    tensors = {value: each for value, each in Emitter(graph).exact.items() if each.name in present}
    if not (names := list(dict.fromkeys(each.name for each in tensors.values()))):
        return {}
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    found = dict(zip(names, _Feeder(graph).run(session, names, inputs), strict=True))
    return {value: found[each.name].astype(float) * each.step + each.offset for value, each in tensors.items()}
