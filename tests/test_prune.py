from types import SimpleNamespace

import numpy as np
import pytest
import reference
import torch
from faults import contents, refusal
from parity_cases import flags
from synthetic import CHANNELS, NAMES, coco_map, compiled, weights, write_labelled

import hcompile
from hcompile.api import prune
from hcompile.compiler.frontend.checkpoint import read_checkpoint
from hcompile.heads.base import Layout
from hcompile.heads.loading import load_head
from hcompile.heads.models import make_head
from hcompile.settings import Settings
from hcompile.train import sparsity
from hcompile.train.bisection import CONFIRMATION, SEARCH, bisect


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    labelled = write_labelled(folder)
    return hcompile.train_head(
        "box32", folder / "model.pt", **labelled, steps=300, locations=256, learning_rate=0.03
    ).path


@pytest.fixture(scope="module")
def unseen(tmp_path_factory):
    return write_labelled(tmp_path_factory.mktemp("unseen"), 40, seed=1)


@pytest.mark.parametrize("kind", reference.KINDS)
def test_a_bare_state_dict_is_read_whatever_it_calls_its_tensors(kind, tmp_path):
    state, features = reference.make_state(kind), reference.features_like_a_backbone(2)
    renamed = {f"module.{name.replace('cls_', 'classifier.').replace('ctr_', 'obj.')}": x for name, x in state.items()}
    torch.save(renamed, tmp_path / "model.pt")
    head = load_head(read_checkpoint(tmp_path / "model.pt"), Settings(activation="gelu")).requires_grad_(False)
    found = [each.numpy() for each in head(torch.tensor(features))]
    assert max(reference.errors(found, reference.forward(state, features))) < 1e-5


@pytest.mark.parametrize(
    ("searched", "confirmed", "wanted"), [(77, 99, 77), (77, 75, 74), (77, 0, 0), (0, 9, 0), (99, 99, 99)]
)
def test_bisection_finds_the_edge_and_rolls_back_what_fails_confirmation(searched, confirmed, wanted):
    asked = []

    def passes(level, images):
        asked.append(images)
        return level <= {SEARCH: searched, CONFIRMATION: confirmed}[images]

    assert bisect(sparsity.Schedule(99, lambda level: level), SimpleNamespace(passes=passes)) == wanted
    assert asked[:6] == [SEARCH] * 6 and len(asked) <= 21


@pytest.mark.slow
@pytest.mark.parametrize("method", ["joint", "per-tensor"])
def test_magnitude_pruning_zeroes_the_smallest_and_changes_nothing_else(method, trained, unseen, tmp_path):
    pruned = hcompile.prune_head(trained, tmp_path / "sparse.pt", **unseen, method=method)
    before, after = weights(trained), weights(pruned.path)
    assert pruned.nonzero == sum(int(x.count_nonzero()) for x in after.values()) < pruned.trials[0].nonzero
    assert all(torch.equal(after[name], x * (after[name] != 0)) for name, x in before.items())
    matrices = [name for name, x in before.items() if x.ndim == 2]
    for names in [matrices] if method == "joint" else [[name] for name in matrices]:
        old, new = (np.concatenate([state[name].abs().ravel() for name in names]) for state in (before, after))
        assert old[new == 0].max(initial=0) <= old[new > 0].min(initial=np.inf)


@pytest.mark.slow
def test_tuning_keeps_the_map_with_fewer_weights_than_magnitudes_need(trained, unseen, tmp_path):
    joint, tuned = (
        hcompile.prune_head(trained, tmp_path / f"{method}.pt", **unseen, method=method)
        for method in ("joint", "tuned")
    )
    assert tuned.nonzero < joint.nonzero
    assert tuned.interval.change >= -0.05 and tuned.interval.low < tuned.interval.change
    held_out = write_labelled(tmp_path, 40, seed=2)
    assert coco_map(compiled(tuned.path), held_out) > 0.85 * coco_map(compiled(trained), held_out)


@pytest.mark.slow
def test_the_confirmation_images_are_never_tuned_on(trained, unseen, tmp_path, monkeypatch):
    seen = {}

    def spy(head, method, evaluator, tuning):
        seen.update(
            {name: {row for _, row in each.rows} for name, each in (evaluator.sets | {"tuned": tuning}).items()}
        )
        raise KeyboardInterrupt

    monkeypatch.setattr(prune, "prune", spy)
    for extra in ({}, {"tune_features": unseen["features"]}):
        with pytest.raises(KeyboardInterrupt):
            hcompile.prune_head(trained, tmp_path / "sparse.pt", **unseen, **extra)
        assert seen["tuned"] == seen[SEARCH] == set(range(40)) - seen[CONFIRMATION] and len(seen[SEARCH]) == 20


@pytest.mark.slow
def test_the_command_prunes_a_bare_state_dict_into_a_checkpoint_that_needs_no_options(
    command, trained, unseen, tmp_path
):
    torch.save(weights(trained), tmp_path / "model.pt")
    assert "--activation" in refusal(command("prune", *flags(unseen)))
    status, output, _ = command("prune", *flags(unseen), "--activation", "gelu", "--method", "joint", "--keep", "80%")
    assert status == 0 and "confirmation mAP" in output
    assert sorted(contents(tmp_path)) == ["model.pt", "model_pruned.pt", "model_pruned.sparsity.png"]
    with hcompile.load(compiled(tmp_path / "model_pruned.pt")) as head:
        assert head.class_names == NAMES


@pytest.mark.slow
@pytest.mark.parametrize("name", ["centernet", "neighbours"])
def test_a_variant_is_pruned_as_itself(name, unseen, tmp_path):
    labelled, path = write_labelled(tmp_path), tmp_path / "model.pt"
    if name == "neighbours":
        hcompile.fit_head(path, **labelled, neighbours="mean")
    else:
        hcompile.train_head(name, path, **labelled, steps=150, locations=256, learning_rate=0.03)
    pruned = hcompile.prune_head(path, **unseen, method="joint", keep=0.8)
    assert pruned.nonzero < pruned.trials[0].nonzero
    assert coco_map(compiled(pruned.path), unseen) > 0.7 * coco_map(compiled(path), unseen) > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dilated", "dim5", "adaptive"])
def test_tuning_refits_the_large_matrices_of_every_kind_of_head(name, unseen, tmp_path):
    path = hcompile.train_head(
        name, tmp_path / "model.pt", **write_labelled(tmp_path), steps=60, learning_rate=0.03
    ).path
    pruned = hcompile.prune_head(path, **unseen, keep=0.7)
    before, after = weights(path), weights(pruned.path)
    for key in (key for key, x in before.items() if x.ndim > 1 and x.numel() > 70 and "depthwise" not in key):
        kept = after[key] != 0
        assert not kept.all() and not (kept.any() and torch.equal(after[key][kept], before[key][kept])), key
    calib = np.load(unseen["features"])[:8]
    sparse, dense = (coco_map(compiled(each, calib=calib), unseen) for each in (pruned.path, path))
    assert sparse > 0.6 * dense > 0


@pytest.mark.slow
def test_a_head_whose_boxes_are_distances_is_scored_and_saved_as_one(command, labelled, unseen, tmp_path):
    state = weights(hcompile.fit_head(tmp_path / "fitted.pt", **labelled).path)
    torch.save(state | {"reg_weight": 0 * state["reg_weight"], "reg_bias": torch.full((4,), 48.0)}, "model.pt")
    status, _, complaint = command("prune", *flags(unseen), "--method", "joint", "--keep", "80%")
    assert status == 0 and "read as distances" in complaint
    assert read_checkpoint(tmp_path / "model_pruned.pt").settings["box_form"] == "distances"
    assert coco_map(compiled(tmp_path / "model_pruned.pt"), unseen) > 0.01


def test_heads_that_cannot_be_pruned_here_are_refused(command, unseen, tmp_path):
    state = reference.make_state("linear", CHANNELS, 3)
    torch.save(state | {"cls_bias": state["cls_bias"] - 50}, "model.pt")
    assert "mAP is 0" in refusal(command("prune", *flags(unseen)))
    torch.save(reference.make_state("linear", CHANNELS + 1, 3), "model.pt")
    assert "25 channels" in refusal(command("prune", *flags(unseen)))
    torch.save({"state_dict": state, "hcompile": {"weight_bits": 2}}, "model.pt")
    assert "integer grid" in refusal(command("prune", *flags(unseen)))
    assert command("fit", *flags(unseen), "--circuit", "cat", "--search", "greedy", "-o", "unit.pt")[0] == 0
    assert "own architecture" in refusal(command("prune", "unit.pt", *flags(unseen)))
    assert sorted(contents(tmp_path)) == ["model.pt", "unit.pt"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"keep": 95}, "--keep"),
        ({"method": "luck"}, "per-tensor"),
        ({"method": "joint", "tune_features": "x"}, "joint"),
    ],
)
def test_bad_options_are_refused(options, words, command, trained, unseen):
    assert words in refusal(command("prune", trained, *flags(unseen | options)))
    assert "would replace" in refusal(command("prune", trained, *flags(unseen), "-o", trained))


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", [Layout(bottleneck=5, hidden=6), Layout(variant="centernet"), Layout(neighbours=("mean",))], ids=str
)
def test_tuning_sees_every_band_that_a_matrix_serves(layout):
    head = make_head(layout, CHANNELS, 4, Settings(activation="gelu")).eval()
    graph = sparsity._graph_of(head, SimpleNamespace(channels=CHANNELS, features=SimpleNamespace(grid=(8, 8))))
    assert {len(sparsity._uses(graph, each.data)) for each in head.matrices().values()} == {3}
