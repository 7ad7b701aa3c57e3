"""What a transformer's values look like on calibration images, and how much an error in each one matters."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hcompile.compiler import ir
from hcompile.compiler.ir.dataflow import last_uses
from hcompile.compiler.ir.floatgraph import FloatGraph, FloatInput, apply, random_signs
from hcompile.errors import InputError
from hcompile.quantize.transformer.structure import PlainAttention, plain_attentions

TINY = 1e-30
PRIOR_TOKENS = 16  # of zero mean, in no direction; or a few tokens would be taken for all that there can be
EVEN_SHARE = 0.25  # of the weight is spread evenly over tokens, as a few images show only roughly which ones matter

Image = Sequence[np.ndarray]  # [1, C, H, W] for each input


class Site(NamedTuple):
    """A value where it will be rounded: for the attention `reader`, or else for all matrices that read it."""

    value: ir.Value
    reader: ir.Value | None = None


class Moments:
    """Of a value and of the outputs' gradient. Each token counts by the square of its gradient."""

    def __init__(self, is_whole: bool) -> None:
        """Unless `is_whole`, only the diagonal of the gradient's moments is kept."""
        self.is_whole, self.weight, self.count = is_whole, 0.0, 0
        self.pivot = self.total = self.products = self.sensitivity = torch.zeros(())

    def add(self, x: Tensor, gradient: Tensor) -> None:
        weights = gradient.square().sum(1, keepdim=True) + TINY
        weights = weights * (1 - EVEN_SHARE) + weights.mean() * EVEN_SHARE
        self.pivot = self.pivot if self.weight else x.mean(0)  # float32 would lose a small spread about a large mean
        x = x - self.pivot
        weighted = x * weights
        self.weight, self.count = self.weight + float(weights.sum()), self.count + len(x)
        self.total, self.products = self.total + weighted.sum(0), self.products + weighted.T @ x
        self.sensitivity = self.sensitivity + (gradient.T @ gradient if self.is_whole else gradient.square().sum(0))

    @property
    def mean(self) -> np.ndarray:
        return (self.pivot + self.total / self.weight).double().numpy() * _trust(self.count)

    @property
    def covariance(self) -> Tensor:
        seen = self.products / self.weight - torch.outer(self.total / self.weight, self.total / self.weight)
        size = seen.diagonal().mean() + (self.pivot + self.total / self.weight).square().mean()
        return seen + (1 - _trust(self.count)) * size * torch.eye(len(seen))


def _trust(tokens: int) -> float:
    return tokens / (tokens + PRIOR_TOKENS)


@dataclass
class Extent:
    least: np.ndarray  # by channel
    most: np.ndarray
    mean: np.ndarray
    typical: float  # the median token's root mean square

    @property
    def peak(self) -> float:
        return float(max(-self.least.min(), self.most.max()))


def measure_moments(graph: FloatGraph, images: Iterable[Image]) -> dict[Site, Moments]:
    """One backward pass an image, of the outputs with random signs, each as a share of its own size."""
    attentions, random = plain_attentions(graph), torch.Generator().manual_seed(0)
    moments: dict[Site, Moments] = {}
    for image in images:
        watched: dict[Site, Tensor] = {}
        with torch.enable_grad():
            outputs = [x for x in _evaluate(graph, attentions, image, watched=watched) if x.requires_grad]
            noise = [random_signs(x, random) / (_size(x) or 1) for x in outputs]
            gradients = torch.autograd.grad(outputs, list(watched.values()), noise, materialize_grads=True)
        for (site, x), gradient in zip(watched.items(), gradients, strict=True):
            own = moments.setdefault(site, Moments(site.reader is not None or site.value in attentions))
            own.add(x.detach().flatten(0, 2), gradient.flatten(0, 2).nan_to_num(0, 0, 0))
    return moments


def _size(x: Tensor) -> float:
    return float(x.detach().norm())


@torch.no_grad()
def measure_extents(graph: FloatGraph, images: Iterable[Image]) -> dict[ir.Value, Extent]:
    attentions, seen = plain_attentions(graph), dict[ir.Value, list[np.ndarray]]()

    def observe(value: ir.Value, x: Tensor) -> None:
        x = x.flatten(0, 2)
        typical = x.norm(dim=1).median().expand(x.shape[1]) / x.shape[1] ** 0.5
        seen.setdefault(value, []).append(torch.stack([x.amin(0), x.amax(0), x.mean(0), typical]).numpy())

    for image in images:
        _evaluate(graph, attentions, image, observe)
    extents = {}
    for value, each in seen.items():
        least, most, means, typical = np.stack(each, axis=1).astype(float)
        mean = means.mean(0) * _trust(len(each) * math.prod(graph.shapes[value].grid))
        extents[value] = Extent(least.min(0), most.max(0), mean, float(np.median(typical)))
    return extents


def _evaluate(
    graph: FloatGraph,
    attentions: Mapping[ir.Value, PlainAttention],
    image: Image,
    observe: Callable[[ir.Value, Tensor], None] | None = None,
    watched: dict[Site, Tensor] | None = None,
) -> list[Tensor]:
    """The outputs' values. Attention is one step, since its scores would take most of the time and the memory."""
    inner = {x for each in attentions.values() for x in each.inner}
    ops = [
        ir.Op(attentions[value].operands) if value in attentions else ir.Op(()) if value in inner else op
        for value, op in enumerate(graph.ops)
    ]
    values, waiting, finished = dict[ir.Value, Tensor](), list(image), last_uses(ops, graph.output_values)

    def read(site: Site) -> Tensor:
        if watched is None:
            return values[site.value]
        return watched.setdefault(site, values[site.value].view_as(values[site.value]).requires_grad_())

    for value, op in enumerate(ops):
        if value in inner:
            continue
        if isinstance(op, FloatInput):
            result = torch.tensor(waiting.pop(0), dtype=torch.float32).permute(0, 2, 3, 1).contiguous()
        elif isinstance(op, ir.Constant):
            result = torch.tensor(op.values, dtype=torch.float32)[None]
        elif value in attentions:
            result = _attend([read(Site(x, value)) for x in op.inputs], attentions[value].gains)
        else:
            result = apply(op, [read(Site(x)) if isinstance(op, ir.Dense) else values[x] for x in op.inputs])
        values[value] = result
        if observe:
            observe(value, result)
        for source in set(finished[value]):
            del values[source]
    outputs = [values[x] for x in graph.output_values]
    if not all(x.isfinite().all() for x in outputs):
        raise InputError("the float model gives NaN or infinity on the calibration data")
    return outputs


def _attend(operands: Sequence[Tensor], gains: np.ndarray) -> Tensor:
    q, k, v = (x.flatten(1, 2).unflatten(2, (len(gains), -1)).transpose(1, 2) for x in operands)
    result = F.scaled_dot_product_attention(q * q.new_tensor(gains)[:, None, None], k, v, scale=1)
    return result.transpose(1, 2).reshape(*operands[0].shape[:3], -1)
