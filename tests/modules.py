"""Detection heads as users write them, and seeded random ones. Each is its own oracle."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from reference import CHANNELS, CLASSES
from torch import nn


def tokens(maps):
    return torch.cat([x.flatten(2).transpose(1, 2) for x in maps], dim=1)


def expected(head, features):
    """The module's outputs in hcompile's layout."""
    with torch.no_grad():
        outputs = head(torch.tensor(features))
    classes, boxes, centerness = (
        tokens(x) if isinstance(x, list) else tokens([x]) if x.ndim == 4 else x
        for x in (outputs.values() if isinstance(outputs, dict) else outputs)
    )
    return classes.numpy(), boxes.numpy(), centerness.flatten(1).numpy()


def ready(kind, *arguments, seed=0):
    """Seeded, in eval mode, with norms that do something and weights that keep the signal's size."""
    torch.manual_seed(seed)
    head = kind(*arguments).eval()
    with torch.no_grad():
        for part in head.modules():
            if isinstance(part, nn.Conv2d | nn.Linear):
                part.weight.mul_(1.7)
            if isinstance(part, nn.BatchNorm2d | nn.LayerNorm):
                part.weight.uniform_(0.6, 1.4), part.bias.normal_(0, 0.2)
            if isinstance(part, nn.BatchNorm2d):
                part.running_mean.normal_(0, 0.2), part.running_var.uniform_(0.5, 2)
    return head


class Predict(nn.Module):
    def __init__(self, width, kernel=1, classes=CLASSES):
        super().__init__()
        self.cls, self.reg, self.ctr = (nn.Conv2d(width, n, kernel, padding=kernel // 2) for n in (classes, 4, 1))

    def forward(self, levels):
        return [self.cls(x) for x in levels], [self.reg(x) + 3 for x in levels], [self.ctr(x) for x in levels]


class SlimFcos(nn.Module):
    """A small pyramid, and one depthwise-separable tower for all its levels."""

    def __init__(self, width=16):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(CHANNELS, width, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU(inplace=True)
        )
        self.down = nn.Conv2d(width, width, 3, stride=2, padding=1)
        self.tower = nn.Sequential(
            nn.Conv2d(width, width, 3, padding=1, groups=width), nn.Conv2d(width, width, 1), nn.SiLU()
        )
        self.predict = Predict(width)

    def forward(self, x):
        fine = self.stem(x)
        coarse = self.down(fine)
        fine = fine + F.interpolate(coarse, fine.shape[2:], mode="nearest")
        return self.predict([self.tower(level) for level in (fine, coarse)])


class CenterNet(nn.Module):
    """Upsamples, pools the heat map's context, and predicts a size and an offset."""

    def __init__(self, width=12):
        super().__init__()
        self.neck = nn.Sequential(nn.Conv2d(CHANNELS, width, 3, padding=1), nn.BatchNorm2d(width), nn.LeakyReLU(0.1))
        self.heat, self.size, self.offset = (
            nn.Conv2d(2 * width, CLASSES, 1),
            nn.Conv2d(width, 2, 1),
            nn.Conv2d(width, 2, 1),
        )

    def forward(self, x):
        x = F.interpolate(self.neck(x), scale_factor=2, mode="bilinear")
        heat = self.heat(torch.cat([x, F.max_pool2d(x, 3, 1, 1)], dim=1))
        size, offset = self.size(x) + 3, self.offset(x).tanh() / 4
        boxes = torch.cat([size - offset, size + offset], dim=1)
        return {"class_logits": heat, "box_logs": boxes, "centerness_logits": heat.mean(1, keepdim=True)}


class Haar(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.out = nn.LayerNorm(4 * CHANNELS), nn.Linear(4 * CHANNELS, CLASSES + 5)

    def forward(self, x):
        levels = []
        for _ in range(2):
            a, b, c, d = x[..., ::2, ::2], x[..., ::2, 1::2], x[..., 1::2, ::2], x[..., 1::2, 1::2]
            x = (a + b + c + d) / 2
            levels.append(torch.cat([x, (a - b + c - d) / 2, (a + b - c - d) / 2, (a - b - c + d) / 2], dim=1))
        classes, boxes, centerness = self.out(self.norm(tokens(levels))).split([CLASSES, 4, 1], dim=-1)
        return classes, boxes, centerness.squeeze(-1)


class Cosine(nn.Module):
    def __init__(self):
        super().__init__()
        self.prototypes, self.temperature = nn.Parameter(torch.randn(CLASSES, 24)), nn.Parameter(torch.tensor(2.0))
        self.project, self.rest = nn.Conv2d(CHANNELS, 24, 1), nn.Conv2d(CHANNELS, 5, 1)

    def forward(self, x):
        cosines = torch.einsum(
            "nchw,kc->nkhw", F.normalize(self.project(x), dim=1), F.normalize(self.prototypes, dim=1)
        )
        rest = self.rest(x / (x.norm(dim=1, keepdim=True) + 1e-6) * 7)
        return cosines * self.temperature.exp() - 2, rest[:, :4], rest[:, 4:]


class Cofiber(nn.Module):
    """The published layout, over a state dict."""

    def __init__(self, state):
        super().__init__()
        self.names = list(state)
        self.tensors = nn.ParameterList(state.values())

    def forward(self, x):
        state, outputs = dict(zip(self.names, self.tensors, strict=True)), []
        for band in range(3):
            y = x
            if band < 2:
                x = F.avg_pool2d(y, 2)
                y = y - F.interpolate(x, y.shape[2:], mode="bilinear", align_corners=False)
            y = tokens([y])
            y = F.layer_norm(y, y.shape[2:], state[f"scale_norms.{band}.weight"], state[f"scale_norms.{band}.bias"])
            hidden = F.gelu(F.linear(y, state["reg_hidden.weight"], state["reg_hidden.bias"]))
            boxes = F.linear(hidden, state["reg_out.weight"], state["reg_out.bias"]) * state["scale_params"][band]
            centerness = (y @ state["ctr_weight"].T + state["ctr_bias"])[..., 0]
            outputs.append((y @ state["cls_weight"].T + state["cls_bias"], boxes, centerness))
        return tuple(torch.cat(each, dim=1) for each in zip(*outputs, strict=True))


class Step(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def _norm_by_hand(x):
    centred = x - x.mean(1, keepdim=True)
    return centred / (centred.pow(2).mean(1, keepdim=True) + 1e-6).sqrt()


def _rectify_a_view(x):
    x = x * 1.5
    x[:, ::2].relu_()
    return x


# Each makes a block that keeps the channel count and the grid.
BLOCKS = {
    "conv": lambda c: nn.Conv2d(c, c, 3, padding=1),
    "dilated, grouped": lambda c: nn.Conv2d(c, c, (3, 2), padding="same", dilation=2, groups=2),
    "depthwise": lambda c: nn.Conv2d(c, c, 3, padding=1, groups=c, padding_mode="replicate"),
    "batch norm": nn.BatchNorm2d,
    "layer norm": lambda c: Step(lambda x, norm: norm(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), nn.LayerNorm(c)),
    "norm by hand": lambda c: Step(_norm_by_hand),
    "l2": lambda c: Step(lambda x: F.normalize(x, dim=1) * c**0.5),
    "rms": lambda c: Step(lambda x: x * (x * x).mean(1, keepdim=True).add(1e-6).rsqrt()),
    "average": lambda c: nn.AvgPool2d(3, 1, 1, count_include_pad=False),
    "max": lambda c: nn.MaxPool2d(3, 1, 1),
    "down and up": lambda c: Step(lambda x: x - F.interpolate(F.max_pool2d(x, 2, ceil_mode=True), x.shape[2:]) / 2),
    "strided": lambda c: Step(
        lambda x, conv: F.interpolate(conv(x), x.shape[2:], mode="bilinear", align_corners=True),
        nn.Conv2d(c, c, 3, 2, 1),
    ),
    "shuffle": lambda c: Step(
        lambda x, conv: F.pixel_shuffle(conv(F.pixel_unshuffle(x, 2)), 2) + x, nn.Conv2d(4 * c, 4 * c, 1)
    ),
    "squeeze-excite": lambda c: Step(
        lambda x, conv: x * conv(x.mean((2, 3), keepdim=True)).sigmoid(), nn.Conv2d(c, c, 1)
    ),
    "gate": lambda c: Step(lambda x, conv: x * conv(x).tanh(), nn.Conv2d(c, 1, 1)),
    "residual": lambda c: Step(lambda x, conv: x + conv(x).relu(), nn.Conv2d(c, c, 1)),
    "halves": lambda c: Step(lambda x: torch.cat([x[:, c // 2 :].flip(1), torch.minimum(*x.chunk(2, 1))], 1)),
    "channel shuffle": lambda c: Step(lambda x: x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)),
    "shift": lambda c: Step(lambda x: F.pad(x, (1, 0, 0, 1))[..., 1:, :-1] - x.roll(1, 2) / 3),
    "in place": lambda c: Step(_rectify_a_view),
    "prelu": nn.PReLU,
    "gelu": lambda c: nn.GELU("tanh"),
    "hardswish": lambda c: nn.Hardswish(),
    "elu": lambda c: nn.ELU(),
    "relu6": lambda c: nn.ReLU6(),
    "mish by hand": lambda c: Step(lambda x: x * F.softplus(x).tanh()),
    "where": lambda c: Step(lambda x: torch.where(x > 0, x, x.exp() - 1).abs()),
    "log": lambda c: Step(lambda x: (x.clamp(-6, 6).exp() + 0.1).log()),
}


def _ramp(x):
    return torch.linspace(0.5, 1.5, x.shape[1])[:, None, None]


def _centred_first(x):
    variance, mean = torch.var_mean(x, 1, keepdim=True)
    return (x - mean) * (variance + 1e-5).rsqrt()


# Other ways to write the same things.
COMPOSITES = {
    "gain before the division": lambda x: 3 * _ramp(x) * x / (x.pow(2).sum(1, keepdim=True).sqrt() + 1e-10),
    "gain before rms": lambda x: _ramp(x) * x * (x.pow(2).mean(1, keepdim=True) + 1e-6).rsqrt(),
    "var": lambda x: (x - x.mean(1, keepdim=True)) / (x.var(1, keepdim=True, unbiased=False) + 1e-5).sqrt(),
    "std": lambda x: (x - x.mean(1, keepdim=True)) / (x.std(1, keepdim=True) + 1e-6),
    "var_mean": _centred_first,
    "linalg.norm": lambda x: torch.divide(x, torch.linalg.norm(x, dim=1, keepdim=True)) * 3,
    "glu": lambda x: F.glu(torch.cat([x, x.flip(1)], 1), 1),
    "mean of tokens": lambda x: x + 3 * tokens([x]).mean(1)[..., None, None],
    "mean, channels last": lambda x: x + x.permute(0, 2, 3, 1).sum((1, 2))[..., None, None] / 30,
    "addcmul": lambda x: torch.addcmul(x.flip(1), x, _ramp(x), value=0.5),
    "lerp": lambda x: torch.lerp(x, x.flip(1), 0.3),
    "masked_fill": lambda x: x.masked_fill(x < 0.5, 0.5),
    "constant bounds": lambda x: torch.minimum(_ramp(x), torch.maximum(x, -_ramp(x))),
    "einsum": lambda x: torch.einsum("...c,kc->...k", x.movedim(1, 3), torch.eye(x.shape[1]).flip(0)).movedim(3, 1),
    "tensor_split": lambda x: torch.cat(x.tensor_split([3], 1)[::-1], 1),
}


class Chain(nn.Module):
    def __init__(self, names, width=12):
        super().__init__()
        self.stem = nn.Conv2d(CHANNELS, width, 1) if width != CHANNELS else nn.Identity()
        self.blocks, self.predict = nn.Sequential(*(BLOCKS[name](width) for name in names)), Predict(width)

    def forward(self, x):
        return self.predict([self.blocks(self.stem(x))])


def random_head(seed):
    choice = random.Random(seed)
    return ready(Chain, choice.choices(list(BLOCKS), k=4), choice.choice([12, 12, CHANNELS]), seed=seed)


def relative_errors(found, wanted):
    return [float(np.sqrt(np.mean((a - b) ** 2)) / max(b.std(), 0.5)) for a, b in zip(found, wanted, strict=True)]
