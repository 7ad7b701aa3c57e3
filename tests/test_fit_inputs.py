"""The further inputs of `fit`: products, Fourier features and projections."""

import itertools

import numpy as np
import pytest
import torch
from faults import contents, refusal
from marks import need
from parity_cases import flags
from synthetic import CHANNELS, GRID, coco_map, compiled, write_labelled

import hcompile
from hcompile.compiler.frontend.checkpoint import read_checkpoint
from hcompile.compiler.frontend.head import read_head
from hcompile.heads.loading import load_head
from hcompile.settings import Given
from hcompile.train.examples import make_decoder, open_training_set
from hcompile.train.objectives import Fcos

EVERY = {"products": 5, "fourier": 12, "projections": 16, "neighbours": "differences"}


def fit(folder, labelled, **options):
    return hcompile.fit_head(folder / "model.pt", **labelled, **options).path


def inputs_by_hand(grids, state):
    """[image, location, input], for a head with the options EVERY."""
    x = grids.astype(float).transpose(0, 2, 3, 1)
    projected = x @ state["projection"].T
    rows, columns = (np.arange(size) for size in GRID)
    down = projected[:, np.minimum(rows + 1, rows[-1])] - projected[:, np.maximum(rows - 1, 0)]
    right = projected[:, :, np.minimum(columns + 1, columns[-1])] - projected[:, :, np.maximum(columns - 1, 0)]
    factors = np.clip((x[..., state["chosen"].astype(int)] - state["means"]) / state["deviations"], -4, 4)
    products = [factors[..., [i]] * factors[..., [j]] for i, j in itertools.combinations_with_replacement(range(5), 2)]
    waves = np.cos(np.clip(x @ state["frequencies"].T + state["phases"], -1.5 * np.pi, 1.5 * np.pi))
    parts = [projected, down, right, *(each * state["gain"] for each in (*products, waves))]
    return np.concatenate(parts, axis=3).reshape(len(x), len(rows) * len(columns), -1)


def positives(labelled):
    """Which locations learn a box, and their rows of class, four box logs and centerness."""
    examples, settings = open_training_set(*labelled.values(), Given({"box_units": "strides"}))
    objective = Fcos(examples.category_ids, make_decoder(settings, 1))
    targets, holds = map(np.stack, zip(*(objective.targets(sample) for sample, _ in examples.rows), strict=True))
    return holds, targets[holds].astype(float)


def test_the_boxes_are_least_squares_on_inputs_built_by_hand(labelled, tmp_path):
    path = fit(tmp_path, labelled, **EVERY, ridge=0.001)
    grids, (holds, targets) = np.load(labelled["features"]), positives(labelled)
    every = inputs_by_hand(grids, read_checkpoint(path).tensors)
    x, weights, width = every[holds], targets[:, 5:], every.shape[2]
    assert width == 3 * 16 + 15 + 12
    penalty = 0.001 * np.trace(np.cov(x.T, aweights=weights[:, 0], bias=True)) / width * weights.sum()
    rows = np.vstack([np.column_stack([x, np.ones(len(x))]) * weights**0.5, np.eye(width, width + 1) * penalty**0.5])
    solution = np.linalg.lstsq(rows, np.vstack([targets[:, 1:5] * weights**0.5, np.zeros((width, 4))]), rcond=None)[0]
    head = load_head(read_checkpoint(path), read_head(path, {}).settings)
    found = head(torch.tensor(grids).float())[1].detach()
    np.testing.assert_allclose(found, every @ solution[:-1] + solution[-1], atol=2e-3)


def test_the_best_channels_are_those_that_hold_the_boxes_however_large(tmp_path):
    labelled = write_labelled(tmp_path, mixed=False)
    grids = np.load(labelled["features"])
    grids[:, 8] *= 3
    grids[:, 9] = 1
    np.save(labelled["features"], grids)
    state = read_checkpoint(fit(tmp_path, labelled, products=4)).tensors
    assert state["chosen"].tolist() == [3, 4, 5, 6]
    holds, targets = positives(labelled)
    x = grids.astype(float).reshape(len(grids), CHANNELS, -1).transpose(0, 2, 1)[holds][:, 3:7]
    np.testing.assert_allclose(state["means"], np.average(x, 0, targets[:, 5]), atol=1e-4)
    np.testing.assert_allclose(state["deviations"] ** 2, np.cov(x.T, aweights=targets[:, 5]).diagonal(), rtol=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"products": CHANNELS}, {"fourier": 1024}], ids=str)
def test_a_class_that_no_line_separates_is_learned(options, tmp_path):
    """Each image has a random sign, so the mean of every class is 0. One channel is constant."""
    sets = write_labelled(tmp_path / "a", mixed=False), write_labelled(tmp_path / "b", 16, seed=1, mixed=False)
    for each in sets:
        grids = np.load(each["features"])
        grids[::2, :3] *= -1
        grids[:, 8:] /= 4
        grids[:, 9] = 1
        np.save(each["features"], grids)
    plain, further = (coco_map(compiled(fit(tmp_path, sets[0], **own)), sets[1]) for own in ({}, options))
    assert further > plain + 0.2


@pytest.mark.slow
def test_the_seed_decides_and_is_recorded(labelled, tmp_path):
    first, again, other = (read_checkpoint(fit(tmp_path, labelled, **EVERY, seed=seed)) for seed in (1, 1, 2))
    assert all(np.array_equal(tensor, again.tensors[name]) for name, tensor in first.tensors.items())
    assert not any(np.allclose(first.tensors[name], other.tensors[name]) for name in ("projection", "frequencies"))
    assert other.training["seed"] == 2
    assert [other.training["layout"][name] for name in ("products", "fourier", "projections")] == [5, 12, 16]


@pytest.mark.slow
@pytest.mark.parametrize("calibrated", [True, False])
@pytest.mark.parametrize("head", ["prototype", "linear"])
def test_they_compile_exactly_and_stay_close_to_float(head, calibrated, command, labelled, tmp_path):
    need("cc")
    assert command("fit", *flags(labelled | EVERY | {"head": head}))[0] == 0
    held_out = write_labelled(tmp_path / "held out", 200, seed=1)
    folder = compiled(tmp_path / "model.pt", calib=labelled["features"] if calibrated else None)
    exact = hcompile.verify_head(folder, features=held_out["features"], limit=6, heads="integer,onnx,c,spiking")
    assert exact.sets[0].mismatches == {"onnx": 0, "c": 0, "spiking": 0}
    report = hcompile.verify_head(folder, **held_out)
    before, after = (report.sets[0].heads[name].mAP for name in ("float", "integer"))
    assert report.verdict != "fail" and before > 0.05 and after == pytest.approx(before, rel=0.03)


@pytest.mark.slow
def test_such_a_head_can_be_pruned(labelled, tmp_path):
    held_out = write_labelled(tmp_path / "held out", 24, seed=1)
    path = fit(tmp_path, labelled, **EVERY)
    hcompile.prune_head(path, tmp_path / "sparse.pt", **held_out)
    before, after = (read_checkpoint(each).tensors for each in (path, tmp_path / "sparse.pt"))
    assert (after["cls_weight"] == 0).any() and np.array_equal(before["frequencies"], after["frequencies"])
    assert coco_map(compiled(tmp_path / "sparse.pt"), held_out) > 0.9 * coco_map(compiled(path), held_out)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"products": 25}, "--products must be a whole number from 1 to the features' 24 channels, not 25"),
        ({"projections": 0}, "--projections must be"),
        ({"fourier": 10**9}, "from 1 to 2048"),
        ({"circuit": "cat", "fourier": 8}, "--fourier does not go with --circuit"),
    ],
)
def test_bad_counts_are_refused(options, words, command, labelled, tmp_path):
    assert words in refusal(command("fit", *flags(labelled | options)))
    assert not contents(tmp_path)
