"""An ONNX file, opened: what it takes and gives, and its run in ONNX Runtime. This needs no torch."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
from google.protobuf.message import DecodeError
from onnx import helper, inliner, numpy_helper
from onnx.external_data_helper import ExternalDataInfo, _get_all_tensors, uses_external_data

from hcompile.errors import InputError, blaming, did_you_mean, reading
from hcompile.settings import Origin

FIRST_OPSET = 9
MAX_BYTES = 1 << 30
MAX_NODES = 50_000
STANDARD_DOMAINS = ("", "ai.onnx")
FLOATS = ("float32", "float16", "float64")


class Declared(NamedTuple):
    dtype: Any
    shape: list[int | str | None]  # a size, the name of an open one, or None; empty if the file gives no shape


class OnnxFile:
    """`outputs` names the tensors to stop at, which may lie inside the model. By default they are its own outputs."""

    def __init__(self, path: Path, outputs: Sequence[str] | None = None) -> None:
        self.path = path
        with reading(path, DecodeError, onnx.checker.ValidationError, RuntimeError, LookupError, TypeError):
            self.model = _load(path)
            graph = self.model.graph
            weights = {each.name for each in graph.initializer}  # which older exporters list as inputs too
            self.inputs = {
                each.name: _declared(each, (*FLOATS, "uint8")) for each in graph.input if each.name not in weights
            }
            self.origin = _origin(path, self.model)
            made = {name for node in graph.node for name in node.output}
            for name in set(outputs or ()) - made:
                raise ValueError(f"it has no tensor {name} for --outputs{did_you_mean(name, made)}")
            _stop_at(graph, outputs or [each.name for each in graph.output])
            self.outputs = {each.name: _declared(each, None) for each in graph.output}

    @cached_property
    def session(self) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        with blaming(InputError, f"ONNX Runtime cannot load {self.path}"):
            return onnxruntime.InferenceSession(self.model.SerializeToString(), options, ["CPUExecutionProvider"])

    def __call__(self, *inputs: np.ndarray) -> tuple[np.ndarray, ...]:
        """Any number of images. One at a time, since files often declare an open batch and then reshape for one."""
        first = next(iter(self.inputs.values())).shape[:1]
        batch = first[0] if first and isinstance(first[0], int) else 1
        results = []
        for image in zip(*inputs, strict=True):
            feed = {
                name: np.repeat(x[None], batch, axis=0).astype(tensor.dtype)
                for (name, tensor), x in zip(self.inputs.items(), image, strict=True)
            }
            with blaming(InputError, f"ONNX Runtime cannot run {self.path}"):
                results.append([y[: len(y) // batch] for y in self.session.run(None, feed)])
        return tuple(map(np.concatenate, zip(*results, strict=True)))


def _load(path: Path) -> onnx.ModelProto:
    too_large = ValueError(f"with its side files, it is larger than {MAX_BYTES >> 20} MiB")
    if path.stat().st_size > MAX_BYTES:
        raise too_large
    model = onnx.load(path, "protobuf", load_external_data=False)
    if not model.graph.node:
        raise ValueError("it holds no ONNX graph")
    if path.stat().st_size + sum(_side_bytes(each, path.parent) for each in _get_all_tensors(model)) > MAX_BYTES:
        raise too_large
    opset = next((each.version for each in model.opset_import if each.domain in STANDARD_DOMAINS), 0)
    if opset < FIRST_OPSET:
        raise ValueError(f"its opset is {opset}, and hcompile reads {FIRST_OPSET} and later; export it again")
    if _node_count(model) > MAX_NODES:
        raise ValueError(f"it has more than {MAX_NODES:,} nodes")
    onnx.load_external_data_for_model(model, str(path.parent))
    return inliner.inline_local_functions(model) if model.functions else model


def _side_bytes(tensor: onnx.TensorProto, folder: Path) -> int:
    """What onnx would read for it. That need not agree with its shape."""
    if not uses_external_data(tensor) or not (side := folder / (place := ExternalDataInfo(tensor)).location).is_file():
        return 0
    return max(place.length or 0, 0) or max(side.stat().st_size - (place.offset or 0), 0)


def _origin(path: Path, model: onnx.ModelProto) -> Origin:
    """Its hash covers the weights in side files too."""
    inner = (each.t for node in model.graph.node for each in node.attribute if each.HasField("t"))
    weights = [x for x in map(numpy_helper.to_array, (*model.graph.initializer, *inner)) if x.dtype.kind == "f"]
    digest = hashlib.sha256(model.SerializeToString(deterministic=True)).hexdigest()
    return Origin(str(path), digest, sum(x.size for x in weights), sum(int(np.count_nonzero(x)) for x in weights))


def _node_count(model: onnx.ModelProto) -> int:
    """With its functions written out."""
    functions = {(each.domain, each.name): each.node for each in model.functions}
    sizes: dict[tuple[str, str], int] = {}

    def size(node: onnx.NodeProto) -> int:
        if (key := (node.domain, node.op_type)) in functions and key not in sizes:
            sizes[key] = sum(map(size, functions[key]))
        return sizes.get(key, 1) + sum(size(inner) for each in node.attribute for inner in each.g.node)

    return sum(map(size, model.graph.node))


def _stop_at(graph: onnx.GraphProto, names: Sequence[str]) -> None:
    """Nodes that these do not need are dropped, since ONNX Runtime would run them, whatever they cost."""
    own = {each.name: each for each in graph.output}
    ends = [own.get(name) or helper.make_empty_tensor_value_info(name) for name in dict.fromkeys(names)]
    kept = onnx.GraphProto(node=needed_nodes(graph.node, names), output=ends)
    for field in ("node", "output"):
        graph.ClearField(field)
    graph.MergeFrom(kept)


def needed_nodes(nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> list[onnx.NodeProto]:
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if wanted.intersection(filter(None, node.output)):
            kept.append(node)
            wanted.update(_reads(node))
    return kept[::-1]


def _reads(node: onnx.NodeProto) -> list[str]:
    """A branch may read any name around it."""
    return [*node.input, *(name for each in node.attribute for part in each.g.node for name in _reads(part))]


def _declared(value: onnx.ValueInfoProto, allowed: Sequence[str] | None) -> Declared:
    tensor = value.type.tensor_type
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type).name if tensor.elem_type else None
    if allowed and dtype not in allowed:
        raise ValueError(f"its input {value.name} is {dtype or 'no tensor'}; hcompile takes {', '.join(allowed)}")
    shape = [each.dim_value if each.dim_value > 0 else each.dim_param or None for each in tensor.shape.dim]
    return Declared(dtype or "float32", shape)
