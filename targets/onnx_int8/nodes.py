"""A list of ONNX nodes under construction."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

Operand: TypeAlias = str | np.ndarray | np.generic  # a tensor's name, or a constant

U8, I32, F32, F64 = map(np.dtype, (np.uint8, np.int32, np.float32, np.float64))
ONE, ZERO = np.float32(1), np.uint8(0)
LIFT = {F32: 3 << 22, F64: 3 << 51}  # around these a float's neighbours lie 1 apart, so adding one rounds
SHORT_SPAN = 256  # the runtime pays about as much to start a broadcast's inner loop as for this many elements


def ints(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


class Nodes:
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

    def by_channel(self, values: Any, dtype: np.dtype, columns: int = 1) -> str | np.ndarray:
        """A constant for tensors [..., columns, channels], shaped so that the runtime's inner loop is long.

        It always has two axes: the optimiser moves a plain scalar into a matrix product, which rounds differently.
        """
        row = np.asarray(values, dtype).reshape(1, -1)
        if (row == row[0, 0]).all():
            return row[:, :1]
        return self("Expand", row, ints(columns, 1)) if columns > 1 and row.size < SHORT_SPAN else row

    def affine(self, x: str, dtype: np.dtype, gain: Any = 1, bias: Any = 0, columns: int = 1) -> str:
        if np.any(gain != 1):
            x = self("Mul", x, self.by_channel(gain, dtype, columns))
        # The optimiser would make an Add the start of a matrix product's sum, where it need not be exact.
        return self("Sub", x, self.by_channel(-bias, dtype, columns)) if np.any(bias) else x

    def for_each(self, x: str, dtype: np.dtype, body: Callable[["Nodes", str], str], shape: list[int]) -> str:
        """`body` on each slice along the first axis of x. Its float32 results, each of `shape`, are stacked."""
        inner = Nodes()
        inner.constants, inner.scope = self.constants, f"{self.scope}_slice_{len(self.nodes)}"
        result = body(inner, inner.scope)
        given = helper.make_tensor_value_info(inner.scope, helper.np_dtype_to_tensor_dtype(dtype), None)
        made = helper.make_tensor_value_info(result, TensorProto.FLOAT, shape)
        graph = helper.make_graph(inner.nodes, inner.scope, [given], [made])
        return self("Scan", x, body=graph, num_scan_inputs=1)

    def needed_for(self, outputs: Iterable[str]) -> tuple[list[NodeProto], list[TensorProto]]:
        live = set(outputs)
        for node in reversed(self.nodes):
            if live.intersection(node.output):
                inner = [each for attribute in node.attribute for each in attribute.g.node]
                live.update(name for each in (node, *inner) for name in each.input)
        return (
            [node for node in self.nodes if live.intersection(node.output)],
            [constant for constant in self.constants.values() if constant.name in live],
        )

    def _constant(self, array: np.ndarray) -> str:
        key = (array.dtype.str, array.shape, array.tobytes())
        if key not in self.constants:
            self.constants[key] = numpy_helper.from_array(array, f"constant_{len(self.constants)}")
        return self.constants[key].name
