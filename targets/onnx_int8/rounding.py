"""A Requantize op, without Floor or Round: each takes the runtime as long as four additions."""

from dataclasses import replace

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.ranges import Range, exact_type
from hcompile.targets.onnx_int8.carriers import Carrier, Wanted, real, rebased
from hcompile.targets.onnx_int8.nodes import F32, F64, LIFT, ONE, U8, ZERO, Nodes

FEWEST_BYTE_CHANNELS = 16
MOST_TIPPED_BITS = 14  # the hair moves a quotient below 256 by 2^-15 at most
HALVES_LIMIT = ir.FLOAT32_LIMIT // 2  # float32 holds every multiple of a half up to here


def wanted_by(op: ir.Requantize) -> Wanted:
    return Wanted(2.0**op.shift, (max(-op.low, op.high) << op.shift) + op.half)


def requantize(nodes: Nodes, op: ir.Requantize, x: Carrier, result: Range) -> Carrier:
    """A half is added first. That leaves no ties, so rounding to even is rounding halves up."""
    half, step = 0.5 if op.shift else 0, 2.0**op.shift
    matters = min(x.range.magnitude, wanted_by(op).window)
    low, high = int(result.low.min()), int(result.high.max())
    unclipped_low, unclipped_high = op.unclipped(x.range.low), op.unclipped(x.range.high)

    if result.span < 256 and result.channels >= FEWEST_BYTE_CHANNELS and matters + 256 * step < HALVES_LIMIT:
        base = result.low if np.ptp(result.high - result.low) == 0 or high - low > 255 else np.full(1, low)
        overshoots = (unclipped_high > op.high) & (base + 255 != op.high)
        if not overshoots.any() or not np.ptp(base):
            # A divisor that is a hair too small tips the ties of a positive tensor as well, and needs no pass.
            tipped = 0 < op.shift <= MOST_TIPPED_BITS and (x.offset == base * step).all()
            y = rebased(nodes, x, F32, base * step - half * (not tipped))
            name = nodes("QuantizeLinear", y.name, np.float32(step / y.step * (1 - tipped * 2.0**-23)), ZERO)
            if overshoots.any():
                name = nodes("Clip", name, ZERO, np.uint8(high - base[0]))
            return Carrier.of(name, U8, result, base)

    if not op.shift:
        y = rebased(nodes, x, exact_type(result.magnitude))
    else:
        dtype = F32 if matters < HALVES_LIMIT and result.magnitude < HALVES_LIMIT // 2 else F64
        y, lift = rebased(nodes, x, dtype, -half), LIFT[dtype]
        y = Carrier.of(nodes.affine(y.name, dtype, bias=lift * step / y.step), dtype, result, -lift, y.step / step)
    if unclipped_low.min() < op.low or unclipped_high.max() > op.high:
        ends = (y.dtype.type((end - y.offset[0]) / y.step) for end in (low, high))
        y = replace(y, name=nodes("Clip", y.name, *ends))
    y = replace(y, range=result)
    return rebased(nodes, y, exact_type(result.magnitude)) if y.dtype == F64 else y


def byte_planes(nodes: Nodes, x: Carrier, bits: int) -> list[tuple[str, int]]:
    """x, of at most twice `bits`, as high * 2^bits + low. Each digit is bytes up to 2^bits, and their zero."""
    whole, base, middle = real(nodes, x, F32), np.float32(1 << bits), np.uint8(1 << (bits - 1))
    # Rounding to nearest leaves one remainder more than the base has; a full byte has to round down instead.
    bias, low_zero = (-127.5, ZERO) if bits == 8 else (0, middle)
    high = nodes("QuantizeLinear", nodes.affine(whole, F32, bias=bias), base, middle)
    low = nodes("QuantizeLinear", nodes("Sub", whole, nodes("DequantizeLinear", high, base, middle)), ONE, low_zero)
    return [(high, int(middle)), (low, int(low_zero))]
