"""A softmax whose steps shrink with its values, so that a small probability is as precise as a large one.

With d = max(x) - x, it is exp(-(d + log(sum(exp(-d))))): two exponentials, and one logarithm a location.
"""

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.builder import Builder, distinct_steps
from hcompile.compiler.ir.fixed_point import Fixed, matrix_product, rescale, shift_to_fit

FRACTION_BITS = 6
LOGIT_STEP = np.log(2) / 2**FRACTION_BITS
OCTAVES = 14  # that a probability can lie below 1
MANTISSA = 255
ONE = MANTISSA << OCTAVES


def softmax(graph: Builder, x: Fixed, groups: int) -> Fixed:
    """`x` has one scale and no offset."""
    width, farthest = len(x.scale) // groups, (OCTAVES + 1) << FRACTION_BITS
    top = spread_groups(graph, graph.add(ir.ReduceMax((x.value,), groups)), width)
    below = graph.requantize(graph.sum([(1, top), (-1, x.value)]), 0, 0, int(farthest * LOGIT_STEP / x.scale[0]) + 1)
    below = rescale(graph, [Fixed.plain(below, x.scale)], np.full_like(x.scale, LOGIT_STEP), 0, farthest).value
    # Beyond a byte for each term, there are bits enough in their sum.
    spare = min(int(np.log2(width)) + 4, OCTAVES)
    total, dropped = group_sums(graph, graph.requantize(_exponential(graph, below), OCTAVES - spare), groups)
    logs = np.arange(np.ceil(np.log(width) / LOGIT_STEP) + 1)
    totals = np.ceil(MANTISSA * 2.0 ** (spare - dropped) * np.exp((logs - 0.5) * LOGIT_STEP))
    log = spread_groups(graph, graph.staircase(total, *distinct_steps(totals, logs)), width)
    result = _exponential(graph, graph.requantize(graph.sum([(1, below), (1, log)]), 0, 0, farthest))
    return Fixed.plain(result, np.full_like(x.scale, 1 / ONE))


def _exponential(graph: Builder, x: ir.Value) -> ir.Value:
    """ONE * exp(-x * LOGIT_STEP), as a power of two times a mantissa: two short tables in place of a long one."""
    size = 2**FRACTION_BITS
    whole = graph.requantize(graph.sum([(1, x)], -size // 2), FRACTION_BITS)
    fraction = graph.requantize(graph.sum([(1, x), (-size, whole)]), 0, 0, size - 1)  # the clip is for the proof
    octaves, fractions = np.arange(OCTAVES + 2), np.arange(size)
    return graph.product(
        graph.staircase(whole, octaves, 2**OCTAVES >> octaves),
        graph.staircase(fraction, fractions, MANTISSA * np.exp(-fractions * LOGIT_STEP)),
    )


def group_sums(graph: Builder, x: ir.Value, groups: int) -> tuple[ir.Value, int]:
    """Of each equal run of channels, and the bits dropped from them."""
    ones = np.ones((groups, graph.ranges[x].channels // groups), np.int64)
    by_group = ir.Conv((), ones, np.zeros(groups), ir.POINTWISE, groups)
    dropped = int(shift_to_fit((graph.ranges[x].magnitude + 1) * ones.shape[1], 0.89 * graph.sum_limit))
    return matrix_product(graph, graph.requantize(x, dropped), ones, by_group if groups > 1 else None)[0], dropped


def spread_groups(graph: Builder, x: ir.Value, width: int) -> ir.Value:
    """Each channel, `width` times. A single one needs no copies."""
    groups = graph.ranges[x].channels
    return graph.select(x, np.arange(groups).repeat(width)) if groups > 1 else x
