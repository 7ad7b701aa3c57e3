"""The default head, and the task-aligned objective that it learns by."""

import math

import numpy as np
import pytest
import reference
import torch
from marks import need
from synthetic import CHANNELS, GRID, coco_map, compiled, write_labelled

import hcompile
from hcompile.compiler.frontend.checkpoint import read_checkpoint
from hcompile.data.dataset import Box, Sample
from hcompile.heads.base import Layout
from hcompile.heads.loading import load_head
from hcompile.heads.models import LAYOUTS, count_parameters, make_head
from hcompile.settings import Given, Settings
from hcompile.train.alignment import Aligned, choose
from hcompile.train.examples import make_decoder, open_training_set
from hcompile.train.ranges import largest_value

STACKED = Layout(**vars(LAYOUTS["dilated"]) | {"blocks": 2})


@pytest.fixture(scope="module")
def model(labelled, tmp_path_factory):
    return hcompile.train_head(output=tmp_path_factory.mktemp("dilated") / "model.pt", **labelled, steps=150).path


def test_it_has_under_100k_parameters_on_one_block_or_two():
    heads = make_head(LAYOUTS["dilated"], 384, 80, Settings()), make_head(STACKED, 768, 80, Settings())
    assert list(map(count_parameters, heads)) == [69_973, 94_549]


def test_its_norms_fold_away_without_changing_its_outputs():
    torch.manual_seed(0)
    head, features = make_head(STACKED, 8, 3, Settings()), torch.randn(4, 8, 5, 7) * torch.rand(8, 1, 1) * 9 + 3
    features[:, 5] = 2  # a channel with no deviation
    names = list(head.state_dict())
    with head.training_form(features), torch.no_grad():
        for each in head.parameters():
            each += 0.1 * torch.randn_like(each)
        head(features)
        before = head.eval()(features)
    assert list(head.state_dict()) == names
    torch.testing.assert_close(head(features), before, atol=1e-4, rtol=1e-4)


def iou(a, b):
    shared = max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))
    union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared
    hull = (max(a[2], b[2]) - min(a[0], b[0])) * (max(a[3], b[3]) - min(a[1], b[1]))
    return shared / union, shared / union - (hull - union) / hull


@pytest.mark.parametrize("seed", range(4))
def test_the_aligned_loss_is_what_its_description_says(seed):
    """Location by location, in plain Python."""
    random, units = np.random.default_rng(seed), ("pixels", "strides")[seed % 2]
    unit, centres = (1, 16)[seed % 2], [(16 * x + 8, 16 * y + 8) for y in range(6) for x in range(7)]
    classes, quality = random.normal(-1, 1, (3, 42, 2)), random.normal(size=(3, 42))
    logs = random.normal(3, 0.4, (3, 42, 4)) - math.log(unit)
    boxes = [[(*random.uniform(0, 40, 2), *random.uniform(17, 55, 2), k % 2) for k in range(n)] for n in (3, 0, 2)]
    scores = 1 / (1 + np.exp(-classes)) / (1 + np.exp(-quality))[..., None]
    targets, chosen, spread = np.zeros_like(scores), {}, 0
    for image, (x, y, width, height, kind) in ((k, box) for k, each in enumerate(boxes) for box in each):
        inside = {}
        for place, (u, v) in enumerate(centres):
            if x <= u <= x + width and y <= v <= y + height:
                found = np.array([u, v, u, v]) + np.exp(logs[image, place]) * unit * [-1, -1, 1, 1]
                near = math.exp(-2 * ((2 * (u - x) / width - 1) ** 2 + (2 * (v - y) / height - 1) ** 2))
                inside[place] = (*iou(found, (x, y, x + width, y + height)), near)
        spread += sum((1 - giou) * near for _, giou, near in inside.values()) / sum(x[2] for x in inside.values()) / 5
        merits = {place: scores[image, place, kind] ** 0.5 * each[0] ** 4 for place, each in inside.items()}
        nine = sorted(merits, key=merits.get)[-9:]
        for place in nine:
            wanted = merits[place] / max(merits.values()) * max(inside[each][0] for each in nine)
            chosen[image, place] = max(chosen.get((image, place), ()), (*inside[place][:2], wanted, kind))
    for (image, place), (_, _, wanted, kind) in chosen.items():
        targets[image, place, kind] = wanted
    entropy = -targets * np.log(scores) - (1 - targets) * np.log(1 - scores)
    placed = 2 * sum((1 - giou) * wanted for _, giou, wanted, _ in chosen.values())
    wanted = [(entropy * (scores - targets) ** 2).sum() / targets.sum(), placed / targets.sum() + spread]

    objective = Aligned([0, 1], make_decoder(Settings(grid=(6, 7), box_units=units), 1))
    samples = [Sample(0, "a", (112, 96), [Box(box[4], *box[:4], 1) for box in each]) for each in boxes]
    found = objective.image_losses([torch.tensor(each).float() for each in (classes, logs, quality)], samples)
    np.testing.assert_allclose(found, wanted, rtol=1e-3)


def test_a_box_that_is_labelled_twice_takes_each_location_once():
    box, location, _ = choose(torch.full((2, 12), 0.5), torch.linspace(0.1, 0.9, 12).repeat(2, 1), torch.tensor([0, 0]))
    assert set(box.tolist()) == {0} and sorted(location.tolist()) == list(range(3, 12))


@pytest.mark.parametrize("boxes", [[], [Box(0, 17, 17, 3, 3, 9)]])
def test_images_with_no_box_or_one_between_locations_are_learned(boxes):
    outputs = [torch.zeros(1, 4, *width, requires_grad=True) for width in ([1], [4], [])]
    objective = Aligned([0], make_decoder(Settings(grid=(2, 2)), 1))
    objective.image_losses(outputs, [Sample(0, "a", (32, 32), boxes)]).sum().backward()
    assert all(each.grad.isfinite().all() for each in outputs) and outputs[0].grad.any()
    assert outputs[1].grad[0].any(1).tolist() == [False, False, False, bool(boxes)]


@pytest.mark.slow
def test_features_of_any_scale_are_learned_alike(model, tmp_path):
    sets = [write_labelled(tmp_path / "train"), write_labelled(tmp_path / "val", 16, seed=1)]
    plain = coco_map(compiled(model, calib=sets[0]["features"]), sets[1])
    for each in sets:
        np.save(each["features"], np.load(each["features"]).astype(np.float32) * 300 + 500)
    scaled = hcompile.train_head(output=tmp_path / "scaled.pt", **sets[0], steps=150).path
    assert plain > 0.4 and coco_map(compiled(scaled, calib=sets[0]["features"]), sets[1]) == pytest.approx(
        plain, abs=0.1
    )


@pytest.mark.slow
@pytest.mark.parametrize(("grid", "target"), [((1, 1), "onnx-int8"), ((3, 11), "lava"), ((21, 6), "onnx-int8")])
def test_it_compiles_for_grids_that_it_was_not_trained_on(model, grid, target, tmp_path):
    assert grid != GRID
    features = np.random.default_rng(0).normal(0, 0.5, (2, CHANNELS, *grid)).astype(np.float32)
    with hcompile.load(hcompile.compile_head(model, target, tmp_path / "head", grid=grid).folder) as head:
        wanted = load_head(read_checkpoint(model), head.program.manifest.settings).requires_grad_(False)
        assert max(reference.errors(head(features), [each.numpy() for each in wanted(torch.tensor(features))])) < 0.1


def test_the_largest_value_is_a_feature_or_any_result_on_the_way_but_no_mask(labelled):
    class Head(torch.nn.Module):
        def forward(self, x):
            return ((x * 3).masked_fill(x < 0, -math.inf) / 100).softmax(1)

    examples, _ = open_training_set(**labelled, given=Given({}), limit=4)
    peak = float(np.abs(np.load(labelled["features"])[:4]).max())
    assert largest_value(Head(), examples) == pytest.approx(3 * peak, rel=0.01)
    assert largest_value(torch.nn.Sigmoid(), examples) == pytest.approx(peak, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("gain", [1, 20])
def test_without_calibration_it_fits_a_chip_and_follows_the_float_head(gain, tmp_path):
    labelled = write_labelled(tmp_path)
    np.save(labelled["features"], features := np.load(labelled["features"]).astype(np.float32) * gain)
    model = hcompile.train_head(output=tmp_path / "model.pt", **labelled, steps=150).path
    assert hcompile.cost_head(model).fits and hcompile.cost_head(model, accumulator_bits=24).fits
    with hcompile.load(compiled(model)) as head:
        wanted = load_head(read_checkpoint(model), head.program.manifest.settings).requires_grad_(False)
        for x in (features, 1.5 * features):
            assert max(reference.errors(head(x), [each.numpy() for each in wanted(torch.tensor(x))])) < 0.05
        with pytest.raises(hcompile.InputError, match=r"beyond this head's range.*--calib"):
            head(features * 100)
    with hcompile.load(compiled(model, calib=features * 100)) as head:
        assert np.isfinite(head(features * 100)[0]).all()


@pytest.mark.slow
def test_the_advice_for_a_head_that_records_no_range_makes_it_fit(model, labelled, tmp_path):
    content = torch.load(model)
    del content["hcompile"]["provenance"]["largest_value"]
    torch.save(content, path := tmp_path / "model.pt")
    (reason,) = hcompile.cost_head(path).objections
    assert reason.endswith("with --accumulator-bits 24 and --calib")
    assert hcompile.cost_head(path, accumulator_bits=24, calib=labelled["features"]).fits


@pytest.mark.slow
@pytest.mark.parametrize("target", ["c", "qonnx"])
def test_other_targets_equal_onnx_bit_for_bit(model, labelled, target, tmp_path):
    if target == "c":
        need("cc")
    features = np.load(labelled["features"])[:8, :, 4:7, 3:8]
    onnx = hcompile.compile_head(model, "onnx-int8", tmp_path / "onnx", calib=features).folder
    with (
        hcompile.load(onnx) as first,
        hcompile.load(hcompile.compile_head(onnx, target, tmp_path / "b").folder) as second,
    ):
        assert all(map(np.array_equal, first(features[:1]), second(features[:1])))
