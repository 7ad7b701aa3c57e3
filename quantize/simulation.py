"""Roundings as changes to the float graph, to measure them and to tune through them."""

from dataclasses import dataclass

import numpy as np
import torch

from hcompile.compiler import ir
from hcompile.compiler.ir.floatgraph import FloatGraph, round_through
from hcompile.quantize.plan import InputPlan


@dataclass(frozen=True)
class Rounding:
    bits: int
    scale: np.ndarray
    low: np.ndarray | int
    high: np.ndarray | int

    def __call__(self, y: torch.Tensor, inputs: list[torch.Tensor]) -> torch.Tensor:
        scale, low, high = (torch.tensor(each).float() for each in (self.scale, self.low, self.high))
        return round_through((y / scale).clamp(low, high)) * scale


def input_roundings(graph: FloatGraph, plan: InputPlan, images: np.ndarray) -> dict[ir.Value, Rounding]:
    form = plan.format
    scale = np.ldexp(form.scale, form.quantize(images)[1][:, None, None, None]) if form.max_exponent else form.scale
    half = 2 ** (plan.bits + bool(form.max_exponent) - 1)
    return {
        value: Rounding(plan.bits, scale, *((-half, half - 1) if isinstance(graph.ops[value], ir.Sum) else form[1:3]))
        for value in plan.shared_scale
    }
