import json
import shutil

import numpy as np
import pytest
from faults import contents, full_disk, refusal
from PIL import Image
from pycocotools.coco import COCO
from reference import CLASSES, GRID
from scenery import patch_backbone, write_images

import hcompile
from hcompile import InputError

NAMES = ["0005.jpg", "0012.png", "0031.jpg"]


def write_labels(folder, names):
    images = [{"id": k, "file_name": name, "width": 300, "height": 200} for k, name in enumerate(names)]
    categories = [{"id": k, "name": f"c{k}"} for k in range(CLASSES)]
    (folder / "labels.json").write_text(json.dumps({"images": images, "categories": categories, "annotations": []}))
    return folder / "labels.json"


@pytest.fixture(scope="module")
def scene(tiny, tmp_path_factory):
    """Images, their cache, and a head calibrated on the images themselves."""
    folder = tmp_path_factory.mktemp("scene")
    images, settings = write_images(folder / "images", NAMES, (300, 200)), {"grid": GRID, "activation": "gelu"}
    hcompile.extract_features(images, patch_backbone(), folder / "cache", grid=GRID)
    hcompile.compile_head(
        tiny / "model.pt", "onnx-int8", folder / "head", calib=images, backbone=patch_backbone(), **settings
    )
    return folder


def test_results_are_the_loaded_heads_detections_and_pycocotools_takes_them(tiny, tmp_path, command):
    images = [{"id": 100 - k, "file_name": f"{k}.jpg", "width": 200 + k, "height": 100} for k in range(20)]
    categories = [{"id": 2 * k + 1, "name": f"c{k}"} for k in range(CLASSES)]
    labels = {"info": {}, "images": images, "categories": categories, "annotations": []}
    (tmp_path / "labels.json").write_text(json.dumps(labels))
    status, output, _ = command(
        "run", tiny / "onnx", "--features", tiny / "features.npy", "--annotations", "labels.json", "--limit", 11
    )
    results = COCO("labels.json").loadRes("detections/results.json").dataset["annotations"]
    with hcompile.load(tiny / "onnx") as head:
        found = head.detect(np.load(tiny / "features.npy")[:11], [(200 + k, 100) for k in range(11)])
    wanted = [
        [100 - k, 2 * kind + 1, score, x1, y1, x2 - x1, y2 - y1]
        for k, rows in enumerate(found)
        for x1, y1, x2, y2, score, kind in rows.tolist()
    ]
    assert status == 0 and len(wanted) > 100 and f"{len(wanted)} detections" in output
    assert [[r["image_id"], r["category_id"], r["score"], *r["bbox"]] for r in results] == wanted


def test_images_and_their_cache_give_the_same_results_and_pictures(scene, tmp_path):
    direct = hcompile.run_head(scene / "head", tmp_path / "a", images=scene / "images", backbone=patch_backbone())
    assert hcompile.run_head(scene / "head", tmp_path / "b", features=scene / "cache") == direct
    assert {(each["image_id"], each["file_name"]) for each in direct} == set(zip([5, 12, 31], NAMES, strict=True))
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    assert sorted(path.name for path in tmp_path.glob("a/*.jpg")) == ["0005.jpg", "0012.jpg", "0031.jpg"]


def test_a_picture_shows_the_boxes_above_the_threshold(scene, tmp_path):
    options = {"images": scene / "images/0012.png", "backbone": patch_backbone()}
    best = hcompile.run_head(scene / "head", **options)[0]
    hcompile.run_head(scene / "head", tmp_path / "out", draw_threshold=best["score"], **options)
    drawn, plain = (np.asarray(Image.open(path), int) for path in (tmp_path / "out/0012.jpg", options["images"]))
    changed = np.abs(drawn - plain).max(axis=2) > 40
    x, y, width, height = map(int, best["bbox"])
    assert changed[y : y + height, x : x + 2].mean() > 0.5 and changed[y + height - 2 :][:3, x : x + width].any()
    assert not changed[: max(y - 8, 0)].any() and not changed[y + max(height, 16) + 8 :].any()


def test_pictures_neither_overwrite_each_other_nor_become_input(scene, tmp_path):
    images = write_images(tmp_path, ["a.png", "A.jpg", "a.1.png", "a.0.png", "deep/a.png"], (300, 200))
    runs = [hcompile.run_head(scene / "head", images / "out", images=images, backbone=patch_backbone()) for _ in "12"]
    assert runs[0] == runs[1] and len(list(images.glob("out/*.jpg"))) == 5


def test_a_run_that_gives_nothing_leaves_the_earlier_results(scene, tiny, tmp_path, command):
    features = np.load(tiny / "features.npy")
    assert command("run", tiny / "onnx", "--features", tiny / "features.npy")[0] == 0
    features *= 100
    np.save("large.npy", features)
    before = contents(tmp_path)
    assert "large.npy: the features of image 0" in refusal(command("run", tiny / "onnx", "--features", "large.npy"))
    with pytest.raises(InputError, match="cannot write detections"), full_disk():
        hcompile.run_head(scene / "head", "detections", features=scene / "cache")
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_no_detections_at_all_is_an_empty_list(tiny, command):
    options = ("--target", "onnx-int8", "--activation", "gelu", "--calib", tiny / "calib.npy")
    assert command(tiny / "model.pt", *options, "--score-threshold", 0.999, "-o", "head")[0] == 0
    assert hcompile.run_head("head", features=tiny / "features.npy") == []


def test_a_cache_with_another_letterbox_is_refused(scene, tmp_path, command):
    hcompile.extract_features(scene / "images", patch_backbone(), tmp_path / "cache", grid=GRID, letterbox="center")
    assert "letterbox center" in refusal(command("run", scene / "head", "--features", "cache"))


@pytest.mark.parametrize("damage", ["truncated", "no image", "gone"])
@pytest.mark.parametrize("labelled", [False, True])
def test_a_damaged_image_is_named_and_the_rest_are_run(scene, tmp_path, damage, labelled):
    images = shutil.copytree(scene / "images", tmp_path / "images")
    options = {"images": images, "backbone": patch_backbone()}
    if labelled or damage == "gone":
        options["annotations"] = write_labels(tmp_path, NAMES)
    wanted = [each for each in hcompile.run_head(scene / "head", **options) if each["file_name"] != NAMES[1]]
    bad = images / NAMES[1]
    bad.unlink() if damage == "gone" else bad.write_bytes(bad.read_bytes()[: 900 if damage == "truncated" else 3])
    with pytest.raises(hcompile.SkippedImagesError, match=r"ran 2 images .* left out 1: .*0012\.png") as caught:
        hcompile.run_head(scene / "head", tmp_path / "out", **options)
    assert caught.value.result == wanted == json.loads((tmp_path / "out/results.json").read_text())
    assert len(list(tmp_path.glob("out/*.jpg"))) == 2


@pytest.mark.parametrize("factor", [100, np.nan])
def test_an_image_out_of_range_is_named_and_the_rest_are_run(tiny, tmp_path, command, factor):
    features = np.load(tiny / "features.npy")
    wanted = [each for each in hcompile.run_head(tiny / "onnx", features=features) if each["image_id"] != 17]
    features[17] *= factor
    np.save("large.npy", features)
    assert "large.npy: the features of image 17" in refusal(command("run", tiny / "onnx", "--features", "large.npy"))
    assert json.loads((tmp_path / "detections/results.json").read_text()) == wanted


def test_a_backbone_that_does_not_fit_stops_the_run_at_once(tiny, scene):
    backbone = patch_backbone(patch=8)
    backbone.patch_size = 16
    with pytest.raises(InputError, match="patch_size"):
        hcompile.run_head(tiny / "onnx", images=scene / "images", backbone=backbone)
    assert backbone.calls == 1


def test_a_cache_of_only_some_labelled_images_is_said_to_be(scene, tmp_path, command):
    options = ("--features", scene / "cache", "--annotations", write_labels(tmp_path, [*NAMES, "more.jpg"]))
    status, _, complaint = command("run", scene / "head", *options)
    assert status == 0 and "only 3 of the 4 images" in complaint
    assert command("run", scene / "head", *options, "--limit", 3)[::2] == (0, "")


@pytest.mark.parametrize("form", ["YOLO", "COCO without sizes"])
def test_a_damaged_image_whose_size_the_labels_do_not_give_is_left_out_too(scene, tmp_path, form):
    images, labels = shutil.copytree(scene / "images", tmp_path / "images"), write_labels(tmp_path, NAMES)
    labels.write_text(labels.read_text().replace('"width": 300, "height": 200', '"width": null, "height": null'))
    if form == "YOLO":
        (labels := tmp_path / "labels").mkdir()
        for name in NAMES:
            (labels / name).with_suffix(".txt").write_text("0 0.5 0.5 0.2 0.2")
    options = {"annotations": labels, "backbone": patch_backbone()}
    wanted = [each for each in hcompile.run_head(scene / "head", **options) if each["file_name"] != NAMES[1]]
    (images / NAMES[1]).write_bytes(b"no image")
    named = r"left out 1: .*0012\.png"
    with pytest.raises(hcompile.SkippedImagesError, match=named) as caught:
        hcompile.run_head(scene / "head", **options)
    assert caught.value.result == wanted and wanted
    with pytest.raises(hcompile.SkippedImagesError, match=named) as caught:
        hcompile.extract_features(None, output=tmp_path / "cache", grid=GRID, **options)
    assert caught.value.result == 2
    assert hcompile.run_head(scene / "head", features=tmp_path / "cache", annotations=labels) == wanted
    with pytest.raises(InputError, match=r"^cannot read the image .*0012\.png"):
        hcompile.verify_head(scene / "head", **options)
