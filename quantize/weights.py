"""Weight scales and integer weights, by Brevitas."""

import warnings
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from hcompile.compiler.ir import BYTE_PAIR_LIMIT

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "fast_hadamard_transform")
    from brevitas.core.stats import AbsMax
    from brevitas.graph.gpfq import GPFQ, gpfq_mode
    from brevitas.graph.gptq import GPTQ
    from brevitas.graph.qronos import Qronos
    from brevitas.nn import QuantLinear
    from brevitas.quant import Int8WeightPerChannelFloat, Int8WeightPerChannelFloatMSE

FITTED_SCALE_BITS = 5  # at this width and below, clipping the largest weights pays
DEPTHWISE_BITS = 8  # a few weights a channel, with few neighbours to take up their error
GPTQ_RUNS, SAMPLES_A_COLUMN = (576, 1536), 4  # a longer run takes more time, and more samples to be fitted well
GPTQ_BATCH = 32  # columns that are updated at once
DEPTHWISE_SCALES = np.linspace(1, 1.25, 12)  # that are tried, as multiples of the finest
DAMPING = 0.01


class BoundedLinear(QuantLinear):
    """Holds each integer weight within its own bounds. GPTQ moves the error that this causes to other weights."""

    lowest: torch.Tensor
    highest: torch.Tensor

    def quant_weight(self, quant_input: Any = None, subtensor_slice_list: Any = None) -> Any:
        rounded = super().quant_weight(quant_input, subtensor_slice_list)
        window = tuple(slice(*(ends or (None,))) for ends in subtensor_slice_list or ())
        return rounded.set(
            value=rounded.value.clamp(self.lowest[window] * rounded.scale, self.highest[window] * rounded.scale)
        )


class PairedAbsMax(AbsMax):
    """A row's largest magnitude, where two neighbours of one sign count as one weight."""

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return super().forward(torch.cat([_pairs(weight.relu()).sum(2), _pairs((-weight).relu()).sum(2)], dim=1))


def quant_layer(weight: np.ndarray, bits: int, reads_bytes: bool, unit: np.ndarray | None = None) -> BoundedLinear:
    paired = reads_bytes and bits == 8
    layer = BoundedLinear(
        weight.shape[1],
        weight.shape[0],
        bias=False,
        weight_quant=Int8WeightPerChannelFloatMSE if bits <= FITTED_SCALE_BITS else Int8WeightPerChannelFloat,
        weight_bit_width=bits,
        weight_scaling_impl_type="parameter_from_stats",  # fixed at the first call: GPTQ moves the weights
        **({"weight_scaling_stats_impl": PairedAbsMax} if paired else {}),
    )
    layer.weight.data = values = torch.tensor(weight, dtype=torch.float32)
    layer.highest = (values != 0) * float(BYTE_PAIR_LIMIT)  # a pruned weight stays zero
    layer.lowest = -layer.highest
    with torch.no_grad():
        scale = layer.eval().quant_weight().scale
        if unit is not None:
            (stored,), multiples = layer.weight_quant.tensor_quant.scaling_impl.parameters(), scale[:, 0].numpy() / unit
            stored *= torch.tensor(np.ceil(multiples) / multiples).view_as(stored)
    if paired:
        layer.highest = torch.minimum(layer.highest, _share_of_pair(values / scale))
        layer.lowest = torch.maximum(layer.lowest, -_share_of_pair(-values / scale))
    return layer


@torch.no_grad()
def rounded_layer(
    weight: np.ndarray,
    bits: int,
    reads_bytes: bool = False,
    samples: torch.Tensor | None = None,
    method: str = "gptq",
    unit: np.ndarray | None = None,
) -> BoundedLinear:
    """Round a matrix whose rows peak at 1, correcting for the error on `samples` of its input if there are any.

    They are [count, columns], or [count, groups, columns] where each equal run of rows has an input of its own.
    Each row's scale is a whole multiple of its `unit`, if there is one.
    """
    layer = quant_layer(weight, bits, reads_bytes, unit)
    if samples is None or method == "nearest":
        return layer
    scale, by_group = layer.quant_weight().scale, samples.view(len(samples), -1, weight.shape[1]).unbind(1)
    for rows, own in zip(np.split(np.arange(len(weight)), len(by_group)), by_group, strict=True):
        if own.any() and method == "gptq":
            top = 2 ** (bits - 1) - 1
            bounds = layer.lowest[rows].clamp(min=-top), layer.highest[rows].clamp(max=top)
            layer.weight[rows] = gptq(layer.weight[rows] / scale[rows], *bounds, own) * scale[rows]
        elif own.any():
            part = quant_layer(weight[rows], bits, reads_bytes, None if unit is None else unit[rows])
            layer.weight[rows] = _follow_path(part, own, method)
    return layer


@torch.no_grad()
def integers_and_scales(layer: BoundedLinear) -> tuple[np.ndarray, np.ndarray]:
    rounded = layer.quant_weight()
    integers = (rounded.value / rounded.scale).round().numpy().astype(np.int64)
    return integers, np.where(integers.any(axis=1), rounded.scale.double().numpy().ravel(), 2.0**-7)


class _WholeSteps(GPTQ):
    """For weights that are counted in steps. Calling a quantizer for each column would take most of the time."""

    def __init__(self, steps: torch.Tensor, lowest: torch.Tensor, highest: torch.Tensor) -> None:
        layer = torch.nn.Linear(steps.shape[1], len(steps), bias=False, device="meta")
        layer.weight = torch.nn.Parameter(steps.T.clone(memory_format=torch.contiguous_format).T)  # columns are read
        layer.weight_quant = SimpleNamespace(requires_quant_input=False)  # type: ignore[assignment]
        super().__init__(layer, "matrix", True, 1, False, -(-steps.shape[1] // GPTQ_BATCH))
        self.lowest, self.highest = lowest, highest

    def get_quant_weights(self, offset: int, start: int, orders: list[torch.Tensor]) -> torch.Tensor:
        column = int(orders[0][start + offset])
        return self.layer.weight.data[:, column].round().clamp(self.lowest[:, column], self.highest[:, column])[None]


@torch.no_grad()
def gptq(steps: torch.Tensor, lowest: torch.Tensor, highest: torch.Tensor, samples: torch.Tensor) -> torch.Tensor:
    """Whole numbers within the bounds, whose errors on `samples` cancel. A long row goes in runs of columns."""
    rounded, samples = torch.empty_like(steps), samples / samples.abs().max()
    faint = samples.square().mean()  # for each channel, since GPTQ zeroes the weights of one that it never saw move
    run = int(np.clip(len(samples) // SAMPLES_A_COLUMN, *GPTQ_RUNS))
    for columns in torch.arange(steps.shape[1]).tensor_split(-(-steps.shape[1] // run)):
        own = samples[:, columns]
        correction = _WholeSteps(steps[:, columns], lowest[:, columns], highest[:, columns])
        correction.H = (own.T @ own + faint * torch.eye(len(columns)))[None] / len(own)
        correction.single_layer_update()
        rounded[:, columns] = correction.layer.weight.round().clamp(correction.lowest, correction.highest)
    return rounded


def _follow_path(layer: BoundedLinear, samples: torch.Tensor, method: str) -> torch.Tensor:
    """The weights that GPFQ or Qronos leaves."""
    samples = samples / samples.abs().max()
    faint = torch.eye(samples.shape[1]) * samples.square().mean().sqrt()  # as for GPTQ
    algorithm = Qronos if method == "qronos" else GPFQ
    mode = gpfq_mode(torch.nn.Sequential(layer), algorithm_impl=algorithm, use_quant_activations=False, act_order=True)
    with warnings.catch_warnings(), mode as correction:
        warnings.filterwarnings("ignore", "Named tensors")  # Brevitas uses them where torch still has them
        correction.model(torch.cat([samples, faint]))
        correction.update()
    return layer.weight.data


def rounded_depthwise(
    weight: np.ndarray, patches: torch.Tensor | None, unit: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """A depthwise convolution's integers and scales. With so few weights, some scales fit a row better by chance."""
    peaks, rows = row_peaks(weight), np.arange(len(weight))
    finest = integers_and_scales(rounded_layer(weight / peaks[:, None], DEPTHWISE_BITS))[1] * peaks
    scales = DEPTHWISE_SCALES[:, None] * finest
    scales = scales if unit is None else np.ceil(scales / unit) * unit
    steps, covariance = weight / scales[..., None], covariances(patches, *weight.shape)
    integers = diffused(steps, covariance)
    errors = (steps - integers) * scales[..., None]
    best = ((errors[:, :, None] @ covariance)[:, :, 0] * errors).sum(axis=2).argmin(axis=0)
    return integers[best, rows], scales[best, rows]


def covariances(patches: torch.Tensor | None, rows: int, taps: int) -> np.ndarray:
    """[rows, taps, taps]. The mean is left to the bias."""
    if patches is None:
        return np.tile(np.eye(taps), (rows, 1, 1))
    centred = (patches - patches.mean(0)).transpose(0, 1).double()
    moments = (centred.transpose(1, 2) @ centred).numpy().repeat(rows // len(centred), axis=0)
    sizes = np.einsum("rtt->r", moments)[:, None, None] / taps
    return moments / np.where(sizes > 0, sizes, 1) + DAMPING * np.eye(taps)


def diffused(steps: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Whole numbers near `steps` [..., rows, taps]. Taps see like values, so each takes the errors before it."""
    top, left = 2 ** (DEPTHWISE_BITS - 1) - 1, steps.copy()
    spread = np.linalg.cholesky(np.linalg.inv(covariance))
    for tap in range(steps.shape[-1]):
        error = left[..., tap] - np.rint(left[..., tap]).clip(-top, top) * (steps[..., tap] != 0)
        left -= (error / spread[:, tap, tap])[..., None] * spread[:, :, tap]
    return np.rint(left).astype(np.int64)


def row_peaks(weight: np.ndarray) -> np.ndarray:
    peaks = np.abs(weight).max(axis=1)
    return np.where(peaks > 0, peaks, peaks.max() or 1)


def _pairs(weight: torch.Tensor) -> torch.Tensor:
    return F.pad(weight, (0, weight.shape[1] % 2)).unflatten(1, (-1, 2))


def _share_of_pair(steps: torch.Tensor) -> torch.Tensor:
    """Upper bounds that add up to the limit in each pair, and leave both weights the same room."""
    first, second = _pairs(steps.relu()).unbind(2)
    share = ((BYTE_PAIR_LIMIT + first - second) / 2).round()
    return torch.stack([share, BYTE_PAIR_LIMIT - share], dim=2).flatten(1)[:, : steps.shape[1]]
