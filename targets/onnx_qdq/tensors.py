"""The tensors that stand for a float graph's values. Gains and biases are only noted, until a reader needs them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hcompile.compiler.ir.floatgraph import Shape
from hcompile.targets.onnx_builder import OnnxBuilder, ints

ONE = np.float32(1)


@dataclass(frozen=True, eq=False)
class Tensor:
    """The value is `tensor * factor * gain + bias`. The tensor is [N, C, H, W], or as rows, [N, locations, C]."""

    name: str
    shape: Shape
    is_rows: bool = False
    gain: Any = 1.0  # by channel, as is the bias
    bias: Any = 0.0
    factor: str = ""  # a tensor with a number for each row
    zero: int | None = None  # where the tensor is a byte less this, straight from DequantizeLinear
    remade: Callable[[Any, Any], str] | None = None  # the tensor times a gain plus a bias, at no further cost
    heads: tuple[str, ...] = ()  # the equal runs of channels that it was joined from

    @property
    def is_biased(self) -> bool:
        return bool((np.abs(self.bias) > 1e-9 * np.abs(self.gain)).any())

    def times(self, gain: Any, bias: Any = 0) -> "Tensor":
        return replace(self, gain=self.gain * gain, bias=self.bias * gain + bias)

    def by_channel(self, values: Any) -> np.ndarray:
        row = np.broadcast_to(values, max(np.size(values), self.shape.channels)).astype(np.float32)
        return row if self.is_rows else row.reshape(1, -1, 1, 1)


def real(nodes: OnnxBuilder, x: Tensor) -> str:
    """The value itself."""
    if x.remade:
        return x.remade(x.gain, x.bias)
    name = nodes("Mul", x.name, x.factor) if x.factor else x.name
    if np.size(x.gain) > x.shape.channels or not np.allclose(x.gain, 1, rtol=1e-7, atol=0):
        name = nodes("Mul", name, x.by_channel(x.gain))
    return nodes("Add", name, x.by_channel(x.bias)) if x.is_biased else name


def settled(nodes: OnnxBuilder, x: Tensor) -> Tensor:
    return Tensor(real(nodes, x), x.shape, x.is_rows)


def arranged(nodes: OnnxBuilder, x: Tensor, as_rows: bool) -> Tensor:
    if x.is_rows == as_rows:
        return x
    x, (grid, channels) = settled(nodes, x) if x.factor or x.remade else x, x.shape
    if as_rows:
        name = nodes("Reshape", nodes("Transpose", x.name, perm=[0, 2, 3, 1]), ints(0, -1, channels))
    else:
        name = nodes("Transpose", nodes("Reshape", x.name, ints(0, *grid, channels)), perm=[0, 3, 1, 2])
    return moved(nodes, replace(x, is_rows=as_rows), name)


def moved(nodes: OnnxBuilder, x: Tensor, name: str) -> Tensor:
    """`name` only moves x's elements. Runtimes do that in bytes if a second pair of nodes follows."""
    return replace(x, name=name if x.zero is None else rounded(nodes, name, x.zero), heads=())


def rounded(nodes: OnnxBuilder, x: str, zero: int) -> str:
    """Each channel is counted in its own steps, so the scale, which has to be one for all, is 1."""
    return nodes("DequantizeLinear", nodes("QuantizeLinear", x, ONE, np.uint8(zero)), ONE, np.uint8(zero))
