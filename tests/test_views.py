"""What a cache can hold beside the last block of each image: augmented views, and intermediate blocks."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from reference import CHANNELS
from scenery import STAGES, deep, patch_backbone, stacked, write_images, write_split

import hcompile
from hcompile import InputError
from hcompile.data.dataset import Box, Sample
from hcompile.data.features import open_features
from hcompile.data.views import choose_view

GRID = 4, 6


@pytest.mark.parametrize("number", range(1, 25))
def test_a_views_box_lies_around_its_object(number):
    random, pixels = np.random.default_rng(number), np.zeros((300, 400, 3), np.uint8)
    x, y, width, height = *random.integers(0, 200, 2), *random.integers(30, 100, 2)
    pixels[y : y + height, x : x + width] = 255
    sample = Sample(0, "a", (200, 150), [Box(3, x / 2, y / 2, width / 2, height / 2, 1)])  # labelled at half its size
    view = choose_view("abc", sample.size, (224, 160), number)
    rows, columns = np.nonzero(np.asarray(view.render(Image.fromarray(pixels)))[..., 0] > 127)
    if boxes := view.label(sample).boxes:
        found = [columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1]
        np.testing.assert_allclose(boxes[0][1:5], found, atol=1.1)
    else:
        assert len(rows) < 0.35 * width * height * np.prod(view.size) / (400 * 300)


def test_views_are_added_to_a_cache_and_never_lost(tmp_path):
    images, backbone = write_images(tmp_path / "images", ["a.png", "b.png"]), patch_backbone()
    counts = [hcompile.extract_features(images, backbone, tmp_path / "cache", grid=GRID, views=n) for n in (1, 3, 2)]
    cache = open_features(tmp_path / "cache", None)
    assert counts == [2, 2, 0] and backbone.calls == 6 + 3 * 2  # each run takes two probes
    assert [view.mirrored for view in cache.views(1)] == [True, False] and cache.views(0) != cache.views(1)
    cache.views(1)[1].render(Image.open(images / "b.png")).save(tmp_path / "view.png")
    hcompile.extract_features(tmp_path / "view.png", backbone, tmp_path / "plain", grid=GRID)
    assert np.array_equal(cache.read_view(1, cache.views(1)[1]), stacked(tmp_path / "plain")[0])


def test_a_cache_that_the_disk_cannot_hold_is_refused_at_once(tmp_path, monkeypatch):
    images, backbone = write_images(tmp_path / "images", ["a.png", "b.png"]), patch_backbone()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=CHANNELS * 24 * 2 * 15))
    with pytest.raises(InputError, match=r"needs [\d.]+kB more, and its disk has"):
        hcompile.extract_features(images, backbone, tmp_path / "cache", grid=GRID, views=8)
    assert backbone.calls == 3
    assert hcompile.extract_features(images, backbone, tmp_path / "cache", grid=GRID, views=8, limit=1) == 1


def test_a_head_on_stacked_blocks_makes_the_same_features_from_images(tmp_path):
    for seed, split in enumerate(("train", "val")):
        write_split(tmp_path / split, seed)
    hcompile.extract_features(tmp_path / "train", deep, tmp_path / "cache", grid=GRID, blocks="last, 0")
    hcompile.extract_features(tmp_path / "train", STAGES[1], tmp_path / "first", grid=GRID)
    first = F.layer_norm(torch.tensor(stacked(tmp_path / "first")).float().movedim(1, 3), [CHANNELS]).movedim(3, 1)
    np.testing.assert_allclose(stacked(tmp_path / "cache")[:, :CHANNELS], first, atol=0.01)
    assert hcompile.extract_features(tmp_path / "train", deep, tmp_path / "cache") == 0

    model = hcompile.fit_head(
        tmp_path / "a.pt", annotations=tmp_path / "train/labels.json", features=tmp_path / "cache"
    )
    head = hcompile.compile_head(model.path, "onnx-int8", tmp_path / "head", calib=tmp_path / "train", backbone=deep)
    hcompile.extract_features(tmp_path / "val", deep, tmp_path / "last", grid=GRID)
    with pytest.raises(InputError, match="with that backbone and --blocks 0,last"):
        hcompile.run_head(head.folder, features=tmp_path / "last")
    hcompile.extract_features(tmp_path / "val", deep, tmp_path / "both", grid=GRID, blocks="0,last")
    from_images = hcompile.run_head(head.folder, images=tmp_path / "val", backbone=deep)
    assert from_images and from_images == hcompile.run_head(head.folder, features=tmp_path / "both")


@pytest.mark.parametrize(
    ("backbone", "options", "words"),
    [
        (deep, {"blocks": [2]}, "gives the blocks 0 to 1, not block 2"),
        (STAGES[0], {"blocks": [0]}, "only its last output"),
        (deep, {"blocks": "first"}, "as in 2,last"),
        (deep, {"views": 0}, "--views must be from 1"),
    ],
)
def test_blocks_and_views_that_cannot_be_are_refused(backbone, options, words, tmp_path):
    with pytest.raises(InputError, match=words):
        hcompile.extract_features(write_images(tmp_path, ["a.png"]), backbone, tmp_path / "cache", grid=2, **options)
    assert not (tmp_path / "cache").exists()


@pytest.mark.slow
def test_a_hugging_face_models_blocks_count_from_0(command, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 3, "num_attention_heads": 1, "image_size": 32, "patch_size": 8}
    model = transformers.Dinov2Model(transformers.Dinov2Config(**sizes, initializer_range=0.5)).eval()
    model.save_pretrained(tmp_path / "model")
    write_images(tmp_path / "images", ["a.png"], (32, 32))
    status, output, _ = command("features", "images", "--backbone", "model", "--grid", 4, "--blocks", "1,last")
    assert status == 0 and "512B of disk, and about" in output
    pixels = (np.asarray(Image.open("images/a.png")) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    seen = []
    model.encoder.layer[1].register_forward_hook(lambda _, __, result: seen.append(result))
    with torch.no_grad():
        last = model(torch.tensor(pixels).float().permute(2, 0, 1)[None]).last_hidden_state
    wanted = torch.cat([F.layer_norm(seen[0], [8]), last], 2)[0, 1:]
    np.testing.assert_allclose(stacked(tmp_path / "features")[0].reshape(16, 16).T, wanted, atol=3e-3)
    assert "gives other features" in command("features", "images", "--blocks", "last")[2]
