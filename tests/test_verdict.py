"""The rules, on made-up measurements and on damaged outputs."""

import math

import msgspec
import numpy as np
import pytest
import torch
from parity_cases import SIZE
from reference import features_like_a_backbone, forward

import hcompile
from hcompile.runtime.decode import Decoder
from hcompile.settings import Settings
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
            on, boxes = classes > -1, np.exp(boxes) if "box_form" in settings else boxes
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
        spread = agreement([each["float"] for each in seen], BANDS)
        found = agreement([each["other"] for each in seen], BANDS, verdict.widening(spread.class_logit_error))
        return {each.measure for each in verdict.agreement_limits(found, spread, max_drop, gates) if not each.met}

    return run


def noise(size):
    random = np.random.default_rng(0)
    return lambda *outputs: [each + random.normal(0, size, each.shape).astype(np.float32) for each in outputs]


def map_check(low, high, max_drop=0.01, passing=None, needed=(math.inf, math.inf)):
    return verdict.map_check("x", Interval((low + high) / 2, low, high, 0.99), 300, max_drop, passing, needed)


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
    assert map_check(low, high).verdict == wanted


def test_unproven_says_what_is_ruled_out_and_what_would_settle_it():
    detail = map_check(-0.0431, 0.02, passing=0.05, needed=(52_001, 8_950)).detail
    assert "rule out a drop of 4.4% or more, and would pass with --max-drop 5%." in detail
    assert detail.endswith("About 53,000 images would settle it, or 9,000 if there is no real drop.")
    assert map_check(-0.02, 0.02, max_drop=0).verdict == "unproven"
    assert map_check(-1.5, 0.02).detail.endswith("rule out a drop of 1%.")


@pytest.mark.parametrize("typed", ["57.51", 57.51, " 57.51% ", "0.5751", 0.5751, "57.51 %"])
def test_an_expected_map_is_read_as_people_type_it(typed):
    assert verdict.parse_expected_map(typed) == pytest.approx(0.5751)


@pytest.mark.parametrize("typed", ["57,51", "101", "-3", "nan", "inf", "", "high"])
def test_what_is_no_map_is_refused(typed):
    with pytest.raises(hcompile.InputError, match="must be an mAP"):
        verdict.parse_expected_map(typed)


@pytest.mark.parametrize(("found", "typed", "advised"), [(0.0057, "0.57", "0.57%"), (1.0, "1", "100%")])
def test_a_number_with_two_readings_is_never_guessed(found, typed, advised):
    check = verdict.expected_map_check(found, verdict.parse_expected_map(typed))
    assert check.verdict == "fail" and check.detail.endswith(f"write --expect-map {advised}")
    assert verdict.expected_map_check(found, verdict.parse_expected_map(advised)).verdict == "pass"


def test_a_small_map_matches_its_own_rounded_figure():
    assert verdict.expected_map_check(0.001249, verdict.parse_expected_map("0.12%")).verdict == "pass"
    assert verdict.expected_map_check(0.001310, verdict.parse_expected_map("0.12%")).verdict == "fail"


def test_rounding_noise_passes_even_if_no_drop_is_allowed(broken_limits):
    assert broken_limits(noise(0.02), max_drop=0) == set()


def in_the_background(shift):
    """Shifts class logits, but none near a detection."""
    return lambda classes, *rest: (classes + np.float32(shift) * (classes < -2.3), *rest)


def test_each_limit_catches_what_the_others_miss(broken_limits):
    assert broken_limits(in_the_background(-0.25)) == {"class-logit error"}
    assert broken_limits(lambda a, b, c: (a + np.float32([0.22, 0, 0, 0, 0, 0]), b, c)) == {"worst class's error"}
    assert broken_limits(nudge_the_last_band) == {"worst band's error"}
    low_scoring_boxes = broken_limits(
        lambda a, b, c: (a, b + 0.3 * (a.max(axis=1) < -1.3)[:, None], c), score_threshold=0.22
    )
    assert low_scoring_boxes == {"box-log error"}
    assert broken_limits(lambda a, b, c: (a, b, c + 0.15)) == {"centerness error"}
    assert "detection agreement" in broken_limits(swap_two_classes)
    assert "class-logit error" in broken_limits(lambda a, b, c: (a * np.nan, b, c))


def test_damage_at_the_detections_fails_though_the_background_hides_it(broken_limits):
    def blur_the_best_boxes(classes, boxes, centerness):
        best = classes.max(axis=1, keepdims=True) > -0.3
        return classes, boxes + np.float32([0.1, -0.1, -0.1, 0.1]) * best, centerness

    assert broken_limits(blur_the_best_boxes, score_threshold=0.2) == {"estimated drop in mAP"}
    assert broken_limits(lambda a, b, c: (a.clip(max=-0.6), b, c), score_threshold=0.2) == {"estimated drop in mAP"}
    assert broken_limits(lambda a, b, c: (a, b + 0.02, c)) == {"estimated drop in mAP"}
    assert broken_limits(lambda a, b, c: (a, b + 0.02, c), max_drop=0.03) == set()


def test_the_estimate_is_the_documented_sum():
    """Two classes of 80 are detected, at one place each. The odds of one halve, and the box of the other grows."""
    settings = msgspec.structs.asdict(Settings(grid=(1, 2)))
    decoder, classes = Decoder(settings, [(1, 1, 2)]), np.full((2, 80), -20, np.float32)
    classes[0, 3], classes[1, 7] = 0, 2
    exact = classes, np.full((2, 4), 2, np.float32), np.full(2, 30, np.float32)
    other = classes.copy(), exact[1] + np.float32([[0], [0.1]]), exact[2]
    other[0][0, 3] = -math.log(2)
    found = agreement([observe({"float": exact, "other": other}, (32, 16), decoder, [2])["other"]], [2])
    by_class = math.log(2) ** 2, (2 * (1 - math.exp(-0.2))) ** 2
    assert [found.drop_by_class[k] for k in (3, 7, 0)] == pytest.approx([*by_class, 0], rel=1e-3)
    assert found.estimated_drop == pytest.approx(sum(by_class) / 2 + 0.1 / 2, rel=1e-3)


def test_one_silent_class_among_many_fails():
    decoder = Decoder(msgspec.structs.asdict(Settings(grid=(40, 40))), [(1, 40, 40)])
    classes = np.full((1600, 80), -3, np.float32)
    np.fill_diagonal(classes, -1)
    exact = classes, np.full((1600, 4), 2, np.float32), np.full(1600, 2, np.float32)
    other = np.where(np.arange(80) == 5, np.float32(-3), classes), *exact[1:]
    seen = observe({"float": exact, "other": other}, (640, 640), decoder, [1600])
    limits = verdict.agreement_limits(*(agreement([seen[name]], [1600]) for name in ("other", "float")), 0.01)
    assert [each.measure for each in limits if not each.met] == ["worst class's estimated drop"]


@pytest.mark.parametrize(("size", "wanted"), [(0.015, set()), (0.08, {"estimated drop in mAP", "box-log error"})])
def test_boxes_as_distances_are_judged_as_their_logarithms_are(broken_limits, size, wanted):
    shake = noise(size)
    for form in ({}, {"box_form": "distances"}):
        assert broken_limits(lambda a, b, c: (a, *shake(b), c), **form) == wanted


def test_limits_widen_with_the_drop_and_with_a_heads_own_spread(broken_limits):
    assert broken_limits(noise(0.07)) and not broken_limits(noise(0.07), max_drop=0.05)
    assert broken_limits(noise(0.1), max_drop=0.05) == {"estimated drop in mAP"} and not broken_limits(noise(0.1), 0.1)
    assert broken_limits(swap_two_classes, max_drop=0.1)
    assert not {"class-logit error", "estimated drop in mAP"} & broken_limits(noise(0.02), gain=10)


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
    assert broken_limits(lambda a, b, c: (a, b + 0.07, c), gates=True) == {"box-log error", "estimated drop in mAP"}
