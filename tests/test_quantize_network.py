"""Whole networks in bytes, against their float graphs."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from float_graphs import CHANNELS, GRID, LAYERS, PADDED, conv, dense, float_graph, images, relative_error, relu
from float_graphs import quantized as quantized_head
from networks import kinds

from hcompile.compiler import ir
from hcompile.compiler.frontend.exported.convert import convert_network
from hcompile.compiler.frontend.tracing import trace
from hcompile.compiler.ir import interpreter
from hcompile.compiler.ir.builder import Builder
from hcompile.compiler.ir.expression import GELU, SIGMOID, Expression, X
from hcompile.compiler.ir.fixed_point import Fixed, rescale
from hcompile.compiler.ir.floatgraph import (
    Activation,
    FloatBuilder,
    FloatInput,
    FloatOutput,
    GroupNormalize,
    Softmax,
    Trained,
)
from hcompile.compiler.ir.ranges import prove
from hcompile.errors import InputError
from hcompile.quantize.network import join, quantize_network
from hcompile.quantize.network.epilogue import from_lowest
from hcompile.quantize.network.pixels import pixel_levels
from hcompile.quantize.network.ranges import like_other_channels
from hcompile.quantize.network.widening import Widening
from hcompile.quantize.plan import Rounding
from hcompile.settings import Settings

slow = pytest.mark.slow
either_way = pytest.mark.parametrize("calibrated", [True, pytest.param(False, marks=slow)])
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


@slow
@pytest.mark.parametrize("layer", LAYERS)
def test_each_op_follows_the_float_network(layer):
    graph = float_graph(layer, hidden=True)
    assert relative_error(graph, quantized(graph, images(24, 0)).graph, images(2, 1)) < 0.04


@pytest.mark.parametrize("bits", [8, 12])
@pytest.mark.parametrize("curve", [name if name == "silu" else pytest.param(name, marks=slow) for name in CURVES])
def test_a_curve_is_close_as_a_short_table_and_closer_when_wide(curve, bits):
    graph = network(lambda new, x: dense(new, new.add(Activation((conv(new, x),), CURVES[curve]))))
    result = quantized(graph, pixels(24, 0) / 64 - 2, activation_bits=bits)
    assert relative_error(graph, result.graph, pixels(2, 1) / 64 - 2) < (0.03 if bits == 8 else 0.012)


@pytest.fixture(scope="module")
def in_bytes():
    graph = network(blocks)
    return graph, quantized(graph, pixels(24, 0) / 255, activation_bits=8)


def test_each_layer_is_one_product_of_bytes_one_gain_and_one_shift(in_bytes):
    graph, result = in_bytes
    ops, ranges = result.graph.ops, prove(result.graph)
    *hidden, _ = (value for value, op in enumerate(ops) if isinstance(op, ir.Dense | ir.Conv))
    assert len(hidden) == 6 and relative_error(graph, result.graph, pixels(2, 1) / 255) < 0.03
    for value in hidden:
        product, gain, shift = ops[value : value + 3]
        assert ranges[product.inputs[0]].span <= 255 and np.abs(product.weight).max() <= 127
        assert isinstance(gain, ir.Sum) and value in gain.inputs and not gain.bias.any()
        assert (shift.shift, shift.low) == (14, 0) and shift.high <= 255


def test_the_fake_quantized_graph_is_close_and_keeps_to_the_limit_on_pairs(in_bytes):
    graph, result = in_bytes
    fake, x = result.fake_quantized(), pixels(2, 1) / 255
    full = [op.integers for op in fake.ops if isinstance(op, Trained) and getattr(op, "groups", 1) == 1]
    assert len(full) == 6 and max(map(ir.largest_pair, full)) <= ir.BYTE_PAIR_LIMIT
    assert 0.001 < np.std(fake(x)[0] - graph(x)[0]) / graph(x)[0].std() < 0.03


@pytest.mark.parametrize("bits", [24, pytest.param(18, marks=slow)])
@pytest.mark.parametrize("body", [blocks, squeeze_and_excite])
def test_sums_fit_the_accumulator_that_is_asked_for(body, bits):
    graph = network(body)
    integer = quantized(graph, pixels(24, 0) / 255, accumulator_bits=bits).graph
    assert relative_error(graph, integer, pixels(2, 1) / 255) < 0.03
    sums = [x.reach for op, x in zip(integer.ops, prove(integer), strict=True) if isinstance(op, ir.WEIGHTED_SUMS)]
    assert max(sums) < 2 ** (bits - 1)


@pytest.mark.parametrize("inside", [False, pytest.param(True, marks=slow)], ids=["outside", "inside"])
@pytest.mark.parametrize("mean", [(0, 0, 0), (0.485, 0.456, 0.406), (0.5, 0.5, 0.5), (0.5, 0.45, 0)], ids=str)
def test_pixels_keep_all_their_levels_wherever_they_are_normalised(mean, inside):
    gain, bias = 1 / 255 / np.array([0.23, 0.5, 1]), -np.array(mean) / [0.23, 0.5, 1]

    def given(x):
        return x if inside else (x * gain[:, None, None] + bias[:, None, None]).astype(np.float32)

    graph = network(lambda new, x: conv(new, new.sum([(gain, x)], bias) if inside else x), is_pixels=inside)
    integer, x = quantized(graph, given(pixels(8, 0))).graph, pixels(4, 1)
    (read,) = next(op.inputs for op in integer.ops if isinstance(op, ir.Conv))
    offsets = interpreter.evaluate(integer, given(x))[read] - x.transpose(0, 2, 3, 1)
    assert not np.ptp(offsets, axis=(0, 1, 2)).any()
    assert relative_error(graph, integer, given(x)) < 0.008


def test_an_input_that_is_not_pixels_is_not_taken_for_them():
    values = np.random.default_rng(0).random(200) ** 2
    assert pixel_levels(values.reshape(1, 1, 10, 20), [values.min()], [values.max()]) is None


def detector(new, x):
    """One output holds a sigmoid, boxes in pixels and a softmax."""
    x = relu(new, conv(new, x))
    objectness = new.add(Activation((new.sum([(3, dense(new, x, 1))], -5),), SIGMOID))
    classes = new.add(Softmax((new.sum([(2, dense(new, x, 20))]),), 1))
    return new.concat([objectness, new.sum([(200, dense(new, x, 4))], 300), classes])


@either_way
def test_small_scores_stay_precise_beside_boxes_in_pixels(calibrated):
    graph, x = network(detector), pixels(2, 1) / 128
    integer = quantized(graph, pixels(24, 0) / 128 if calibrated else None).graph
    (exact,), (found,) = graph(x), interpreter.run(integer, x)
    for channels in (slice(0, 1), slice(5, None)):
        small = (exact[..., channels] > 3e-4) & (exact[..., channels] < 0.01)
        assert small.sum() > 20 and np.std(found[..., channels][small] / exact[..., channels][small]) < 0.04
    assert np.std(found[..., 1:5] - exact[..., 1:5]) < 0.02 * exact[..., 1:5].std()


@slow
@either_way
def test_several_inputs_each_have_their_own_scales(calibrated):
    new = FloatBuilder(FloatInput((), "fine", GRID, CHANNELS))
    second = new.add(FloatInput((), "coarse", GRID, 4))
    towers = [relu(new, new.add(GroupNormalize((conv(new, x),), 1e-5, 4))) for x in (0, second)]
    mixed = new.concat([new.select(0, np.arange(4)), new.sum([(0.02, second)])])
    graph = new.finish({"y": FloatOutput(tuple(dense(new, x) for x in [*towers, mixed]))})
    calibration = list(zip(images(24, 0), 40 * images(24, 2, 4), strict=True))
    integer = quantized(graph, calibration if calibrated else None).graph
    assert relative_error(graph, integer, images(2, 1), 40 * images(2, 3, 4)) < 0.03


def with_weights_changed(graph, value, change):
    ops = list(graph.ops)
    ops[value] = replace(ops[value], weight=ops[value].weight.copy(), bias=ops[value].bias.copy())
    change(ops[value])
    return replace(graph, ops=tuple(ops))


@either_way
def test_dead_channels_do_no_harm(calibrated):
    def kill(op):
        op.weight[:10] *= np.array([0, 1e-12])[np.arange(10) % 2, None]
        op.bias[:10] = [-30, -3, 2, 1, -1, -1, -1, -1, -1, -1]

    graph = with_weights_changed(network(lambda new, x: dense(new, relu(new, conv(new, x)))), 1, kill)
    integer = quantized(graph, pixels(24, 0) / 255 if calibrated else None).graph
    assert relative_error(graph, integer, pixels(2, 1) / 255) < 0.02
    assert not calibrated or "Select" not in kinds(integer)


def with_a_dead_channel(gain):
    """As in a trained MobileNet: a dead channel, and a depthwise filter that magnifies it and never fires either."""

    def kill(op):
        op.bias[0] = -30

    def magnify(op):
        op.weight[0], op.bias[0] = gain, -gain

    graph = network(lambda new, x: dense(new, relu(new, conv(new, relu(new, conv(new, x)), groups=CHANNELS))))
    return with_weights_changed(with_weights_changed(graph, 1, kill), 3, magnify)


@pytest.mark.parametrize("gain", [0.1, 1, 10])
def test_a_magnified_dead_channel_leaves_its_layer_plain_and_precise(gain):
    graph = with_a_dead_channel(gain)
    integer = quantized(graph, pixels(24, 0) / 255).graph
    assert relative_error(graph, integer, pixels(2, 1) / 255) < 0.02
    assert [op.shift for op in integer.ops if isinstance(op, ir.Requantize)] == [14, 14]


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("accumulator_bits", [None, 24])
def test_one_huge_gain_does_not_blur_the_others(seed, accumulator_bits):
    random, new = np.random.default_rng(seed), Builder(accumulator_bits)
    ends = np.full(8, -(2**16)), np.full(8, 2**16 - 1)
    x = new.add(ir.Input((), "x", (1, 500), np.ones(8, np.float32), *ends, *np.float32(ends)))
    gains, offsets = random.uniform(0.004, 0.02, 8), np.zeros(8)
    gains[0], offsets[0] = 10 ** random.uniform(0, 2), -(10 ** random.uniform(4, 6.3))
    maps = np.rint(random.uniform(0, 255, (1, 8, 1, 500)) / gains[:, None, None]).astype(np.float32)
    wanted = (maps[0, :, 0].T * gains + offsets).clip(0, 255)
    terms, steps = [Fixed(x, gains, offsets)], np.ones(8)
    in_network = from_lowest(new, terms, Rounding(8, steps, np.zeros(8, int), np.full(8, 255)))
    for y, allowed in ((in_network, 2), (rescale(new, terms, steps, 0, 255), 10)):
        (found,) = interpreter.run(new.finish({"y": [ir.Part(y.value, np.ones(8, np.float32))]}), maps)
        assert np.abs(found[0] - wanted).max() < allowed


def test_a_channel_behind_a_gate_that_stayed_shut_keeps_room_unless_it_is_small_itself():
    source = np.zeros(5), np.array([8, 8, 8, 8, 0.01])
    least, most = like_other_channels((np.zeros(5), np.array([4, 6, 4, 0.01, 0.005])), source)
    assert not least.any() and most.tolist() == pytest.approx([4, 6, 4, 4, 0.02])


def test_pooled_channels_that_calibration_hardly_used_are_not_clipped():
    new, taps = FloatBuilder(FloatInput((), "x", (8, 8), CHANNELS)), (np.arange(8)[None], np.full((1, 8), 1 / 8))
    graph = new.finish({"y": FloatOutput((dense(new, new.add(ir.Resample((0,), *taps, *taps))),))})
    calibration, x = (np.random.default_rng(n).random((n, CHANNELS, 8, 8), np.float32) for n in (24, 2))
    calibration[:, :4, 1:] = 0  # these fire in one row only, but as strongly
    assert relative_error(graph, quantized(graph, calibration).graph, x) < 0.05


def test_an_outlier_channel_is_read_several_times():
    def spike(op):  # it fires in few places, and far above the rest
        op.weight[0] *= 400
        op.bias[0] = -np.quantile(plain(pixels(24, 0) / 255)[0][..., 0] - op.bias[0], 0.9995) * 400

    plain = network(lambda new, x: conv(new, x))
    graph = with_weights_changed(network(lambda new, x: dense(new, relu(new, conv(new, x)), 256)), 1, spike)
    integer = quantized(graph, pixels(24, 0) / 255, activation_bits=8).graph
    (copies,) = (op.channels for op in integer.ops if isinstance(op, ir.Select))
    assert copies.tolist() == [0] * 4 and relative_error(graph, integer, pixels(2, 0) / 255) < 0.03


def test_a_value_is_widened_where_a_byte_would_blur_the_output():
    graph, x = network(lambda new, x: dense(new, amplified(new, x))), pixels(2, 1) / 255
    narrow, chosen = (quantized(graph, pixels(24, 0) / 255, activation_bits=bits) for bits in (8, None))
    assert relative_error(graph, chosen.graph, x) < relative_error(graph, narrow.graph, x) / 3
    assert any("12 bits" in choice for _, choice in chosen.plan)


def amplified(new, x, gain=50):
    """The small difference of two channels, as a depthwise convolution finds an edge on a bright background."""
    background, edge = (new.select(x, np.array([channel])) for channel in (0, 1))
    a, b = (relu(new, new.sum([(1, background), (share / gain, edge)], 0.1)) for share in (1, 2))
    return relu(new, new.sum([(-gain, a), (gain, b)]))


def test_a_broken_network_is_refused_and_the_advice_works(monkeypatch):
    graph = network(lambda new, x: dense(new, amplified(new, x, 150)))
    monkeypatch.setattr(Widening, "widen", lambda self, values: None)
    with pytest.raises(InputError, match=r"its y would be off by \d+% of its spread; try --activation-bits 16"):
        quantized(graph, pixels(24, 0) / 255)
    assert quantized(graph, pixels(24, 0) / 255, activation_bits=16).errors["y"] < 0.03


@pytest.mark.parametrize("name", ["fine_tune", "extra_bits"])
def test_an_option_for_heads_is_refused(name):
    with pytest.raises(InputError, match=name.replace("_", "-")):
        quantized(network(blocks), pixels(2, 0), **{name: 1})


@slow
@pytest.mark.parametrize("count", [1, 3])
def test_few_calibration_images_leave_room_for_others(count):
    graph = network(squeeze_and_excite)
    assert relative_error(graph, quantized(graph, pixels(count, 0) / 255).graph, pixels(4, 1) / 255) < 0.05


def test_a_backbone_and_a_head_join_into_one_graph(in_bytes):
    backbone, network_in_bytes = in_bytes
    side, calibration, x = SIDE // 2, pixels(24, 0) / 255, pixels(2, 1) / 255
    new = FloatBuilder(FloatInput((), "features", (side, side), CHANNELS))
    head = new.finish({"scores": FloatOutput((conv(new, 0),))})

    def features(images):
        return backbone(images)[0].reshape(-1, side, side, CHANNELS).transpose(0, 3, 1, 2)

    whole = join(network_in_bytes.graph, quantized_head(head, features(calibration)))
    assert (whole.input.name, list(whole.outputs)) == ("image", ["scores"])
    assert np.allclose(join(backbone, head)(x)[0], head(features(x))[0], atol=1e-5)
    assert relative_error(join(backbone, head), whole, x) < 0.03


def test_a_final_sigmoid_can_rise_above_all_that_calibration_saw():
    graph = network(lambda new, x: new.add(Activation((new.sum([(1 / 16, x)], -12),), SIGMOID)), is_pixels=True)
    integer = quantized(graph, pixels(8, 0) // 8).graph
    assert np.abs(interpreter.run(integer, pixels(2, 1))[0] - graph(pixels(2, 1))[0]).max() < 0.005


def test_a_focal_box_is_within_a_small_part_of_a_bin():
    def expectation(new, x):
        bins = new.add(Softmax((new.sum([(1 / 64, new.select(x, np.arange(32) % 3))], np.linspace(-2, 2, 32)),), 2))
        return new.add(ir.Conv((bins,), np.tile(np.arange(16.0), (2, 1)), np.zeros(2), ir.POINTWISE, 2))

    graph = network(expectation, is_pixels=True)
    assert np.std(interpreter.run(quantized(graph, pixels(8, 0)).graph, x := pixels(2, 1))[0] - graph(x)[0]) < 0.04


@slow
@pytest.mark.parametrize("calibrated", [True, False])
def test_torchvisions_fcos_head_is_close_on_three_levels(calibrated):
    from torchvision.models.detection.fcos import FCOSHead

    torch.manual_seed(0)
    head, random = FCOSHead(64, 1, 5, num_convs=2).eval(), np.random.default_rng(0)

    def levels(count):
        return [2 * random.standard_normal((count, 64, 16 >> k, 12 >> k), np.float32) for k in range(3)]

    maps = levels(1)
    graph, _ = convert_network(trace(head, list(map(torch.tensor, maps))))
    integer = quantized(graph, list(zip(*levels(16), strict=True)) if calibrated else None).graph
    for found, wanted in zip(
        interpreter.run(integer, *maps), head(list(map(torch.tensor, maps))).values(), strict=True
    ):
        assert np.std(found.ravel() - wanted.detach().numpy().ravel()) < 0.04 * wanted.detach().std()
