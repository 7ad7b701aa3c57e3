"""Each op of the float graph, through a head's planner, against the float graph."""

import itertools

import pytest
from float_graphs import CHANNELS, GRID, LAYERS, conv, dense, float_graph, images, quantized, relative_error, relu

from hcompile.compiler import ir
from hcompile.compiler.ir.floatgraph import (
    FloatBuilder,
    FloatInput,
    FloatOutput,
)
from hcompile.compiler.ir.ranges import prove
from hcompile.quantize.heads import lowered_head
from hcompile.quantize.objective import DetectionObjective
from hcompile.quantize.planner import Planner
from hcompile.settings import Settings

QUICK = ("strided", "depthwise", "max pool", "group norm", "grouped softmax")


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
