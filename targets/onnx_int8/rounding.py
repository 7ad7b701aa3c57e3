"""A Requantize op, without Floor or Round: each takes the runtime as long as four additions."""

from dataclasses import replace

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.ranges import Range, exact_type
from hcompile.targets.onnx_int8.encoding import Encoded, Wanted, real, with_offset
from hcompile.targets.onnx_int8.nodes import F32, F64, I32, LIFT, ONE, U8, ZERO, Nodes, ints

FEWEST_BYTE_CHANNELS = 16
MOST_TIPPED_BITS = 14  # the hair moves a quotient below 256 by 2^-15 at most
HALVES_LIMIT = ir.FLOAT32_LIMIT // 2  # float32 holds every multiple of a half up to here


def wanted_by(op: ir.Requantize) -> Wanted:
    return Wanted(2.0**op.shift, (max(-op.low, op.high) << op.shift) + op.half)


def requantize(nodes: Nodes, op: ir.Requantize, x: Encoded, result: Range) -> Encoded:
    """A half is added first. That leaves no ties, so rounding to even is rounding halves up."""
    half, step = 0.5 if op.shift else 0, 2.0**op.shift
    matters = min(x.range.magnitude, wanted_by(op).window)
    low, high = result.bounds
    unclipped_low, unclipped_high = op.unclipped(x.range.low), op.unclipped(x.range.high)

    if result.span < 256 and result.channels >= FEWEST_BYTE_CHANNELS and matters + 256 * step < HALVES_LIMIT:
        base = result.low if np.ptp(result.high - result.low) == 0 or high - low > 255 else np.full(1, low)
        overshoots = (unclipped_high > op.high) & (base + 255 != op.high)
        if not overshoots.any() or not np.ptp(base):
            # A divisor that is a hair too small tips the ties of a positive tensor as well, and needs no pass.
            tipped = 0 < op.shift <= MOST_TIPPED_BITS and (x.offset == base * step).all()
            y = with_offset(nodes, x, F32, base * step - half * (not tipped))
            name = nodes("QuantizeLinear", y.name, np.float32(step / y.step * (1 - tipped * 2.0**-23)), ZERO)
            if overshoots.any():
                name = nodes("Clip", name, ZERO, np.uint8(high - base[0]))
            return Encoded.of(name, U8, result, base)

    if not op.shift:
        y = with_offset(nodes, x, exact_type(result.magnitude))
    else:
        dtype = F32 if matters < HALVES_LIMIT and result.magnitude < HALVES_LIMIT // 2 else F64
        y, lift = with_offset(nodes, x, dtype, -half), LIFT[dtype]
        y = Encoded.of(nodes.affine(y.name, dtype, bias=lift * step / y.step), dtype, result, -lift, y.step / step)
    if unclipped_low.min() < op.low or unclipped_high.max() > op.high:
        ends = (y.dtype.type((end - y.offset[0]) / y.step) for end in (low, high))
        y = replace(y, name=nodes("Clip", y.name, *ends))
    y = replace(y, range=result)
    return with_offset(nodes, y, exact_type(result.magnitude)) if y.dtype == F64 else y


def rounded_product(
    nodes: Nodes, factors: list[ir.Op], given: list[Encoded], op: ir.Requantize, result: Range
) -> Encoded | None:
    """An odd value times a gain for each location, to bytes, as one division by 2^shift / gain.

    No quotient is a tie, and the two roundings in float move none as far as one.
    """
    (total, staircase), (x, gain) = factors, given
    if not (isinstance(total, ir.Sum) and isinstance(staircase, ir.Threshold) and 0 < op.shift <= MOST_TIPPED_BITS):
        return None
    is_odd, levels = not (total.gains % 2).any() and (total.bias % 2).all(), staircase.levels
    if not is_odd or levels.min() <= 0 or (levels % 2**op.shift == op.half).any() or (op.low, op.high) != (-128, 127):
        return None
    if gain.range.channels > 1 or gain.grid != x.grid or max(x.range.magnitude, levels.max()) > ir.FLOAT32_LIMIT:
        return None
    y = with_offset(nodes, x, F32)
    divisors = nodes("Div", np.float32(2**op.shift / y.step), nodes("Reshape", real(nodes, gain, F32), ints(-1)))
    zeros = nodes("Expand", np.uint8(128), nodes("Shape", divisors))
    name = nodes("QuantizeLinear", nodes("Flatten", y.name, axis=3), divisors, zeros, axis=0)
    return Encoded.of(nodes("Reshape", name, ints(-1, *x.grid, result.channels)), U8, result, -128)


def low_byte(nodes: Nodes, x: Encoded, result: Range) -> Encoded | None:
    """x modulo 256: a cast between integer types keeps the low bits."""
    if x.dtype != F32 or x.step != 1 or (x.offset % 256).any():
        return None
    whole = nodes.cast(x.name, I32 if x.offset.any() or x.range.bits > 16 else np.dtype(np.int16))
    return Encoded.of(nodes.cast(whole, U8), U8, result)


def byte_planes(nodes: Nodes, x: Encoded, bits: int) -> list[tuple[str, int]]:
    """x, of at most twice `bits`, as high * 2^bits + low. Each digit is bytes up to 2^bits, and their zero."""
    whole, base, middle = real(nodes, x, F32), np.float32(1 << bits), np.uint8(1 << (bits - 1))
    # Rounding to nearest leaves one remainder more than the base has; a full byte has to round down instead.
    bias, low_zero = (-127.5, ZERO) if bits == 8 else (0, middle)
    high = nodes("QuantizeLinear", nodes.affine(whole, F32, bias=bias), base, middle)
    low = nodes("QuantizeLinear", nodes("Sub", whole, nodes("DequantizeLinear", high, base, middle)), ONE, low_zero)
    return [(high, int(middle)), (low, int(low_zero))]
