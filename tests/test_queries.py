"""Set matching, boxes that are shares of the frame, and choosing the best few by comparisons."""

import itertools

import numpy as np
import pytest
import torch
from modules import Step, tokens
from networks import converted
from parity_cases import DEFAULTS

from hcompile import InputError
from hcompile.heads.tokens import leads
from hcompile.runtime.decode import Decoder
from hcompile.train.set_matching import match


def test_a_querys_box_is_its_share_of_the_frame():
    decoder = Decoder(DEFAULTS | {"grid": (4, 8), "box_form": "cxcywh-logits"}, [(1, 1, 2)])
    boxes = torch.tensor([[0.25, 0.5, 0.25, 0.5], [0.5, 0.25, 0.5, 0.25]]).logit().numpy()
    found = decoder(np.float32([[9], [8]]), boxes, np.float32([9, 9]), 256, 128)
    np.testing.assert_allclose(found[:, :4], [[32, 32, 96, 96], [64, 16, 192, 48]], atol=1e-3)


def cost_of_pair(score, found, wanted):
    """As Deformable DETR defines it."""
    x, y, width, height = found
    ours = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    left, top, right, bottom = wanted
    distance = np.abs(np.subtract(found, [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top])).sum()
    both = np.prod((np.minimum(ours[2:], wanted[2:]) - np.maximum(ours[:2], wanted[:2])).clip(0))
    hull = np.prod(np.maximum(ours[2:], wanted[2:]) - np.minimum(ours[:2], wanted[:2]))
    either = width * height + (right - left) * (bottom - top) - both
    focal = 0.75 * score**2 * np.log(1 - score) - 0.25 * (1 - score) ** 2 * np.log(score)
    return 2 * focal + 5 * distance - 2 * (both / either - (hull - either) / hull)


@pytest.mark.parametrize("seed", range(10))
def test_matching_finds_the_cheapest_pairs(seed):
    random = np.random.default_rng(seed)
    scores, found = random.uniform(0.01, 0.99, (5, 3)), random.uniform(0.1, 0.9, (5, 4))
    wanted = np.sort(random.uniform(0, 1, (3, 2, 2)), axis=1).reshape(3, 4)
    best = min(
        itertools.permutations(range(5), 3),
        key=lambda queries: sum(cost_of_pair(scores[q, k], found[q], wanted[k]) for k, q in enumerate(queries)),
    )
    query, box = match(*map(torch.tensor, (scores, found, wanted)))
    assert tuple(query[np.argsort(box)]) == best


@pytest.mark.parametrize("count", [1, 3, 7])
def test_only_the_best_few_lead(count):
    scores = torch.randn(20, 8)
    best_of_the_rest = scores.topk(count + 1).values[:, -1:]
    torch.testing.assert_close(leads(scores, count), (scores - best_of_the_rest).relu())


COMPARISONS = {
    "two tensors": lambda x: x * (x > x.flip(1)) + (x <= x.roll(1, 3)),
    "ranks of channels": lambda x: leads(tokens([x]), 3),
    "ranks of locations": lambda x: leads(x[:, 0].flatten(1), 5),
}


@pytest.mark.parametrize("name", COMPARISONS)
def test_comparisons_follow_torch(name):
    assert converted(Step(COMPARISONS[name])).graph.outputs


def test_a_tie_with_a_maximum_is_refused():
    with pytest.raises(InputError, match="rounding would break that tie"):
        converted(Step(lambda x: x * (x >= x.amax(1, keepdim=True))))
