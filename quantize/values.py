"""The integer form of each float value, and the choice of its width and steps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from hcompile.compiler import ir
from hcompile.compiler.ir.builder import UNBOUNDED, Builder
from hcompile.compiler.ir.floatgraph import FloatGraph, round_through
from hcompile.errors import InputError
from hcompile.quantize import fixed
from hcompile.quantize.calibration import Calibration, Overflow, calibrate, noise
from hcompile.quantize.fixed import Fixed
from hcompile.quantize.inputs import InputPlan

COARSE_BITS, HIDDEN_BITS = 7, 12
HIDDEN_HEADROOM = 1.5  # where there are bits to spare
# Without calibration data:
FINE_STEP = 2.0**-9
FEWEST_BITS, MOST_BITS = 16, 22
TRUSTED_PROOF = 512  # a wider proven range is mostly pessimism, so the range comes from loud noise instead
NOISE_HEADROOM, LEAST_RANGE, LOUDEST = 8, 64, 256


@dataclass(frozen=True)
class Steps:
    bits: int
    step: np.ndarray
    low: np.ndarray | int
    high: np.ndarray | int

    def __call__(self, y: torch.Tensor, inputs: list[torch.Tensor]) -> torch.Tensor:
        step, low, high = (torch.tensor(each).float() for each in (self.step, self.low, self.high))
        return round_through((y / step).clamp(low, high)) * step


def input_steps(graph: FloatGraph, plan: InputPlan, images: np.ndarray) -> dict[ir.Value, Steps]:
    form = plan.format
    step = np.ldexp(form.scale, form.quantize(images)[1][:, None, None, None]) if form.max_exponent else form.scale
    half = 2 ** (plan.bits + bool(form.max_exponent) - 1)
    return {
        value: Steps(plan.bits, step, *((-half, half - 1) if isinstance(graph.ops[value], ir.Sum) else form[1:3]))
        for value in plan.tied
    }


class Values(dict[ir.Value, Fixed]):
    def __init__(
        self, graph: Builder, source: FloatGraph, plan: InputPlan, calibration: Calibration | None, bits: int | None
    ) -> None:
        self.graph, self.source, self.plan, self.calibration = graph, source, plan, calibration
        self.bits = bits or (None if calibration is None else HIDDEN_BITS if plan.bits <= 8 else 16)
        self.roundings: dict[ir.Value, Steps] = {}
        self._operands: dict[tuple[ir.Value, bytes | None, bool], Fixed] = {}
        form = plan.format
        graph.add(ir.Features((), source.input.grid, form.scale, form.low, form.high, form.floor, form.ceiling))
        self.exponent = graph.add(ir.Exponent((), form.max_exponent)) if form.max_exponent else None
        scale = form.scale.astype(float)
        super().__init__({0: Fixed(0, scale, np.zeros_like(scale), by_image=self.exponent is not None)})

    def settled(self, x: Fixed, bound: int = UNBOUNDED) -> Fixed:
        """With the image's scale multiplied in."""
        graph = self.graph
        if not x.by_image or self.exponent is None:
            return x
        most = graph.ranges[self.exponent].magnitude
        x = fixed.shift(graph, x, int(fixed.shift_to_fit(graph.ranges[x.value].magnitude, 2 ** (29 - most))))
        power = graph.staircase(self.exponent, np.arange(most + 1), 2 ** np.arange(most + 1))
        return Fixed(graph.requantize(graph.product(x.value, power), 0, -bound, bound), x.scale, x.offset)

    def operand(self, source: ir.Value, steps: np.ndarray | int | None = None, by_image: bool = True) -> Fixed:
        """A value as arithmetic reads it: within its width, with no offset, and in a multiple of `steps` if given."""
        x = self[source]
        shape = None if steps is None else np.broadcast_to(steps, x.scale.shape).astype(float)
        key = (source, None if shape is None else shape.tobytes(), by_image)
        if key not in self._operands:
            if source in self.plan.tied and _in_steps_of(x, shape) and (by_image or not x.by_image):
                half = 2 ** (self.plan.bits - 1)
                fits = x.by_image or self.graph.ranges[x.value].span < 2 * half
                self._operands[key] = (
                    x if fits else replace(x, value=self.graph.requantize(x.value, 0, -half, half - 1))
                )
            else:
                self._operands[key] = self.narrowed(source, [x if by_image else self.settled(x)], shape)
        return self._operands[key]

    def refined(self, x: Fixed) -> Fixed:
        """For arithmetic that rounds to its operand's steps. A head trained with few bits did not round again there."""
        bits = self.graph.ranges[x.value].span.bit_length()
        spare = min(self.bits or HIDDEN_BITS, HIDDEN_BITS) - bits
        return fixed.shift(self.graph, x, -spare) if bits <= COARSE_BITS and spare > 0 else x

    def operands(self, sources: Sequence[ir.Value]) -> list[Fixed]:
        """Either all are in the image's scale, or none is."""
        each = [self.operand(source) for source in sources]
        return (
            each
            if all(x.by_image for x in each)
            else [self.operand(x, by_image=False) if y.by_image else y for x, y in zip(sources, each, strict=True)]
        )

    def balanced(self, sources: Sequence[ir.Value]) -> list[Fixed]:
        """For one matrix to read. Steps fold into its weights, so a coarse part would leave the others' few levels."""
        each = self.operands(sources)
        bits = np.array([self.graph.ranges[x.value].span.bit_length() for x in each])
        spare = bits.max() - bits
        if self.calibration is None:  # widths then say little of what a value usually is, so the steps are made alike
            steps = np.log2([np.median(x.scale) for x in each])
            common = max(steps.min(), -np.inf if each[0].by_image else min((steps - spare).max(), np.log2(FINE_STEP)))
            spare = np.minimum(spare, steps - common).astype(int)
        return [fixed.shift(self.graph, x, -more) if abs(more) > 1 else x for x, more in zip(each, spare, strict=True)]

    def comparable(self, sources: Sequence[ir.Value]) -> list[Fixed]:
        """All in the same steps."""
        each = self.operands(sources)
        width = max(len(x.scale) for x in each)
        each = [fixed.spread(self.graph, x, width) for x in each]
        if all(np.array_equal(x.scale, each[0].scale) for x in each):
            return each
        each = list(map(self.refined, each))
        coarsest = np.max([x.scale for x in each], axis=0)
        bound = max(self.graph.ranges[x.value].magnitude for x in each)
        return [replace(fixed.rescale(self.graph, [x], coarsest, -bound, bound), by_image=x.by_image) for x in each]

    def narrowed(
        self, value: ir.Value, terms: Sequence[Fixed], shape: np.ndarray | None = None, rectified: bool = False
    ) -> Fixed:
        """The sum of `terms`, which is the float graph's `value`, in its width. If `rectified`, its ReLU is."""
        graph, x = self.graph, terms[0]
        plain = len(terms) == 1 and not x.offset.any()
        joined = isinstance(self.source.ops[value], ir.Concat)  # of values that have their widths already
        fits = graph.ranges[x.value].span < 2 ** (self.bits or (MOST_BITS if joined else FEWEST_BITS) + 1)
        if plain and fits and _in_steps_of(x, shape):
            return replace(x, value=graph.requantize(x.value, 0, 0)) if rectified else x
        by_image = plain and x.by_image  # its range then follows each image, and the proof is close enough
        terms = terms if by_image else [self.settled(each) for each in terms]
        least, most = np.sum([each.span(graph.ranges[each.value]) for each in terms], axis=0)
        if rectified:
            least = np.zeros_like(least)
        if not by_image:
            least, most = self._likely_span(value, least, most)
        peak = np.maximum(-least, most)
        needed = MOST_BITS if by_image else np.ceil(np.log2(peak.max() / FINE_STEP + 1)) + 1
        bits = self.bits or int(np.clip(needed, FEWEST_BITS, MOST_BITS))
        low, high = (0, 2**bits - 1) if not least.any() else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
        peak = np.maximum(peak, np.median(peak) / 8) if shape is None else shape * (peak / shape).max()
        step = np.where(peak > 0, peak, 1 if shape is None else shape) / high
        if not by_image:
            self.roundings[value] = Steps(bits, step, low, high)
        return replace(fixed.rescale(graph, terms, step, low, high), by_image=by_image)

    def _likely_span(self, value: ir.Value, least: np.ndarray, most: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Within the proven one."""
        if self.calibration is not None and self.bits is not None:
            headroom = HIDDEN_HEADROOM if self.bits > 8 else 1
            low, high = (end * headroom for end in self.calibration.span(value, self.bits))
            if self.bits > 8:  # a channel that calibration left still may not stay so
                reserve = np.median(np.maximum(-low, high)) / 2
                low, high = np.minimum(low, -reserve), np.maximum(high, reserve)
        elif max(-least.min(), most.max()) > TRUSTED_PROOF:
            high = max(NOISE_HEADROOM * np.abs(self._loud.span(value, FEWEST_BITS)).max(), LEAST_RANGE)
            low = -high
        else:
            return least, most
        return np.maximum(least, low), np.minimum(most, high)

    @cached_property
    def _loud(self) -> Calibration:
        try:
            return calibrate(self.source, noise(self.source) * min(self.plan.format.ceiling.max() / 16, LOUDEST))
        except Overflow:
            raise InputError("it overflows on large features; give --calib, so that its ranges are known") from None


def _in_steps_of(x: Fixed, shape: np.ndarray | None) -> bool:
    ratios = x.scale / (x.scale.clip(1e-300) if shape is None else shape)
    return bool(ratios[0] > 0 and np.allclose(ratios, ratios[0], rtol=1e-6, atol=0))
