"""Attention in the threshold graph's ops: building it, and finding it again for a target to fuse.

For one head and one query, with j running over the keys:

    score[j] = round(round(query . key[j] * key_scale[j] / 2^early) * query_gain + key_bias[j]) / 2^late), in int16
    weight[j] = EXPONENTIAL[largest score - OCTAVE * e - score[j]] * 2^(MOST_OCTAVES - e)
    result = 2^FRACTION_BITS * sum(weight[j] * value[j]) / sum(weight[j] * value_unit[j])

Keys go in blocks, and e counts the whole octaves by which a block's largest score lies below the largest of all. So
each product is of two bytes, and yet a thousand faint keys beside a strong one keep their weight.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import TypeVar

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.builder import UNBOUNDED, integers
from hcompile.compiler.ir.ranges import Range

BLOCK = 64  # keys
OCTAVE_BITS, MOST_OCTAVES = 5, 7
OCTAVE = 2**OCTAVE_BITS  # steps of a score that double its weight
RUN = 4  # blocks whose sum is proven to fit; longer sums are taken run by run
MANTISSAS = integers(240 * 2.0 ** (-np.arange(OCTAVE) / OCTAVE))
EXPONENTIAL = np.concatenate([(MANTISSAS + (1 << octave >> 1)) >> octave for octave in range(10)])
LEAST_UNIT, MOST_UNIT, FRACTION_BITS = 4, 127, 13
INT16, MOST_RESULT, MOST_RECIPROCAL = 2**15 - 1, 2**18 - 1, 2**12 - 1
# To divide, both sums lose SPARE_BITS and take the power of two that brings the divisor just below 2^DIGIT_BITS.
SPARE_BITS, DIGIT_BITS, MOST_GAIN_BITS, DROPPED_BITS = 2, 14, 15, 4

Add = Callable[[ir.Op], ir.Value]
Kind = TypeVar("Kind", bound=ir.Op)


@dataclass(frozen=True)
class Keys:
    """The order in which keys are taken. The first few fill the last block, so a class token sets no patch's scale."""

    count: int

    @property
    def blocks(self) -> int:
        return -(-self.count // BLOCK)

    @property
    def padded(self) -> int:
        return self.blocks * BLOCK

    @property
    def order(self) -> np.ndarray:
        """-1 is padding."""
        rolled = np.roll(np.arange(self.count), -(self.count % BLOCK))
        return np.pad(rolled, (0, self.padded - self.count), constant_values=-1)

    @property
    def repeating(self) -> np.ndarray:
        """The same, padded with a key of the last block, which leaves each maximum as it is."""
        return self.order.clip(0)

    @property
    def run_shift(self) -> int:
        """The bits that each run's sum loses before they are added."""
        return ((self.blocks - 1) // RUN).bit_length()

    @property
    def reciprocals(self) -> np.ndarray:
        """By the scaled divisor over 2^DROPPED_BITS."""
        divisors = np.arange(2 ** (DIGIT_BITS - DROPPED_BITS) + 1).clip(1) << DROPPED_BITS
        return integers(2.0 ** (FRACTION_BITS + 1 + self.quotient_shift) / divisors).clip(0, MOST_RECIPROCAL)

    @property
    def quotient_shift(self) -> int:
        """Many runs can leave the scaled divisor small, and then its reciprocal needs the room."""
        least = MANTISSAS[0] * LEAST_UNIT << MOST_OCTAVES + MOST_GAIN_BITS >> self.run_shift + SPARE_BITS + DIGIT_BITS
        return MOST_RECIPROCAL.bit_length() + min(int(least).bit_length(), DIGIT_BITS) - FRACTION_BITS - 2


@dataclass(frozen=True)
class Attention:
    """Queries, keys and values are bytes. Gains and biases have a channel a head; scales and units have one."""

    queries: ir.Value
    query_gains: ir.Value
    keys: ir.Value
    key_scales: ir.Value
    key_biases: ir.Value
    values: ir.Value
    value_units: ir.Value
    heads: int
    early: int
    late: int

    @property
    def by_query(self) -> tuple[ir.Value, ...]:
        return self.queries, self.query_gains

    @property
    def by_key(self) -> tuple[ir.Value, ...]:
        return self.keys, self.values, self.key_scales, self.key_biases, self.value_units

    def build(self, add: Add, ranges: Sequence[Range]) -> ir.Value:
        return mix(add, ranges, self.scores(add, ranges), self.values, self.value_units, self.heads)

    def scores(self, add: Add, ranges: Sequence[Range]) -> ir.Value:
        keys, heads, grid = Keys(ranges[self.keys].locations), self.heads, ranges[self.queries].grid or (1, 1)
        scaled = add(ir.Gather((add(ir.Product((self.keys, self.key_scales))),), keys.repeating[None]))
        products = _shifted(add, add(ir.MatMul((self.queries, scaled), heads, "channels")), self.early)
        gained = add(ir.Product((products, _repeated(add, self.query_gains, heads, keys.padded))))
        ones = add(ir.Constant((), np.ones((*grid, heads), np.int64)))
        biases = add(ir.MatMul((ones, add(ir.Gather((self.key_biases,), keys.repeating[None]))), heads, "channels"))
        total = _sum(add, [(1, gained), (1, biases)], heads * keys.padded)
        return add(ir.Requantize((total,), self.late, -INT16 - 1, INT16))


def mix(add: Add, ranges: Sequence[Range], scores: ir.Value, values: ir.Value, units: ir.Value, heads: int) -> ir.Value:
    """The values, averaged by the softmax of `scores`. Those run over heads and then over `Keys.repeating`."""
    keys, channels = Keys(ranges[values].locations), ranges[values].channels
    weights = _weights(add, scores, keys, heads)
    dividend = _weighted_sum(add, weights, values, keys, heads, channels)
    divisor = _weighted_sum(add, weights, _repeated(add, units, 1, heads), keys, heads, heads)
    octaves = np.arange(MOST_GAIN_BITS + 1)
    starts = 2 ** (2 * DIGIT_BITS - 1 - MOST_GAIN_BITS + octaves)
    gain = _staircase(add, divisor, starts, 2 ** octaves[::-1])
    scaled = _times_gain(add, dividend, _repeated(add, gain, heads, channels // heads), channels)
    dividend = add(ir.Requantize((scaled,), 1, -MOST_RESULT, MOST_RESULT))
    divisor = _shifted(add, _times_gain(add, divisor, gain, heads), DROPPED_BITS)
    reciprocal = _staircase(add, divisor, np.arange(len(keys.reciprocals)), keys.reciprocals)
    quotient = add(ir.Product((dividend, _repeated(add, reciprocal, heads, channels // heads))))
    return add(ir.Requantize((quotient,), keys.quotient_shift, -MOST_RESULT, MOST_RESULT))


def _weights(add: Add, scores: ir.Value, keys: Keys, heads: int) -> ir.Value:
    blocks, counts = heads * keys.blocks, np.arange(MOST_OCTAVES + 1)
    peaks = add(ir.ReduceMax((scores,), blocks))
    largest = _repeated(add, add(ir.ReduceMax((peaks,), heads)), heads, keys.blocks)
    below = _sum(add, [(1, largest), (-1, peaks)], blocks, -OCTAVE // 2)  # the bias makes it round down
    octaves = add(ir.Requantize((below,), OCTAVE_BITS, 0, MOST_OCTAVES))
    reference = _repeated(add, _sum(add, [(1, largest), (-OCTAVE, octaves)], blocks), blocks, BLOCK)
    distance = _sum(add, [(-1, scores), (1, reference)], blocks * BLOCK)
    exponentials = _staircase(add, distance, np.arange(len(EXPONENTIAL)), EXPONENTIAL)
    gains = _staircase(add, octaves, counts, 2 ** counts[::-1])
    return add(ir.Product((exponentials, _repeated(add, gains, blocks, BLOCK))))


def _weighted_sum(add: Add, weights: ir.Value, x: ir.Value, keys: Keys, heads: int, channels: int) -> ir.Value:
    sums, columns = [], np.arange(heads * keys.padded).reshape(heads, -1)
    for start in range(0, keys.padded, RUN * BLOCK):
        run = slice(start, start + RUN * BLOCK)
        own = add(ir.Select((weights,), columns[:, run].ravel())) if keys.run_shift else weights
        sums.append(add(ir.MatMul((own, add(ir.Gather((x,), keys.order[None, run]))), heads, "locations")))
    total = _sum(add, [(1, _shifted(add, x, keys.run_shift)) for x in sums], channels) if keys.run_shift else sums[0]
    return _shifted(add, total, SPARE_BITS)


def _times_gain(add: Add, x: ir.Value, gain: ir.Value, channels: int) -> ir.Value:
    """round(x * gain / 2^DIGIT_BITS), by two digits. The proof cannot see that only a small x meets a large gain."""
    high, half = _shifted(add, x, DIGIT_BITS), 2 ** (DIGIT_BITS - 1)
    low = add(ir.Requantize((_sum(add, [(1, x), (-2 * half, high)], channels),), 0, -half, half))
    terms = add(ir.Product((high, gain))), _shifted(add, add(ir.Product((low, gain))), DIGIT_BITS)
    return _sum(add, [(1, term) for term in terms], channels)


def _sum(add: Add, terms: Sequence[tuple[int, ir.Value]], channels: int, bias: int = 0) -> ir.Value:
    gains, inputs = zip(*terms, strict=True)
    return add(ir.Sum(inputs, np.array(gains)[:, None].repeat(channels, axis=1), np.full(channels, bias)))


def _shifted(add: Add, x: ir.Value, bits: int) -> ir.Value:
    return add(ir.Requantize((x,), bits, -UNBOUNDED, UNBOUNDED))


def _repeated(add: Add, x: ir.Value, channels: int, times: int) -> ir.Value:
    return add(ir.Select((x,), np.arange(channels).repeat(times)))


def _staircase(add: Add, x: ir.Value, starts: np.ndarray, levels: np.ndarray) -> ir.Value:
    rises = np.flatnonzero(np.diff(levels))
    return add(ir.Threshold((x,), int(levels[0]), starts[rises + 1], np.diff(levels)[rises]))


def match(ops: Sequence[ir.Op], ranges: Sequence[Range], value: ir.Value) -> Attention | None:
    """The attention whose result is `value`, if it is just as `Attention.build` makes it, on operands in range."""
    try:
        found = _operands(ops, value)
    except LookupError:
        return None
    bounds = dict.fromkeys((found.queries, found.keys, found.values), (-127, 127))
    bounds |= dict.fromkeys((found.query_gains, found.key_scales), (0, INT16))
    spans = [*bounds.items(), (found.value_units, (LEAST_UNIT, MOST_UNIT))]
    within = (low <= ranges[x].low.min() and ranges[x].high.max() <= high for x, (low, high) in spans)
    if not all(within) or not all(ranges[x].grid for x in (*found.by_query, *found.by_key)):
        return None
    widths = [ranges[x].channels for x in (found.key_scales, found.value_units, found.query_gains, found.key_biases)]
    same_keys = len({ranges[x].locations for x in found.by_key}) == 1
    if not same_keys or widths != [1, 1, found.heads, found.heads] or ranges[found.values].channels % found.heads:
        return None
    extended = list(ops)

    def add(op: ir.Op) -> ir.Value:
        extended.append(op)
        return len(extended) - 1

    return found if _is_same(extended, found.build(add, ranges), value, len(ops)) else None


def _operands(ops: Sequence[ir.Op], value: ir.Value) -> Attention:
    """Where they would be in an attention. Raises LookupError where there is nothing of the kind."""

    def reach(x: ir.Value, kind: type[Kind], most: int = 0) -> Kind:
        """Along first inputs, past at most so many other ops."""
        for _ in range(most + 1):
            if isinstance(op := ops[x], kind):
                return op
            x = op.inputs[0]
        raise LookupError

    dividend, reciprocal = reach(reach(value, ir.Requantize).inputs[0], ir.Product).inputs
    weights, values = reach(dividend, ir.MatMul, 7).inputs
    units = reach(reach(reciprocal, ir.MatMul, 9).inputs[1], ir.Select, 1)
    late = reach(weights, ir.Requantize, 4)
    terms = reach(late.inputs[0], ir.Sum).inputs
    products, gains = reach(terms[0], ir.Product).inputs
    early, scores = reach(products, ir.Requantize), reach(products, ir.MatMul, 1)
    keys, key_scales = reach(scores.inputs[1], ir.Product, 1).inputs
    key_biases = reach(reach(terms[1], ir.MatMul).inputs[1], ir.Gather).inputs[0]
    operands = scores.inputs[0], reach(gains, ir.Select).inputs[0], keys, key_scales, key_biases
    mixed = reach(values, ir.Gather).inputs[0], units.inputs[0]
    return Attention(*operands, *mixed, scores.heads, early.shift, late.shift)


def _is_same(ops: Sequence[ir.Op], built: ir.Value, found: ir.Value, first_built: ir.Value) -> bool:
    waiting, seen = [(built, found)], set()
    while waiting:
        if (pair := waiting.pop()) in seen or pair[0] == pair[1]:
            continue
        seen.add(pair)
        a, b = (ops[x] for x in pair)
        if pair[0] < first_built or type(a) is not type(b) or len(a.inputs) != len(b.inputs):
            return False
        if not all(np.array_equal(getattr(a, each.name), getattr(b, each.name)) for each in fields(a)[1:]):
            return False
        waiting += zip(a.inputs, b.inputs, strict=True)
    return True
