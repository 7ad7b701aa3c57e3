"""Each op of the float graph, through a head's planner, against the float graph."""

import itertools

import numpy as np
import pytest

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
from hcompile.compiler.ir.ranges import prove
from hcompile.quantize.heads import lowered_head
from hcompile.quantize.lowering import lower
from hcompile.quantize.objective import DetectionObjective
from hcompile.quantize.planner import Planner
from hcompile.settings import Settings

CHANNELS, GRID = 16, (7, 6)
PADDED = ir.Window((3, 3), before=(1, 1), after=(1, 1))
STRIDED = ir.Window((3, 2), (2, 1), (1, 2), (1, 0), (0, 2))
QUICK = ("strided", "depthwise", "max pool", "group norm", "grouped softmax")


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


def cases():
    """Attention multiplies two values that nothing bounds, so it needs calibration."""
    for layer, hidden, calibrated in itertools.product(LAYERS, (False, True), (False, True)):
        if calibrated or layer != "attention":
            is_quick = hidden and layer in QUICK and calibrated == (layer != "group norm")
            yield pytest.param(layer, hidden, calibrated, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("layer", "hidden", "calibrated"), list(cases()))
def test_each_op_follows_the_float_graph(layer, hidden, calibrated):
    graph = float_graph(layer, hidden)
    integer = quantized(graph, images(24, 0) if calibrated else None)
    assert relative_error(graph, integer, images(2, 1)) < 0.03
    assert not calibrated or layer == "attention" or max(proven.reach for proven in prove(integer)) < 2**23


@pytest.mark.parametrize("layer", [pytest.param("conv", marks=pytest.mark.slow), "grouped"])
def test_a_convolution_is_split_to_fit_a_narrow_accumulator(layer):
    graph = float_graph(layer, hidden=True)
    integer = quantized(graph, images(24, 0), accumulator_bits=16)
    assert relative_error(graph, integer, images(2, 1)) < 0.05
    assert max(x.reach for op, x in zip(integer.ops, prove(integer), strict=True) if isinstance(op, ir.Conv)) < 2**15


@pytest.mark.parametrize(("size", "widest"), [(0.2, 255), pytest.param(20, 4095, marks=pytest.mark.slow)])
def test_a_stack_of_convolutions_keeps_bytes_where_they_add_little_error(size, widest):
    new = FloatBuilder(FloatInput((), "features", GRID, CHANNELS))
    x = relu(new, dense(new, 0))
    x = new.sum([(1, x), (1, relu(new, dense(new, conv(new, x, groups=CHANNELS))))])
    graph = new.finish({"y": FloatOutput((new.sum([(size, dense(new, x))]),))})
    planner = Planner(graph, images(24, 0), Settings(), DetectionObjective())
    integer = lowered_head(planner, planner.plan()).graph
    ranges, read = prove(integer), [op.inputs[0] for op in integer.ops if isinstance(op, ir.Dense | ir.Conv)]
    assert min(max(ranges[x].span for x in read), 4095) == widest and max(x.reach for x in ranges) < 2**23
    assert max(ir.largest_pair(op.weight) for op in integer.ops if isinstance(op, ir.Dense)) <= 128 or widest > 255
    assert relative_error(graph, integer, images(2, 1)) < 0.03
