"""The integer form of each float value, brought to the width and the scales that its reader needs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir import fixed_point
from hcompile.compiler.ir.builder import UNBOUNDED, Builder
from hcompile.compiler.ir.fixed_point import Fixed
from hcompile.compiler.ir.floatgraph import FloatGraph, FloatInput
from hcompile.compiler.ir.host import InputFormat
from hcompile.errors import InputError
from hcompile.quantize.plan import Plan, Rounding

COARSE_BITS, HIDDEN_BITS = 7, 12
SHIFT_WASTE = 5  # times the ideal step
# Without calibration data:
FINE_STEP = 2.0**-9
FEWEST_BITS, MOST_BITS = 16, 22
TRUSTED_PROOF = 512  # a wider proven range is mostly pessimism, so the range comes from large noise instead


class Values(dict[ir.Value, Fixed]):
    def __init__(self, graph: Builder, source: FloatGraph, plan: Plan) -> None:
        self.graph, self.source, self.plan, self.bits = graph, source, plan, plan.hidden_bits
        self.roundings: dict[ir.Value, Rounding] = {}
        self._operands: dict[tuple[ir.Value, bytes | None, bool], Fixed] = {}
        self.shared_scale = plan.shared_scale
        super().__init__({value: self._input(op, plan.inputs[value].format) for value, op in source.inputs.items()})

    def _input(self, op: FloatInput, form: InputFormat) -> Fixed:
        value = self.graph.add(
            ir.Input((), op.name, op.grid, form.scale, form.low, form.high, form.floor, form.ceiling)
        )
        exponent = self.graph.add(ir.Exponent((), form.max_exponent)) if form.max_exponent else 0
        return replace(Fixed.plain(value, form.scale.astype(float)), dynamic=exponent)

    def rescaled(self, x: Fixed, bound: int = UNBOUNDED) -> Fixed:
        """With the image's scale multiplied in."""
        graph = self.graph
        if not x.dynamic:
            return x
        most, value = graph.ranges[x.dynamic].magnitude, x.value
        # Few bits hold the product only in two stages. The first clips no more than the second would carry past them.
        last = most if graph.sum_limit == ir.SUM_LIMIT else most // 2
        room = (0.5 if last == most else 0.9) * graph.value_limit
        bits = int(fixed_point.shift_to_fit(graph.ranges[value].magnitude + 1, room / 2 ** max(last, most - last)))
        value, exponents = graph.requantize(value, bits), np.arange(most + 1)
        if last < most:
            value = graph.product(value, graph.staircase(x.dynamic, exponents, 2 ** (exponents - last).clip(0)))
            value = graph.requantize(value, 0, -int(room) >> last, int(room) >> last)
        value = graph.product(value, graph.staircase(x.dynamic, exponents, 2 ** exponents.clip(0, last)))
        return Fixed(graph.requantize(value, 0, -bound, bound) if last == most else value, x.scale * 2**bits, x.offset)

    def operand(self, source: ir.Value, scales: np.ndarray | int | None = None, dynamic: bool = True) -> Fixed:
        """A value as arithmetic reads it: within its width, with no offset, and in a multiple of any `scales`."""
        x = self[source]
        shape = None if scales is None else np.broadcast_to(scales, x.scale.shape).astype(float)
        key = (source, None if shape is None else shape.tobytes(), dynamic)
        if key not in self._operands:
            if source in self.shared_scale and _has_scales(x, shape) and (dynamic or not x.dynamic):
                half = 2 ** (self.shared_scale[source].bits - 1)
                fits = x.dynamic or self.graph.ranges[x.value].span < 2 * half
                self._operands[key] = (
                    x if fits else replace(x, value=self.graph.requantize(x.value, 0, -half, half - 1))
                )
            else:
                self._operands[key] = self.narrowed(source, [x if dynamic else self.rescaled(x)], shape)
        return self._operands[key]

    def refined(self, x: Fixed) -> Fixed:
        """For arithmetic that rounds to its operand's steps. A head trained with few bits did not round again there."""
        bits = self.graph.ranges[x.value].span.bit_length()
        spare = min(self.bits or HIDDEN_BITS, HIDDEN_BITS) - bits
        return fixed_point.shift(self.graph, x, -spare) if bits <= COARSE_BITS and spare > 0 else x

    def operands(self, sources: Sequence[ir.Value]) -> list[Fixed]:
        """Either all are in one image's scale, or none is."""
        each = [self.operand(source) for source in sources]
        return (
            each
            if len({x.dynamic for x in each}) == 1
            else [self.operand(x, dynamic=False) if y.dynamic else y for x, y in zip(sources, each, strict=True)]
        )

    def balanced(self, sources: Sequence[ir.Value]) -> list[Fixed]:
        """For one matrix to read. Scales fold into its weights, so a coarse part would leave the others' few levels."""
        each = self.operands(sources)
        bits = np.array([self.graph.ranges[x.value].span.bit_length() for x in each])
        spare = bits.max() - bits
        if not self.plan.calibrated:  # widths then say little of what a value usually is, so the steps are made alike
            steps = np.log2([np.median(x.scale) for x in each])
            common = max(steps.min(), -np.inf if each[0].dynamic else min((steps - spare).max(), np.log2(FINE_STEP)))
            spare = np.minimum(spare, steps - common).astype(int)
        return [
            fixed_point.shift(self.graph, x, -more) if abs(more) > 1 else x for x, more in zip(each, spare, strict=True)
        ]

    def comparable(self, sources: Sequence[ir.Value]) -> list[Fixed]:
        """All in the same steps."""
        each = self.operands(sources)
        width = max(len(x.scale) for x in each)
        each = [fixed_point.spread(self.graph, x, width) for x in each]
        if all(np.array_equal(x.scale, each[0].scale) for x in each):
            return each
        each = list(map(self.refined, each))
        coarsest = np.max([x.scale for x in each], axis=0)
        bound = max(self.graph.ranges[x.value].magnitude for x in each)
        return [replace(fixed_point.rescale(self.graph, [x], coarsest, -bound, bound), dynamic=x.dynamic) for x in each]

    def narrowed(
        self, value: ir.Value, terms: Sequence[Fixed], shape: np.ndarray | None = None, rectified: bool = False
    ) -> Fixed:
        """The sum of `terms`, which is the float graph's `value`, in its width. If `rectified`, its ReLU is."""
        graph, x = self.graph, terms[0]
        plain = len(terms) == 1 and not x.offset.any()
        joined = isinstance(self.source.ops[value], ir.Concat)  # of values that have their widths already
        fits = graph.ranges[x.value].span < 2 ** (self.bits or (MOST_BITS if joined else FEWEST_BITS) + 1)
        if plain and fits and _has_scales(x, shape):
            return replace(x, value=graph.requantize(x.value, 0, 0)) if rectified else x
        dynamic = x.dynamic if plain else 0  # its range then follows each image, and the proof is close enough
        terms = terms if dynamic else [self.rescaled(each) for each in terms]
        least, most = np.sum([each.span(graph.ranges[each.value]) for each in terms], axis=0)
        if rectified:
            least = np.zeros_like(least)
        if not dynamic:
            least, most = self._expected_span(value, least, most)
        peak = np.maximum(-least, most)
        needed = MOST_BITS if dynamic else np.ceil(np.log2(peak.max() / FINE_STEP + 1)) + 1
        bits = self.bits or int(np.clip(needed, FEWEST_BITS, MOST_BITS))
        low, high = (0, 2**bits - 1) if not least.any() else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
        usual = np.median(peak[peak > 0]) if peak.any() else 0  # most channels may be dead
        peak = np.maximum(peak, usual / 8) if shape is None else shape * (peak / shape).max()
        step = np.where(peak > 0, peak, 1 if shape is None else shape) / high
        if shape is None and len(terms) == 1 and (self.bits or 0) >= HIDDEN_BITS and x.scale.min() > 0:
            # With bits to spare, a shift takes the place of a gain for each channel.
            shifted = x.scale * 2.0 ** fixed_point.shift_to_fit((step / x.scale).max(), 1)
            step = shifted if (shifted <= step * SHIFT_WASTE).all() else step
        if not dynamic:
            self.roundings[value] = Rounding(bits, step, low, high)
        return replace(fixed_point.rescale(graph, terms, step, low, high), dynamic=dynamic)

    def _expected_span(self, value: ir.Value, least: np.ndarray, most: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Within the proven one."""
        if not self.plan.calibrated and max(-least.min(), most.max()) <= TRUSTED_PROOF:
            return least, most
        if value not in self.plan.spans:
            raise InputError("it overflows on large features; give --calib, so that its ranges are known")
        low, high = self.plan.spans[value]
        return np.maximum(least, low), np.minimum(most, high)


def _has_scales(x: Fixed, shape: np.ndarray | None) -> bool:
    ratios = x.scale / (x.scale.clip(1e-300) if shape is None else shape)
    return bool(ratios[0] > 0 and np.allclose(ratios, ratios[0], rtol=1e-6, atol=0))
