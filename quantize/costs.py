"""What each rounding costs, by making it alone in the float head."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from hcompile.compiler import ir
from hcompile.compiler.floatgraph import Changes, FloatGraph, worst_error
from hcompile.quantize.inputs import InputPlan
from hcompile.quantize.matrices import Matrices
from hcompile.quantize.values import Steps
from hcompile.settings import RoundingCost

MOST_LISTED = 24  # each takes a run of the head


@dataclass(frozen=True)
class Replaced:
    weight: torch.Tensor
    bias: torch.Tensor

    def __call__(self, y: torch.Tensor, inputs: list[torch.Tensor]) -> torch.Tensor:
        return F.linear(inputs[0], self.weight, self.bias)


def rounded_weights(matrices: Matrices, leader: ir.Value) -> dict[ir.Value, Replaced]:
    """In the float graph's terms. Gradients reach the Brevitas layer."""
    matrix = matrices.matrix(leader)
    weight = matrix.layer.quant_weight().value / torch.tensor(matrix.reading.steps).float()
    return {
        member: Replaced(
            weight * torch.tensor(factors).float()[:, None],
            torch.tensor(matrices.ops[member].bias + matrix.biases[member]).float(),
        )
        for member, factors in matrix.factors.items()
    }


def input_steps(graph: FloatGraph, plan: InputPlan, images: np.ndarray) -> dict[ir.Value, Steps]:
    form = plan.format
    step = np.ldexp(form.scale, form.quantize(images)[1][:, None, None, None]) if form.max_exponent else form.scale
    half = 2 ** (plan.bits + bool(form.max_exponent) - 1)
    return {
        value: Steps(plan.bits, step, *((-half, half - 1) if isinstance(graph.ops[value], ir.Sum) else form[1:3]))
        for value in plan.tied
    }


@torch.no_grad()
def rounding_costs(
    graph: FloatGraph, plan: InputPlan, matrices: Matrices, hidden: Mapping[ir.Value, Steps], images: np.ndarray
) -> list[RoundingCost]:
    """Largest first."""
    exact = graph(images)

    def cost(tensor: str, option: str, bits: int, changes: Changes) -> RoundingCost:
        return RoundingCost(tensor, option, bits, float(f"{worst_error(exact, graph(images, changes)):.3g}"))

    costs = [cost("the input", "--activation-bits", plan.bits, input_steps(graph, plan, images))]
    costs += [
        cost(f"the weights of {graph.labels[leader]}", "--weight-bits", bits, rounded_weights(matrices, leader))
        for leader, bits in matrices.bits.items()
    ]
    costs += [
        cost(f"the output of {graph.labels[v]}", "--activation-bits", steps.bits, {v: steps})
        for v, steps in list(hidden.items())[:MOST_LISTED]
    ]
    return sorted(costs, key=lambda each: -each.error)
