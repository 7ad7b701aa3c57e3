"""What each rounding costs, by making it alone in the float head."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from hcompile.compiler import ir
from hcompile.compiler.floatgraph import Changes, FloatGraph, worst_error
from hcompile.quantize.inputs import InputPlan
from hcompile.settings import RoundingCost


class WeightError(NamedTuple):
    bits: int
    weight: np.ndarray
    bias: np.ndarray

    def __call__(self, y: torch.Tensor, inputs: list[torch.Tensor]) -> torch.Tensor:
        return y + F.linear(inputs[0], torch.tensor(self.weight).float(), torch.tensor(self.bias).float())


class Steps(NamedTuple):
    bits: int
    step: np.ndarray
    low: np.ndarray | int
    high: np.ndarray | int

    def __call__(self, y: torch.Tensor, inputs: list[torch.Tensor]) -> torch.Tensor:
        step, low, high = (torch.tensor(each).float() for each in self[1:])
        steps = (y / step).clamp(low, high)
        return (steps + (steps.round() - steps).detach()) * step  # gradients pass straight through the rounding


@dataclass
class Roundings:
    weights: dict[ir.Value, WeightError] = field(default_factory=dict)
    hidden: dict[ir.Value, Steps] = field(default_factory=dict)


def input_steps(graph: FloatGraph, plan: InputPlan, images: np.ndarray) -> dict[ir.Value, Steps]:
    form = plan.format
    step = np.ldexp(form.scale, form.quantize(images)[1][:, None, None, None])
    half = 2 ** (plan.bits + bool(form.max_exponent) - 1)
    return {
        value: Steps(plan.bits, step, *((-half, half - 1) if isinstance(graph.ops[value], ir.Sum) else form[1:3]))
        for value in plan.tied
    }


def rounding_costs(graph: FloatGraph, plan: InputPlan, roundings: Roundings, images: np.ndarray) -> list[RoundingCost]:
    """Largest first."""
    exact = graph(images)

    def cost(tensor: str, option: str, bits: int, changes: Changes) -> RoundingCost:
        return RoundingCost(tensor, option, bits, float(f"{worst_error(exact, graph(images, changes)):.3g}"))

    costs = [cost("the input", "--activation-bits", plan.bits, input_steps(graph, plan, images))]
    costs += [
        cost(f"the weights of {graph.labels[v]}", "--weight-bits", error.bits, {v: error})
        for v, error in roundings.weights.items()
    ]
    costs += [
        cost(f"the output of {graph.labels[v]}", "--activation-bits", steps.bits, {v: steps})
        for v, steps in roundings.hidden.items()
    ]
    return sorted(costs, key=lambda each: -each.error)
