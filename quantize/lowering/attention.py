"""Products of two values, and attention with scores of any kind."""

from dataclasses import replace

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.builder import Builder, integers
from hcompile.compiler.ir.fixed_point import Fixed, rescale, shift, spread
from hcompile.compiler.ir.floatgraph import FloatGraph, Softmax
from hcompile.compiler.ir.ranges import InvalidGraph
from hcompile.compiler.passes import attention
from hcompile.compiler.passes.attention import FRACTION_BITS, INT16, LEAST_UNIT, MOST_UNIT, OCTAVE, Keys
from hcompile.quantize.lowering.tokens import TokenScaled, token_scaled, wide_product
from hcompile.quantize.lowering.values import Values

SCORE_STEP = np.log(2) / OCTAVE
UNIT_BITS = 10  # the least unit takes an int16 to a byte
WIDEST_SCORE = 2**19  # in those steps; a mask of -10,000 fits


def is_attention(source: FloatGraph, value: ir.Value) -> bool:
    """Whether it averages values with the weights of a softmax."""
    op = source.ops[value]
    if not (isinstance(op, ir.MatMul) and op.over == "locations"):
        return False
    return isinstance(weights := source.ops[op.inputs[0]], Softmax) and weights.groups == op.heads


def matmul(values: Values, op: ir.MatMul, value: ir.Value) -> Fixed:
    graph, source = values.graph, values.source
    if graph.sum_limit < ir.SUM_LIMIT:
        label = source.labels[value]
        raise InvalidGraph(f"{label} multiplies two values, which is not supported with --accumulator-bits")
    b = values.operand(op.inputs[1], 1, dynamic=False)
    if is_attention(source, value):
        scaled, units, scale = value_bytes(graph, b)
        offsets = scaled.by_gain(graph, unit_offsets(scaled))
        scores = _in_key_order(graph, _scores(values, source.ops[op.inputs[0]].inputs[0]), offsets, op.heads)
        return Fixed.plain(attention.mix(graph.add, graph.ranges, scores, scaled.value, units, op.heads), scale)
    a = values.operand(op.inputs[0], 1, dynamic=False)
    terms = len(a.scale) // op.heads
    product, bits = wide_product(graph, a.value, b.value, lambda *pair: graph.add(replace(op, inputs=pair)), terms)
    return Fixed.plain(product, np.full(graph.ranges[product].channels, a.scale[0] * b.scale[0] * 2.0**bits))


def value_bytes(graph: Builder, x: Fixed) -> tuple[TokenScaled, ir.Value, np.ndarray]:
    """Attention's values in bytes, each one's unit, and the scale of what attention makes of them."""
    x = shift(graph, x, max(graph.ranges[x.value].magnitude, 1).bit_length() - INT16.bit_length())
    scaled = token_scaled(graph, x.value, np.arange(MOST_UNIT, LEAST_UNIT - 1, -1), UNIT_BITS, 127)
    return scaled, scaled.by_gain(graph, scaled.gains), x.scale * 2.0 ** (UNIT_BITS - FRACTION_BITS)


def _scores(values: Values, value: ir.Value) -> ir.Value:
    """In SCORE_STEPs. A sum's terms are rounded apart, or a mask would set their steps."""
    graph, source = values.graph, values.source
    op, channels = source.ops[value], source.shapes[value].channels
    summed = zip(op.gains, op.inputs, strict=True) if isinstance(op, ir.Sum) else [(np.ones(channels), value)]
    terms = []
    for gain, x in summed:
        if isinstance(constant := source.ops[x], ir.Constant):
            steps = integers(constant.values * gain / SCORE_STEP).clip(-WIDEST_SCORE, WIDEST_SCORE)
            terms.append(graph.add(ir.Constant((), steps)))
        else:
            term = spread(graph, values.rescaled(values[x]), channels).times(gain)
            terms.append(rescale(graph, [term], np.full(channels, SCORE_STEP), -WIDEST_SCORE, WIDEST_SCORE).value)
    bias = (op.bias / SCORE_STEP).clip(-WIDEST_SCORE, WIDEST_SCORE) if isinstance(op, ir.Sum) else 0
    return graph.sum([(1, term) for term in terms], bias)


def unit_offsets(scaled: TokenScaled) -> np.ndarray:
    """In SCORE_STEPs. A value's bytes are too large by its unit, so its weight is that much smaller."""
    return -OCTAVE * np.log2(scaled.gains / LEAST_UNIT)


def _in_key_order(graph: Builder, scores: ir.Value, offsets: ir.Value, heads: int) -> ir.Value:
    """With each key's offset added."""
    keys, grid = Keys(graph.ranges[offsets].locations), graph.ranges[scores].grid or (1, 1)
    ones = graph.add(ir.Constant((), np.ones((*grid, heads), np.int64)))
    by_key = graph.add(ir.MatMul((ones, graph.select(offsets, np.zeros(heads))), heads, "channels"))
    order = np.add.outer(np.arange(heads) * keys.count, keys.repeating).ravel()
    return graph.select(graph.sum([(1, scores), (1, by_key)]), order)
