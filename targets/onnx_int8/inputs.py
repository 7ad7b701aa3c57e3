"""The host's rounding of the features, as nodes."""

import numpy as np

from hcompile.compiler.ir.host import InputFormat
from hcompile.compiler.ir.ranges import Range
from hcompile.targets.onnx_builder import ints
from hcompile.targets.onnx_int8 import bytewise, rounding
from hcompile.targets.onnx_int8.encoding import Encoded
from hcompile.targets.onnx_int8.nodes import F32, I32, LIFT, U8, Nodes
from hcompile.targets.onnx_interface import CHANNELS_LAST

ALIASING = 1024  # channels a multiple of this far apart evict each other from the cache, so they move by rows


def exponent(nodes: Nodes, name: str, form: InputFormat) -> str:
    # Channel by channel first, which threads can share.
    most, least = (nodes(kind, name, axes=[2, 3]) for kind in ("ReduceMax", "ReduceMin"))
    peak = nodes("ReduceMax", nodes("Max", most, nodes("Neg", least)), axes=[1])
    return nodes("ReduceSum", nodes.cast(nodes("Greater", peak, form.exponent_limits()), F32), ints(3))


def product(nodes: Nodes, name: str, form: InputFormat, weight: np.ndarray, base: int, result: Range) -> Encoded | None:
    """round(weight @ input / base), from two bytes that come straight from the features."""
    gain = int(np.abs(weight).sum(axis=1).max())
    is_plain = form.max_exponent and form.has_exact_reciprocals() and not np.ptp(form.scale)
    if not is_plain or {*form.high + 1, *-form.low} != {127 * base + 128} or base > 128:
        return None
    if np.abs(weight).max() > 127 or 128 * gain >= rounding.HALVES_LIMIT:
        return None
    step = nodes("Reshape", _power(nodes, name, form, form.scale[0], 1), ints(-1))
    coarse, zeros = nodes("Mul", step, np.float32(base)), nodes("Expand", np.uint8(128), nodes("Shape", step))

    # Beyond the input's range both bytes saturate, and add up to its ends.
    high = nodes("Clip", nodes("QuantizeLinear", name, coarse, zeros, axis=0), np.uint8(1))
    rest = nodes("Sub", name, nodes("DequantizeLinear", high, coarse, zeros, axis=0))
    low = nodes("QuantizeLinear", rest, step, zeros, axis=0)
    upper, lower = (
        nodes.cast(bytewise.matrix_product(nodes, nodes("Transpose", x, perm=CHANNELS_LAST), weight), F32)
        for x in (high, low)
    )
    rounded = nodes.affine(nodes.affine(lower, F32, bias=0.5), F32, bias=LIFT[F32] * base)
    total = nodes("Add", nodes.affine(rounded, F32, 1 / base, -LIFT[F32]), upper)
    return Encoded.of(total, F32, result)


def _power(nodes: Nodes, name: str, form: InputFormat, first: float, sign: int) -> str:
    powers = np.ldexp(np.float32(first), sign * np.arange(form.max_exponent + 1))
    return nodes("Gather", powers, nodes.cast(exponent(nodes, name, form), I32))


def _channels_last(nodes: Nodes, name: str, known: Range) -> str:
    if known.locations % ALIASING or not known.grid:
        return nodes("Transpose", name, perm=CHANNELS_LAST)
    rows = nodes("Reshape", nodes("Transpose", name, perm=[0, 2, 1, 3]), ints(-1, known.channels, known.grid[1]))
    return nodes("Reshape", nodes("Transpose", rows, perm=[0, 2, 1]), ints(-1, *known.grid, known.channels))


def quantize(nodes: Nodes, name: str, form: InputFormat, known: Range) -> Encoded:
    steps = form.high - form.low
    if not form.max_exponent and steps.max() < 256:
        x = nodes("QuantizeLinear", name, form.scale, (-form.low).astype(U8), axis=1)
        x = nodes("Transpose", x, perm=CHANNELS_LAST)
        if np.ptp(steps):
            x = nodes.cast(nodes("Min", nodes.cast(x, F32), nodes.by_channel(steps, F32)), U8)
        elif steps[0] < 255:
            x = nodes("Clip", x, np.uint8(0), np.uint8(steps[0]))
        return Encoded.of(x, U8, known, form.low)
    # Multiplying takes half the time of dividing, and gives the same by a power of two.
    sign = -1 if form.has_exact_reciprocals() else 1
    scale = nodes.by_channel(form.scale**sign, F32)
    if form.max_exponent:
        scale = nodes("Mul", _power(nodes, name, form, 1, sign), scale)
    x = nodes("Div" if sign > 0 else "Mul", _channels_last(nodes, name, known), scale)
    x = nodes.affine(x, F32, bias=LIFT[F32])
    low, high = ((end + LIFT[F32]).astype(F32) for end in (form.low, form.high))
    x = nodes("Min", nodes("Max", x, low), high) if np.ptp(low) or np.ptp(high) else nodes("Clip", x, low[0], high[0])
    return Encoded.of(x, F32, known, -LIFT[F32])
