"""Layers and small networks as users write them. Each is its own oracle."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from modules import Step, tokens
from torch import nn

from hcompile.compiler.frontend.exported.convert import convert_network
from hcompile.compiler.frontend.tracing import trace

MAPS = (1, 8, 6, 10)


def constant(*shape):
    return torch.linspace(0, 1000, math.prod(shape)).sin().view(shape)


def shaken(make):
    """Seeded, in eval mode, and with no parameter left at a value that would hide a fault."""
    torch.manual_seed(0)
    module = make().eval()
    with torch.no_grad():
        for name, each in (*module.named_parameters(), *module.named_buffers()):
            if each.is_floating_point() and each.numel() and each.min() == each.max():
                each.copy_(
                    torch.rand_like(each) + 0.5 if "var" in name or each.max() > 0 else torch.randn_like(each) / 4
                )
    return module


def run(network, inputs):
    graph, specs = network
    maps = [specs[op.name].to_maps(x.numpy(), op.grid) for op, x in zip(graph.inputs.values(), inputs, strict=True)]
    return [specs[name].from_rows(y) for name, y in zip(graph.outputs, graph(maps), strict=True)]


def assert_equal_outputs(found, wanted):
    for ours, theirs in zip(found, wanted, strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * float(abs(theirs).max()))


def converted(module, *shapes):
    """The network, once it has been held against the module."""
    inputs = [each if torch.is_tensor(each) else torch.randn(each) for each in shapes or [MAPS]]
    network = convert_network(trace(module, inputs))
    with torch.no_grad():
        assert_equal_outputs(run(network, inputs), torch.utils._pytree.tree_leaves(module(*inputs)))
    return network


def kinds(graph):
    return [type(op).__name__ for op in graph.ops[1:]]


def _heads(x):
    return tokens([x]).unflatten(2, (2, -1)).transpose(1, 2)


def _rotated(x):
    first, second = x.chunk(2, -1)
    return x * constant(*x.shape[2:]).cos() + torch.cat([-second, first], -1) * constant(*x.shape[2:]).sin()


def _windows(x):
    windows = x.unflatten(2, (-1, 2)).unflatten(4, (-1, 5)).permute(0, 2, 4, 3, 5, 1).reshape(-1, 10, 8)
    mixed = (windows @ windows.mT + constant(10, 10)).softmax(-1) @ windows
    return mixed.view(-1, 3, 2, 2, 5, 8).permute(0, 5, 1, 3, 2, 4).reshape(x.shape)


def _as_onnx_writes_group_norm(x):
    normalized = F.instance_norm(x.reshape(len(x), 2, -1), weight=constant(2) + 2, bias=constant(2))
    return normalized.reshape(x.shape) * constant(8, 1, 1)


def _decoded_in_place(x):
    y = x.view(len(x), 2, 4, 6, 10).permute(0, 1, 3, 4, 2).contiguous().sigmoid()
    y[..., :2] = (y[..., :2] * 2 + constant(6, 10, 2)) * 8
    y[..., 2:] = (y[..., 2:] * 2) ** 2 * constant(2, 1, 1, 2)
    return y.view(len(x), -1, 4)


def _corners(x):
    boxes = tokens([x[:, :4]])
    y = torch.empty_like(boxes)
    y[..., :2], y[..., 2:] = boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2
    return y


def _on_tokens(function, *parts):
    return Step(lambda x, *own: function(tokens([x]), *own), *parts)


def _attend(q, x, **options):
    return F.scaled_dot_product_attention(q, _heads(x.flip(1)), _heads(x.tanh()), **options)


ALLOWED = (constant(60, 60) > -0.3) | torch.eye(60, dtype=torch.bool)

# Each takes MAPS.
LAYERS = {
    "transposed": lambda: nn.ConvTranspose2d(8, 4, 2, 2),
    "transposed, overlapping": lambda: nn.ConvTranspose2d(8, 6, (4, 3), 2, 1, (0, 1), groups=2),
    "transposed, dilated": lambda: nn.ConvTranspose2d(8, 8, 3, (3, 1), (4, 0), groups=8, dilation=2, bias=False),
    "transposed, with gaps": lambda: nn.ConvTranspose2d(8, 3, 1, 2),
    "group norm": lambda: nn.GroupNorm(4, 8),
    "group norm as ONNX has it": lambda: Step(_as_onnx_writes_group_norm),
    "instance norm": lambda: nn.InstanceNorm2d(8, affine=True),
    "instance norm with statistics": lambda: nn.InstanceNorm2d(8, track_running_stats=True),
    "layer norm of a map": lambda: nn.LayerNorm(MAPS[1:]),
    "layer norm of each channel": lambda: nn.LayerNorm(MAPS[2:]),
    "softmax": lambda: nn.Softmax(1),
    "softmax of bins": lambda: Step(lambda x: x.view(len(x), 4, 2, -1).softmax(1)),
    "softmax of locations": lambda: Step(lambda x: x.flatten(2).softmax(2) @ tokens([x])),
    "log softmax": lambda: Step(lambda x: x.unflatten(1, (2, 4)).log_softmax(2)),
    "expected bin": lambda: Step(lambda x: tokens([x]).unflatten(2, (2, 4)).softmax(3) @ torch.arange(4.0)),
    "constants": lambda: Step(lambda x: x * constant(6, 1) / (constant(8, 6, 10) + 2) - torch.arange(10)),
    "coordinates": lambda: Step(lambda x: torch.cat([constant(2, 6, 10).expand(len(x), -1, -1, -1), x], 1).tanh()),
    "constant mask": lambda: Step(
        lambda x: torch.where(constant(6, 10) > 0, x, x.flip(1)).masked_fill(ALLOWED[0, :10], 2)
    ),
    "space to depth": lambda: nn.PixelUnshuffle(2),
    "pixel shuffle": lambda: nn.Sequential(nn.PixelShuffle(2), nn.BatchNorm2d(2), nn.Conv2d(2, 3, 3)),
    "transposed grid": lambda: Step(lambda x: x[..., :6].mT * x[..., 4:]),
    "nearest": lambda: nn.Upsample(scale_factor=1.7),
    "bilinear": lambda: nn.Upsample((9, 7), mode="bilinear"),
    "bicubic": lambda: nn.Upsample(scale_factor=2, mode="bicubic", align_corners=True),
    "antialiased": lambda: Step(lambda x: F.interpolate(x, (4, 3), mode="bilinear", antialias=True)),
    "average with a divisor": lambda: nn.AvgPool2d((3, 2), 2, (1, 0), ceil_mode=True, divisor_override=5),
    "global pools": lambda: Step(lambda x: F.adaptive_max_pool2d(x, 1).flatten(1) + x.amin((2, 3)) * x.mean((2, 3))),
    "strip pools": lambda: Step(lambda x: x.mean(3, keepdim=True) * x.amax(2, keepdim=True).sigmoid()),
    "spatial gate": lambda: Step(lambda x: x * (x.max(1, keepdim=True).values + x.mean(1, keepdim=True)).sigmoid()),
    "channel attention": lambda: Step(
        lambda x, conv: x * conv(x.mean((2, 3))[:, None]).sigmoid().view(-1, 8, 1, 1), nn.Conv1d(1, 1, 3, padding=1)
    ),
    "mean of everything": lambda: Step(lambda x: x - x.mean((1, 2, 3), keepdim=True)),
    "pyramid pooling": lambda: Step(lambda x: torch.cat([F.max_pool2d(x, k, 1, k // 2) for k in (5, 9, 13)], 1)),
    "pool with a ceiling": lambda: nn.MaxPool2d(3, 2, dilation=(1, 2), ceil_mode=True),
    "zeros before a pool": lambda: nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.MaxPool2d(2, 1)),
    "other padding": lambda: Step(lambda x: F.pad(F.pad(x, (1, 2, 0, 1), "circular"), (1, -1, 2, 0, 1, 1), value=0.5)),
    "activations": lambda: nn.Sequential(nn.Mish(), nn.PReLU(8), nn.Hardswish(), nn.SiLU()),
    "decoded in place": lambda: Step(_decoded_in_place),
    "written into an empty tensor": lambda: Step(_corners),
    "anchors between locations": lambda: Step(lambda x: x.permute(0, 2, 3, 1).reshape(len(x), -1, 4).sigmoid()),
    "levels, channels first": lambda: Step(lambda x: torch.cat([x.flatten(2), F.max_pool2d(x, 2).flatten(2)], 2)),
    "flattened": lambda: nn.Flatten(),
    "classifier": lambda: nn.Sequential(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(120, 5)),
    "1-D": lambda: nn.Sequential(nn.Flatten(2), nn.Conv1d(8, 4, 3, 2, 1), nn.BatchNorm1d(4), nn.Conv1d(4, 2, 1)),
    "attention": lambda: Step(lambda x: _attend(_heads(x), x)),
    "causal attention": lambda: Step(lambda x: _attend(_heads(x), x, is_causal=True, scale=0.7)),
    "masked attention": lambda: Step(lambda x: _attend(_heads(x), x, attn_mask=ALLOWED)),
    "attention with a bias": lambda: Step(lambda x: _attend(_heads(x), x, attn_mask=constant(2, 60, 60))),
    "rotary positions": lambda: Step(lambda x: _attend(_rotated(_heads(x)), x)),
    "learned queries": lambda: Step(lambda x: _attend(constant(2, 3, 4).expand(len(x), -1, -1, -1), x)),
    "learned queries by hand": lambda: Step(lambda x: (constant(2, 3, 4) @ _heads(x).mT).softmax(-1) @ _heads(x)),
    "learned keys": lambda: Step(lambda x: F.scaled_dot_product_attention(_heads(x), *constant(2, 1, 2, 5, 4))),
    "attention by hand": lambda: _on_tokens(lambda x: torch.bmm((x @ x.mT).masked_fill(~ALLOWED, -1e9).softmax(2), x)),
    "attention by einsum": lambda: Step(
        lambda x: torch.einsum(
            "bhij,bhjd->bihd", torch.einsum("bhid,bhjd->bhij", *[_heads(x)] * 2).softmax(3), _heads(x)
        )
    ),
    "attention, channels first": lambda: Step(lambda x: _heads(x).mT @ (_heads(x) @ _heads(x).mT).softmax(-1).mT),
    "linear attention": lambda: _on_tokens(lambda x: x.relu() @ (x.relu().mT @ x)),
    "window attention": lambda: Step(_windows),
    "token mixing": lambda: _on_tokens(lambda x, linear: x + linear(x.mT).mT, nn.Linear(60, 60)),
    "class token": lambda: _on_tokens(lambda x: torch.cat([constant(2, 8).expand(len(x), -1, -1), x], 1).tanh()[:, 1:]),
    "padded tokens": lambda: _on_tokens(lambda x: F.pad(x, (0, 0, 1, 2)).cos().mean(1)),
    "multi-head attention": lambda: _on_tokens(
        lambda x, attend: attend(*[x.transpose(0, 1)] * 3, attn_mask=~ALLOWED)[0].transpose(0, 1),
        nn.MultiheadAttention(8, 2),
    ),
    "encoder layer": lambda: _on_tokens(
        lambda x, layer: layer(x), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    ),
    "decoder layer": lambda: _on_tokens(
        lambda x, layer: layer(constant(3, 8).expand(len(x), -1, -1), x),
        nn.TransformerDecoderLayer(8, 2, 16, batch_first=True),
    ),
}


class ShuffleBlock(nn.Module):
    """Half of the channels pass by, and the two halves are then interleaved."""

    def __init__(self, width):
        super().__init__()
        half = width // 2
        self.branch = nn.Sequential(
            *(nn.Conv2d(half, half, 1, bias=False), nn.BatchNorm2d(half), nn.ReLU(inplace=True)),
            *(nn.Conv2d(half, half, 3, padding=1, groups=half), nn.BatchNorm2d(half)),
            *(nn.Conv2d(half, half, 1), nn.ReLU(inplace=True)),
        )

    def forward(self, x):
        kept, changed = x.chunk(2, 1)
        return torch.stack([kept, self.branch(changed)], 2).flatten(1, 2)


class FocalHead(nn.Module):
    """In the manner of YOLOv8: each side of a box is a distribution over bins, and is decoded in the network."""

    def __init__(self, widths=(8, 12), classes=3, bins=6):
        super().__init__()
        self.bins, self.classes = bins, classes
        self.towers = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(n, 8, 3, padding=1), nn.BatchNorm2d(8), nn.SiLU(), nn.Conv2d(8, 4 * bins + classes, 1)
            )
            for n in widths
        )
        self.expectation = nn.Conv2d(bins, 1, 1, bias=False)
        self.expectation.weight.data = torch.arange(float(bins)).view(1, -1, 1, 1)

    def forward(self, *levels):
        joined = torch.cat([tower(x).flatten(2) for tower, x in zip(self.towers, levels, strict=True)], 2)
        logits, classes = joined.split([4 * self.bins, self.classes], 1)
        shares = logits.view(len(joined), 4, self.bins, -1).transpose(1, 2).softmax(1)
        before, after = self.expectation(shares).view(len(joined), 4, -1).chunk(2, 1)
        grids = [torch.meshgrid(*(torch.arange(side) + 0.5 for side in x.shape[2:]), indexing="ij") for x in levels]
        centres = torch.cat([torch.stack(each[::-1]).flatten(1) for each in grids], 1)
        strides = torch.cat([torch.full((x[0, 0].numel(),), 8.0 * 2**k) for k, x in enumerate(levels)])
        return torch.cat([torch.cat([centres - before, centres + after], 1) * strides, classes.sigmoid()], 1)
