"""Seeded threshold graphs whose layers go from bytes to bytes, as those of a quantized CNN do."""

from dataclasses import replace

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.builder import Builder
from hcompile.compiler.ir.host import TensorSpec


class Cnn(Builder):
    """Layers as the quantizer makes them, on pixels."""

    def __init__(self, seed, grid=(12, 16)):
        super().__init__()
        self.random, ones = np.random.default_rng(seed), np.ones(3, np.float32)
        self.add(ir.Input((), "pixels", grid, ones, np.zeros(3, int), np.full(3, 255), 0 * ones, 255 * ones))

    def layer(self, x, outputs, side=1, stride=1, dilation=1, groups=1, zero=0, shift=14, top=255, residual=None):
        known, reach = self.ranges[x], dilation * (side // 2)
        size = self.random.choice([30, 73])
        weight = (
            self.random.normal(0, size, (outputs, side * side * known.channels // groups)).clip(-127, 127).astype(int)
        )
        window = ir.Window(*((each, each) for each in (side, stride, dilation, reach, reach)))
        spread = np.sqrt(weight.shape[1]) * size * 80
        gain = np.ceil(2**shift * 64 / spread * self.random.uniform(0.5, 2, outputs))
        middle = ((known.low + known.high) // 2)[ir.Conv((), weight, weight[:, 0], window, groups).read_channels]
        bias = (100 * 2**shift / gain).astype(int) - (weight * middle.repeat(outputs // groups, axis=0)).sum(axis=1)
        is_dense = window == ir.POINTWISE and groups == 1
        sums = self.add(ir.Dense((x,), weight, bias) if is_dense else ir.Conv((x,), weight, bias, window, groups))
        terms = [(gain, sums)] + [(self.random.integers(0, 2**shift, outputs), residual)] * (residual is not None)
        return self.sum([(1, self.requantize(self.sum(terms), shift, 0, top))], -np.asarray(zero))

    def finished(self, x):
        known = self.ranges[x]
        specs = {
            "pixels": TensorSpec("pixels", (1, *self.ranges[0].grid, 3), False, "uint8"),
            "y": TensorSpec("y", (1, known.channels, *known.grid), True),
        }
        return replace(self.finish({"y": [ir.Part(x, np.ones(known.channels, np.float32))]}), specs=specs)


def random_cnn(seed):
    net = Cnn(seed)
    pick = lambda *choices: choices[net.random.integers(len(choices))]  # noqa: E731
    x = net.layer(0, pick(8, 24), pick(1, 3, 3, 7), pick(1, 2, 3))
    for _ in range(7):
        width, outputs = net.ranges[x].channels, pick(6, 24, 32)
        zero = pick(0, 0, 77, net.random.integers(0, 256, outputs))
        match pick("full", "depthwise", "grouped", "shuffle", "shuffle", "pool", "mean", "table", "residual"):
            case "full":
                x = net.layer(x, outputs, pick(1, 3), zero=zero, top=pick(255, 190), shift=pick(14, 14, 12, 15))
            case "depthwise":
                x = net.layer(x, width * pick(1, 1, 2), pick(3, 5), pick(1, 2), pick(1, 2), width, pick(0, 128))
            case "grouped":
                x = net.layer(x, outputs, pick(1, 3), groups=2 - width % 2, zero=zero)
            case "shuffle":
                kept, changed = pick(*(np.split(np.resize(each, width + width % 2), 2) for each in orders(net, width)))
                x = net.concat([net.select(x, kept), net.layer(net.select(x, changed), outputs, zero=zero)])
            case "pool":
                x = net.add(ir.MaxPool((x,), ir.Window((3, 3), (1, 1), (1, 1), (1, 1), (1, 1))))
            case "mean" if min(grid := net.ranges[x].grid) > 2:
                window = pick(ir.Window((3, 3), (2, 2)), ir.Window(grid), ir.Window((2, 3)))
                taps = [each for index in window.taps(grid) for each in (index.T, np.ones_like(index.T))]
                x = net.requantize(net.sum([(2**14 // window.size, net.add(ir.Resample((x,), *taps)))]), 14, 0, 255)
            case "table":
                x = net.staircase(x, np.arange(-128, 128), net.random.integers(-40, 216, 256))
            case "residual":
                x = net.layer(x, width, pick(1, 3), residual=x)
    return net.finished(x)


def orders(net, width):
    return np.arange(width), np.r_[0:width:2, 1:width:2], net.random.integers(0, width, width)


def shuffle_net():
    net = Cnn(0)
    x = net.add(ir.MaxPool((net.layer(0, 48, 3, 2),), ir.Window((3, 3), (2, 2), (1, 1), (1, 1), (1, 1))))
    for _ in range(2):
        y = net.layer(net.layer(net.select(x, range(1, 48, 2)), 24), 24, 3, groups=24, zero=np.arange(100, 124))
        x = net.concat([net.select(x, range(0, 48, 2)), net.layer(y, 24)])
    return net.finished(net.layer(x, 16))
