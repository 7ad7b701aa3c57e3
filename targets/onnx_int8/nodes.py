"""Nodes in the forms that ONNX Runtime runs fastest, and keeps exact."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, helper

from hcompile.targets.onnx_builder import OnnxBuilder, ints
from hcompile.targets.onnx_interface import CHANNELS_FIRST, CHANNELS_LAST

U8, I32, F32, F64 = map(np.dtype, (np.uint8, np.int32, np.float32, np.float64))
ONE, ZERO = np.float32(1), np.uint8(0)
LIFT = {F32: 3 << 22, F64: 3 << 51}  # around these a float's neighbours lie 1 apart, so adding one rounds
REFUSAL = "this model is for ONNX Runtime; for other runtimes compile with --target onnx-qdq"  # errors quote it
SHORT_SPAN = 256  # the runtime pays about as much to start a broadcast's inner loop as for this many elements


class Selection(NamedTuple):
    """Some channels of a tensor of bytes that has `width` of them."""

    name: str
    width: int
    channels: np.ndarray

    @classmethod
    def of(cls, name: str, width: int) -> "Selection":
        return cls(name, width, np.arange(width))

    @property
    def is_slice(self) -> bool:
        return bool((np.diff(self.channels) == 1).all())

    @property
    def is_distinct(self) -> bool:
        return len(np.unique(self.channels)) == len(self.channels)

    def scattered(self, values: np.ndarray) -> np.ndarray:
        """Each of the last axis added in at its channel's place."""
        spread = np.zeros((self.width, *values.T.shape[1:]), values.dtype)
        np.add.at(spread, self.channels, values.T)
        return spread.T


class Nodes(OnnxBuilder):
    def __init__(self, reserved: Collection[str] = ()) -> None:
        super().__init__(reserved)
        self.selections: dict[str, Selection] = {}  # what the tensors that only copy channels are copies of
        self.saturating: set[str] = set()  # the products whose int8 weights are too large for some processors
        self.uncast: dict[str, str] = {}

    def cast(self, x: str, dtype: np.dtype) -> str:
        """To float64 from what a float32 was cast from, which is exact wherever that is, and saves a pass or two."""
        y = super().cast(self.uncast.get(x, x) if dtype == F64 else x, dtype)
        if dtype == F32:
            self.uncast[y] = x
        return y

    def channels_first(self, x: str, op: Callable[[str], str]) -> str:
        """An op that takes and gives [N, C, H, W]. The optimiser removes both Transposes where it can."""
        return self("Transpose", op(self("Transpose", x, perm=CHANNELS_FIRST)), perm=CHANNELS_LAST)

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
        inner = Nodes(self.reserved)
        inner.constants, inner.scope = self.constants, self.unreserved(f"{self.scope}_slice_{len(self.nodes)}")
        result = body(inner, inner.scope)
        given = helper.make_tensor_value_info(inner.scope, helper.np_dtype_to_tensor_dtype(dtype), None)
        made = helper.make_tensor_value_info(result, TensorProto.FLOAT, shape)
        graph = helper.make_graph(inner.nodes, inner.scope, [given], [made])
        return self("Scan", x, body=graph, num_scan_inputs=1)
