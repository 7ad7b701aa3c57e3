"""What each rounding costs, by making it alone in the float head."""

from collections.abc import Mapping

import numpy as np
import torch

from hcompile.compiler import ir
from hcompile.compiler.ir.floatgraph import Changes, FloatGraph, significant, worst_error
from hcompile.quantize.matrices import Matrices
from hcompile.quantize.plan import InputPlan
from hcompile.quantize.simulation import Rounding, input_roundings
from hcompile.settings import RoundingCost

MOST_LISTED = 24  # each takes a run of the head


@torch.no_grad()
def rounding_costs(
    graph: FloatGraph, plan: InputPlan, matrices: Matrices, hidden: Mapping[ir.Value, Rounding], images: np.ndarray
) -> list[RoundingCost]:
    """Largest first."""
    exact = graph(images)

    def cost(tensor: str, option: str, bits: int, changes: Changes) -> RoundingCost:
        return RoundingCost(tensor, option, bits, significant(worst_error(exact, graph(images, changes))))

    costs = [cost("the input", "--activation-bits", plan.bits, input_roundings(graph, plan, images))]
    costs += [
        cost(f"the weights of {graph.labels[owner]}", "--weight-bits", bits, matrices.in_float_graph(owner))
        for owner, bits in matrices.bits.items()
    ]
    costs += [
        cost(f"the output of {graph.labels[v]}", "--activation-bits", steps.bits, {v: steps})
        for v, steps in list(hidden.items())[:MOST_LISTED]
    ]
    return sorted(costs, key=lambda each: -each.error)
