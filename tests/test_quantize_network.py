"""Whole networks in bytes, against their float graphs."""

import numpy as np
import pytest
from test_quantize_ops import CHANNELS, LAYERS, PADDED, conv, dense, float_graph, images, relative_error, relu

from hcompile.compiler import ir
from hcompile.compiler.ir.expression import GELU, SIGMOID, Expression, X
from hcompile.compiler.ir.floatgraph import Activation, FloatBuilder, FloatInput, FloatOutput
from hcompile.quantize.network import quantize_network
from hcompile.settings import Settings

SIDE = 12
CURVES = {
    "silu": Expression("silu", (X,)),
    "gelu": GELU,
    "hardswish": Expression("hardswish", (X,)),
    "leaky": Expression("leaky_relu", (X, 0.1)),
    "relu6": Expression("hardtanh", (X, 0.0, 6.0)),
    "tanh": Expression("tanh", (X,)),
}


def pixels(count, seed):
    return np.random.default_rng(seed).integers(0, 256, (count, 3, SIDE, SIDE)).astype(np.float32)


def network(body, **first):
    new = FloatBuilder(FloatInput((), "image", (SIDE, SIDE), 3, **first))
    return new.finish({"y": FloatOutput((body(new, 0),))})


def blocks(new, x):
    """One of ResNet's, then one of ShuffleNet's."""
    x = new.add(ir.MaxPool((relu(new, conv(new, x)),), PADDED._replace(stride=(2, 2))))
    x = relu(new, new.sum([(1, conv(new, relu(new, conv(new, x)))), (1, x)]))
    half = CHANNELS // 2
    kept, y = (new.select(x, np.arange(start, CHANNELS, 2)) for start in (0, 1))
    y = relu(new, dense(new, conv(new, relu(new, dense(new, y, half)), groups=half, outputs=half), half))
    return dense(new, new.concat([kept, y]))


def squeeze_and_excite(new, x):
    x = relu(new, conv(new, x))
    mean = new.add(ir.Resample((x,), *(np.arange(SIDE)[None], np.full((1, SIDE), 1 / SIDE)) * 2))
    gate = new.add(Activation((dense(new, relu(new, dense(new, mean))),), SIGMOID))
    spread = new.add(ir.Resample((gate,), *ir.copying_taps(np.zeros(SIDE, int), 1) * 2))
    return dense(new, new.add(ir.Product((x, spread))))


def quantized(graph, calibration, **settings):
    return quantize_network(graph, calibration, Settings(**settings))


@pytest.mark.parametrize("layer", LAYERS)
def test_each_op_follows_the_float_network(layer):
    graph = float_graph(layer, hidden=True)
    assert relative_error(graph, quantized(graph, images(24, 0)).graph, images(2, 1)) < 0.04


@pytest.mark.parametrize("body", [blocks, squeeze_and_excite])
def test_blocks(body):
    graph = network(body)
    result = quantized(graph, pixels(24, 0) / 255)
    assert relative_error(graph, result.graph, pixels(2, 1) / 255) < 0.04


@pytest.mark.parametrize("bits", [8, 12])
@pytest.mark.parametrize("curve", CURVES)
def test_a_curve_is_close_as_a_short_table_and_closer_when_wide(curve, bits):
    graph = network(lambda new, x: dense(new, new.add(Activation((conv(new, x),), CURVES[curve]))))
    result = quantized(graph, pixels(24, 0) / 64 - 2, activation_bits=bits)
    assert relative_error(graph, result.graph, pixels(2, 1) / 64 - 2) < (0.03 if bits == 8 else 0.012)
