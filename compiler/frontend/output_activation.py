"""Finds what a head's outputs are. A wrong guess would decode every form of the head alike, and pass parity."""

import itertools

import numpy as np
import torch

from hcompile.compiler import ir
from hcompile.compiler.detector import BOXES, CENTERNESS, CLASSES, UnusualHead
from hcompile.compiler.ir.floatgraph import Activation, FloatGraph, Maximum, Quantize, Softmax, noise
from hcompile.compiler.ir.interpreter import Outputs
from hcompile.compiler.passes.tiling import Tiling
from hcompile.errors import InputError
from hcompile.settings import FRAME_LOGITS

FAR = 1e4  # stands for a value with no bound
LARGEST_LOG = 15  # that a head may clamp its logarithms to
USUAL_LOG = 8  # e^8 is 3,000 pixels, which no typical box reaches
ASK = "say which with --box-form distances or --box-form logs, and add --box-units strides if they count strides"

Bounds = tuple[float, float]


def sample_outputs(head: FloatGraph, sample: np.ndarray | None = None) -> Outputs:
    """On a tile of one image's features, or on random ones of unit size."""
    tiling = Tiling(head)
    if sample is None:
        return tiling.graph(noise(tiling.graph))
    return tiling.graph(tiling.of_images(sample[None])[0][None])


def refuse_scores(head: FloatGraph, box_form: str | None) -> None:
    for name in (CLASSES, CENTERNESS, *[BOXES] * (box_form == FRAME_LOGITS)):
        if any(0 <= low < high <= 1 for low, high in _output_bounds(head, name)):
            raise UnusualHead(
                f"its {name} end in a sigmoid or the like, which is unsupported since the decoder applies its own; "
                "return the logits that go into it"
            )


def reason_for_distances(head: FloatGraph, sample: np.ndarray | None) -> str | None:
    """Why its boxes are distances. None if they are logarithms, and an error if they could be either."""
    low, high = np.min(bounds := _output_bounds(head, BOXES)), np.max(bounds)
    if 0 <= low < high:
        if high > LARGEST_LOG:
            return "end in a ReLU, an exp or the like"
        shares = f". If they are centres and sizes, return their logits and give --box-form {FRAME_LOGITS}"
        advice = ASK + shares * bool(high <= 1)
        raise InputError(f"its boxes lie from {low:.3g} to {high:.3g}, as distances or logs may; {advice}")
    # Logarithms that are clamped from below go further down than a GELU does, and less far than a leaky ReLU.
    if LARGEST_LOG < high < np.inf and (low >= -1 or -high / 2 < low < -LARGEST_LOG):
        raise InputError(f"its boxes end in a leaky ReLU, a GELU or the like, as distances or logs may; {ASK}")
    boxes = sample_outputs(head, sample)[1]
    if np.median(boxes) > USUAL_LOG and np.mean(boxes > 0) > 0.9:
        return f"are about {np.median(boxes):.0f}, too large for logarithms"
    if sample is None and (size := np.median(np.abs(boxes))) > USUAL_LOG:
        raise InputError(f"its boxes are about {size:.0f} in size on random features, unlike usual logarithms; {ASK}")
    return None


def _output_bounds(head: FloatGraph, name: str) -> list[Bounds]:
    bounds: list[Bounds] = []
    for op in head.ops:
        with np.errstate(invalid="ignore"):
            bounds.append(_bounds(op, [bounds[source] for source in op.inputs]))
    return [bounds[value] for value in head.outputs[name].values]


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
        case ir.Select() | ir.Concat() | ir.Gather() | ir.Resample() | Quantize():
            reached = np.array(inputs)
        case ir.MaxPool() | ir.ReduceMax() | Maximum():
            reached = np.array(inputs)
        case ir.Constant():
            reached = op.values
        case Softmax():
            return 0, 1
        case _:
            return -np.inf, np.inf
    return (-np.inf, np.inf) if np.isnan(reached).any() else (reached.min(), reached.max())
