"""The rules, on made-up measurements and on damaged outputs."""

import numpy as np
import pytest
import torch
from parity_cases import SIZE
from reference import features_like_a_backbone, forward

from hcompile.runtime.decode import Decoder
from hcompile.verify import verdict
from hcompile.verify.comparison import agreement, observe
from hcompile.verify.report import Interval

BANDS = [96, 24, 6]


@pytest.fixture(scope="module")
def broken_limits(tiny):
    """Which limits a change to each image's outputs breaks."""
    usual = Decoder.from_manifest(tiny / "onnx/manifest.json")
    exact = [each.astype(np.float32) for each in forward(torch.load(tiny / "model.pt"), features_like_a_backbone(30))]

    def run(change, max_drop=0.01, gates=False, gain=1, images=30, **settings):
        def finished(classes, boxes, centerness):
            on = classes > -1
            boxed = on.any(axis=1)
            return (
                (on.astype(np.float32), boxes * boxed[:, None], centerness * boxed)
                if gates
                else (gain * classes, boxes, centerness)
            )

        settings |= {"decisions": "logit", "decision_threshold": 0.3} if gates else {}
        decoder = Decoder(usual.settings | settings, [(1, 8, 12), (2, 4, 6), (4, 2, 3)])
        seen = [
            observe({"float": finished(*own), "other": finished(*change(*map(np.copy, own)))}, SIZE, decoder, BANDS)
            for own in list(zip(*exact, strict=True))[:images]
        ]
        found, spread = (agreement([each[name] for each in seen], BANDS) for name in ("other", "float"))
        return {each.measure for each in verdict.agreement_limits(found, spread, max_drop, gates) if not each.met}

    return run


def noise(size):
    random = np.random.default_rng(0)
    return lambda *outputs: [each + random.normal(0, size, each.shape).astype(np.float32) for each in outputs]


def swap_two_classes(classes, boxes, centerness):
    return classes[:, [1, 0, 2, 3, 4, 5]], boxes, centerness


def nudge_the_last_band(classes, boxes, centerness):
    classes[-BANDS[-1] :] -= 0.3
    return classes, boxes, centerness


@pytest.mark.parametrize(
    ("low", "high", "wanted"),
    [
        (-0.01, 0.02, "pass"),
        (0.01, 0.05, "pass"),
        (-0.0101, 0.02, "unproven"),
        (-0.5, -0.01, "unproven"),
        (-0.5, -0.0101, "fail"),
    ],
)
def test_only_a_whole_interval_decides(low, high, wanted):
    assert verdict.map_check("x", Interval((low + high) / 2, low, high, 0.99), 300, 0.01).verdict == wanted


def test_the_images_needed_grow_with_the_square_of_the_interval():
    for half, needed in ((0.02, "2,400"), (0.04, "9,600")):
        assert f"about {needed} would" in verdict.map_check("x", Interval(0, -half, half, 0.99), 300, 0.01).detail
    assert verdict.map_check("x", Interval(0, -0.02, 0.02, 0.99), 300, 0).verdict == "unproven"


def test_rounding_noise_passes_even_if_no_drop_is_allowed(broken_limits):
    assert broken_limits(noise(0.02), max_drop=0) == set()


def test_each_limit_catches_what_the_others_miss(broken_limits):
    assert broken_limits(lambda a, b, c: (a + 0.15, b, c)) == {"class-logit error"}
    assert broken_limits(lambda a, b, c: (a + np.float32([0.22, 0, 0, 0, 0, 0]), b, c)) == {"worst class's error"}
    assert broken_limits(nudge_the_last_band) == {"worst band's error"}
    assert broken_limits(lambda a, b, c: (a, b + 0.07, c)) == {"box-log error"}
    assert broken_limits(lambda a, b, c: (a, b, c + 0.15)) == {"centerness error"}
    assert "detection agreement" in broken_limits(swap_two_classes)
    assert "class-logit error" in broken_limits(lambda a, b, c: (a * np.nan, b, c))


def test_limits_widen_with_the_drop_and_with_a_heads_own_spread(broken_limits):
    assert broken_limits(noise(0.1)) and not broken_limits(noise(0.1), max_drop=0.05)
    assert broken_limits(swap_two_classes, max_drop=0.1)
    assert "class-logit error" not in broken_limits(noise(0.02), gain=10)


def test_a_few_detections_may_differ_by_chance(broken_limits):
    def grow_every_box(classes, boxes, centerness):
        return classes, boxes + 0.5, centerness

    assert "detection agreement" in broken_limits(grow_every_box, max_detections=2)
    assert "detection agreement" not in broken_limits(grow_every_box, max_detections=2, max_drop=0.25, images=1)
    assert "detection agreement" in broken_limits(grow_every_box, max_detections=2, max_drop=0.25)


def test_gates_may_flip_at_the_edge_but_not_in_bulk(broken_limits):
    assert broken_limits(noise(0.03), gates=True) == set()
    assert "agreement of positive gates" in broken_limits(swap_two_classes, gates=True)
    assert "agreement of positive gates" in broken_limits(lambda a, b, c: (a - 100, b, c), gates=True)
    assert broken_limits(lambda a, b, c: (a, b + 0.07, c), gates=True) == {"box-log error"}
