"""Chooses the input's width and scales."""

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.builder import integers
from hcompile.compiler.ir.dataflow import users
from hcompile.compiler.ir.floatgraph import ComposedResample, FloatGraph, Normalize, Quantize, Trained, worst_error
from hcompile.compiler.ir.host import SLIGHT_DETAIL, InputFormat
from hcompile.quantize.calibration import Batch, Calibration, arrays_of
from hcompile.quantize.plan import InputPlan
from hcompile.settings import Settings

CALIBRATED_WIDTHS = (8, 11, 16)
UNCALIBRATED_WIDTH = 16
TOLERATED_ERROR = 0.03  # in any output, from rounding the input alone
MOST_BITS_BY_CHANNEL = 11  # before a norm; a wider input has no need of a scale for each channel
ENERGY_HEADROOM = 2
# A channel's range is the calibrated one times its own width among the others over ORDINARY_WIDTH, within these limits.
HEADROOM, MOST_HEADROOM, ORDINARY_WIDTH = 1.03, 1.6, 1.3
SPREAD_SENSITIVE_BITS = (2, 3, 4, 5, 6)
HIDDEN_FINEST = 2.0**-12
UNKNOWN_RANGE = 4096  # of features; hidden values have to span that whole range at once
OUTLIER_HEADROOM = 2  # a lone feature may pass what training saw by more than a hidden value does
MOST_EXPONENT = 56  # where only norms read the input, so that its scale is never multiplied in
SHORT_TAPS = 2
LEAST_EPS = 1e-20


def plan_input(
    graph: FloatGraph,
    source: ir.Value,
    calibration: Calibration | None,
    settings: Settings,
    value_range: float | None = None,
) -> InputPlan:
    """`value_range` is the one from training, which takes the place of calibration."""
    readers, bits = users(graph.ops, graph.output_values)[source], settings.activation_bits
    if len(readers) == 1 and isinstance(first := readers[0], Quantize) and first.high - first.low <= 2**16:
        return _as_trained(first, graph.shapes[source].channels)
    if calibration is None:
        return _scaled_by_image(graph, source, bits, value_range)
    # Scales by channel fold into the weights and spread them, which costs these widths more than a wider input does.
    # After its backbone, a head takes next to none of the time, and the backbone has used up the error that is allowed.
    is_wide = not bits and (settings.weight_bits in SPREAD_SENSITIVE_BITS or settings.with_backbone)
    one_scale = _reads_trained_integers(graph, source) or is_wide
    *narrower, widest = (bits,) if bits else CALIBRATED_WIDTHS[one_scale:]  # 8 bits need scales by channel
    for width in narrower:
        plan = _calibrated(graph, source, calibration, width, one_scale)
        if _rounding_error(graph, source, calibration.images, plan.format) <= TOLERATED_ERROR:
            return plan
    return _calibrated(graph, source, calibration, widest, one_scale)


def sharing_input_scale(graph: FloatGraph, source: ir.Value) -> frozenset[ir.Value]:
    """The values that keep the input's scales: its short averages, and plain differences of two of those."""
    averages, differences = {source}, set()
    for value, op in enumerate(graph.ops):
        if not averages.issuperset(op.inputs):
            continue
        if isinstance(op, ir.Resample) and _is_short_average(op):
            averages.add(value)
        if ir.is_difference(op):
            differences.add(value)
    return frozenset(averages | differences)


def _is_short_average(op: ir.Resample) -> bool:
    weights = op.row_weight, op.column_weight
    is_short = isinstance(op, ComposedResample) or all(each.shape[1] <= SHORT_TAPS for each in weights)
    return is_short and all(each.min() >= 0 and each.sum(axis=1).max() <= 1 + 1e-9 for each in weights)


def _readers(graph: FloatGraph, shared: frozenset[ir.Value]) -> list[ir.Op]:
    return [op for value, op in enumerate(graph.ops) if value not in shared and not shared.isdisjoint(op.inputs)]


def _reads_trained_integers(graph: FloatGraph, source: ir.Value) -> bool:
    near = set(sharing_input_scale(graph, source))
    for value, op in enumerate(graph.ops):
        if isinstance(op, ir.Select | ir.Concat | Normalize) and not near.isdisjoint(op.inputs):
            near.add(value)
    return any(isinstance(op, Trained) and op.inputs[0] in near for op in graph.ops)


def _as_trained(rounding: Quantize, channels: int) -> InputPlan:
    """Its clipping is part of the head, so the features may well reach past it."""
    scale, low, high = (np.full(channels, x) for x in (np.float32(rounding.step), rounding.low, rounding.high))
    ceiling = scale * np.float32(2 * max(-rounding.low, rounding.high))
    bits = (rounding.high - rounding.low).bit_length()
    return InputPlan(InputFormat(scale, low, high, -ceiling, ceiling, 0), bits, frozenset(rounding.inputs))


def _finest_useful_scale(norms: list[Normalize]) -> float:
    """A norm never divides by less than sqrt(eps)."""
    return max(np.sqrt(max(norm.eps, LEAST_EPS)) for norm in norms) / SLIGHT_DETAIL


def _scaled_by_image(graph: FloatGraph, source: ir.Value, chosen: int | None, value_range: float | None) -> InputPlan:
    shared, channels = sharing_input_scale(graph, source), graph.shapes[source].channels
    readers = _readers(graph, shared)
    norms = [op for op in readers if isinstance(op, Normalize)]
    is_linear = all(_is_last_step(op, shared) for value, op in enumerate(graph.ops) if value not in shared)
    # Nothing magnifies the rounding in a linear head. With a bit less, a difference of two features fits two bytes.
    bits = chosen or UNCALIBRATED_WIDTH - is_linear
    if len(norms) == len(readers):
        finest, max_exponent = _finest_useful_scale(norms), MOST_EXPONENT
    elif is_linear:
        # The weights say how large a feature has to be to matter.
        gains = [np.linalg.norm(op.weight, axis=1).max() if isinstance(op, ir.MATRICES) else 1 for op in readers]
        finest, max_exponent = 1 / SLIGHT_DETAIL / max(*gains, 1), _exponent_for(UNKNOWN_RANGE, bits) + 1
    else:
        reach = min(OUTLIER_HEADROOM * value_range, UNKNOWN_RANGE) if value_range else UNKNOWN_RANGE
        finest, max_exponent = HIDDEN_FINEST, _exponent_for(reach, bits)
    scale = np.full(channels, 2 ** np.ceil(np.log2(finest)), np.float32)
    high = np.full(channels, 2 ** (bits - 1) - 1)
    ceiling = np.ldexp(scale * high.astype(np.float32), max_exponent)
    return InputPlan(InputFormat(scale, -high - 1, high, -ceiling, ceiling, max_exponent), bits, shared)


def _exponent_for(ceiling: float, bits: int) -> int:
    return int(np.ceil(np.log2(ceiling / HIDDEN_FINEST))) - (bits - 1)


def _is_last_step(op: ir.Op, shared: frozenset[ir.Value]) -> bool:
    """Whether it is part of one matrix from the input to the outputs, with no hidden value to hold."""
    is_gain = isinstance(op, ir.Sum) and len(op.inputs) == 1
    return is_gain or isinstance(op, ir.Select) or (isinstance(op, ir.MATRICES) and op.inputs[0] in shared)


def _calibrated(graph: FloatGraph, source: ir.Value, calibration: Calibration, bits: int, one_scale: bool) -> InputPlan:
    shared, steps = sharing_input_scale(graph, source), 2**bits - 1
    norms = [op for op in _readers(graph, shared) if isinstance(op, Normalize)]
    spans = {x: calibration.span(x, bits) for x in shared if not isinstance(graph.ops[x], ir.Resample)}
    least, most = spans.pop(source)
    scale = (most - least) / steps
    usual = np.median(scale[scale > 0]) if scale.any() else 1
    if bits >= 8:
        # An unusual image, such as a blank one, moves furthest along the few channels that are widest already.
        scale *= np.clip(scale / usual / ORDINARY_WIDTH, HEADROOM, MOST_HEADROOM) * (1.5 if bits > 10 else 1)
    scale = np.max([scale, *(np.abs(span).max(axis=0) / (steps / 2) for span in spans.values())], axis=0)
    scale = np.maximum(scale, usual / 4)  # a channel that was all but still in calibration may not stay so
    unit = None
    if one_scale:
        scale = np.full_like(scale, scale.max())
    if norms and bits > MOST_BITS_BY_CHANNEL:
        scale = np.full_like(scale, max(scale.max(), _finest_useful_scale(norms)))
    elif norms:
        # Whole weights make the sum of squares exact; as many as keep that sum within 24 bits.
        energy = ENERGY_HEADROOM * max(calibration.peak_energy[norm.inputs[0]] for norm in norms)
        typical = np.sqrt(np.mean(scale**2))
        unit = float(max(np.sqrt(energy / ir.OUTPUT_LIMIT) if bits <= 8 else 0, typical / np.sqrt(8)))
        scale = unit * np.sqrt(np.ceil((scale / unit / HEADROOM) ** 2))
    low = np.clip(integers((least + most) / scale / 2 - steps / 2), -steps, 0)
    floor, ceiling = (
        np.minimum(calibration.least[source], low * scale),
        np.maximum(calibration.most[source], (low + steps) * scale),
    )
    scale, floor, ceiling = (each.astype(np.float32) for each in (scale, floor, ceiling))
    return InputPlan(InputFormat(scale, low, low + steps, floor, ceiling, 0), bits, shared, unit)


def _rounding_error(graph: FloatGraph, source: ir.Value, images: Batch, candidate: InputFormat) -> float:
    rounded = dict(zip(graph.inputs, arrays_of(images), strict=True))
    rounded[source] = (candidate.quantize(rounded[source])[0] * candidate.scale).transpose(0, 3, 1, 2)
    return worst_error(graph(images), graph(list(rounded.values())))
