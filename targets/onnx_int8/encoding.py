"""The tensors that encode the graph's integers. Offsets and powers of two are only noted, until a reader needs them."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.ranges import Range, exact_type
from hcompile.targets.onnx_int8.nodes import F32, F64, ONE, U8, ZERO, Nodes

FINEST_STEP = 2.0**-32  # so that no product of two tensors overflows


@dataclass(frozen=True, eq=False)
class Encoded:
    """The value is `tensor * step + offset`: the tensor is [N, H, W, C], and the step is a power of two."""

    name: str
    dtype: np.dtype
    range: Range
    offset: np.ndarray  # one integer a channel
    step: float = 1

    @classmethod
    def of(cls, name: str, dtype: np.dtype, known: Range, offset: Any = 0, step: float = 1) -> "Encoded":
        return cls(name, dtype, known, np.broadcast_to(offset, known.channels), step)

    @property
    def grid(self) -> ir.Grid:
        return self.range.grid or (1, 1)

    @property
    def columns(self) -> int:
        return self.grid[1]


class Wanted(NamedTuple):
    """What a value's only reader, a Requantize, asks of it."""

    step: float = 1  # the one that costs that reader nothing
    window: float = np.inf  # larger magnitudes are clipped next, so they need not be exact

    def exact_type(self, reach: float, added: float | None = None) -> np.dtype:
        """`added` bounds all but one term, or all the negative ones. Then rounding past 2^24 stays past the window."""
        return exact_type(reach if added is None else min(reach, self.window + added))


def fits_float32(values: np.ndarray) -> bool:
    return bool((values.astype(F32) == values).all())


def with_offset(nodes: Nodes, x: Encoded, dtype: np.dtype, offset: Any = 0) -> Encoded:
    """In a float type and with the given offset, which may end in a half. The new tensor is rounded at most once."""
    name, held, added = x.name, x.dtype, x.offset - offset
    if held == F32 and dtype == F32 and not fits_float32(added) and np.any(offset % 1) and x.offset.any():
        return with_offset(nodes, with_offset(nodes, x, exact_type(x.range.magnitude)), dtype, offset)
    working = F64 if F64 in (held, dtype) or not fits_float32(added) else F32
    if held == U8 and working == F32 and not np.ptp(added) and added[0] in range(-255, 0):
        # ONNX Runtime repeats a DequantizeLinear for each reader; Flatten is free and hides them from it.
        flat = nodes("Flatten", nodes("DequantizeLinear", name, ONE, np.uint8(-added[0])), axis=3)
        name = nodes("Reshape", flat, nodes("Shape", name))
    else:
        name = name if held == working else nodes.cast(name, working)
        name = nodes.affine(name, working, bias=added / x.step, columns=x.columns)
    result = Encoded.of(name if working == dtype else nodes.cast(name, dtype), dtype, x.range, offset, x.step)
    return with_step(nodes, result) if x.step < FINEST_STEP else result


def with_step(nodes: Nodes, x: Encoded, step: float = 1) -> Encoded:
    return replace(x, name=nodes.affine(x.name, x.dtype, x.step / step), step=step)


def byte_offset(known: Range) -> np.ndarray | None:
    """An offset at which a byte holds the value. If it can, it is the same for all channels, and leaves room for 0."""
    choices = (np.minimum(known.low.min(), 0), np.minimum(known.low, 0), known.low)
    return next((offset for offset in choices if (known.high - offset).max() < 256), None)


def as_bytes(nodes: Nodes, x: Encoded) -> Encoded | None:
    if x.dtype == U8:
        return x
    if (offset := byte_offset(x.range)) is None:
        return None
    y = with_offset(nodes, x, F32, offset)
    return Encoded.of(nodes("QuantizeLinear", y.name, np.float32(1 / y.step), ZERO), U8, x.range, offset)


def real(nodes: Nodes, x: Encoded, dtype: np.dtype) -> str:
    """The value itself."""
    return with_step(nodes, with_offset(nodes, x, dtype)).name
