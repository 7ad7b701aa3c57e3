"""Graphs that reach each of the C target's fast kernels, at sizes that leave something over in every loop."""

from dataclasses import replace

import numpy as np
from random_cnns import Cnn
from scipy.linalg import hadamard

from hcompile.compiler import ir
from hcompile.compiler.ir.builder import Builder
from hcompile.compiler.ir.host import TensorSpec


def finished(net, specs, *values):
    """Each value is an output, so that no error hides behind a later rounding."""
    outputs = {}
    for number, value in enumerate(values):
        known, name = net.ranges[value], f"y{number}"
        outputs[name] = [ir.Part(net.requantize(value, max(known.bits - 23, 0)), np.ones(known.channels, np.float32))]
        shape = (1, known.channels, *known.grid) if number % 2 else (1, *known.grid, known.channels)
        specs[name] = TensorSpec(name, shape, bool(number % 2))
    return replace(net.finish(outputs), specs=specs)


def pixel_specs(net):
    return {"pixels": TensorSpec("pixels", (1, *net.ranges[0].grid, 3), False, "uint8")}


def floats(channels, grid, channels_first=True):
    net, scale = Builder(), np.linspace(0.01, 0.1, channels, dtype=np.float32)
    low = -np.arange(channels) * 37 % 256 - 255
    net.add(ir.Input((), "x", grid, scale, low, low + 255, np.float32(low * scale), np.float32((low + 255) * scale)))
    shape = (1, channels, *grid) if channels_first else (1, *grid, channels)
    return net, {"x": TensorSpec("x", shape, channels_first)}


def mobile():
    """A stem, a pool, and depthwise layers of each shape, on bytes and on twelve bits."""
    net = Cnn(1, (46, 38))
    stem = net.layer(net.sum([(1, 0)], [-120, -3, -255]), 16, 3, 2)
    stem = net.staircase(stem, np.arange(256), net.random.integers(-40, 216, 256))
    x = net.layer(net.add(ir.MaxPool((stem,), ir.Window((3, 3), (1, 1), (1, 1), (1, 1), (1, 1)))), 24, zero=9)
    x = net.layer(net.layer(x, 24, 3, 2, groups=24, zero=np.arange(24)), 88, zero=np.arange(88))
    five, dilated = net.layer(x, 88, 5, groups=88), net.layer(x, 88, 3, dilation=4, groups=88, residual=x)
    wide = net.layer(net.concat([net.select(five, range(1, 88, 2)), dilated]), 40, shift=10, top=4095, zero=777)
    seven = net.layer(net.layer(stem, 32), 32, 7, 3, groups=32)
    window, weight = ir.Window((5, 5), (2, 1), (1, 1), (2, 0), (1, 3)), net.random.integers(-300, 300, (40, 25))
    return finished(net, pixel_specs(net), net.add(ir.Conv((wide,), weight, np.arange(40), window, 40)), seven, five)


def residual():
    """Full and grouped convolutions, and patches that do not overlap under weights of twelve bits."""
    net = Cnn(2, (28, 43))
    x = net.layer(0, 64, 7, 2, zero=31)
    x = net.layer(net.layer(x, 64, 3, groups=16), 64, 3, dilation=2, residual=x)
    weight = net.random.integers(-2047, 2048, (48, 14 * 14 * 3))
    patches = net.add(ir.Conv((0,), weight, np.arange(48), ir.Window((14, 14), (14, 14)), 1))
    return finished(net, pixel_specs(net), net.layer(x, 96, 3, 2, groups=2), patches)


def tokens():
    """What lies between a transformer's products: Hadamard transforms, short tables, and a scale for each token."""
    (net, specs), random = floats(136, (1, 101), channels_first=False), np.random.default_rng(3)
    x = net.add(ir.Gather((0,), np.arange(-1, 101)[None]))
    results = []
    for size, width in ((64, 128), (32, 96), (16, 80)):
        sums = net.requantize(net.dense(x, random.integers(-127, 128, (width, 136))), 3)
        sums = net.requantize(net.sum([(1, sums)], random.integers(-999, 999, width)), 0, -32767, 32767)
        slope = net.staircase(net.requantize(sums, 9, -32, 31), np.arange(-32, 32), random.integers(-900, 30000, 64))
        bent, signs = net.requantize(net.product(sums, slope), 11), np.tile(hadamard(size), (width // size, 1))
        mixed = net.add(ir.Conv((bent,), signs, np.zeros(width, int), ir.POINTWISE, width // size))
        mixed = net.requantize(mixed, 6, -32767, 32767)
        ends = [net.add(ir.ReduceMax((each,), 1)) for each in (mixed, net.sum([(-1, mixed)]))]
        peak, starts = net.add(ir.ReduceMax((net.concat(ends),), 1)), np.arange(128, 32768, 200)
        gain = net.staircase(peak, starts, 127 * 2 ** (15 if size == 64 else 7) // starts)
        scaled = net.requantize(net.product(mixed, gain), 15 if size == 64 else 7, -127, 127)
        results += [net.dense(scaled, random.integers(-127, 128, (19, width))), mixed]
    shrunk = net.requantize(net.sum([(random.integers(-2000, 2000, 80), mixed)]), 12, -20000, 20000)
    return finished(
        net,
        specs,
        net.dense(0, random.integers(-9, 9, (5, 136))),
        *results,
        net.sum([(1, shrunk), (-1, net.requantize(shrunk, 2))]),
    )


def picture():
    """Three planes of floats, and a mean that is spread again."""
    (net, specs), random = floats(3, (21, 50)), np.random.default_rng(4)
    window = ir.Window((3, 3), (1, 1), (1, 1), (1, 1), (1, 1))
    x = net.requantize(
        net.add(ir.Conv((0,), random.integers(-127, 128, (20, 27)), np.arange(20), window, 1)), 9, -99, 99
    )
    gather = [part for side in (21, 50) for part in (np.arange(side)[None], np.ones((1, side), int))]
    spread = [part for side in (21, 50) for part in (np.zeros((side, 1), int), np.ones((side, 1), int))]
    mean = net.requantize(net.add(ir.Resample((x,), *gather)), 10)
    return finished(net, specs, mean, net.product(x, net.add(ir.Resample((mean,), *spread))))


NETWORKS = {make.__name__: make for make in (mobile, residual, tokens, picture)}
