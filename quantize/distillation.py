"""Quantization-aware fine-tuning. The float head is the teacher, so no labels are needed."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch

from hcompile.compiler import ir
from hcompile.compiler.ir.floatgraph import FloatGraph, apply
from hcompile.compiler.ir.interpreter import Images
from hcompile.quantize.matrices import Matrices
from hcompile.quantize.objective import Objective, named_outputs, squared_error
from hcompile.quantize.plan import InputPlan, Rounding
from hcompile.quantize.simulation import input_roundings
from hcompile.quantize.tuning.curvature import fit_objective, tensors_of
from hcompile.terminal import counted

FINE_TUNED_BITS = 3  # at this width and below, fine-tuning is the default
FINE_TUNING_STEPS = 300
NARROW_BITS = 8  # wider activations are left unrounded here, as it would change nothing
WEIGHT_RATE, TRIM_RATE = 0.02, 0.001  # the first is in steps of the integer grid


def default_steps(matrices: Matrices) -> int:
    return FINE_TUNING_STEPS * (min(matrices.bits.values(), default=8) <= FINE_TUNED_BITS)


@torch.enable_grad()
def distil(
    head: FloatGraph,
    plan: InputPlan,
    matrices: Matrices,
    hidden: Mapping[ir.Value, Rounding],
    images: Images,
    objective: Objective,
    steps: int,
    progress: bool,
) -> None:
    """Moves the weights, scales and biases in `matrices`."""
    objective = fit_objective(objective, head, images)
    narrow = {value: each for value, each in hidden.items() if each.bits <= NARROW_BITS}
    # Of each row: a change to its bias, and the logarithm of a gain.
    trims = {value: torch.zeros(2, len(matrices.ops[value].bias), requires_grad=True) for value in matrices.owner}
    groups = [{"params": list(trims.values()), "lr": TRIM_RATE}]
    for owner in matrices.bits:
        # Weighted rounding has chosen its integers together, and noisy steps only undo that.
        if narrow or not (matrices.weighted and matrices.weighted.covers(owner, matrices.bits[owner])):
            layer = matrices.matrix(owner).layer
            step = float(layer.quant_weight().scale.detach().median())
            groups.append({"params": [layer.weight], "lr": WEIGHT_RATE * step})
    optimiser = torch.optim.Adam(groups, eps=1e-12)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    order = np.resize(np.random.default_rng(0).permutation(len(images)), steps).tolist()

    for index in counted("fine-tune", order, progress, "step"):
        image = tensors_of(images, index)
        exact = head.evaluate(image)
        roundings = (input_roundings(head, plan, image[0].numpy()) if plan.bits < NARROW_BITS else {}) | narrow
        weights = matrices.all_in_float_graph(matrices.bits)
        values = list(exact)
        for value, op in enumerate(head.ops):
            inputs = [values[source] for source in op.inputs]
            if value in weights:
                (shift, gain), own = trims[value], weights[value]
                trimmed = replace(own, weight=own.weight * gain.exp()[:, None], bias=own.bias + shift)
                values[value] = trimmed(inputs[0], inputs)
            elif any(values[source] is not exact[source] for source in op.inputs):
                values[value] = apply(op, inputs)
            if value in roundings:
                values[value] = roundings[value](values[value], inputs)
        optimiser.zero_grad()
        squared_error(objective, named_outputs(head, values), named_outputs(head, exact)).backward()
        optimiser.step()
        schedule.step()
    for value, trim in trims.items():
        matrix, (shift, gain) = matrices.matrix(matrices.owner[value]), trim.detach().numpy()
        matrix.biases[value] += shift
        matrix.factors[value] *= np.exp(gain)
