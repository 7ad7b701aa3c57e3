"""An ONNX model under construction, for the targets that write one."""

from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from hcompile.compiler import ir

Operand: TypeAlias = str | np.ndarray | np.generic  # a tensor's name, or a constant


def ints(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


class OnnxBuilder:
    """Calling it adds a node and returns its output's name. Equal nodes and equal constants are made once.

    The names that it makes up start with `prefix`, and are none of the `reserved` ones.
    """

    def __init__(self, reserved: Collection[str] = (), prefix: str = "") -> None:
        self.reserved, self.prefix = reserved, prefix
        self.nodes: list[NodeProto] = []
        self.constants: dict[tuple[str, tuple[int, ...], bytes], TensorProto] = {}
        self.scope = "input"
        self._made: dict[bytes, list[str]] = {}

    def __call__(self, kind: str, *inputs: Operand, name: str = "", **attributes: Any) -> str:
        return self.add(kind, *inputs, name=name, **attributes)[0]

    def add(
        self, kind: str, *inputs: Operand, name: str = "", note: str = "", outputs: int = 1, **attributes: Any
    ) -> Sequence[str]:
        """Without a `name` it makes one up, which ends in the `note`."""
        sources = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        node = helper.make_node(kind, sources, [], name, **attributes)
        key = node.SerializeToString()
        if key not in self._made:
            node.name = name or self.unreserved(f"{self.scope}_{kind}_{len(self.nodes)}{note}")
            self._made[key] = [node.name, *(self.unreserved(f"{node.name}_{k}") for k in range(1, outputs))]
            node.output.extend(self._made[key])
            self.nodes.append(node)
        return self._made[key]

    def unreserved(self, name: str) -> str:
        return self.unreserved(name + "_") if self.prefix + name in self.reserved else self.prefix + name

    def cast(self, x: str, dtype: np.dtype) -> str:
        return self("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype))

    def max_pool(self, window: ir.Window, x: str, grid: ir.Grid) -> str:
        """Of [N, C, H, W]."""
        if np.less([window.before, window.after], window.kernel).all():  # else ONNX Runtime refuses it
            return self("MaxPool", x, **window_attributes(window))
        for axis, index in enumerate(window.inner_taps(grid), start=2):
            x = self("ReduceMax", self("Gather", x, index, axis=axis), axes=[axis], keepdims=0)
        return x

    def model(
        self, inputs: Sequence[ValueInfoProto], outputs: Sequence[ValueInfoProto], opsets: dict[str, int]
    ) -> onnx.ModelProto:
        """With only what the outputs need, and at the oldest IR version that has these opsets, by domain."""
        live = {each.name for each in outputs}
        for node in reversed(self.nodes):
            if live.intersection(node.output):
                live.update(inputs_of(node))
        nodes = [node for node in self.nodes if live.intersection(node.output)]
        constants = [constant for constant in self.constants.values() if constant.name in live]
        imports = [helper.make_opsetid(*each) for each in opsets.items()]
        return helper.make_model(
            helper.make_graph(nodes, "head", inputs, outputs, constants),
            opset_imports=imports,
            ir_version=helper.find_min_ir_version_for(imports, ignore_unknown=True),
            producer_name="hcompile",
        )

    def constant(self, values: np.ndarray | np.generic) -> str:
        array = np.asarray(values)
        key = (array.dtype.str, array.shape, array.tobytes())
        if key not in self.constants:
            self.constants[key] = numpy_helper.from_array(array, self.unreserved(f"constant_{len(self.constants)}"))
        return self.constants[key].name


def inputs_of(node: NodeProto) -> list[str]:
    """With all that the graphs inside it read."""
    return [*node.input, *(name for each in node.attribute for inner in each.g.node for name in inputs_of(inner))]


def window_attributes(window: ir.Window) -> dict[str, Any]:
    kernel, stride, dilation, before, after = ([int(side) for side in pair] for pair in window)
    return {"kernel_shape": kernel, "strides": stride, "dilations": dilation, "pads": before + after}
