"""Turns Brevitas's layers into plain ones that hold the same integers, since torch.export cannot trace them."""

from dataclasses import dataclass, field
from typing import Any

import torch
from brevitas.nn import QuantConv2d, QuantLinear
from brevitas.nn.quant_layer import QuantNonLinearActLayer
from torch import nn
from torch.utils._pytree import tree_leaves

from hcompile.compiler.frontend.exported.calls import NO_RULE
from hcompile.errors import InputError, blaming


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


@dataclass
class Seen:
    """What a layer did in one run. A weight's or a bias's scale may follow its input's, so it shows only there."""

    inputs: list[torch.Tensor] = field(default_factory=list)
    outputs: list[torch.Tensor] = field(default_factory=list)
    parameters: dict[str, torch.Tensor] = field(default_factory=dict)

    def watch(self, layer: nn.Module) -> None:
        layer.register_forward_pre_hook(lambda _, given: self.inputs.append(_value(given[0])), prepend=True)
        layer.register_forward_hook(lambda _, __, result: self.outputs.append(_value(result)))
        for name in ("weight", "bias"):
            if getattr(layer, name, None) is not None:
                proxy = layer.get_submodule(f"{name}_quant")
                proxy.register_forward_hook(lambda _, __, x, name=name: self.parameters.update({name: _value(x)}))


@torch.no_grad()
def without_brevitas(head: nn.Module, examples: tuple[Any, ...]) -> nn.Module:
    """Changes `head`, and returns it. Each weight becomes its integer times its scale."""
    holder = nn.ModuleDict({"head": head})
    places = {path: part for path, part in holder.named_modules(remove_duplicate=False) if _is_layer(part)}
    names = {layer: path.removeprefix("head.") for path, layer in places.items()}
    plain = {layer: _plain_form(layer, name) for layer, name in names.items()}
    seen = {layer: Seen() for layer in names}
    for layer, record in seen.items():
        record.watch(layer)
    with blaming(InputError, f"it does not run on {[list(x.shape) for x in tree_leaves(examples)]}"):
        head(*examples)
    for layer, record in seen.items():
        for name, tensor in record.parameters.items():
            setattr(plain[layer][1], name, nn.Parameter(tensor))
        for given, wanted in zip(record.inputs, record.outputs, strict=True):
            # Not the largest difference: a value on the edge of a step may fall either way.
            if not (plain[layer](given) - wanted).abs().mean() <= 1e-3 * wanted.abs().mean():
                raise InputError(f"cannot compile {names[layer]}: no one set of weights and scales gives its results")
    for path, layer in places.items():
        holder.set_submodule(path, plain[layer])
    return holder["head"]


def _is_layer(part: nn.Module) -> bool:
    """Brevitas's own Sigmoid and Tanh, inside its activation layers, are torch's."""
    is_brevitas = any(kind.__module__.startswith("brevitas.nn.") for kind in type(part).__mro__)
    return is_brevitas and not isinstance(part, nn.Sigmoid | nn.Tanh)


def _value(tensor: Any) -> torch.Tensor:
    return getattr(tensor, "value", tensor).detach().clone()


def _plain_form(layer: Any, name: str) -> nn.Sequential:
    """Its input's rounding, its own work, and the roundings of its result. Weights are still to be set."""
    methods = (getattr(layer, each, None) for each in ("forward", "forward_impl", "inner_forward_impl"))
    if layer._forward_hooks or any(each and not each.__module__.startswith("brevitas.") for each in methods):
        raise InputError(f"cannot compile {name}: it changes a Brevitas layer's forward; wrap the layer in a module")
    proxies = {side: getattr(layer, side, None) for side in ("input_quant", "act_quant", "output_quant")}
    before, *after = (
        Rounding(proxy, f"{name}.{side}") if proxy and proxy.is_quant_enabled else nn.Identity()
        for side, proxy in proxies.items()
    )
    return nn.Sequential(before, _plain_layer(layer, name), *after)


def _plain_layer(layer: Any, name: str) -> nn.Module:
    if isinstance(layer, QuantNonLinearActLayer):
        core = layer.act_quant.fused_activation_quant_proxy
        return nn.Identity() if core is None else core.activation_impl
    if isinstance(layer, QuantLinear):
        return nn.Linear(layer.in_features, layer.out_features, bias=False)
    if isinstance(layer, QuantConv2d) and not layer.is_same_padded_strided:
        shape = (layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups)
        return nn.Conv2d(layer.in_channels, layer.out_channels, *shape, bias=False, padding_mode=layer.padding_mode)
    raise InputError(f"cannot compile {type(layer).__name__} at {name}: {NO_RULE}")
