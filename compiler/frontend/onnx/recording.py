"""Runs an ONNX graph on shapes alone, and records torch's calls as `torch.export` would have."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx import numpy_helper, shape_inference
from onnx.reference import ReferenceEvaluator
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from hcompile.compiler.frontend.exported.calls import (
    DTYPES,
    MISFITS,
    NO_RULE,
    Call,
    Unsupported,
    limit_elements,
    naming_op,
)
from hcompile.compiler.frontend.onnx.file import MAX_BYTES, STANDARD_DOMAINS, needed_nodes
from hcompile.compiler.frontend.onnx.nodes import Node, Operand
from hcompile.compiler.frontend.onnx.rules import RULES
from hcompile.errors import InputError

MAX_CONSTANT = 2**26  # elements that one node may compute
MAX_HELD = 2 * MAX_BYTES  # of all constants, as computed and as used
CHOOSING = "it chooses among boxes, which is the decoder's work; {stop}"
ROUNDED = "the model is quantized already; give the float model"
REASONS = {
    **dict.fromkeys(("NonMaxSuppression", "TopK", "NonZero", "ArgMax", "Compress"), CHOOSING),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"), ROUNDED),
}


class Recorder(TorchDispatchMode):
    """Lists each call that reads a meta tensor. Other calls are on constants, and simply run."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.constants: dict[str, torch.Tensor] = {}
        self.names: dict[torch.Tensor, str] = {}
        self.label = self.op_type = ""
        self.held = 0

    def hold(self, size: int) -> None:
        """Counts a constant's bytes. Each is within its own limit, but a small file can compute or copy many."""
        self.held += size
        if self.held > MAX_HELD:
            raise Unsupported(f"the model's constants come to more than {MAX_HELD >> 20:,} MiB")

    def name_of(self, tensor: torch.Tensor) -> str:
        if tensor not in self.names:
            self.names[tensor] = name = f"{self.label}:{len(self.names)}"
            if not tensor.is_meta:
                self.constants[name] = tensor
                self.hold(tensor.nbytes)
        return self.names[tensor]

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not any(isinstance(each, torch.Tensor) and each.is_meta for each in tree_leaves((args, kwargs))):
            return function(*args, **kwargs or {})
        given = dict(zip((each.name for each in function._schema.arguments), args, strict=False)) | (kwargs or {})
        arguments = {name: self._encoded(each) for name, each in given.items()}
        args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, kwargs or {}))
        result = function(*args, **kwargs)
        limit_elements(*(each.numel() for each in tree_leaves(result)))
        results: list[str | None] = [self.name_of(each) for each in tree_leaves(result)]
        self.calls.append(Call(str(function), arguments, results, self.label, f"an ONNX {self.op_type}"))
        return result

    def _encoded(self, argument: Any) -> Any:
        match argument:
            case torch.Tensor():
                return {"ref": self.name_of(argument)}
            case torch.dtype():
                return {"dtype": next(code for code, dtype in DTYPES.items() if dtype == argument)}
            case list() | tuple():
                return list(map(self._encoded, argument))
        return argument


def record(
    model: onnx.ModelProto, inputs: Mapping[str, torch.Tensor], outputs: Sequence[str]
) -> tuple[Recorder, list[torch.Tensor]]:
    """`inputs` are meta tensors. Nodes that the outputs do not need are not looked at."""
    opset = next(each.version for each in model.opset_import if each.domain in STANDARD_DOMAINS)
    recorder = Recorder()
    recorder.names = {tensor: name for name, tensor in inputs.items()}
    # Without gradients, torch hands over composite ops such as conv2d whole.
    with torch.inference_mode(), recorder:
        results = _run(model.graph, dict(inputs), outputs, opset, recorder)
    if fixed := [name for name, result in zip(outputs, results, strict=True) if not isinstance(result, torch.Tensor)]:
        raise InputError(f"its output {fixed[0]} does not depend on its input; leave it out with --outputs")
    return recorder, results


def _run(
    graph: onnx.GraphProto, outer: dict[str, Operand], outputs: Sequence[str], opset: int, recorder: Recorder
) -> list[Any]:
    values = {"": None} | outer | {each.name: numpy_helper.to_array(each) for each in graph.initializer}
    counts: Counter[str] = Counter()
    for proto in needed_nodes(graph.node, outputs):
        counts[proto.op_type] += 1
        label = proto.name or f"{proto.op_type}_{counts[proto.op_type]}"
        recorder.label, recorder.op_type = label, proto.op_type
        with naming_op(proto.op_type, label):
            if unknown := [name for name in proto.input if name not in values]:
                raise Unsupported(f"it reads {unknown[0]}, which is no input, weight or supported result before it")
            node = Node(proto, [values[name] for name in proto.input], opset)
            if proto.op_type == "If":
                branch = node.get("then_branch" if node.number("condition", None, 0) else "else_branch")
                results = _run(branch, values, [each.name for each in branch.output], opset, recorder)
            else:
                results = list(_apply(node))
                recorder.hold(sum(each.nbytes for each in results if isinstance(each, np.ndarray)))
        values |= {name: each for name, each in zip(proto.output, results, strict=False) if name}
    if missing := [name for name in outputs if name not in values]:
        raise InputError(f"cannot compile {missing[0]}, which is only a by-product of its op")
    return [values[name] for name in outputs]


def _apply(node: Node) -> Sequence[Operand]:
    kind, first = node.proto.op_type, next(iter(node.operands), None)
    if node.proto.domain not in STANDARD_DOMAINS:
        raise Unsupported(f"it is of the domain {node.proto.domain}, and only standard ops are supported")
    if kind in ("Shape", "Size") and first is not None:
        shape = np.array(first.shape, np.int64)
        return [shape[node.get("start") : node.get("end")] if kind == "Shape" else np.array(shape.prod())]
    if not any(isinstance(each, torch.Tensor) for each in node.operands):
        return _folded(node)
    if kind == "CastLike" and isinstance(first, np.ndarray):
        return [first.astype(np.float32)]
    if kind not in RULES:
        stop = "name the tensors before it with --outputs"
        raise Unsupported(REASONS.get(kind, f"{NO_RULE}. If it is part of decoding, {stop}").format(stop=stop))
    try:
        result = RULES[kind](node)
    except MISFITS:
        _check_schema(node)
        raise
    results = [result] if isinstance(result, torch.Tensor) else result
    return [each if each.is_meta else each.numpy() for each in results]


def _check_schema(node: Node) -> None:
    """ONNX's checker names a missing input or a wrong attribute better than the rule that it broke."""
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, dict.fromkeys(STANDARD_DOMAINS, node.opset)
    try:
        onnx.checker.check_node(node.proto, context)
    except onnx.checker.ValidationError as error:
        raise Unsupported(str(error)) from error


def _folded(node: Node) -> Sequence[np.ndarray]:
    """By ONNX's own reference code, once its shape inference has shown that the result is not huge."""
    proto = node.proto
    given: dict[str, Any] = {name: x for name, x in zip(proto.input, node.operands, strict=True) if name}
    if proto.op_type in ("Loop", "Scan") or proto.op_type.startswith("Random"):
        raise Unsupported(NO_RULE)
    types = {
        name: onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in given.items()
    }
    small = {name: numpy_helper.from_array(x) for name, x in given.items() if x.ndim < 2 and x.size <= 64}
    try:
        inferred = shape_inference.infer_node_outputs(
            onnx.defs.get_schema(proto.op_type, node.opset), proto, types, small
        )
    except (shape_inference.InferenceError, onnx.checker.ValidationError, onnx.defs.SchemaError) as error:
        raise Unsupported(str(error)) from error
    if any(math.prod(x.dim_value for x in each.tensor_type.shape.dim) > MAX_CONSTANT for each in inferred.values()):
        raise Unsupported(f"a computed constant may have {MAX_CONSTANT:,} elements")
    # As a graph, since the evaluator runs a lone node at the newest opset.
    inputs, outputs = (list(map(onnx.helper.make_empty_tensor_value_info, x)) for x in (given, proto.output))
    evaluator = ReferenceEvaluator(onnx.helper.make_graph([proto], "constant", inputs, outputs), {"": node.opset})
    return [np.asarray(each) for each in evaluator.run(None, given)]
