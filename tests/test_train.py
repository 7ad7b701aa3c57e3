import json
from collections import Counter

import numpy as np
import pytest
import reference
import torch
import torch.nn.functional as F
from faults import contents, edited_json, refusal
from parity_cases import flags
from synthetic import CHANNELS, GRID, NAMES, coco_map, compiled, weights, write_labelled

import hcompile
from hcompile.compiler import ir
from hcompile.compiler.frontend.checkpoint import read_checkpoint
from hcompile.data.dataset import Box, Sample
from hcompile.heads.loading import load_head
from hcompile.heads.models import LAYOUTS, SMALL, make_head
from hcompile.settings import Given, Settings
from hcompile.train import batches, descent
from hcompile.train.assignment import assign_fcos, assign_heat, boxes_in_frame
from hcompile.train.examples import make_decoder, open_training_set
from hcompile.train.objectives import Fcos, giou_loss
from hcompile.train.recipe import Recipe, learning_rate, parse_recipe
from hcompile.train.trainer import start_bottleneck
from hcompile.verify.verdict import widening

QUICK = {"steps": 150, "learning_rate": 0.03, "weight_decay": 0.01}
SETTINGS = Settings(grid=GRID, activation="gelu")


@pytest.fixture(scope="module")
def held_out(tmp_path_factory):
    return write_labelled(tmp_path_factory.mktemp("held_out"), 16, seed=1)


def same_weights(a, b):
    return all(torch.equal(weights(a)[name], tensor) for name, tensor in weights(b).items())


def shaken(name, channels=CHANNELS, classes=3):
    torch.manual_seed(0)
    head = make_head(LAYOUTS[name], channels, classes, SETTINGS)
    for each in head.parameters():
        each.data += 0.2 * torch.randn_like(each)
    return head.requires_grad_(False)


@pytest.mark.parametrize(
    ("name", "count"),
    [("linear", 69_976), ("box32", 91_640), ("dim20", 22_076), ("dim15", 17_751), ("dim10", 13_426), ("dim5", 9_101)],
)
def test_heads_have_the_published_parameter_counts(name, count):
    assert sum(each.numel() for each in make_head(LAYOUTS[name], 768, 80, SETTINGS).parameters()) == count


@pytest.mark.parametrize("name", ["prototype", "cofiber_linear", "linear", "box32", "dim5", "scale5"])
def test_a_module_computes_what_its_state_dict_means(name):
    head, features = shaken(name), reference.features_like_a_backbone(2, CHANNELS, (17, 21))
    wanted = reference.forward(head.state_dict(), features)
    assert max(reference.errors([each.numpy() for each in head(torch.tensor(features))], wanted)) < 1e-5


def test_adaptive_trains_on_what_it_computes_and_contains_the_plain_head():
    head, features = shaken("adaptive"), torch.tensor(reference.features_like_a_backbone(2, CHANNELS, (17, 21)))
    torch.testing.assert_close(head.predict(head.inputs(features)), head(features), atol=1e-4, rtol=0)
    plain = reference.forward(head.state_dict(), features)
    assert min(reference.errors([each.numpy() for each in head(features)], plain)) > 0.05
    head.pool_logits[:, 0] = 30
    assert max(reference.errors([each.numpy() for each in head(features)], plain)) < 1e-5


def test_centernet_puts_out_the_box_of_its_size_and_offset():
    head = shaken("centernet")
    values = torch.tensor([[[np.log(40), np.log(10), np.log(3), 0]]])
    torch.testing.assert_close(head.finish_boxes(values, None).exp().ravel().float(), torch.tensor([30.0, 5, 10, 5]))


@pytest.mark.parametrize("assign", [assign_fcos, assign_heat])
@pytest.mark.parametrize("seed", range(6))
def test_perfect_outputs_decode_to_the_labelled_box(assign, seed):
    random = np.random.default_rng(seed)
    units, letterbox = ("pixels", "strides")[seed % 2], ("top-left", "center")[seed // 3]
    decoder = make_decoder(Settings(grid=(19, 24), stride=14, box_units=units, letterbox=letterbox), 3)
    size = tuple(random.integers(500, 900, 2).tolist())
    x, y, width, height = *random.uniform(0, 200, 2), *random.uniform(120, 300, 2)
    sample = Sample(0, "a", size, [Box(7, x, y, width, height, 1), Box(3, 0, 0, 400, 400, 1, crowd=True)])
    assigned = assign(*boxes_in_frame(sample, [3, 7], decoder), decoder)
    logits = np.where(assigned.class_index[:, None] == [0, 1], 20, -20).astype(np.float32)
    rows = decoder(logits, assigned.box_logs, np.full(len(logits), 20, np.float32), *size)
    np.testing.assert_allclose(rows, [[x, y, x + width, y + height, 1, 1]], atol=0.01)


def test_a_box_goes_to_the_band_of_its_size_and_the_smaller_wins():
    decoder = make_decoder(Settings(grid=(32, 32)), 3)
    corners = np.array([[240, 240, 272, 272], [240, 240, 273, 273], [0, 0, 512, 512]], np.float32)
    assigned = assign_fcos(corners, np.arange(3), decoder)
    strides = [set(decoder.strides[assigned.class_index == k, 0].tolist()) for k in range(3)]
    assert strides == [{16}, set(), {64}]
    np.testing.assert_allclose(assigned.quality[assigned.class_index == 0], 1 / 3, rtol=1e-5)


def test_the_losses_are_those_of_the_textbook():
    torch.manual_seed(0)
    logits, centerness, classes = torch.randn(50, 4), torch.randn(50), torch.randint(-1, 4, (50,))
    targets, held = torch.column_stack([classes, torch.zeros(50, 4), torch.rand(50)]), classes >= 0
    found = Fcos([], None).losses((logits, torch.zeros(50, 4), centerness), targets, torch.ones(50))
    wanted, p = F.one_hot(classes + 1, 5)[:, 1:].bool(), logits.sigmoid()
    focal = torch.where(wanted, -0.25 * (1 - p) ** 2 * p.log(), -0.75 * p**2 * (1 - p).log()).sum() / held.sum()
    entropy = F.binary_cross_entropy(centerness[held].sigmoid(), targets[held, 5])
    torch.testing.assert_close(found, torch.stack([focal, torch.tensor(0.0), entropy]))
    # A 4 x 2 and a 2 x 4 box share 4 of their 12, within a hull of 16.
    crossed = giou_loss(torch.tensor([[2.0, 1, 2, 1]]).log(), torch.tensor([[1.0, 2, 1, 2]]).log())
    assert crossed.item() == pytest.approx(1 - 4 / 12 + 4 / 16)


def test_sampled_locations_estimate_the_loss_on_whole_images(labelled):
    examples, _ = open_training_set(*labelled.values(), Given({}))
    head, objective = shaken("box32"), Fcos(examples.category_ids, make_decoder(SETTINGS, 3))
    whole = batches.whole_images(examples, objective, Recipe(batch=40))(head, 0, 1)
    sampled = batches.SampledLocations(head, examples, objective, Recipe(locations=256))
    mean = torch.stack([objective.losses(*sampled(head, step, 200)) for step in range(200)]).mean(0)
    torch.testing.assert_close(mean, whole, rtol=0.03, atol=0)


def test_the_published_recipe():
    recipe = parse_recipe("published", {})
    assert (recipe.batch, recipe.weight_decay, recipe.count_steps(1000)) == (64, 1e-4, 8 * 16)
    rates = [learning_rate(recipe, step, 1000) for step in (14, 29, 515, 999)]
    np.testing.assert_allclose(rates, [5e-4, 1e-3, 5e-4, 0], atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in SMALL if name not in ("dim20", "dim15", "dim5")])
def test_every_head_learns_and_compiles_with_no_options(name, labelled, held_out, tmp_path):
    trained = hcompile.train_head(name, tmp_path / "model.pt", **labelled, **QUICK)
    folder = compiled(trained.path)
    assert coco_map(folder, held_out) > 0.1
    features = np.load(held_out["features"])[:2]
    with hcompile.load(folder) as head, torch.no_grad():
        assert head.class_names == NAMES and head.program.manifest.category_ids == [2, 5, 9]
        wanted = load_head(read_checkpoint(trained.path), head.program.manifest.settings)(
            torch.tensor(features).float()
        )
        # On these easy scenes `dilated` has quality logits of 20, so its limit grows with them as `verify`'s does.
        limits = [0.05 * (widening(float(each.std())) if name == "dilated" else 1) for each in wanted]
        assert np.less(reference.errors(head(features), [each.numpy() for each in wanted]), limits).all()


@pytest.mark.slow
def test_the_command_trains_on_whole_images_and_records_its_settings(command, labelled, held_out, tmp_path):
    options = {"recipe": "published", "batch": 2, "learning_rate": 0.03, "box_units": "strides", "activation": "relu"}
    status, output, _ = command("train", *flags(labelled | options))
    assert status == 0 and "144 steps" in output  # 8 epochs of the 36 images that are not held out
    assert sorted(contents(tmp_path)) == ["model.loss.png", "model.pt"]
    recorded = read_checkpoint(tmp_path / "model.pt").settings
    assert (recorded["box_units"], recorded["activation"], tuple(recorded["grid"])) == ("strides", "relu", GRID)
    assert coco_map(compiled(tmp_path / "model.pt"), held_out) > 0.1


def test_a_bottleneck_as_wide_as_its_source_starts_as_its_equal():
    source, head = shaken("box32"), shaken("dim5")
    start_bottleneck(head, source)
    features = torch.tensor(reference.features_like_a_backbone(1, CHANNELS))
    torch.testing.assert_close(head(features)[0], source(features)[0], atol=0.01, rtol=0)
    torch.testing.assert_close(head.project.weight @ head.project.weight.T, torch.eye(5), atol=1e-5, rtol=0)


def test_a_bottleneck_starts_from_a_given_head(command, labelled, tmp_path):
    torch.save(state := reference.make_state("box32", CHANNELS, 3), tmp_path / "source.pt")
    options = flags(labelled | {"head": "dim2", "steps": 1, "learning_rate": 1e-9, "start": "source.pt"})
    assert command("train", *options)[0] == 0
    top = np.linalg.svd(state["cls_weight"].numpy())[2][:2]
    np.testing.assert_allclose(np.abs(weights("model.pt")["project.weight"].numpy() @ top.T), np.eye(2), atol=0.01)
    torch.save(reference.make_state("box32", CHANNELS, 5), tmp_path / "source.pt")
    assert "3 classes" in refusal(command("train", *options))
    assert "would replace" in refusal(command("train", *options, "--start", "model.pt"))


@pytest.mark.slow
@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize(("name", "bits"), [("box32", 2), ("prototype", 4), ("dilated", 4)])
def test_the_compiler_finds_the_integers_that_were_trained(name, bits, calibrated, labelled, held_out, tmp_path):
    path = hcompile.train_head(name, tmp_path / "model.pt", **labelled, **QUICK, weight_bits=bits).path
    rows = weights(path)["classify.weight" if name == "dilated" else "cls_weight"].flatten(1).numpy()
    steps = rows / np.where(rows, np.abs(rows), np.inf).min(axis=1, keepdims=True)
    np.testing.assert_allclose(steps, steps.round(), atol=1e-4)
    assert np.abs(steps.round()).max() < 2 ** (bits - 1)
    folder = compiled(path, calib=labelled["features"] if calibrated else None)
    with hcompile.load(folder) as head:
        assert head.program.manifest.settings.weight_bits == bits
        stored = [row.tolist() for op in head.program.graph.ops if isinstance(op, ir.Dense) for row in op.weight]
    assert all(row in stored for row in steps.round().tolist())
    assert coco_map(folder, held_out) > 0.1


@pytest.mark.slow
def test_a_cache_larger_than_memory_is_streamed_whole(labelled, held_out, tmp_path, monkeypatch):
    held, pool = [], batches.Pool

    def spy(head, examples, *rest):
        held.append([sample.id for sample in examples.samples])
        return pool(head, examples, *rest)

    monkeypatch.setattr(batches, "Pool", spy)
    large = write_labelled(tmp_path, 100)
    path = hcompile.train_head(
        "linear", tmp_path / "model.pt", **large, **QUICK, locations=256, memory=1, epochs=2
    ).path
    assert max(map(len, held)) * 420 * CHANNELS * 2 < 10**6
    visits = Counter(image for chunk in held for image in chunk)
    assert len(visits) == 90 and set(visits.values()) == {2}  # the other ten validate
    assert coco_map(compiled(path), held_out) > 0.1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "stop"),
    [({"memory": 1}, 13), ({"head": "dim5"}, 13), ({"batch": 3}, 13), ({"weight_bits": 3}, 25), ({"head": "dim5"}, 3)],
)
def test_an_interrupted_run_resumes_to_the_same_weights(options, stop, command, labelled, tmp_path, monkeypatch):
    arguments, taken, minimise = flags(labelled | options | {"steps": 20}), [], descent.minimise
    assert command("train", *arguments, "-o", "whole/model.pt")[0] == 0

    def counted(*given):
        taken.append(None)
        if len(taken) == stop:
            raise KeyboardInterrupt
        return minimise(*given)

    monkeypatch.setattr(descent, "minimise", counted)
    monkeypatch.setattr(descent, "SAVE_SECONDS", 0)
    assert command("train", *arguments, "-o", "cut/model.pt")[0] == 130
    assert [path.suffix for path in (tmp_path / "cut").iterdir()] == [".resume"]
    resumed = command("train", *arguments, "-o", "cut/model.pt")[1]
    assert f"\n{len(taken) - 1} steps" in resumed  # only the interrupted one was taken again
    assert same_weights("whole/model.pt", "cut/model.pt")
    assert sorted(contents(tmp_path / "cut")) == ["model.loss.png", "model.pt"]


def test_the_seed_decides_the_weights_and_the_callers_is_left_alone(labelled, tmp_path):
    before = torch.get_rng_state()
    paths = [hcompile.train_head(output=tmp_path / f"{k}.pt", **labelled, steps=2, seed=k // 2).path for k in range(3)]
    assert same_weights(*paths[:2]) and not same_weights(*paths[1:])
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("name", ["model.pt", "model.loss.png"])
def test_only_an_earlier_training_is_replaced(name, command, labelled, tmp_path):
    assert [command("train", *flags(labelled), "--steps", 1)[0] for _ in range(2)] == [0, 0]
    torch.save(reference.make_state("linear"), tmp_path / name)
    before = contents(tmp_path)
    assert name in refusal(command("train", *flags(labelled), "--steps", 1))
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        ({"bbox": [700, 10, 50, 50]}, 2, "the box [700, 10, 50, 50] of 1.jpg has its centre outside"),
        ({"bbox": [600, 10, 70, 50]}, 0, "the box [600, 10, 70, 50] of 1.jpg reaches outside"),
        ({"bbox": [10, 10, 0, 50]}, 0, "the box [10, 10, 0, 50] of 1.jpg is empty"),
        ({"image_id": 99}, 2, "annotations[3] is for image 99"),
        ({"category_id": 99}, 2, "annotations[3] has category 99"),
    ],
)
def test_a_flawed_label_is_named(change, status, words, command, tmp_path):
    small = write_labelled(tmp_path, 4)
    with edited_json(small["annotations"]) as content:
        content["annotations"][3] |= change
    outcome = command("train", *flags(small), "--steps", 1)
    assert outcome[0] == status and "labels.json" in outcome[2] and words in outcome[2]


@pytest.mark.parametrize(
    ("boxes", "words"), [([], "labels.json has no box to learn from"), ([[0.1, 0.2, 0.5, 0.5]], "not from 0 to 1")]
)
def test_labels_with_nothing_to_learn_are_refused(boxes, words, command, tmp_path):
    small = write_labelled(tmp_path, 4)
    content = json.loads(small["annotations"].read_text())
    content["annotations"] = [{"image_id": 0, "category_id": 2, "bbox": box} for box in boxes]
    small["annotations"].write_text(json.dumps(content))
    assert words in refusal(command("train", *flags(small)))


@pytest.mark.parametrize(("value", "words"), [(np.nan, "2.jpg hold NaN"), (1e9, "scale the features down")])
def test_unusable_features_are_refused(value, words, command, tmp_path):
    small = write_labelled(tmp_path, 4)
    features = np.load(small["features"]).astype(np.float32)
    features[2, 3] = value
    np.save(small["features"], features)
    status, _, complaint = command("train", *flags(small), "--head", "prototype", "--recipe", "sampled", "--steps", 5)
    assert status == 2 and words in complaint
    assert not (tmp_path / "model.pt").exists()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"head": "box33"}, "choose from dilated, prototype"),
        ({"head": "dim99"}, "wider than"),
        ({"steps": 0}, "steps"),
        ({"learning_rate": "nan"}, "--learning-rate"),
        ({"batch": 2, "locations": 64}, "either"),
        ({"recipe": "other"}, "sampled, published"),
        ({"device": "abacus"}, "abacus"),
        ({"grid": 8}, "16x20"),
        ({"start": "model.pt"}, "bottleneck"),
        ({"weight_bits": 1}, "--weight-bits"),
        ({"output": "model.onnx"}, ".pt"),
    ],
)
def test_bad_options_are_refused(options, words, command, labelled, tmp_path):
    assert words in refusal(command("train", *flags({"steps": 4} | labelled | options)))
    assert not contents(tmp_path)


def test_of_a_whole_export_the_training_split_is_learned(tmp_path):
    for split, count in (("valid", 2), ("train", 3)):
        labelled = write_labelled(tmp_path / split, count)
        labelled["annotations"].rename(tmp_path / split / "_annotations.coco.json")
    trained = hcompile.train_head(
        output=tmp_path / "a.pt", annotations=tmp_path, features=labelled["features"], steps=1
    )
    assert read_checkpoint(trained.path).training["images"] == 3
