"""Turns Brevitas's layers into plain ones that hold the same integers, since torch.export cannot trace them."""

from typing import Any

import torch
from brevitas.nn import QuantConv2d, QuantLinear
from brevitas.nn.quant_layer import QuantNonLinearActLayer
from torch import nn

from hcompile.errors import InputError


class Rounding(nn.Module):
    """An activation quantizer with its trained scale."""

    def __init__(self, proxy: Any, name: str) -> None:
        super().__init__()
        if any(getattr(part, "counter", None) == 0 for part in proxy.modules()):
            raise InputError(f"the activation scale of {name} was never trained, calibrated or loaded")
        if any("Dynamic" in type(part).__name__ for part in proxy.modules()):
            raise InputError(f"cannot compile {name}: its scale changes from image to image")
        if proxy.rounding_mode != "ROUND" or proxy.bit_width() < 2 or proxy.zero_point().numel() > 1:
            raise InputError(f"cannot compile {name}: it must round to the nearest, with 2 bits and one zero point")
        levels, narrow = 2 ** int(proxy.bit_width()), int(proxy.is_narrow_range)
        self.limits = (narrow - levels // 2, levels // 2 - 1) if proxy.is_signed else (0, levels - 1 - narrow)
        self.zero, self.scale = int(proxy.zero_point()), proxy.scale().detach()
        self.step = float(self.scale) if self.scale.numel() == 1 else None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.step:
            return torch.fake_quantize_per_tensor_affine(x, self.step, self.zero, *self.limits)
        return torch.fake_quantize_per_tensor_affine(x / self.scale, 1.0, self.zero, *self.limits) * self.scale


@torch.no_grad()
def without_brevitas(head: nn.Module, example: torch.Tensor) -> nn.Module:
    """Changes `head`, and returns it. Each weight becomes its integer times its scale."""
    holder = nn.ModuleDict({"head": head})
    layers = {name: part for name, part in holder.named_modules(remove_duplicate=False) if _is_layer(part)}
    roundings = {
        (name, side): Rounding(proxy, f"{name}.{side}".removeprefix("head."))
        for name, layer in layers.items()
        for side in ("input_quant", "act_quant", "output_quant")
        if getattr(proxy := getattr(layer, side, None), "is_quant_enabled", False)
    }
    # A bias's scale is its input's times its weights', so it shows only in a run.
    biases = {}
    for name, layer in layers.items():
        if getattr(layer, "bias", None) is not None:
            layer.bias_quant.register_forward_hook(lambda _, __, bias, name=name: biases.update({name: _value(bias)}))
    head(example)
    for name, layer in layers.items():
        if isinstance(layer, QuantNonLinearActLayer):
            core = layer.act_quant.fused_activation_quant_proxy
            plain = nn.Identity() if core is None else core.activation_impl
        else:
            plain = _plain_layer(layer, name)
            plain.weight = nn.Parameter(_value(layer.quant_weight()))
            plain.bias = None if layer.bias is None else nn.Parameter(biases.get(name, layer.bias))
        before, own, after = (
            roundings.get((name, side), nn.Identity()) for side in ("input_quant", "act_quant", "output_quant")
        )
        holder.set_submodule(name, nn.Sequential(before, plain, own, after))
    return holder["head"]


def _is_layer(part: nn.Module) -> bool:
    return any(kind.__module__.startswith("brevitas.nn.") for kind in type(part).__mro__)


def _value(tensor: Any) -> torch.Tensor:
    return getattr(tensor, "value", tensor).detach()


def _plain_layer(layer: Any, name: str) -> Any:
    if isinstance(layer, QuantLinear):
        return nn.Linear(layer.in_features, layer.out_features)
    if isinstance(layer, QuantConv2d) and not layer.is_same_padded_strided:
        shape = (layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups)
        return nn.Conv2d(layer.in_channels, layer.out_channels, *shape, padding_mode=layer.padding_mode)
    raise InputError(
        f"cannot compile {type(layer).__name__} at {name.removeprefix('head.')}: hcompile has no rule for it"
    )
