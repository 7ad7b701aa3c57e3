"""Small float graphs, one for each op, and how far their integer forms lie from them."""

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir import interpreter
from hcompile.compiler.ir.expression import RELU
from hcompile.compiler.ir.floatgraph import (
    Activation,
    FloatBuilder,
    FloatInput,
    FloatOutput,
    GroupNormalize,
    Normalize,
    Softmax,
)
from hcompile.quantize.lowering import lower
from hcompile.quantize.objective import DetectionObjective
from hcompile.quantize.planner import Planner
from hcompile.settings import Settings

CHANNELS, GRID = 16, (7, 6)
PADDED = ir.Window((3, 3), before=(1, 1), after=(1, 1))
STRIDED = ir.Window((3, 2), (2, 1), (1, 2), (1, 0), (0, 2))


def images(count, seed, channels=CHANNELS, grid=GRID):
    sizes = np.geomspace(0.5, 3, channels)[:, None, None]
    return ((np.random.default_rng(seed).standard_normal((count, channels, *grid)) + 0.5) * sizes).astype(np.float32)


def conv(new, x, window=PADDED, groups=1, outputs=CHANNELS):
    random, row = np.random.default_rng(len(new.ops)), window.size * new.shapes[x].channels // groups
    weight, bias = random.standard_normal((outputs, row)) / row**0.5, random.standard_normal(outputs) / 4
    return new.add(
        ir.Conv((x,), weight, bias, window, groups) if window.size * groups > 1 else ir.Dense((x,), weight, bias)
    )


def dense(new, x, outputs=CHANNELS):
    return conv(new, x, ir.POINTWISE, outputs=outputs)


def relu(new, x):
    return new.add(Activation((x,), RELU))


def plus_constant(new, x):
    values = np.random.default_rng(0).standard_normal((*GRID, CHANNELS))
    return new.sum([(1, x), (1, new.add(ir.Constant((), values)))])


def attention(new, x):
    scores = new.sum([(0.05, new.add(ir.MatMul((dense(new, x), dense(new, x)), 2, "channels")))])
    return new.add(ir.MatMul((new.add(Softmax((scores,), 2)), x), 2, "locations"))


LAYERS = {
    "conv": lambda new, x: conv(new, x),
    "strided": lambda new, x: conv(new, x, STRIDED),
    "grouped": lambda new, x: conv(new, x, groups=4),
    "depthwise": lambda new, x: conv(new, x, groups=CHANNELS, outputs=2 * CHANNELS),
    "after a norm": lambda new, x: conv(new, new.add(Normalize((x,), 1e-5))),
    "max pool": lambda new, x: new.add(ir.MaxPool((new.sum([(-1, x)], 1),), STRIDED)),
    "reduce max": lambda new, x: new.add(ir.ReduceMax((x,), 4)),
    "group norm": lambda new, x: new.add(GroupNormalize((x,), 1e-5, 4)),
    "instance norm": lambda new, x: new.add(GroupNormalize((x,), 1e-5, CHANNELS)),
    "softmax": lambda new, x: new.add(Softmax((x,), 1)),
    "grouped softmax": lambda new, x: new.add(Softmax((x,), 4)),
    "attention": attention,
    "constant": plus_constant,
    "gather": lambda new, x: new.add(ir.Gather((x,), np.array([[3, -1, 40, 3]]))),
}


def float_graph(layer, hidden):
    new = FloatBuilder(FloatInput((), "features", GRID, CHANNELS))
    x = LAYERS[layer](new, dense(new, relu(new, dense(new, 0))) if hidden else 0)
    return new.finish({"y": FloatOutput((dense(new, x) if hidden else x,))})


def relative_error(graph, integer, *features):
    (exact,), (found,) = graph(features), interpreter.run(integer, *features)
    return np.sqrt(np.mean((exact - found) ** 2)) / exact.std()


def quantized(graph, calibration, **settings):
    planner = Planner(graph, calibration, Settings(**settings), DetectionObjective())
    return lower(graph, planner.plan())
