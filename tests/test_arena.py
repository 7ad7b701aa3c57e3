import json

import pytest
import torch
from faults import contents, edited_json, refusal
from parity_cases import flags
from synthetic import CHANNELS, GRID, coco_map, write_labelled
from torch import nn

import hcompile
from hcompile.heads.models import LAYOUTS, SMALL

OWN = """
from torch import nn


class Mine(nn.Module):
    def __init__(self, channels, classes):
        super().__init__()
        self.conv = nn.Conv2d(channels, classes + 5, 3, stride=2, padding=1)
        nn.init.constant_(self.conv.bias[1:5], 3.5)

    def forward(self, features):
        joint = self.conv(features).flatten(2).transpose(1, 2)
        return joint[..., 5:], joint[..., 1:5], joint[..., 0]


class Sorting(Mine):
    def forward(self, features):
        return super().forward(features.sort(1).values)


class SortingEachCell(Sorting):
    def __init__(self, channels, classes):
        super().__init__(channels, classes)
        self.conv.stride = 1, 1


class Queries(nn.Module):
    BOX_FORM = "cxcywh-logits"

    def __init__(self, channels, classes):
        super().__init__()
        self.pool, self.out = nn.Linear(16 * 20, 7), nn.Linear(channels, classes + 5)

    def forward(self, features):
        joint = self.out(self.pool(features.flatten(2)).transpose(1, 2))
        return joint[..., 5:], joint[..., 1:5], joint[..., 0]
"""


class Pointwise(nn.Module):
    def __init__(self, classes=3):
        super().__init__()
        self.linear = nn.Linear(CHANNELS, classes + 5)

    def forward(self, features):
        joint = self.linear(features.flatten(2).transpose(1, 2))
        return joint[..., 5:], joint[..., 1:5], joint[..., 0]


@pytest.mark.slow
def test_heads_are_ranked_by_what_their_compiled_forms_score(labelled, tmp_path):
    other, held_out = write_labelled(tmp_path / "other", seed=2), write_labelled(tmp_path / "held_out", 12, seed=1)
    with edited_json(held_out["annotations"]) as content:  # the same classes, numbered in another order
        for each in content["categories"] + content["annotations"]:
            key = "id" if "name" in each else "category_id"
            each[key] = 20 - each[key]
    recipe = {"steps": 150, "locations": 256, "learning_rate": 0.03}
    sets = {name: [labelled[name], other[name]] for name in labelled} | {
        f"val_{name}": held_out[name] for name in held_out
    }
    ranking = hcompile.run_arena(["dim5", "prototype"], tmp_path / "arena", **sets, **recipe)
    assert [row[:2] for row in ranking.table()[1:]] == [["prototype", "1"]] * 2 + [["dim5", "2"]] * 2
    for entry in ranking.entries:
        assert entry.integer_mAP == pytest.approx(coco_map(tmp_path / "arena" / entry.folder / "onnx-int8", held_out))
        assert entry.float_mAP == pytest.approx(entry.integer_mAP, abs=0.03) and entry.images == 12
    assert {json.loads(x.read_text())["checkpoint"]["path"] for x in tmp_path.rglob("manifest.json")} == {"model.pt"}
    prototype = ranking.entries[1]
    assert (prototype.parameters, prototype.bytes) == (8 * CHANNELS + 8, 8 * CHANNELS)
    assert 0.5 < prototype.synaptic_operations / (8 * CHANNELS * GRID[0] * GRID[1]) < 1.5
    assert min(prototype.precision, prototype.recall) > 0.5
    alone = hcompile.train_head("prototype", tmp_path / "alone.pt", **labelled, **recipe).path
    ranked = tmp_path / "arena" / prototype.folder / "model.pt"
    assert torch.equal(*(torch.load(path)["state_dict"]["cls_weight"] for path in (alone, ranked)))


@pytest.mark.slow
def test_a_users_own_head_enters_by_the_command_line(command, labelled, tmp_path):
    (tmp_path / "my|head.py").write_text(OWN)
    options = flags(labelled | {"head": "linear,my|head.py:Mine", "steps": 200, "learning_rate": 0.02})
    status, output, _ = command("arena", *options)
    assert status == 0 and "my|head.py:Mine" in output and r"my\|head.py" in (tmp_path / "arena/arena.md").read_text()
    result = json.loads((tmp_path / "arena/arena.json").read_text())
    mine = result["entries"][1]
    assert (result["recipe"]["batch"], mine["images"], mine["parameters"]) == (4, 8, 8 * (9 * CHANNELS + 1))
    assert mine["integer_mAP"] > 0.1
    (tmp_path / "my|head.py").unlink()
    assert command(f"arena/{mine['folder']}/model.pt", "--target", "onnx-int8")[0] == 0
    status, output, _ = command(
        "verify", f"arena/{mine['folder']}/onnx-int8", *flags(write_labelled(tmp_path, 4, seed=3))
    )
    assert status == 0, output


@pytest.mark.slow
def test_a_head_that_cannot_be_compiled_is_ranked_in_float(command, labelled, tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    options = labelled | {"head": "own.py:SortingEachCell,own.py:Queries", "steps": 3}
    status, output, complaint = command("arena", *flags(options))
    assert status == 0 and "ranked in float alone" in complaint and "aten.sort" in output
    refused, compiled = json.loads((tmp_path / "arena/arena.json").read_text())["entries"]
    assert refused["integer_mAP"] is None and refused["float_mAP"] >= 0 and "aten.sort" in refused["refusal"]
    assert compiled["integer_mAP"] >= 0 and compiled["refusal"] is None


def test_all_means_every_head_that_the_features_allow(labelled, monkeypatch, capsys):
    monkeypatch.setattr("hcompile.train.arena.rank", lambda candidates, *_: list(candidates))
    assert hcompile.run_arena(**labelled) == list(SMALL)
    assert set(LAYOUTS) - set(hcompile.run_arena(["all"], **labelled)) == {"depth_fusion", "hook_fcos"}
    assert "hook_fcos is left out: hook_fcos reads 4 blocks" in capsys.readouterr().err


def test_images_that_were_learned_are_not_scored(labelled, tmp_path):
    same = {f"val_{name}": value for name, value in labelled.items()}
    with pytest.raises(hcompile.InputError, match="every validation image"):
        hcompile.run_arena(["prototype"], tmp_path / "arena", **labelled, **same)
    ranking = hcompile.run_arena(["prototype"], tmp_path / "arena", **labelled, **same, limit=30, steps=3)
    assert ranking.entries[0].images == 10


@pytest.mark.slow
def test_a_module_is_copied_and_left_as_it_was(labelled, tmp_path):
    module = Pointwise()
    before = module.linear.weight.clone()
    ranking = hcompile.run_arena({"../mine": module}, tmp_path / "arena", **labelled, steps=3)
    assert ranking.ranked() == ["../mine"] and ranking.entries[0].folder.endswith("/1-mine")
    assert torch.equal(module.linear.weight, before) and module.training
    with pytest.raises(hcompile.InputError, match=r"Pointwise on .* has 2 classes"):
        hcompile.run_arena([Pointwise(2)], tmp_path / "arena", **labelled)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"head": "linear,own.py:Sorting"}, "sort"),
        ({"head": "linear,hook_fcos"}, "hcompile features --blocks 2,5,8,last"),
        ({"head": "sparse_query", "box_units": "strides"}, "shares of the frame"),
        ({"head": "own.py:Other"}, "no class or function Other"),
        ({"head": "gone.py:Mine"}, "no Python file gone.py"),
        ({"head": "own.py:Mine", "locations": 64}, "whole images"),
        ({"head": "linear,linear"}, "two heads"),
        ({"head": "box99"}, "choose from"),
        ({"val_features": "x.npy"}, "go together"),
        ({"output": "."}, "own.py"),
    ],
)
def test_bad_entries_are_refused_before_any_training(options, words, command, labelled, tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    assert words in refusal(command("arena", *flags(labelled | options), "--steps", 10**8))
    assert list(contents(tmp_path)) == ["own.py"]
