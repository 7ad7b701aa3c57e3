"""Weight scales and integer weights, by Brevitas."""

import warnings
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from hcompile.compiler.ir import BYTE_PAIR_LIMIT

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "fast_hadamard_transform")
    from brevitas.core.stats import AbsMax
    from brevitas.graph.gpfq import GPFQ, gpfq_mode
    from brevitas.graph.gptq import gptq_mode
    from brevitas.graph.qronos import Qronos
    from brevitas.nn import QuantLinear
    from brevitas.quant import Int8WeightPerChannelFloat, Int8WeightPerChannelFloatMSE

FITTED_SCALE_BITS = 5  # at this width and below, clipping the largest weights pays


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


def quant_layer(weight: np.ndarray, bits: int, reads_bytes: bool) -> BoundedLinear:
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
    if paired:
        layer.highest = torch.minimum(layer.highest, _share_of_pair(values / scale))
        layer.lowest = torch.maximum(layer.lowest, -_share_of_pair(-values / scale))
    return layer


def rounded_layer(
    weight: np.ndarray, bits: int, reads_bytes: bool = False, samples: torch.Tensor | None = None, method: str = "gptq"
) -> BoundedLinear:
    """Round a matrix whose rows peak at 1, correcting for the error on `samples` of its input if there are any."""
    layer = quant_layer(weight, bits, reads_bytes)
    if samples is not None and samples.any() and method != "nearest":
        _correct_rounding(layer, samples, method)
    return layer


@torch.no_grad()
def integers_and_scales(layer: BoundedLinear) -> tuple[np.ndarray, np.ndarray]:
    rounded = layer.quant_weight()
    integers = (rounded.value / rounded.scale).round().numpy().astype(np.int64)
    return integers, np.where(integers.any(axis=1), rounded.scale.double().numpy().ravel(), 2.0**-7)


@torch.no_grad()
def _correct_rounding(layer: BoundedLinear, samples: torch.Tensor, method: str) -> None:
    samples = samples / samples.abs().max()
    # Each channel gets a faint sample of its own, since GPTQ zeroes the weights of one that it never saw move.
    faint = torch.eye(samples.shape[1]) * samples.square().mean().sqrt()
    model, options = torch.nn.Sequential(layer), {"use_quant_activations": False, "act_order": True}
    if method == "gptq":
        mode = gptq_mode(model, create_weight_orig=False, num_blocks=8, **options)
    else:
        mode = gpfq_mode(model, algorithm_impl=Qronos if method == "qronos" else GPFQ, **options)
    with warnings.catch_warnings(), mode as correction:
        warnings.filterwarnings("ignore", "Named tensors")  # Brevitas uses them where torch still has them
        correction.model(torch.cat([samples, faint]))
        correction.update()


def _pairs(weight: torch.Tensor) -> torch.Tensor:
    return F.pad(weight, (0, weight.shape[1] % 2)).unflatten(1, (-1, 2))


def _share_of_pair(steps: torch.Tensor) -> torch.Tensor:
    """Upper bounds that add up to the limit in each pair, and leave both weights the same room."""
    first, second = _pairs(steps.relu()).unbind(2)
    share = ((BYTE_PAIR_LIMIT + first - second) / 2).round()
    return torch.stack([share, BYTE_PAIR_LIMIT - share], dim=2).flatten(1)[:, : steps.shape[1]]
