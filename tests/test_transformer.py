"""Tiny transformers in integers, each against the torch module that it came from."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from backbone_cases import TIMM, TRANSFORMERS, from_transformers
from modules import Step
from networks import shaken
from torch import nn

from hcompile.compiler import ir
from hcompile.compiler.frontend.exported.convert import convert_network
from hcompile.compiler.frontend.tracing import trace
from hcompile.compiler.ir import interpreter
from hcompile.compiler.ir.builder import Builder
from hcompile.compiler.ir.fixed_point import Fixed
from hcompile.compiler.ir.ranges import prove
from hcompile.compiler.passes import attention
from hcompile.errors import InputError
from hcompile.quantize.lowering.tokens import normalized, wide_product, with_inverse
from hcompile.quantize.network import quantize_network
from hcompile.settings import Settings

slow = pytest.mark.slow
WIDTH = 64


class Block(nn.Module):
    """Before its norms or after them, with any function between the queries and the softmax."""

    def __init__(self, width=WIDTH, heads=2, activation=F.gelu, attend=F.scaled_dot_product_attention, post_norm=False):
        super().__init__()
        self.heads, self.activation, self.attend, self.post_norm = heads, activation, attend, post_norm
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.qkv.weight.data *= 3  # or attention would be a plain mean

    def mixed(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.out(self.attend(q, k, v).transpose(1, 2).flatten(2))

    def forward(self, x):
        if self.post_norm:
            x = self.first(x + self.mixed(x))
            return self.second(x + self.down(self.activation(self.up(x))))
        x = x + self.mixed(self.first(x))
        return x + self.down(self.activation(self.up(self.second(x))))


class Vit(nn.Module):
    """`token_gain` multiplies two channels of the class token."""

    def __init__(self, width=WIDTH, token_gain=1, **options):
        super().__init__()
        self.patches, self.token = nn.Conv2d(3, width, 4, 4), nn.Parameter(torch.randn(1, 1, width))
        self.token.data[..., :2] *= token_gain
        self.blocks = nn.Sequential(Block(width, **options), Block(width, **options), nn.LayerNorm(width))

    def forward(self, pixels):
        return self.blocks(torch.cat([self.token, self.patches(pixels).flatten(2).mT], 1))[:, 1:]


def quantized(module, side=24, count=6, **settings):
    images = np.random.default_rng(0).standard_normal((count + 1, 3, side, side), np.float32)
    graph, specs = convert_network(trace(module, [torch.tensor(images[:1])]))
    network = quantize_network(graph, images[1:], Settings(**settings))
    with torch.no_grad():
        wanted = torch.utils._pytree.tree_leaves(module(torch.tensor(images[:1])))[0].numpy()

    def error(outputs):
        found = specs[next(iter(graph.outputs))].from_rows(outputs[0])
        return np.sqrt(np.mean((found - wanted) ** 2)) / wanted.std()

    return network, error(interpreter.run(network.graph, images[:1])), error(network.fake_quantized()(images[:1]))


def fused(graph):
    ranges = prove(graph)
    return sum(attention.match(graph.ops, ranges, value) is not None for value in range(len(graph.ops)))


def _with_bias(q, k, v):
    steps = torch.arange(q.shape[2])
    distance = (steps[:, None] - steps).abs().float()
    return F.scaled_dot_product_attention(q, k, v, (-distance / 4).masked_fill(distance > 9, -torch.inf))


def _capped(q, k, v):
    return (3 * torch.tanh(q @ k.mT / 16)).softmax(-1) @ v


KINDS = {
    "plain": ({}, 2),
    "massive token": ({"token_gain": 3000}, 2),
    "bias and mask": pytest.param({"attend": _with_bias}, 0, marks=slow),
    "post-norm": pytest.param({"post_norm": True, "activation": F.relu}, 2, marks=slow),
    "no rotation fits": pytest.param({"width": 21, "heads": 3, "activation": F.silu}, 2, marks=slow),
    "capped scores": pytest.param({"attend": _capped, "activation": lambda x: F.relu(x) ** 2}, 0, marks=slow),
    "one head": pytest.param({"heads": 1, "activation": torch.sin}, 2, marks=slow),
}


@pytest.mark.parametrize(("options", "patterns"), KINDS.values(), ids=KINDS)
def test_a_transformer_keeps_its_outputs(options, patterns):
    network, error, fake_error = quantized(shaken(lambda: Vit(**options)))
    assert error < 0.035 and fake_error < 0.025
    assert fused(network.graph) == patterns


@slow
def test_most_products_are_of_bytes_and_narrower_weights_are_honoured():
    for bits, tolerated in ((8, 0.03), (4, 0.3)):
        network, error, _ = quantized(shaken(Vit), side=16, weight_bits=bits)
        ranges = prove(network.graph)
        matrices = [op for op in network.graph.ops if isinstance(op, ir.Dense) and len(op.bias) >= WIDTH]
        narrow = [op for op in matrices if ranges[op.inputs[0]].bits == 8 and abs(op.weight).max() < 2 ** (bits - 1)]
        assert sum(op.weight.size for op in narrow) >= 0.93 * sum(op.weight.size for op in matrices)
        assert error < tolerated


@pytest.mark.parametrize("settings", [{"activation_bits": 4}, {"accumulator_bits": 24}, {"rounding": "qronos"}])
def test_settings_that_it_cannot_follow_are_refused(settings):
    with pytest.raises(InputError, match=f"--{next(iter(settings)).replace('_', '-')}.*has attention"):
        quantized(
            Step(lambda x: F.scaled_dot_product_attention(*[x.flatten(2).mT[:, None]] * 3)[:, 0]), side=4, **settings
        )


@slow
@pytest.mark.parametrize(("side", "count"), [(4, 1), (160, 1)], ids=["one patch", "1,601 tokens"])
def test_any_number_of_tokens_and_one_image_will_do(side, count):
    assert quantized(shaken(Vit), side, count)[1] < 0.05


@slow
@pytest.mark.parametrize("name", [name for name in TRANSFORMERS if name != "ResNet"])
def test_transformers_models(name):
    network, error, _ = quantized(Step(lambda x, model: model(x).last_hidden_state, from_transformers(name)), 32)
    assert error < 0.02 and fused(network.graph) == 3


@slow
@pytest.mark.parametrize("name", [name for name in TIMM if "patch" in name])
def test_timms_models(name):
    import timm

    network, error, _ = quantized(shaken(lambda: timm.create_model(name, num_classes=20, **TIMM[name])), 32)
    assert error < 0.03 and fused(network.graph) >= 2


@slow
def test_intermediate_blocks_are_outputs():
    def blocks(x, model):
        given = model(x, output_hidden_states=True)
        return torch.cat([F.layer_norm(given.hidden_states[1], [32]), given.last_hidden_state], 2)[:, 5:]

    assert quantized(Step(blocks, from_transformers("Dinov2WithRegisters")), 32)[1] < 0.02


def wide_tokens(channels, bits, sizes):
    """A graph that begins with a value of so many bits, and tokens of these sizes for it, as shares of its range."""
    graph, ones = Builder(), np.ones(2 * channels)
    limits = 2**16 * ones.astype(np.int64)
    graph.add(ir.Input((), "x", (1, len(sizes)), ones.astype(np.float32), -limits, limits, -limits, limits))
    high, low = (graph.select(0, np.arange(channels) + start) for start in (0, channels))
    x = graph.requantize(graph.sum([(256, high), (1, low)]), 0, 1 - 2 ** (bits - 1), 2 ** (bits - 1) - 1)
    unit = np.random.default_rng(0).uniform(-1, 1, (channels, len(sizes)))
    values = np.rint(unit * np.array(sizes) * (2 ** (bits - 1) - 1))
    return graph, x, values.T, np.concatenate(np.divmod(values, 256))[None, :, None]


def evaluated(graph, given, *values):
    found = interpreter.evaluate(ir.Graph(tuple(graph.ops), tuple(graph.labels), {}), given)
    return [found[value][0, 0].astype(float) for value in values]


@pytest.mark.parametrize(("bits", "limit"), [(16, 127), (18, 127), (20, 127), (16, 511), (20, 511)])
def test_large_and_small_tokens_both_fill_their_bytes(bits, limit):
    graph, x, exact, given = wide_tokens(64, bits, np.geomspace(1 / 4, 1 / 60, 50))
    scaled, inverse = with_inverse(graph, Fixed.plain(x, np.ones(64)), limit)
    found, inverses = evaluated(graph, given, scaled.value, inverse)
    peaks = np.abs(exact).max(axis=1)
    assert (np.abs(found).max(axis=1) > 0.75 * limit).all()
    assert (np.abs(found * inverses * scaled.scale - exact).max(axis=1) < peaks * (0.7 / limit + 0.002)).all()


@pytest.mark.parametrize("centred", [True, False])
@pytest.mark.parametrize(
    ("channels", "bits", "step"), [(5, 16, 1e-3), (384, 20, 2e-5), (768, 24, 1e-4), (4096, 20, 1e-7), (64, 18, 1e-9)]
)
def test_a_norm_follows_torch_at_every_magnitude(channels, bits, step, centred):
    graph, x, exact, given = wide_tokens(channels, bits, [0, *np.geomspace(1, 2.0 ** min(10 - bits, -8), 30)])
    norm = normalized(graph, Fixed.plain(x, np.full(channels, step)), 1e-5, centred)
    wanted = (F.layer_norm if centred else F.rms_norm)(torch.tensor(exact * step), [channels], eps=1e-5).numpy()
    np.testing.assert_allclose(evaluated(graph, given, norm.value)[0] * norm.scale, wanted, atol=0.008)


@pytest.mark.parametrize("bits", [12, 16, 20])
def test_a_wide_product_loses_only_its_last_bits(bits):
    graph, x, exact, given = wide_tokens(16, bits, [1, 0.01])
    product, dropped = wide_product(graph, x, graph.select(x, np.arange(16)[::-1]), graph.product)
    assert np.abs(evaluated(graph, given, product)[0] - exact * exact[:, ::-1] / 2**dropped).max() <= 1
