"""The host's rounding of the features, as nodes."""

import numpy as np

from hcompile.compiler.ir.host import InputFormat
from hcompile.compiler.ir.ranges import Range
from hcompile.targets.onnx_builder import ints
from hcompile.targets.onnx_int8.carriers import Carrier
from hcompile.targets.onnx_int8.nodes import F32, I32, LIFT, U8, Nodes

CHANNELS_LAST = [0, 2, 3, 1]


def exponent(nodes: Nodes, name: str, form: InputFormat) -> str:
    axes = [1, 2, 3]
    peak = nodes("Max", nodes("ReduceMax", name, axes=axes), nodes("Neg", nodes("ReduceMin", name, axes=axes)))
    return nodes("ReduceSum", nodes.cast(nodes("Greater", peak, form.exponent_limits()), F32), ints(3))


def quantize(nodes: Nodes, name: str, form: InputFormat, known: Range) -> Carrier:
    steps = form.high - form.low
    if not form.max_exponent and steps.max() < 256:
        x = nodes("QuantizeLinear", name, form.scale, (-form.low).astype(U8), axis=1)
        x = nodes("Transpose", x, perm=CHANNELS_LAST)
        if np.ptp(steps):
            x = nodes.cast(nodes("Min", nodes.cast(x, F32), nodes.by_channel(steps, F32)), U8)
        elif steps[0] < 255:
            x = nodes("Clip", x, np.uint8(0), np.uint8(steps[0]))
        return Carrier.of(x, U8, known, form.low)
    # Multiplying takes half the time of dividing, and gives the same by a power of two.
    sign = -1 if form.has_exact_reciprocals() else 1
    scale = nodes.by_channel(form.scale**sign, F32)
    if form.max_exponent:
        powers = np.ldexp(np.float32(1), sign * np.arange(form.max_exponent + 1))
        scale = nodes("Mul", nodes("Gather", powers, nodes.cast(exponent(nodes, name, form), I32)), scale)
    x = nodes("Div" if sign > 0 else "Mul", nodes("Transpose", name, perm=CHANNELS_LAST), scale)
    x = nodes.affine(x, F32, bias=LIFT[F32])
    low, high = ((end + LIFT[F32]).astype(F32) for end in (form.low, form.high))
    x = nodes("Min", nodes("Max", x, low), high) if np.ptp(low) or np.ptp(high) else nodes("Clip", x, low[0], high[0])
    return Carrier.of(x, F32, known, -LIFT[F32])
