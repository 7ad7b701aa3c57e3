"""A list of ONNX nodes under construction, and the tensors that carry the graph's integers."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from hcompile.compiler import ir

U8, F32, F64 = np.dtype(np.uint8), np.dtype(np.float32), np.dtype(np.float64)


@dataclass(frozen=True, eq=False)
class Carrier:
    """A tensor [N, H, W, C] that holds a value exactly. Bytes hold it less `offset`, which is one number a channel."""

    name: str
    dtype: np.dtype
    offset: np.ndarray | None = None


def exact_type(magnitude: float) -> np.dtype:
    return F32 if magnitude <= ir.FLOAT32_LIMIT else F64


def ints(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


def compact(values: Any, dtype: np.dtype) -> np.ndarray:
    """A scalar where all are equal: ONNX Runtime's loops are fastest on those."""
    array = np.asarray(values, dtype)
    return np.asarray(array.flat[0]) if (array == array.flat[0]).all() else array


class Nodes:
    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: dict[tuple[str, tuple[int, ...], bytes], TensorProto] = {}
        self.scope = "input"
        self._converted: dict[tuple[str, np.dtype], str] = {}

    def __call__(self, kind: str, *inputs: str | np.ndarray | np.generic, name: str = "", **attributes: Any) -> str:
        name = name or f"{self.scope}_{kind}_{len(self.nodes)}"
        sources = [each if isinstance(each, str) else self._constant(np.asarray(each)) for each in inputs]
        self.nodes.append(helper.make_node(kind, sources, [name], name, **attributes))
        return name

    def cast(self, x: str, dtype: Any) -> str:
        return self("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def affine(self, x: str, dtype: np.dtype, gain: Any = 1, bias: Any = 0) -> str:
        if np.any(gain != 1):
            x = self("Mul", x, compact(gain, dtype))
        return self("Add", x, compact(bias, dtype)) if np.any(bias) else x

    def real(self, x: Carrier, dtype: np.dtype) -> str:
        """The value itself, in a float type."""
        if x.dtype == dtype:
            return x.name
        if (x.name, dtype) not in self._converted:
            if x.offset is None:
                converted = self.cast(x.name, dtype)
            elif dtype == F32 and (x.offset == -128).all():
                # ONNX Runtime repeats a DequantizeLinear for each reader; Flatten is free and hides them from it.
                flat = self("Flatten", self("DequantizeLinear", x.name, np.float32(1), np.uint8(128)), axis=3)
                converted = self("Reshape", flat, self("Shape", x.name))
            else:
                converted = self.affine(self.cast(x.name, dtype), dtype, bias=x.offset)
            self._converted[x.name, dtype] = converted
        return self._converted[x.name, dtype]

    def _constant(self, array: np.ndarray) -> str:
        key = (array.dtype.str, array.shape, array.tobytes())
        if key not in self.constants:
            self.constants[key] = numpy_helper.from_array(array, f"constant_{len(self.constants)}")
        return self.constants[key].name
