"""A QONNX graph under construction: tensors of integers in float containers, each with its shape and its datatype."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper

from hcompile.compiler.ir.ranges import signed_bits
from hcompile.targets.onnx_builder import OnnxBuilder

DOMAIN = "qonnx.custom_op.general"
OPSETS = {"": 13, DOMAIN: 1}
F32, I64 = np.dtype(np.float32), np.dtype(np.int64)

Bounds = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True, eq=False)
class Tensor:
    """`bounds` are the least and the greatest value: one for each channel, or one for all."""

    name: str
    shape: tuple[int, ...]
    container: np.dtype
    bounds: Bounds
    layout: str = "NHWC"

    @property
    def datatype(self) -> str:
        low, high = int(self.bounds[0].min()), int(self.bounds[1].max())
        if low < 0:
            return f"INT{max(signed_bits(low, high), 2)}"
        return f"UINT{high.bit_length()}" if high > 1 else "BINARY"

    @property
    def info(self) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(self.name, helper.np_dtype_to_tensor_dtype(self.container), self.shape)


class Tensors:
    def __init__(self) -> None:
        self.builder = OnnxBuilder()
        self.made: dict[str, Tensor] = {}

    def model(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> onnx.ModelProto:
        model = self.builder.model([x.info for x in inputs], [x.info for x in outputs], OPSETS)
        graph, ports = model.graph, {x.name: x for x in (*inputs, *outputs)}
        names = [*(x.name for x in graph.initializer), *(name for node in graph.node for name in node.output)]
        inner = [self.made[name] for name in names if name not in ports]
        graph.value_info.extend(x.info for x in inner)
        for x in (*ports.values(), *inner):
            notes = graph.quantization_annotation.add(tensor_name=x.name).quant_parameter_tensor_names
            notes.add(key="finn_datatype", value=x.datatype)
            if x.layout:
                notes.add(key="tensor_layout", value=str(list(x.layout)))
        return model

    def constant(self, values: ArrayLike, container: np.dtype, bounds: Bounds | None = None) -> Tensor:
        """Never shared between nodes, since FINN's transformations rewrite constants in place."""
        array, name = np.asarray(values), f"{self.builder.scope}_constant_{len(self.made)}"
        self.builder.constants[name, (), b""] = numpy_helper.from_array(array.astype(container), name)
        return self.made.setdefault(name, Tensor(name, array.shape, container, bounds or (array, array), ""))

    def node(self, kind: str, inputs: Sequence[Tensor], like: Tensor, **attributes: Any) -> Tensor:
        """The result is `like` under a new name."""
        # qonnx's transformations rename only the first use of a tensor in a node.
        names = [x.name for x in inputs]
        names = [self.copy(x).name if x.name in names[:k] else x.name for k, x in enumerate(inputs)]
        name = self.builder(kind, *names, **attributes)
        return self.made.setdefault(name, replace(like, name=name))

    def copy(self, x: Tensor, name: str = "") -> Tensor:
        """A Reshape, which is only wires. FINN removes an Identity, and cannot do so everywhere."""
        return self.node("Reshape", [x, self.constant(x.shape, I64)], x, name=name)

    def split(self, x: Tensor, sizes: Sequence[int]) -> list[Tensor]:
        names = self.builder.add("Split", x.name, self.constant(sizes, I64).name, outputs=len(sizes), axis=3)
        parts = (replace(x, name=name, shape=(*x.shape[:3], size)) for name, size in zip(names, sizes, strict=True))
        return [self.made.setdefault(part.name, part) for part in parts]

    def cast(self, x: Tensor, container: np.dtype) -> Tensor:
        if x.container == container:
            return x
        return self.node("Cast", [x], replace(x, container=container), to=helper.np_dtype_to_tensor_dtype(container))

    def transpose(self, x: Tensor, layout: str) -> Tensor:
        order = [x.layout.index(axis) for axis in layout]
        result = replace(x, shape=tuple(x.shape[axis] for axis in order), layout=layout)
        return self.node("Transpose", [x], result, perm=order)

    def matmul(self, x: Tensor, matrix: np.ndarray, bounds: Bounds) -> Tensor:
        result = replace(x, shape=(*x.shape[:-1], len(matrix)), bounds=bounds)
        return self.node("MatMul", [x, self.constant(matrix.T, x.container)], result)

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        """FINN sizes INTn + UINTn a bit too narrow, and UINTn + INTn rightly. So the larger operand goes first."""
        bounds = a.bounds[0] + b.bounds[0], a.bounds[1] + b.bounds[1]
        result = replace(a, shape=np.broadcast_shapes(a.shape, b.shape), bounds=bounds)
        if b.layout:
            return self.node("Add", sorted((a, b), key=lambda x: -x.bounds[1].max()), result)
        # A constant must come second. Where that could overflow, it is added in two parts, which a Concat keeps apart.
        top = 2 ** int(b.bounds[1].max()).bit_length()
        if b.bounds[0].min() > 0 and a.bounds[1].max() < top // 2 and bounds[1].max() >= top:
            lowered = self.affine(a, bias=b.bounds[0] - top)
            a, b = self.node("Concat", [lowered], lowered, axis=3), self.constant(top, a.container)
        return self.node("Add", [a, b], result)

    def multiply(self, a: Tensor, b: Tensor, bounds: Bounds | None = None) -> Tensor:
        corners = np.array([one * other for one in a.bounds for other in b.bounds])
        bounds = bounds or (corners.min(axis=0), corners.max(axis=0))
        return self.node("Mul", [a, b], replace(a, shape=np.broadcast_shapes(a.shape, b.shape), bounds=bounds))

    def affine(self, x: Tensor, gain: ArrayLike = 1, bias: ArrayLike = 0) -> Tensor:
        if np.any(np.not_equal(gain, 1)):
            x = self.multiply(x, self.constant(gain, x.container))
        return self.add(x, self.constant(bias, x.container)) if np.any(bias) else x

    def widened(self, x: Tensor) -> Tensor:
        """The same values, which qonnx takes for INT32 once a signed 1 has multiplied them."""
        return self.multiply(x, self.constant(1, x.container, bounds=(np.array(-1), np.array(1))), x.bounds)

    def count_reached(self, x: Tensor, thresholds: np.ndarray, base: int = 0) -> Tensor:
        """`thresholds` is one row for all channels, or a row for each."""
        count = replace(x, bounds=(np.array([base]), np.array([base + thresholds.shape[-1]])))
        form = {"domain": DOMAIN, "out_dtype": count.datatype, "out_bias": float(base), "data_layout": "NHWC"}
        return self.node("MultiThreshold", [x, self.constant(np.atleast_2d(thresholds), x.container)], count, **form)
