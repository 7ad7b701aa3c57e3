import itertools
import json

import numpy as np
import pytest
import torch
from faults import contents, refusal
from parity_cases import flags
from synthetic import CHANNELS, GRID, coco_map, compiled, write_labelled

import hcompile
from hcompile.compiler import ir
from hcompile.heads.models import Layout, make_head
from hcompile.settings import Given, Settings
from hcompile.train import circuits, ridge
from hcompile.train.examples import make_decoder, open_training_set


@pytest.fixture(scope="module")
def moments(labelled):
    examples, settings = open_training_set(*labelled.values(), Given({}), None, lambda _: [5])
    return circuits.ClassMoments(examples, make_decoder(settings, 1), progress=False)


def within_boxes(labelled, category):
    """[image, row, column]"""
    content = json.loads(labelled["annotations"].read_text())
    rows, columns = (np.indices(GRID) + 0.5) * 32
    inside = np.zeros((len(content["images"]), *GRID), bool)
    for each in content["annotations"]:
        x, y, width, height = each["bbox"]
        box = (x < columns) & (columns < x + width) & (y < rows) & (rows < y + height)
        inside[each["image_id"]] |= box & (each["category_id"] == category)
    return inside


@pytest.mark.parametrize("seed", range(3))
def test_streamed_ridge_regression_equals_least_squares_on_all_rows(seed):
    random = np.random.default_rng(seed)
    x, y, weights = random.normal(3, 1, (9000, 7)), random.normal(size=(9000, 2)), random.random(9000)
    y += x @ random.normal(size=(7, 2))
    moments = ridge.Moments(7, 2)
    for part in np.array_split(np.arange(9000), 13):
        moments.add(*(torch.tensor(each[part]) for each in (x, y, weights)))
    found = ridge.solve_ridge(*moments.sums(), 0.2)
    penalty = 0.2 * np.trace(np.cov(x.T, aweights=weights, bias=True)) / 7 * weights.sum()
    rows = np.vstack([np.column_stack([x, np.ones(9000)]) * weights[:, None] ** 0.5, np.eye(7, 8) * penalty**0.5])
    wanted = np.linalg.lstsq(rows, np.vstack([y * weights[:, None] ** 0.5, np.zeros((7, 2))]), rcond=None)[0]
    np.testing.assert_allclose(torch.column_stack(found).T, wanted, atol=1e-5)


def test_the_neighbours_of_a_location():
    head = make_head(Layout(1, norm=False, neighbours=("mean", "differences")), 1, 2, Settings())
    grid = torch.arange(12.0).reshape(1, 1, 3, 4) ** 2
    (rows,) = head.inputs(grid)
    np.testing.assert_allclose(rows[0, 5], [25, grid[..., :3].mean(), 81 - 1, 36 - 16], rtol=1e-6)
    np.testing.assert_allclose(rows[0, 0], [0, (2 * 1 + 2 * 16 + 25) / 9, 16, 1], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("head", "neighbours", "least"),
    [
        ("prototype", None, 0.5),
        ("prototype", "mean", 0.5),
        ("cofiber_linear", "differences", 0.1),
        ("linear", None, 0.1),
        ("linear", "mean,differences", 0.1),
    ],
)
def test_a_fitted_head_detects_and_compiles_with_no_options(head, neighbours, least, command, labelled, tmp_path):
    assert (
        command("fit", *flags(labelled | {"head": head} | ({"neighbours": neighbours} if neighbours else {})))[0] == 0
    )
    assert coco_map(compiled(tmp_path / "model.pt"), write_labelled(tmp_path, 16, seed=1)) > least


def test_each_greedy_channel_lowers_the_squared_error_most(labelled, moments):
    x = np.load(labelled["features"]).astype(float).transpose(0, 2, 3, 1).reshape(-1, CHANNELS)
    y, chosen = within_boxes(labelled, 5).ravel().astype(float), []
    for _ in range(4):
        errors = {
            c: np.linalg.lstsq(np.column_stack([x[:, [*chosen, c]], np.ones(len(x))]), y, rcond=None)[1][0]
            for c in range(CHANNELS)
            if c not in chosen
        }
        chosen.append(min(errors, key=errors.get))
    assert circuits.choose_greedily(moments, 4, 0) == sorted(chosen)


def test_evolution_finds_the_best_set_that_greed_misses(moments):
    best = {}
    for count in (2, 3, 4):
        every = torch.tensor(list(itertools.combinations(range(CHANNELS), count)))
        best[count] = every[moments.fit(every)[2].argmax()].tolist()
        assert circuits.choose_by_evolution(moments, count, 0) == best[count]
    assert any(circuits.choose_greedily(moments, count, 0) != channels for count, channels in best.items())


@pytest.mark.slow
@pytest.mark.parametrize("search", ["greedy", "evolve"])
def test_a_circuit_compiles_and_reads_only_its_channels(search, tmp_path):
    labelled, held_out = (
        write_labelled(tmp_path / "a", mixed=False),
        write_labelled(tmp_path / "b", 16, seed=1, mixed=False),
    )
    fitted = hcompile.fit_head(tmp_path / "model.pt", **labelled, circuit="dog", channels=3, search=search)
    unit = fitted.circuit
    assert 1 in unit.channels and (len(unit.channels), unit.gates, unit.images) == (3, 255, 8) and unit.f1 > 0.99
    features = np.load(held_out["features"])
    others = np.where(np.isin(np.arange(CHANNELS), unit.channels)[:, None, None], features, features[::-1])
    with hcompile.load(compiled(fitted.path, calib=labelled["features"])) as head:
        assert head.class_names == ["dog"]
        assert [op.weight.shape[1] for op in head.program.graph.ops if isinstance(op, ir.Dense)] == [3]
        assert all(map(np.array_equal, head(features), head(others)))
        assert ((head(features)[0].ravel() >= 0) == within_boxes(held_out, 5).ravel()).mean() > 0.999


def test_f1_counts_locations(labelled, moments):
    examples, settings = open_training_set(*labelled.values(), Given({}), None, lambda _: [5])
    unit = moments.circuit([0, 1, 2, 3, 4, 5, 6, 7])
    fires = unit(torch.tensor(np.load(labelled["features"])).float())[0].detach().numpy().ravel() >= 0
    inside = within_boxes(labelled, 5).ravel()
    precision, recall = inside[fires].mean(), fires[inside].mean()
    assert 0.2 < precision < 0.99
    found = circuits.score_unit(unit, examples, make_decoder(settings, 1))
    assert found == pytest.approx((2 / (1 / precision + 1 / recall), precision, recall))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"head": "box32"}, "no closed form"),
        ({"neighbours": "median"}, "median"),
        ({"ridge": 0}, "--ridge"),
        ({"channels": 3}, "needs --circuit"),
        ({"circuit": "cat", "head": "linear"}, "does not go with"),
        ({"circuit": "things"}, "it has cat, dog, owl"),
        ({"circuit": "cat", "channels": 25}, "from 1 to the features' 24"),
        ({"circuit": "cat", "search": "luck"}, "greedy, evolve"),
        ({"circuit": "cat", "limit": 1}, "held out"),
    ],
)
def test_bad_options_are_refused(options, words, command, labelled, tmp_path):
    assert words in refusal(command("fit", *flags(labelled | options)))
    assert not contents(tmp_path)


@pytest.mark.slow
def test_a_circuit_is_scored_on_its_own_class_among_others(tmp_path):
    labelled, held_out = (
        write_labelled(tmp_path / "a", mixed=False),
        write_labelled(tmp_path / "b", 16, seed=1, mixed=False),
    )
    path = hcompile.fit_head(tmp_path / "model.pt", **labelled, circuit="owl", channels=CHANNELS, search="greedy").path
    assert coco_map(compiled(path), held_out) > 0.1  # of the 1/3 that one class in three can reach
