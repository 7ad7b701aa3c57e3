"""Finds outputs that are decoded already. Every head would decode those again, alike, and pass parity."""

import itertools

import numpy as np
import torch

from hcompile.compiler import ir
from hcompile.compiler.ir.floatgraph import Activation, FloatGraph, Maximum, Quantize
from hcompile.errors import InputError

FAR = 1e4  # stands for a value with no bound
LARGEST_LOG = 15  # of a distance

Bounds = tuple[float, float]


def refuse_if_decoded(head: FloatGraph) -> None:
    bounds: list[Bounds] = []
    for op in head.ops:
        with np.errstate(invalid="ignore"):
            bounds.append(_bounds(op, [bounds[source] for source in op.inputs]))
    for name, output in head.outputs.items():
        for value in output.values:
            low, high = bounds[value]
            is_box = name == "box_logs"
            if 0 <= low < high and (high <= 1 or (is_box and high > LARGEST_LOG)):
                last = "an exp, a ReLU or the like" if is_box else "a sigmoid"
                raise InputError(f"its {name} end in {last}, and the decoder applies its own; return them before it")


def _bounds(op: ir.Op, inputs: list[Bounds]) -> Bounds:
    """Over all channels."""
    match op:
        case Activation():
            low, high = np.clip(inputs[0], -FAR, FAR)
            points = np.concatenate([np.linspace(low, high, 101), np.linspace(-8, 8, 65).clip(low, high)])
            reached = op.function(torch.tensor(points)).numpy()
        case ir.Sum():
            terms = np.sort(op.gains[:, None] * np.array(inputs)[..., None], axis=1)
            reached = terms.sum(axis=0) + op.bias
        case ir.Product():
            reached = np.array([a and b and a * b for a, b in itertools.product(*inputs)])
        case ir.Select() | ir.Concat() | ir.Resample() | Maximum() | Quantize():
            reached = np.array(inputs)
        case _:
            return -np.inf, np.inf
    return (-np.inf, np.inf) if np.isnan(reached).any() else (reached.min(), reached.max())
