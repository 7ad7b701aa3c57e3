"""The integer head against a forward pass that shares no code with it."""

import json
import re

import numpy as np
import pytest
import torch
from reference import (
    CHANNELS,
    GRID,
    KINDS,
    as_job,
    errors,
    extreme_features,
    features_like_a_backbone,
    finish_bands,
    forward,
    integer_head,
    make_state,
)

import hcompile
from hcompile.compiler import ir
from hcompile.compiler.frontend.head import read_head
from hcompile.compiler.ir import interpreter, storage
from hcompile.compiler.ir.builder import Builder
from hcompile.compiler.ir.circuit import measure_circuit
from hcompile.compiler.ir.fixed_point import Fixed, matrix_product, rescale
from hcompile.compiler.ir.ranges import prove
from hcompile.compiler.ir.storage import stored_weights, weight_bytes
from hcompile.pipeline import make_planner
from hcompile.quantize.lowering import lower
from hcompile.verify.report import Interval
from hcompile.verify.tradeoff import Point, expected_drops

CALIBRATION, FEATURES = features_like_a_backbone(12, seed=1), features_like_a_backbone(4, seed=2)
either_way = pytest.mark.parametrize("calibration", [CALIBRATION, None], ids=["calibrated", "uncalibrated"])


def widest(graph):
    return max(proven.reach for proven in prove(graph))


def error(state, calibration, features=FEATURES, **settings):
    graph = integer_head(state, calibration, features.shape[2:], **settings)
    assert not any(map(graph.input_format.objection, features))
    assert settings or widest(graph) < 2**23
    return max(errors(interpreter.run(graph, features), forward(state, features)))


@either_way
@pytest.mark.parametrize("kind", KINDS)
def test_the_integer_head_follows_the_float_head(kind, calibration):
    assert error(make_state(kind), calibration) < (0.02 if calibration is None else 0.04)


@pytest.mark.slow
@pytest.mark.parametrize("bits", [9, 10, 11, 12])
def test_large_locations_keep_their_precision_at_every_input_width(bits):
    state = make_state("linear", channels=384)
    state["cls_weight"] *= 4
    features = features_like_a_backbone(6, channels=384)
    found = interpreter.run(integer_head(state, features, activation_bits=bits), features)[0]
    wanted = forward(state, features)[0]
    gains = (found * wanted).sum(axis=2) / (wanted * wanted).sum(axis=2)
    assert np.sqrt(np.mean((gains - 1) ** 2)) < 0.005


@pytest.mark.slow
@pytest.mark.parametrize("calibrated", [True, False])
@pytest.mark.parametrize("grid", [(37, 37), (5, 11)])
def test_odd_grids(grid, calibrated):
    calibration = features_like_a_backbone(12, grid=grid, seed=1) if calibrated else None
    assert error(make_state("box32"), calibration, features_like_a_backbone(2, grid=grid)) < 0.04


@pytest.mark.slow
@either_way
@pytest.mark.parametrize("kind", ["prototype", "box32"])
def test_faint_pruned_and_negative_parameters(kind, calibration):
    state = make_state(kind)
    state["cls_weight"][0], state["cls_bias"][0], state["cls_weight"][1] = 1e-7, 5, 0
    if kind == "box32":
        state["scale_norms.0.weight"][:8], state["scale_norms.1.weight"][:20] = 0, -1.3
    found = interpreter.run(integer_head(state, calibration), FEATURES)[0]
    by_class = np.sqrt(np.mean((found - forward(state, FEATURES)[0]) ** 2, axis=(0, 1)))
    assert by_class[:2].max() < 1e-3 and by_class.max() < 0.03


@pytest.mark.slow
@either_way
@pytest.mark.parametrize("bias", [0, 300])
def test_zero_and_large_biases(bias, calibration):
    state = {
        name: torch.full_like(x, bias) if name.endswith("_bias") else x for name, x in make_state("linear").items()
    }
    assert error(state, calibration) < (0.02 if calibration is None else 0.04)


@either_way
@pytest.mark.parametrize("kind", ["cofiber_linear", "box32"])
def test_constant_patches_and_zeros(kind, calibration):
    padded = FEATURES.copy()
    padded[:, :, 4:], padded[0] = padded[:, :, :1, :1], 0
    assert error(make_state(kind), calibration, padded) < 0.04


@pytest.mark.slow
@pytest.mark.parametrize("calibrated", [True, False])
@pytest.mark.parametrize("outliers", ["channels", "tokens"])
def test_outliers_a_hundred_times_the_rest(outliers, calibrated):
    calibration, features = CALIBRATION.copy(), FEATURES.copy()
    for each in (calibration, features):
        each[np.s_[:, :3] if outliers == "channels" else np.s_[:, :, 2, 3]] *= 100
    assert error(make_state("box32"), calibration if calibrated else None, features) < 0.04


@pytest.mark.slow
@pytest.mark.parametrize("gain", [0.01, 100])
@pytest.mark.parametrize("kind", ["prototype", "box32"])
def test_larger_and_smaller_features(kind, gain, tmp_path):
    state = make_state(kind)
    assert error(state, None, FEATURES * gain) < (0.01 * max(gain, 1) if kind == "prototype" else 0.02)
    torch.save(state, tmp_path / "model.pt")
    hcompile.compile_head(tmp_path / "model.pt", "onnx-int8", tmp_path / "out", calib=CALIBRATION, activation="gelu")
    with pytest.raises(hcompile.RangeError, match="its calibrated range"):
        hcompile.load(tmp_path / "out")(FEATURES * gain)


@pytest.mark.slow
@pytest.mark.parametrize("calibrated", [True, False])
@pytest.mark.parametrize(("size", "kind"), [("small", "cofiber_linear"), ("small", "dim20"), ("base", "box32_pruned")])
def test_real_heads_fit_24_bits(shared, kind, size, calibrated):
    features = np.load(shared / f"heads/expected/{size}/features.npy").astype(np.float32)
    state = torch.load(shared / f"heads/{size}/{kind}.pt")
    graph = integer_head(state, features if calibrated else None, features.shape[2:])
    assert widest(graph) < 2**23 and errors(interpreter.run(graph, features), forward(state, features))[0] < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("bits", [9, 11, 16])
def test_24_bits_keep_the_largest_logits_at_any_input_width(bits):
    state, features = make_state("box32", channels=384), features_like_a_backbone(4, channels=384)
    features[:, :, 2, 3] += 8 * state["cls_weight"][0].numpy() / state["cls_weight"][0].std().item() / 10
    graph = integer_head(state, features, activation_bits=bits, accumulator_bits=24)
    found, wanted = interpreter.run(graph, features)[0], forward(state, features)[0]
    outliers = np.abs(wanted - wanted.mean(axis=1, keepdims=True)) > 4 * wanted.std(axis=1, keepdims=True)
    assert widest(graph) < 2**23 and outliers.any() and np.abs(found - wanted)[outliers].max() < 0.1


@pytest.mark.parametrize("kind", ["prototype", "box32"])
def test_the_widest_channels_have_room_beyond_calibration(kind):
    """A blank image takes a backbone's few wide channels half as far again as any photograph does."""
    calibration, blank = CALIBRATION.copy(), FEATURES[:1] / 2
    calibration[:, :2] *= 4
    blank[:, :2] += 1.4 * calibration[:, :2].max(axis=(0, 2, 3))[:, None, None]
    assert error(make_state(kind), calibration, blank) < 0.08


def _spoilt(where, gain=1, offset=0):
    features = FEATURES[:1].copy()
    features[where] = features[where] * gain + offset
    return features


UNRESOLVED = {
    "tiny": _spoilt(np.s_[:], 1e-6),
    "token": _spoilt(np.s_[:, :, 2, 3], 1e4),
    "channel": _spoilt(np.s_[:, 5], 1e4),
    "offset": _spoilt(np.s_[:], offset=2e4),
    "tiny half": _spoilt(np.s_[:, :, 4:], 3e3),
}


@pytest.mark.parametrize("kind", ["prototype", "box32"])
def test_features_that_one_scale_cannot_resolve_are_refused(kind):
    form = integer_head(make_state(kind)).input_format
    assert [name for name, features in UNRESOLVED.items() if not form.objection(features[0])] == []
    narrow, large = integer_head(make_state(kind), activation_bits=8).input_format, _spoilt(np.s_[:, :, 2, 3], 30)[0]
    assert "8 bits take steps of 1, too coarse" in narrow.objection(large) and not form.objection(large)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["tiny", "channel"])
def test_the_remedy_for_unresolved_features_works(case, tmp_path):
    state, features = make_state("box32"), UNRESOLVED[case]
    torch.save(state, tmp_path / "model.pt")
    options = {"activation": "gelu", "grid": GRID}
    hcompile.compile_head(tmp_path / "model.pt", "onnx-int8", tmp_path / "a", **options)
    with pytest.raises(hcompile.RangeError, match="compile with --calib on features like these"):
        hcompile.load(tmp_path / "a")(features)
    hcompile.compile_head(tmp_path / "model.pt", "onnx-int8", tmp_path / "b", calib=features, **options)
    assert max(errors(hcompile.load(tmp_path / "b")(features), forward(state, features))) < 0.05


@pytest.mark.slow
def test_a_norm_takes_out_a_large_common_offset():
    by_location = 100 * FEATURES[:, :1]
    assert max(error(make_state("box32"), None, FEATURES + offset) for offset in (300, by_location)) < 0.04


@pytest.mark.parametrize("seed", range(10))
def test_a_matrix_product_is_close_in_any_accumulator(seed):
    random = np.random.default_rng(seed)
    graph, half, ones = Builder(int(random.choice([16, 20, 24]))), 2 ** random.integers(6, 14), np.ones(200, np.float32)
    graph.add(ir.Input((), "features", (1, 1), ones, np.full(200, -half), np.full(200, half - 1), -ones, ones))
    weight, features = random.integers(-127, 128, (3, 200)), random.integers(-half, half, (20, 200, 1, 1))
    value, dropped = matrix_product(graph, 0, weight)
    found = interpreter.run(graph.finish({"sums": [ir.Part(value, ones[:3])]}), features)[0][:, 0]
    assert np.abs(found - features[..., 0, 0] @ weight.T / 2**dropped).max() <= 4


def test_bad_calibration_data_is_named():
    broken = CALIBRATION.copy()
    broken[5, 0, 0, 0] = np.nan
    for data, cause in ((broken, "sample 5 holds NaN"), (CALIBRATION[:0], "empty"), (CALIBRATION * 0, "all zero")):
        with pytest.raises(hcompile.InputError, match=cause):
            integer_head(make_state("box32"), data)


@pytest.mark.slow
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_the_graphs_weights_are_brevitas_integers(bits, tmp_path):
    torch.save(make_state("box32"), tmp_path / "model.pt")
    float_head = read_head(
        tmp_path / "model.pt", {"activation": "gelu", "weight_bits": bits, "extra_bits": 0, "fine_tune": 5}
    ).on_grid(GRID)
    planner = make_planner(as_job(float_head, CALIBRATION))
    stored = stored_weights(lower(planner.graph, planner.plan()))
    assert len(planner.matrices.bits) == 6
    for owner in planner.matrices.bits:
        integers = planner.matrices.matrix(owner).layer.quant_weight().int().numpy()
        assert np.abs(integers).max() < 2 ** (bits - 1)
        assert any(np.array_equal(weight[: len(integers)], integers) for weight in stored)


@pytest.mark.slow
def test_more_bits_and_error_correction_each_help():
    state = make_state("linear")
    by_width = [
        error(state, CALIBRATION, weight_bits=bits, activation_bits=12, fine_tune=0) for bits in (2, 3, 4, 6, 8)
    ]
    assert by_width == sorted(by_width, reverse=True) and by_width[-1] < 0.01
    by_width = [error(state, CALIBRATION, activation_bits=bits) for bits in (2, 4, 6, 8, 16)]
    assert by_width == sorted(by_width, reverse=True)
    mix = np.random.default_rng(0).standard_normal((CHANNELS, 12)) / 3
    calibration, features = (np.einsum("ck,nkhw->nchw", mix, x[:, :12]) + x / 10 for x in (CALIBRATION, FEATURES))
    nearest, *corrected = (
        error(state, calibration, features.astype(np.float32), weight_bits=4, fine_tune=0, rounding=method)
        for method in ("nearest", "gptq", "gpfq", "qronos")
    )
    assert max(corrected) < 0.75 * nearest


@pytest.mark.parametrize(
    "settings", [{}, {"weight_bits": 2, "fine_tune": 30}, {"matrices": "shared", "weight_bits": 4}]
)
def test_pruned_weights_stay_zero(settings):
    state = make_state("linear")
    kept = torch.rand(state["cls_weight"].shape, generator=torch.Generator().manual_seed(0)) < 0.4
    state["cls_weight"] *= kept
    matrices = [
        weight for weight in stored_weights(integer_head(state, CALIBRATION, **settings)) if len(weight) >= len(kept)
    ]
    assert len(matrices) == (1 if "matrices" in settings else 3)
    assert all(weight[: len(kept)].any() and not weight[: len(kept)][~kept].any() for weight in matrices)


def test_low_bit_weights_are_stored_packed():
    state = make_state("prototype", classes=80)
    narrow, wide = (integer_head(state, weight_bits=bits) for bits in (2, 8))
    assert (weight_bytes(narrow), weight_bytes(wide)) == (85 * CHANNELS // 4, 85 * CHANNELS)
    assert len(storage.to_bytes(wide)) - len(storage.to_bytes(narrow)) > 0.95 * 85 * CHANNELS * 3 / 4


@pytest.mark.slow
@either_way
def test_shared_matrices_take_a_third_of_the_bytes(calibration):
    state = make_state("box32")
    shared, folded = (integer_head(state, calibration, matrices=kind) for kind in ("shared", "folded"))
    assert weight_bytes(shared) < 0.36 * weight_bytes(folded)
    assert error(state, calibration, matrices="shared") < 0.03


@pytest.mark.parametrize(("kind", "bits"), [("prototype", 16), ("cofiber_linear", 16), ("box32", 24), ("linear", 16)])
def test_accumulators_stay_within_their_width(kind, bits):
    state = make_state(kind)
    graph = integer_head(state, CALIBRATION, accumulator_bits=bits, weight_bits=7)
    for op, proven, value in zip(
        graph.ops, prove(graph), interpreter.evaluate(graph, extreme_features(graph)), strict=True
    ):
        assert np.abs(value).max() <= proven.reach < 2 ** ((bits if isinstance(op, ir.WEIGHTED_SUMS) else 24) - 1)
    assert max(errors(interpreter.run(graph, FEATURES), forward(state, FEATURES))) < 0.06


@pytest.mark.slow
@pytest.mark.parametrize("form", ["logit", "score"])
@pytest.mark.parametrize("kind", ["cofiber_linear", "box32"])
def test_the_decision_circuit_fires_where_the_float_head_does(kind, form):
    state = make_state(kind)
    state["cls_bias"] += 1 if form == "logit" else 2.5
    classes, boxes, centerness = forward(state, FEATURES)
    score = 1 / (1 + np.exp(-classes)) / (1 + np.exp(-centerness[..., None]) if form == "score" else 1)
    gates, passed, _ = interpreter.run(integer_head(state, decisions=form, decision_threshold=0.4), FEATURES)
    clear = np.abs(score - 0.4) > 0.006
    assert set(np.unique(gates)) == {0, 1} and np.array_equal(gates[clear], score[clear] >= 0.4)
    fired = gates.any(axis=2)
    assert 0.05 < fired.mean() < 0.95
    assert not passed[~fired].any() and np.abs(passed[fired] - boxes[fired]).max() < 0.05


@pytest.fixture
def budget(command, tiny):
    data = ["--calib", tiny / "calib.npy", "--features", tiny / "features.npy"]
    return lambda *options: command("budget", tiny / "model.pt", "--activation", "gelu", "-o", "out", *data, *options)


@pytest.mark.slow
def test_a_size_budget_gives_the_best_head_that_fits(budget, tmp_path):
    status, said, _ = budget("--max-bytes", 1400, "--fine-tune", 0)
    trade = json.loads((tmp_path / "budget/budget.json").read_text())
    chosen = trade["points"][trade["chosen"]]
    assert status == 0 and "chosen" in said and (tmp_path / "budget/budget.png").read_bytes().startswith(b"\x89PNG")
    assert 1200 < weight_bytes(hcompile.load("out").program.graph) == chosen["bytes"] <= 1400
    assert chosen["error"] == min(point["error"] for point in trade["points"] if point["bytes"] <= 1400)
    assert len(set(chosen["bits"].values())) > 1
    assert trade["held_out"]["verdict"] == "unproven"


@pytest.mark.slow
def test_an_impossible_budget_writes_nothing(budget, tmp_path):
    status, _, said = budget("--max-bytes", 100)
    assert status == 2 and "bytes at its smallest" in said and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_drop_budget_is_verified_on_other_images(budget, tiny, tmp_path):
    head = hcompile.load(tiny / "onnx")
    size = head.decoder.frame
    found = head.detect(np.load(tiny / "features.npy"), [size] * 20)
    labels = {
        "images": [{"id": k, "file_name": f"{k}.jpg", "width": size[0], "height": size[1]} for k in range(20)],
        "categories": [{"id": k, "name": str(k)} for k in range(6)],
        "annotations": [
            {"image_id": k, "category_id": int(kind), "bbox": [x1, y1, x2 - x1, y2 - y1]}
            for k, rows in enumerate(found)
            for x1, y1, x2, y2, _, kind in rows[:20].tolist()
        ],
    }
    (tmp_path / "labels.json").write_text(json.dumps(labels))
    sizes = []
    for drop in ("10%", "70%"):
        assert budget("--max-drop", drop, "--annotations", "labels.json", "--fine-tune", 0)[0] == 0
        trade = json.loads((tmp_path / "budget/budget.json").read_text())
        assert (trade["search_images"], trade["held_out"]["images"]) == (10, 10)
        assert trade["held_out"]["verdict"] != "fail"
        sizes.append(trade["points"][trade["chosen"]]["bytes"])
    assert sizes[1] < sizes[0] < trade["points"][0]["bytes"]
    said = budget("--max-bytes", 1400, "--annotations", "labels.json", "--fine-tune", 0)[1]
    assert re.search("UNPROVEN .*no limit was set on the drop", said)


def test_the_logit_circuit_of_a_head_without_a_norm_has_the_published_depth():
    depths = {
        (kind, form): measure_circuit(integer_head(make_state(kind), CALIBRATION, decisions=form)).depth
        for kind, form in [("prototype", "logit"), ("cofiber_linear", "logit")]
    }
    assert list(depths.values()) == [1, 3]
    circuit = measure_circuit(integer_head(make_state("prototype"), CALIBRATION, decisions="logit"))
    assert circuit.gates == GRID[0] * GRID[1] * 6 and 40 < circuit.fan_in <= CHANNELS
    assert measure_circuit(integer_head(make_state("prototype"), CALIBRATION)) is None


def test_a_budget_sees_through_noise_but_not_past_a_proven_loss():
    measured = [(0.01, -0.02, 0.04), (0.02, 0.01, 0.07), (0.03, -0.14, -0.01), (0.2, -0.3, -0.1)]
    points = [
        Point(bytes=0, bits={}, error=error, interval=Interval(change, 2 * change - high, high, 0.99))
        for error, change, high in measured
    ]
    drops = expected_drops(points)
    assert drops[0] == 0 < drops[1] < 0.05 and drops[2] == 0.14 and drops[3] >= 0.3


@pytest.mark.parametrize("seed", range(10))
def test_rescaling_keeps_its_gains_however_wide_the_values(seed):
    random, graph, limit = np.random.default_rng(seed), Builder(), 2**21
    ones = np.ones(4, np.float32)
    graph.add(
        ir.Input(
            (),
            "features",
            (1, 1),
            ones,
            *(np.full(4, end) for end in (-(2**15), 2**15 - 1)),
            -ones * 2**15,
            ones * 2**15,
        )
    )
    terms = [Fixed.plain(graph.sum([(2**6, 0)]), random.uniform(-60, 60, 4)) for _ in range(3)]
    result = rescale(graph, terms, np.ones(4), -limit, limit)
    output = ir.Part(result.value, ones)
    head = finish_bands(graph, [(output, output, ir.Part(graph.select(result.value, [0]), ones[:1]))])
    features = random.integers(-100, 100, (20, 4, 1, 1)).astype(np.float32)
    wanted = features[..., 0, 0] * 2**6 * sum(term.scale for term in terms)
    assert np.abs(interpreter.run(head, features)[0][:, 0] - wanted).max() < 10
