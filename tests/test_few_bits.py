"""Rounding and pruning by the objective, against plain arithmetic."""

import itertools
import re

import numpy as np
import pytest
import torch
from faults import refusal
from reference import CHANNELS, features_like_a_backbone, forward, integer_head, make_state
from scipy.special import expit

import hcompile
from hcompile.compiler import ir
from hcompile.compiler.detector import OUTPUT_NAMES
from hcompile.compiler.ir import interpreter
from hcompile.compiler.ir.expression import RELU
from hcompile.compiler.ir.floatgraph import Activation, FloatBuilder, FloatInput, FloatOutput
from hcompile.compiler.ir.storage import stored_weights, weight_bytes
from hcompile.quantize.lowering import lower
from hcompile.quantize.objective import DetectionObjective, SquaredError, squared_error
from hcompile.quantize.planner import Planner
from hcompile.quantize.tuning.allocation import allocate
from hcompile.quantize.tuning.curvature import Curvature, measure_curvatures
from hcompile.quantize.tuning.pruning import PrunedMatrix
from hcompile.quantize.tuning.search import Search
from hcompile.settings import Settings

CALIBRATION, FEATURES = features_like_a_backbone(12, seed=1), features_like_a_backbone(4, seed=2)
MAPS = np.random.default_rng(0).standard_normal((24, 8, 6, 5)).astype(np.float32)


def average_bits(graph):
    return 8 * weight_bytes(graph) / sum(each.size for each in stored_weights(graph))


def convolutions():
    """Plain, depthwise and grouped ones, then a matrix."""
    new, random = FloatBuilder(FloatInput((), "x", MAPS.shape[2:], 8)), np.random.default_rng(1)
    x, window = 0, ir.Window((3, 3), before=(1, 1), after=(1, 1))
    for groups in (1, 32, 4):
        weight = random.standard_normal((32, 9 * new.shapes[x].channels // groups))
        x = new.add(ir.Conv((x,), weight / weight.shape[1] ** 0.5, np.zeros(32), window, groups))
        x = new.add(Activation((x,), RELU))
    return new.finish({"y": FloatOutput((new.add(ir.Dense((x,), random.standard_normal((3, 32)), np.zeros(3))),))})


def detection_loss(found, wanted, box_size=1):
    """Of one location and class, each given as its class logit, its box's sides and its centerness logit."""
    named = (
        {name: torch.full((1, 1, size), float(x)) for name, size, x in zip(OUTPUT_NAMES, (1, 4, 1), each, strict=True)}
        for each in (found, wanted)
    )
    return float(squared_error(DetectionObjective(box_size), *named))


def test_the_background_costs_nothing_until_it_becomes_a_detection():
    at_detection = detection_loss((-0.5, 3, 0), (0, 3, 0))
    assert detection_loss((-12, 5, 0), (-7, 3, 0)) < 1e-6 * at_detection < 1e-6 * detection_loss((0, 3, 0), (-7, 3, 0))


def test_a_box_error_costs_alike_in_logs_and_in_distances_of_any_unit():
    in_logs = detection_loss((0, 3 + np.log(1.02), 0), (0, 3, 0))
    for size in (2, 60):
        assert detection_loss((0, 1.02 * size, 0), (0, size, 0), size) == pytest.approx(in_logs, rel=0.03)


def test_the_curvature_predicts_the_loss_from_a_change_in_a_convolution():
    graph, change = convolutions(), 0.002 * np.random.default_rng(2).standard_normal((32, 72))
    with torch.inference_mode():  # as a caller may have set
        inputs, slopes, _ = measure_curvatures(graph, [1], MAPS, SquaredError())[1]
    predicted = (inputs @ torch.tensor(change).float().T * slopes).sum(1).square().sum()
    before = graph(MAPS)[0]
    graph.ops[1].weight[:] += change
    assert predicted == pytest.approx(np.square(graph(MAPS)[0] - before).sum() / len(MAPS), rel=0.3)


def test_the_search_comes_near_the_best_ternary_row_and_beats_the_nearest():
    random, every = np.random.default_rng(0), np.array([x for x in itertools.product((-1, 0, 1), repeat=7) if any(x)])
    weight, mix = random.standard_normal((40, 7)), random.standard_normal((40, 7, 7))
    hessians = mix @ mix.transpose(0, 2, 1) + 0.2 * np.eye(7)

    def least(row, candidates):
        """With the best step for each."""
        pull = candidates @ hessians[row]
        return (
            weight[row] @ hessians[row] @ weight[row] - (pull @ weight[row]) ** 2 / (pull * candidates).sum(1)
        ).min()

    found, _ = Search(torch.tensor(hessians).float())(
        torch.tensor(weight).float(), torch.full((40,), 2), torch.ones(40, 7, dtype=torch.bool)
    )
    nearest = np.rint(weight / (1.2 * weight.std(1, keepdims=True))).clip(-1, 1)
    ours, plain = (sum(least(row, each[row][None]) for row in range(40)) for each in (found.numpy(), nearest))
    assert found.abs().max() == 1 and ours < 0.75 * plain and ours < 2.5 * sum(least(row, every) for row in range(40))


def test_bits_go_to_the_rows_that_lose_most_for_their_size():
    large, small = allocate([np.array([1, 1, 100, 0.0]), np.array([1.0])], [100, 5], 2, room=325)
    assert large.tolist() == [2, 2, 5, 2] and small.tolist() == [7]


def test_a_pruned_row_makes_up_for_a_weight_with_its_twin():
    x = torch.randn(500, 3, generator=torch.Generator().manual_seed(0))[:, [0, 0, 1, 2]]
    weight = torch.tensor([[1.0, 1.0, 0.8, 2.0]])
    matrix = PrunedMatrix(weight, Curvature(x, torch.ones(500, 1), torch.ones(500)), by_row=True)
    assert matrix.refit().argmin() < 2  # by magnitude it would be the third
    weight[0, 0] = 0
    matrix.refit()
    assert weight[0].tolist() == pytest.approx([0, 1.85, 0.8, 2], abs=0.1)


def test_the_detections_keep_more_than_by_plain_rounding():
    state = make_state("prototype", classes=40)
    mix = np.random.default_rng(0).standard_normal((CHANNELS, 12)) / 4  # a backbone's channels go together
    calibration, features = (
        np.einsum("ck,nkhw->nchw", mix, x[:, :12], dtype=np.float32, casting="same_kind") + x / 3
        for x in (CALIBRATION, FEATURES)
    )
    wanted = forward(state, features)
    harm = (expit(wanted[0]) * expit(wanted[2])[..., None]) ** 4

    def error(**settings):
        graph = integer_head(state, calibration, weight_bits=2, fine_tune=0, **settings)
        classes, boxes, _ = interpreter.run(graph, features)
        return np.average((classes - wanted[0]) ** 2 + ((boxes - wanted[1]) ** 2).sum(2, keepdims=True), weights=harm)

    assert 3 * error() < error(extra_bits=0) < 0.7 * error(rounding="nearest")


@pytest.mark.parametrize("settings", [{"weight_bits": 2}, {"weight_bits": 4, "extra_bits": 0}], ids=str)
def test_any_graph_is_rounded_by_its_squared_error(settings):
    graph, errors = convolutions(), []
    for more in ({"rounding": "nearest"}, {}):
        planner = Planner(graph, MAPS[:20], Settings(**settings, **more, fine_tune=0), SquaredError())
        integer = lower(graph, planner.plan())
        errors.append(np.square(interpreter.run(integer, MAPS[20:])[0] - graph(MAPS[20:])[0]).mean())
    (note,) = planner.weighted.describe()
    said = float(re.search(r"take (\S+) bits", note)[1])
    assert errors[1] < errors[0] and "depthwise" in note and said == pytest.approx(average_bits(integer), abs=0.1)
    assert settings["weight_bits"] > 2 or said <= 3


def test_the_user_is_told_the_average_and_how_to_be_strict(command):
    torch.save(make_state("prototype", classes=40), "model.pt")
    np.save("calib.npy", CALIBRATION)
    arguments = ["--target", "onnx-int8", "--calib", "calib.npy", "--weight-bits", 2, "--fine-tune", 5, "-o", "out"]
    said = command(*arguments)[1]
    average, advice = re.search(r"take (\S+) bits on average.*\((--extra-bits 0) keeps", said).groups()
    assert 2 < average_bits(hcompile.load("out").program.graph) <= float(average) + 0.01 <= 3.01
    assert "bits on average" in command("inspect", "out")[1]
    status, said, _ = command(*arguments, *advice.split())
    assert status == 0 and "on average" not in said
    assert {np.abs(each).max() for each in stored_weights(hcompile.load("out").program.graph)} == {1}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--weight-bits 2", "needs --calib"),
        ("--weight-bits 2 --calib calib.npy --rounding gpfq", "needs --rounding gptq"),
        ("--calib calib.npy", "needs --weight-bits 6 or fewer"),
    ],
)
def test_extra_bits_that_would_not_be_spent_are_refused(options, words, command):
    torch.save(make_state("prototype"), "model.pt")
    np.save("calib.npy", CALIBRATION)
    assert words in refusal(command("--target", "onnx-int8", "--extra-bits", 0.5, *options.split()))


@pytest.mark.slow
@pytest.mark.parametrize("case", ["silent", "certain", "one image", "dead row", "dead channel", "shared"])
def test_degenerate_heads_and_data_are_rounded_too(case):
    state, calibration = make_state("box32"), CALIBRATION[: 1 if case == "one image" else None].copy()
    state["cls_bias"] += {"silent": -200, "certain": 200}.get(case, 0)
    state["cls_weight"][0] *= case != "dead row"
    calibration[:, CHANNELS // 2] *= case != "dead channel"
    graph = integer_head(state, calibration, weight_bits=4, matrices="shared" if case == "shared" else "folded")
    for found, wanted in zip(interpreter.run(graph, calibration), forward(state, calibration), strict=True):
        assert np.sqrt(np.mean((found - wanted) ** 2)) < 0.3 * wanted.std()


@pytest.mark.slow
def test_fine_tuning_mends_weights_that_were_rounded_to_the_nearest():
    graph, errors = convolutions(), []
    for steps in (0, 150):
        plan = Planner(
            graph, MAPS[:20], Settings(weight_bits=3, rounding="nearest", fine_tune=steps), SquaredError()
        ).plan()
        errors.append(np.square(interpreter.run(lower(graph, plan), MAPS[20:])[0] - graph(MAPS[20:])[0]).mean())
    assert errors[1] < 0.85 * errors[0]
