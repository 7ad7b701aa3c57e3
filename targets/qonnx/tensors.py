"""A QONNX graph under construction: tensors of integers in float containers, each with its shape and its datatype."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper

from hcompile.compiler.ir.ranges import signed_bits

DOMAIN = "qonnx.custom_op.general"
NHWC = ["N", "H", "W", "C"]
F32, I64 = np.dtype(np.float32), np.dtype(np.int64)

Bounds = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True, eq=False)
class Tensor:
    """`bounds` are the least and the greatest value: one for each channel, or one for all."""

    name: str
    shape: tuple[int, ...]
    container: np.dtype
    bounds: Bounds

    @property
    def datatype(self) -> str:
        low, high = int(self.bounds[0].min()), int(self.bounds[1].max())
        if low < 0:
            return f"INT{max(signed_bits(low, high), 2)}"
        return f"UINT{high.bit_length()}" if high > 1 else "BINARY"


class Tensors:
    def __init__(self) -> None:
        self.graph = onnx.GraphProto(name="head")
        self.scope = ""

    def input(self, name: str, shape: tuple[int, ...], bounds: Bounds) -> Tensor:
        return self._declare(Tensor(name, shape, F32, bounds), self.graph.input, NHWC)

    def output(self, name: str, x: Tensor) -> None:
        self.graph.node.append(helper.make_node("Identity", [self.cast(x, F32).name], [name], name))
        self._declare(Tensor(name, x.shape, F32, x.bounds), self.graph.output, NHWC)

    def constant(self, values: ArrayLike, container: np.dtype, bounds: Bounds | None = None) -> Tensor:
        """Never shared between nodes, since FINN's transformations rewrite constants in place."""
        array, name = np.asarray(values), f"{self.scope}_constant_{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(array.astype(container), name))
        return self._declare(Tensor(name, array.shape, container, bounds or (array, array)), self.graph.value_info)

    def node(
        self,
        kind: str,
        inputs: list[Tensor],
        bounds: Bounds,
        shape: tuple[int, ...] | None = None,
        container: np.dtype | None = None,
        layout: list[str] = NHWC,
        **attributes: Any,
    ) -> Tensor:
        """The result has the first input's shape and container, unless they are given."""
        # qonnx's transformations rename only the first use of a tensor in a node.
        inputs = [
            self.node("Identity", [x], x.bounds) if x.name in {y.name for y in inputs[:k]} else x
            for k, x in enumerate(inputs)
        ]
        name, first = f"{self.scope}_{kind}_{len(self.graph.node)}", inputs[0]
        result = Tensor(name, shape or first.shape, container or first.container, bounds)
        if kind == "MultiThreshold":
            attributes |= {"domain": DOMAIN, "out_dtype": result.datatype, "data_layout": "NHWC"}
        self.graph.node.append(helper.make_node(kind, [x.name for x in inputs], [name], name, **attributes))
        return self._declare(result, self.graph.value_info, layout)

    def cast(self, x: Tensor, container: np.dtype) -> Tensor:
        if x.container == container:
            return x
        return self.node("Cast", [x], x.bounds, container=container, to=helper.np_dtype_to_tensor_dtype(container))

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        bounds = a.bounds[0] + b.bounds[0], a.bounds[1] + b.bounds[1]
        return self.node("Add", [a, b], bounds, np.broadcast_shapes(a.shape, b.shape))

    def multiply(self, a: Tensor, b: Tensor, bounds: Bounds | None = None) -> Tensor:
        corners = np.array([one * other for one in a.bounds for other in b.bounds])
        bounds = bounds or (corners.min(axis=0), corners.max(axis=0))
        return self.node("Mul", [a, b], bounds, np.broadcast_shapes(a.shape, b.shape))

    def affine(self, x: Tensor, gain: ArrayLike = 1, bias: ArrayLike = 0) -> Tensor:
        if np.any(np.not_equal(gain, 1)) or np.size(gain) > x.shape[-1]:
            x = self.multiply(x, self.constant(gain, x.container))
        return self.add(x, self.constant(bias, x.container)) if np.any(bias) else x

    def widened(self, x: Tensor) -> Tensor:
        """The same values, which qonnx takes for INT32 once a signed 1 has multiplied them."""
        return self.multiply(x, self.constant(1, x.container, bounds=(np.array(-1), np.array(1))), x.bounds)

    def count_reached(self, x: Tensor, thresholds: np.ndarray, base: int = 0) -> Tensor:
        bounds = np.array([base]), np.array([base + len(thresholds)])
        table = self.constant(thresholds[None], x.container)
        return self.node("MultiThreshold", [x, table], bounds, out_bias=float(base))

    def _declare(self, x: Tensor, place: Any, layout: list[str] | None = None) -> Tensor:
        place.append(helper.make_tensor_value_info(x.name, helper.np_dtype_to_tensor_dtype(x.container), x.shape))
        notes = self.graph.quantization_annotation.add(tensor_name=x.name).quant_parameter_tensor_names
        notes.add(key="finn_datatype", value=x.datatype)
        if layout:
            notes.add(key="tensor_layout", value=str(layout))
        return x
