"""An ONNX model under construction, for the targets that write one."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

Operand: TypeAlias = str | np.ndarray | np.generic  # a tensor's name, or a constant


def ints(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


class OnnxBuilder:
    """Calling it adds a node and returns its output's name. Equal nodes and equal constants are made once."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: dict[tuple[str, tuple[int, ...], bytes], TensorProto] = {}
        self.scope = "input"
        self._made: dict[bytes, list[str]] = {}

    def __call__(self, kind: str, *inputs: Operand, name: str = "", **attributes: Any) -> str:
        return self.add(kind, *inputs, name=name, **attributes)[0]

    def add(self, kind: str, *inputs: Operand, name: str = "", outputs: int = 1, **attributes: Any) -> Sequence[str]:
        sources = [each if isinstance(each, str) else self._constant(np.asarray(each)) for each in inputs]
        node = helper.make_node(kind, sources, [], name, **attributes)
        key = node.SerializeToString()
        if key not in self._made:
            node.name = name or f"{self.scope}_{kind}_{len(self.nodes)}"
            self._made[key] = [node.name, *(f"{node.name}_{number}" for number in range(1, outputs))]
            node.output.extend(self._made[key])
            self.nodes.append(node)
        return self._made[key]

    def cast(self, x: str, dtype: np.dtype) -> str:
        return self("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype))

    def model(
        self, inputs: Sequence[ValueInfoProto], outputs: Sequence[ValueInfoProto], opsets: dict[str, int]
    ) -> onnx.ModelProto:
        """With only what the outputs need, and at the oldest IR version that has these opsets, by domain."""
        live = {each.name for each in outputs}
        for node in reversed(self.nodes):
            if live.intersection(node.output):
                inner = [each for attribute in node.attribute for each in attribute.g.node]
                live.update(name for each in (node, *inner) for name in each.input)
        nodes = [node for node in self.nodes if live.intersection(node.output)]
        constants = [constant for constant in self.constants.values() if constant.name in live]
        imports = [helper.make_opsetid(*each) for each in opsets.items()]
        return helper.make_model(
            helper.make_graph(nodes, "head", inputs, outputs, constants),
            opset_imports=imports,
            ir_version=helper.find_min_ir_version_for(imports, ignore_unknown=True),
            producer_name="hcompile",
        )

    def _constant(self, array: np.ndarray) -> str:
        key = (array.dtype.str, array.shape, array.tobytes())
        if key not in self.constants:
            self.constants[key] = numpy_helper.from_array(array, f"constant_{len(self.constants)}")
        return self.constants[key].name


def float_batch(name: str, shape: Iterable[int]) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N", *shape])
