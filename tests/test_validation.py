"""`train` as the whole job: its own cache, the images that it validates on, and the weights that it keeps."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from faults import contents, edited_json, refusal
from parity_cases import flags
from scenery import deep, write_split
from synthetic import write_labelled

import hcompile
from hcompile import InputError
from hcompile.compiler.frontend.checkpoint import read_checkpoint
from hcompile.data.features import open_features
from hcompile.heads.loading import load_head
from hcompile.settings import Given, Settings
from hcompile.train import descent
from hcompile.train.evaluation import evaluate, mean_precision
from hcompile.train.examples import make_decoder, open_training_set
from hcompile.train.recipe import Recipe
from hcompile.train.validation import hold_out

QUICK = {"head": "prototype", "grid": "4x6", "steps": 2}


@pytest.fixture
def splits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, split in enumerate(("train", "val")):
        write_split(tmp_path / split, seed)
    return {"annotations": "train/labels.json", "backbone": deep}


def test_copies_stay_together_and_a_rare_class_is_never_held_out(tmp_path):
    labelled = write_labelled(tmp_path, 60)
    with edited_json(labelled["annotations"]) as content:
        for image in content["images"][:40]:
            image["file_name"] = f"{image['id'] // 2}_jpg.rf.{image['id']:032x}.jpg"
        for box in content["annotations"]:
            box["category_id"] = 9 if box["image_id"] % 20 == 0 else 2
    features = np.load(labelled["features"])
    np.save(labelled["features"], features[[*range(40), *np.arange(40, 60) // 2 * 2]])
    examples = open_training_set(*labelled.values(), Given({}))[0]
    for seed in range(20):
        learned, held = ({each.id for each in part.samples} for part in hold_out(examples, seed))
        assert len(held) == 6 and learned == set(range(60)) - held
        assert held == {each ^ 1 for each in held} and not held & {0, 20, 40}


def test_the_weights_that_validated_best_are_kept():
    head, seen = torch.nn.Linear(1, 1, bias=False), []

    def validate(average):
        seen.append(average.weight.item())
        return [0.1, 0.3, 0.2, 0.1][len(seen) - 1]

    recipe, resume = Recipe(weight_decay=0), descent.ResumeCheckpoint()
    history = descent.descend("", head, lambda x, *_: x.weight[0], validate, recipe, 200, resume, lambda _: None)
    assert (list(history.maps), history.best) == ([50, 100, 150, 200], 100)
    assert head.weight.item() == seen[1] and len(set(seen)) == 4


def test_the_printed_map_is_that_of_the_written_head_on_the_named_images(command, labelled, tmp_path):
    named = write_labelled(tmp_path / "named", 6, seed=1)
    options = {"head": "prototype", "steps": 100, "learning_rate": 0.05} | {f"val_{x}": named[x] for x in named}
    status, output, _ = command("train", *flags(labelled | options))
    checkpoint, (examples, settings) = read_checkpoint(Path("model.pt")), open_training_set(*named.values(), Given({}))
    found = mean_precision(evaluate(load_head(checkpoint, Settings()), examples, make_decoder(settings, 1)))
    assert status == 0 and found > 0.1 and f"with a validation mAP of {100 * found:.2f}%" in output
    assert all(words in output for words in ("on 40 images, and validating on 6", "will take about", "step 50, val"))
    assert checkpoint.provenance.training_images.count == 40 and "chosen on" in checkpoint.provenance.notes[0]


def test_held_out_images_are_refused_as_a_test_set(labelled, tmp_path):
    checkpoint = read_checkpoint(hcompile.train_head("prototype", tmp_path / "a.pt", **labelled, steps=1).path)
    assert (checkpoint.training["images"], checkpoint.training["validation"]["images"]) == (36, 4)
    assert checkpoint.provenance.training_images.count == 40


def test_a_backbone_is_run_once_for_each_view_and_each_kind_of_features_has_its_folder(splits, capsys):
    def train(**options):
        hcompile.train_head(**splits, **QUICK | options, progress=True)
        return capsys.readouterr().out

    assert "Caching 32 feature grids" in train(val_annotations="val/labels.json")
    cache, before = open_features("hcompile_cache/train", None), contents(Path("hcompile_cache"))
    assert (cache.record.blocks, len(cache.views(0))) == ([0, -1], 7)
    assert read_checkpoint(Path("model.pt")).provenance.backbone == cache.record
    output = train(views=3)
    assert "Caching" not in output and "4 images in 12 views" in output and contents(Path("hcompile_cache")) == before
    assert "train-2" in train(blocks="last", views=1) and "train-3" in train(grid=5, views=1)
    assert sorted(path.name for path in Path("hcompile_cache").iterdir()) == ["train", "train-2", "train-3", "val"]


def test_each_view_is_learned_with_its_own_boxes(splits):
    hcompile.extract_features("train", deep, "cache", grid="4x6", views=3)
    examples = open_training_set("train/labels.json", "cache", Given({}))[0]
    views, view = examples.with_views(), examples.features.views(1)[1]
    assert views.samples[5] == view.label(examples.samples[1]) != examples.samples[1] == views.samples[3]
    assert np.array_equal(views.image(5)[0], examples.features.read_view(1, view))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"backbone": None}, "give a --backbone"),
        ({"head": "scale5"}, "5 bands need"),
        ({"head": "dilated", "locations": 64}, "needs whole images"),
        ({"views": 0}, "--views must be"),
        ({"blocks": "7"}, "not block 7"),
        ({"val_images": "val"}, "it needs --val-annotations"),
        ({"val_annotations": "gone.json"}, "gone.json"),
        ({"features": "x.npy", "views": 2}, "--views would not be used"),
        ({"features": "x.npy", "cache": "here"}, "--cache would not be used"),
        ({"output": "model.onnx"}, r"\.pt"),
    ],
)
def test_faults_are_found_before_any_features_are_cached(options, words, splits):
    with pytest.raises(InputError, match=words):
        hcompile.train_head(**splits | QUICK | options)
    assert not Path("hcompile_cache").exists()


def test_training_images_do_not_validate(splits, labelled, command):
    with pytest.raises(InputError, match="every validation image"):
        hcompile.train_head(**splits, **QUICK, views=1, val_annotations="train/labels.json")
    assert "--val-features too" in refusal(command("train", *flags(labelled), "--val-annotations", "val/labels.json"))
    assert len(json.loads(Path("hcompile_cache/val/cache.json").read_text())["images"]) == 4
