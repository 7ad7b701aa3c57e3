"""What each rounding costs, by making it alone in the float head."""

from collections.abc import Mapping

import numpy as np
import torch

from hcompile.compiler import ir
from hcompile.compiler.ir.floatgraph import Changes, FloatGraph, worst_error
from hcompile.quantize.inputs import InputPlan
from hcompile.quantize.matrices import Matrices
from hcompile.quantize.values import Steps, input_steps
from hcompile.settings import RoundingCost

MOST_LISTED = 24  # each takes a run of the head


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
        cost(f"the weights of {graph.labels[leader]}", "--weight-bits", bits, matrices.in_float_graph(leader))
        for leader, bits in matrices.bits.items()
    ]
    costs += [
        cost(f"the output of {graph.labels[v]}", "--activation-bits", steps.bits, {v: steps})
        for v, steps in list(hidden.items())[:MOST_LISTED]
    ]
    return sorted(costs, key=lambda each: -each.error)
