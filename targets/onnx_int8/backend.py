"""Writes the folder, and runs it."""

import shutil
from pathlib import Path

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.interpreter import Outputs
from hcompile.errors import InputError, TargetError, blaming
from hcompile.targets.base import Description, RunOptions

MODEL = "model.onnx"
FEATURES_AT_ONCE = 2**21  # small images share the cost of starting each node; more than this leaves the cache


def emit(graph: ir.Graph, description: Description, options: None, folder: Path) -> None:
    from hcompile.targets.onnx_int8.model import build_model

    (folder / MODEL).write_bytes(build_model(graph).SerializeToString())
    shutil.copyfile(Path(__file__).with_name("README.md"), folder / "README.md")


class Session:
    def __init__(self, folder: Path, graph: ir.Graph, options: RunOptions) -> None:
        import onnxruntime

        self.input_name, self.output_names = graph.input.name, list(graph.outputs)
        tuning = onnxruntime.SessionOptions()
        tuning.intra_op_num_threads = options.threads or 0
        tuning.log_severity_level = 4
        # Idle threads otherwise spin on, and slow whatever the caller does between runs.
        tuning.add_session_config_entry("session.force_spinning_stop", "1")
        with blaming(InputError, f"ONNX Runtime cannot load {folder / MODEL}"):
            self.session = onnxruntime.InferenceSession((folder / MODEL).read_bytes(), tuning, ["CPUExecutionProvider"])

    def __call__(self, features: np.ndarray) -> Outputs:
        count = max(1, FEATURES_AT_ONCE * len(features) // features.size)
        with blaming(TargetError, "ONNX Runtime failed"):
            rows = [
                self.session.run(self.output_names, {self.input_name: features[first : first + count]})
                for first in range(0, len(features), count)
            ]
        return tuple(rows[0] if len(rows) == 1 else map(np.concatenate, zip(*rows, strict=True)))

    def close(self) -> None:
        self.session = None


start = Session


def runtime(options: RunOptions) -> str:
    import onnxruntime

    return f"onnxruntime {onnxruntime.__version__}"


def trace(folder: Path, graph: ir.Graph, features: np.ndarray) -> dict[ir.Value, np.ndarray]:
    """Runs the shipped model with the tensors that encode the graph's values as further outputs."""
    import onnx
    import onnxruntime

    from hcompile.targets.onnx_int8.model import Emitter

    model = onnx.load(folder / MODEL)
    present = {name for node in model.graph.node for name in node.output}
    tensors = {value: each for value, each in Emitter(graph).exact.items() if each.name in present}
    if not (names := list(dict.fromkeys(each.name for each in tensors.values()))):
        return {}
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    found = dict(zip(names, session.run(names, {graph.input.name: features}), strict=True))
    return {value: found[each.name].astype(float) * each.step + each.offset for value, each in tensors.items()}
