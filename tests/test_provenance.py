"""A head knows its backbone and its training images, and every command holds its data to them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from faults import contents, edited_json, refusal
from parity_cases import flags
from PIL import Image
from reference import CHANNELS, make_state
from scenery import patch_backbone, stacked, write_images, write_split
from synthetic import write_labelled

import hcompile
from hcompile import InputError
from hcompile.compiler.frontend.checkpoint import read_checkpoint
from hcompile.runtime.artifact import read_artifact

GRID = 4, 6
OURS, OTHER = patch_backbone(), patch_backbone(1)
OURS.__qualname__, OTHER.__qualname__ = "ours", "other"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Two splits with the same file names, their caches, one of another backbone, and a head fitted on the first."""
    folder = tmp_path_factory.mktemp("provenance")
    for seed, split in enumerate(("train", "val")):
        write_split(folder / split, seed)
        hcompile.extract_features(folder / split, OURS, folder / f"{split}_cache", grid=GRID)
    hcompile.extract_features(folder / "val", OTHER, folder / "other_cache", grid=GRID)
    hcompile.fit_head(folder / "model.pt", annotations=folder / "train/labels.json", features=folder / "train_cache")
    hcompile.compile_head(folder / "model.pt", "onnx-int8", folder / "head")
    return folder


@pytest.fixture
def project(made, command, tmp_path):
    shutil.copytree(made, tmp_path, dirs_exist_ok=True)
    return lambda line: command(*line.split())


def test_the_recipe_goes_from_the_cache_to_the_checkpoint_the_manifest_and_the_report(project):
    status, output, _ = project("verify head --features val_cache")
    recipe = json.loads(Path("train_cache/cache.json").read_text())["recipe"]
    assert {name: recipe[name] for name in recipe if name not in ("probes", "loadable")} == {
        "compiled": False,
        "name": "ours",
        "input_size": [96, 64],
        "resize_filter": "bilinear",
        "letterbox": "top-left",
        "mean": [0.485, 0.456, 0.406],
        "deviation": [0.229, 0.224, 0.225],
        "blocks": [-1],
    }
    stored = torch.load("model.pt")["hcompile"]["provenance"]
    manifest = json.loads(Path("head/manifest.json").read_text())["provenance"]
    report = json.loads(Path("parity/report.json").read_text())["sets"][0]["provenance"]
    assert json.loads(json.dumps(stored["backbone"])) == manifest["backbone"] == report["backbone"] == recipe
    assert len(stored["training_images"]["files"].split()) == report["training_images"]["count"] == 4
    assert not any(report["training_images"][name] for name in ("files", "fingerprints"))
    assert status == 0 and "backbone: ours (input 96 x 64" in output and "trained on: 4 images" in output


def test_each_setting_is_printed_by_where_it_came_from(project):
    hcompile.extract_features("val", OURS, "wide", grid=(4, 8))
    lines = project("model.pt --target onnx-int8 --calib wide --nms-iou 0.6")[1].splitlines()
    facts = dict(line.split(": ", 1) for line in lines if ": " in line)
    assert (facts["given"], facts["from the features"]) == ("nms-iou 0.6", "grid 4x8")
    assert facts["recorded"] == "stride 16, letterbox top-left, box-form logs, box-units strides"
    assert "stride" not in facts.get("assumed", "") and "4x6" in facts["note"]
    assert any(line.startswith("error against the float head") for line in lines)


@pytest.mark.parametrize(
    "line",
    [
        "model.pt --target onnx-int8 --calib {}",
        "inspect model.pt --calib {}",
        "verify head --features {}",
        "verify model.pt --heads integer --features {}",
        "run head --features {}",
        "cost head --features {}",
        "budget model.pt --max-bytes 9999 --calib train_cache --features {}",
        "prune model.pt --annotations val/labels.json --features {}",
        "prune model.pt --annotations val/labels.json --features val_cache --tune-features {}",
        "train --head dim2 --start model.pt -o new.pt --annotations val/labels.json --features {}",
        "arena --annotations train/labels.json --features train_cache "
        "--val-annotations val/labels.json --val-features {}",
    ],
)
def test_another_backbone_of_the_same_width_is_refused_by_both_names(project, tmp_path, line):
    before = contents(tmp_path)
    message = refusal(project(line.format("other_cache")))
    assert "of other (" in message and "of ours (" in message and contents(tmp_path) == before


def test_a_backbone_is_known_by_its_features_on_any_grid_and_not_by_its_name(project):
    impostor = patch_backbone(1)
    impostor.__qualname__ = "ours"
    hcompile.extract_features("val", impostor, "impostor", grid=6)
    hcompile.extract_features("val", lambda pixels: OURS(pixels), "renamed", grid=6)
    assert "other ones" in refusal(project("inspect model.pt --calib impostor"))
    assert project("inspect model.pt --calib renamed")[0] == 0
    assert hcompile.run_head("head", images="val", backbone=lambda pixels: OURS(pixels))
    for data in ({"images": "val"}, {"features": "val_cache"}, {"features": stacked("val_cache")}):
        with pytest.raises(InputError, match=r"features of ours .* other gives other ones"):
            hcompile.run_head("head", backbone=OTHER, **data)
    with pytest.raises(InputError, match="pass the head's own backbone, ours"):
        hcompile.run_head("head", images="val")


@pytest.mark.parametrize("calib", [{"calib": "train_cache"}, {"calib": "train", "backbone": OURS, "grid": GRID}])
def test_a_head_that_records_nothing_learns_its_backbone_from_calibration(project, calib):
    torch.save(make_state("prototype"), "bare.pt")
    hcompile.compile_head("bare.pt", "onnx-int8", "bare", **calib)
    assert project("run bare --features val_cache")[0] == 0
    assert "of ours (" in refusal(project("run bare --features other_cache"))
    with pytest.raises(InputError, match="other ones"):
        hcompile.verify_head("bare.pt", features="other_cache", heads="integer", **calib)


def test_a_cache_of_the_first_release_is_compared_too(project):
    for cache in ("val_cache", "other_cache"):
        with edited_json(Path(cache, "cache.json")) as index:
            del index["recipe"]
    assert project("run head --features val_cache")[0] == 0
    assert "other ones" in refusal(project("run head --features other_cache"))


@pytest.mark.slow
def test_a_recorded_backbone_may_be_left_out_and_none_of_its_code_runs(project):
    transformers = pytest.importorskip("transformers")
    config = transformers.Dinov2Config(hidden_size=CHANNELS, num_hidden_layers=1, num_attention_heads=2, image_size=56)
    transformers.Dinov2Model(config).save_pretrained("dino")
    assert project("features train --backbone dino --grid 4x6 -o cache --limit 2")[0] == 0
    assert "2 of its images were new" in project("features train -o cache")[1]
    assert project("fit --annotations train/labels.json --features cache -o dino.pt")[0] == 0
    assert project("dino.pt --target onnx-int8 --calib train -o own")[0] == 0
    assert project("verify own --annotations val/labels.json")[0] != 2
    found = hcompile.run_head("own", images="val")

    Path("dino").rename("moved")
    shutil.copytree("moved", "dino")
    Path("dino/code.py").write_text("open('ran', 'w').close()")
    with edited_json(Path("dino/config.json")) as stored:
        stored |= {"attn_implementation": "someone/kernel", "auto_map": {"AutoModel": "code.Model"}}
    assert hcompile.run_head("own", images="val") == found
    with edited_json(Path("dino/config.json")) as stored:
        stored |= {"model_type": "custom", "auto_map": {"AutoConfig": "code.Config", "AutoModel": "code.Model"}}
    assert "name it with --backbone" in refusal(project("run own --images val")) and not Path("ran").exists()
    assert hcompile.run_head("own", images="val", backbone="moved") == found


READERS = [
    "run head --annotations val/labels.json --features {}",
    "verify head --annotations val/labels.json --features {}",
    "fit -o new.pt --annotations val/labels.json --features {}",
    "run head --images val --features {}",
]


@pytest.mark.parametrize("line", READERS)
def test_a_cache_of_another_split_with_the_same_names_is_refused(project, line):
    assert "val/0.png is not the image that train_cache has" in refusal(project(line.format("train_cache")))


@pytest.mark.parametrize("line", [*READERS, "run head --features {}", "inspect model.pt --calib {}"])
def test_a_cache_whose_image_has_changed_is_refused_until_it_is_made_again(project, line):
    write_images(Path("val"), ["2.png"])
    assert "2.png is not the image" in refusal(project(line.format("val_cache")))
    assert hcompile.extract_features("val", OURS, "val_cache") == 1
    assert "not the image" not in project(line.format("val_cache"))[2]


def test_a_cache_needs_no_images(project):
    found = hcompile.run_head("head", features="val_cache")
    shutil.rmtree("val")
    assert hcompile.run_head("head", features="val_cache") == found


@pytest.mark.parametrize(
    "line",
    [
        "verify head",
        "verify model.pt --heads integer",
        "prune model.pt",
        "budget model.pt --max-drop 5% --calib val_cache",
    ],
)
def test_training_images_are_refused_as_a_cache_a_copy_of_it_or_other_features_of_the_files(project, line):
    Path("labels.json").write_bytes(Path("train/labels.json").read_bytes())  # with no images beside it
    np.save("copy.npy", stacked("train_cache").astype(np.float64))
    np.save("noisy.npy", stacked("train_cache") + 0.01)
    for labels, features in (("", "train_cache"), ("", "copy.npy"), ("train/", "noisy.npy")):
        message = refusal(project(f"{line} --annotations {labels}labels.json --features {features}"))
        assert "trained or tuned on image 0.png and 3 more" in message


def test_one_renamed_training_image_among_others_is_found_until_it_is_removed(project):
    shutil.copyfile("train/1.png", "val/renamed.png")
    with pytest.raises(InputError, match=r"image renamed\.png, which"):
        hcompile.verify_head("head", images="val", backbone=OURS)
    Image.open("train/1.png").save("val/renamed.png", compress_level=0)  # another file, with the same features
    with pytest.raises(InputError, match=r"image renamed\.png, which"):
        hcompile.verify_head("head", images="val", backbone=OURS)
    Path("val/renamed.png").unlink()
    assert hcompile.verify_head("head", images="val", backbone=OURS).images == 4


@pytest.mark.slow
@pytest.mark.parametrize(("method", "count"), [("tuned", 60), ("joint", 40)])
def test_pruning_keeps_the_record_and_adds_what_it_tuned_on(method, count, labelled, tmp_path):
    unseen, path = write_labelled(tmp_path, seed=1), hcompile.fit_head(tmp_path / "model.pt", **labelled).path
    pruned = hcompile.prune_head(path, **unseen, method=method, keep=0.7).path
    record = read_checkpoint(pruned)
    assert (record.provenance.training_images.count, record.settings["box_form"]) == (count, "logs")
    for data in [labelled, unseen][: 1 + (method == "tuned")]:
        with pytest.raises(InputError, match="trained or tuned on"):
            hcompile.verify_head(pruned, **data, heads="integer")


def test_a_head_inherits_the_images_of_the_one_it_starts_from(project):
    torch.save(torch.load("model.pt") | {"state_dict": make_state("linear", CHANNELS, 2)}, "parent.pt")
    options = {"annotations": "val/labels.json", "features": "val_cache", "steps": 1}
    trained = hcompile.train_head("dim2", "child.pt", start="parent.pt", **options)
    assert read_checkpoint(trained.path).provenance.training_images.count == 8


@pytest.mark.parametrize("maker", ["train --steps 1", "fit"])
def test_a_checkpoint_made_from_other_data_is_kept(project, maker):
    train, val = (f"{maker} -o a.pt --annotations {x}/labels.json --features {x}_cache" for x in ("train", "val"))
    assert project(train)[0] == project(train)[0] == 0 and not list(Path().glob("a.*.pt"))
    for width in ("60", "50"):  # other images, and then other labels
        Path("val/labels.json").write_text(Path("val/labels.json").read_text().replace("60", width))
        earlier = Path("a.pt").read_bytes()
        status, _, complaint = project(val)
        assert status == 0 and Path(complaint.split()[-1]).read_bytes() == earlier != Path("a.pt").read_bytes()


def test_tokens_are_laid_out_on_the_recorded_grid(command):
    torch.save({"state_dict": make_state("prototype"), "hcompile": {"grid": [2, 8]}}, "model.pt")
    grids = np.random.default_rng(0).standard_normal((6, CHANNELS, 2, 8)).astype(np.float32)
    np.save("grids.npy", grids)
    np.save("tokens.npy", grids.reshape(6, CHANNELS, 16).transpose(0, 2, 1))
    for name in ("grids", "tokens"):
        assert command("--target", "onnx-int8", "--calib", f"{name}.npy", "-o", name)[::2] == (0, "")
    assert contents(Path("tokens")) == contents(Path("grids"))
    assert hcompile.verify_head("model.pt", features="tokens.npy", heads="integer").sets[0].settings.grid == (2, 8)
    np.save("more.npy", np.tile(np.load("tokens.npy"), (1, 4, 1)))
    assert "64 do not fill a 2x8 grid" in refusal(command("inspect", "--calib", "more.npy"))
    assert command("--target", "onnx-int8", "--calib", "more.npy", "--grid", "4x16", "-o", "more")[0] == 0
    assert read_artifact(Path("more")).feature_shape[1:] == (4, 16)
    torch.save(make_state("prototype"), "model.pt")
    assert "taken as a 4x4 grid" in command("inspect", "--calib", "tokens.npy")[2]


@pytest.mark.parametrize("shape", [(16, 16, 24), (16, 20, 24), (32, 32, 8), (4, 4, 600)])
@pytest.mark.parametrize("maker", ["train", "fit", "arena"])
def test_features_that_may_have_their_channels_last_make_no_head(command, tmp_path, maker, shape):
    data = write_labelled(tmp_path, 2)
    np.save(data["features"], np.ones((2, *shape), np.float16))
    assert "transpose(0, 3, 1, 2)" in refusal(command(maker, *flags(data)))


def test_both_remedies_for_an_ambiguous_layout_work(command, tiny, tmp_path):
    data = write_labelled(tmp_path, 2)
    np.save(data["features"], last := np.load(data["features"]).transpose(0, 2, 3, 1))
    assert hcompile.fit_head("a.pt", **data, grid="20x24").parameters == 8 * 17
    assert hcompile.fit_head("b.pt", **data | {"features": last.transpose(0, 3, 1, 2)}).parameters == 8 * 25
    np.save("last.npy", np.load(tiny / "calib.npy").transpose(0, 2, 3, 1))
    for line in (
        ("run", tiny / "onnx", "--features"),
        ("verify", tiny / "model.pt", "--activation", "gelu", "--calib", "last.npy", "--features"),
        ("inspect", tiny / "model.pt", "--activation", "gelu", "--calib"),
    ):
        assert "transpose(0, 3, 1, 2)" in refusal(command(*line, "last.npy"))
