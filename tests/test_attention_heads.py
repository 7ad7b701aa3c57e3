"""Heads with attention, or with other products of two values, against the torch modules that they came from."""

import numpy as np
import pytest
import torch
from networks import shaken
from torch import nn

from hcompile.compiler.ir import interpreter
from hcompile.errors import InputError
from hcompile.pipeline import compile_model

CHANNELS, GRID = 16, (6, 12)


class AttentiveHead(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.norm, self.predict = kind, nn.LayerNorm(CHANNELS), nn.Linear(CHANNELS, 8)
        self.attention = nn.MultiheadAttention(CHANNELS, 2, batch_first=True)
        self.attention.in_proj_weight.data *= 2
        self.memory = nn.Parameter(torch.randn(1, 5, CHANNELS))

    def forward(self, maps):
        x = self.norm(maps.flatten(2).mT)
        other = self.memory.expand(len(x), -1, -1) if self.kind == "cross" else x
        if self.kind == "no softmax":
            x = x + (x @ x.mT).relu() @ x / 256
        else:
            x = x + self.attention(x, other, other, need_weights=False)[0]
        y = self.predict(x).mT.unflatten(2, GRID)
        return y[:, :3], y[:, 3:7], y[:, 7:]


def features(count, seed):
    return 2 * np.random.default_rng(seed).standard_normal((count, CHANNELS, *GRID), np.float32)


def compiled(head, is_calibrated, **given):
    calib = features(8, 0) if is_calibrated else None
    return compile_model(head, {"channels": CHANNELS, "grid": GRID, **given}, calib=calib).program


@pytest.mark.parametrize("is_calibrated", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["self", *(pytest.param(x, marks=pytest.mark.slow) for x in ("cross", "no softmax"))])
def test_a_head_with_attention_keeps_its_outputs(kind, is_calibrated):
    head, x = shaken(lambda: AttentiveHead(kind)), features(2, 1)
    found = interpreter.run(compiled(head, is_calibrated).graph, x)
    for ours, theirs in zip(found[:2], head(torch.tensor(x))[:2], strict=True):
        assert np.sqrt(np.mean((ours - theirs.detach().flatten(2).mT.numpy()) ** 2)) < 0.03


@pytest.mark.slow
def test_narrow_accumulators_are_refused_by_name():
    with pytest.raises(InputError, match=r"attention.*--accumulator-bits"):
        compiled(shaken(lambda: AttentiveHead("self")), True, accumulator_bits=24)
