import json
import shutil
import signal
from collections import OrderedDict
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from faults import contents, edited_json, full_disk, python, refusal, refused_cheaply
from PIL import Image
from reference import CHANNELS, features_like_a_backbone
from scenery import patch_backbone, stacked, write_images

import hcompile
from hcompile import InputError
from hcompile.data.features import open_features

NAMES, GRID = ["a.png", "b.jpg", "sub/a.png", "sub/c.png"], (4, 6)
FEATURES = features_like_a_backbone(3, grid=GRID).astype(np.float16)


@pytest.fixture
def images(tmp_path):
    return write_images(tmp_path / "images", NAMES)


def extract(images, backbone, name="cache", **options):
    return hcompile.extract_features(images, backbone, images.parent / name, **{"grid": GRID} | options)


def test_a_cache_holds_the_backbones_features_of_the_normalised_images(images):
    assert extract(images, patch_backbone()) == 4
    pixels = np.float32([np.asarray(Image.open(images / name)) for name in NAMES]) / 255
    pixels = torch.tensor((pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).float().permute(0, 3, 1, 2)
    np.testing.assert_allclose(stacked(images.parent / "cache"), patch_backbone()(pixels), atol=2e-3, rtol=1e-3)
    cache = open_features(images.parent / "cache", None)
    assert (cache.names, cache.size(0), cache.folder.resolve()) == (NAMES, (96, 64), images)


@pytest.mark.slow
def test_dinov2_gives_the_expected_features(shared, tmp_path, command):
    pytest.importorskip("transformers")
    image = shared / "data/coco/val/000000000139.jpg"
    status, _, complaint = command("features", image, "--backbone", "facebook/dinov2-small", "--grid", 32)
    if "cannot load the backbone" in complaint:
        pytest.skip(complaint)
    found, wanted = stacked(tmp_path / "features").astype("f"), np.load(shared / "heads/expected/small/features.npy")
    assert status == 0 and found.shape == wanted.shape and np.sqrt(np.mean((found - wanted) ** 2)) < 1e-3


@pytest.mark.slow
def test_a_model_in_a_folder_by_name_or_as_an_object(images, tmp_path, command):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.ViTConfig(image_size=32, patch_size=8, hidden_dropout_prob=0.5, **sizes)
    model = transformers.ViTModel(config, add_pooling_layer=False)
    model.save_pretrained(tmp_path / "vit")
    assert "put the preprocessor_config.json" in refusal(command("features", images, "--backbone", "vit"))
    with pytest.raises(InputError, match="set its attributes image_mean and image_std"):
        extract(images, model)
    (tmp_path / "vit/preprocessor_config.json").write_text('{"image_mean": 0.5, "image_std": 0.5}')
    model.image_mean = model.image_std = 0.5
    assert command("features", images, "--backbone", "vit", "--grid", "4x6", "-o", "cache")[0] == 0
    assert stacked(tmp_path / "cache").shape == (4, 8, 4, 6) and extract(images, model) == 0

    weights = safetensors.torch.load((tmp_path / "vit/model.safetensors").read_bytes())
    del weights["layernorm.weight"]
    safetensors.torch.save_file(weights, tmp_path / "vit/model.safetensors", {"format": "pt"})
    assert "no weights for layernorm.weight" in refusal(command("features", images, "--backbone", "vit"))
    assert "cannot load the backbone" in refusal(command("features", images, "--backbone", images))
    assert not (tmp_path / "features").exists()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["ViT", "ViTMAE"])
def test_a_named_model_gets_its_own_normalisation_and_all_its_patches_in_order(family, images, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = getattr(transformers, f"{family}Config")(image_size=64, patch_size=16, **sizes)
    model = getattr(transformers, f"{family}Model")(config).eval()
    model.save_pretrained(tmp_path / "model")
    (tmp_path / "model/preprocessor_config.json").write_text('{"image_mean": [0.5, 0.4, 0.3], "image_std": 0.5}')
    extract(square := write_images(tmp_path / "square", ["a.png"], (64, 64)), str(tmp_path / "model"), grid=4)

    config.mask_ratio = 0.0
    pixels = (np.asarray(Image.open(square / "a.png")) / 255 - [0.5, 0.4, 0.3]) / 0.5
    with torch.no_grad():
        result = model(torch.tensor(pixels).float().permute(2, 0, 1)[None])
    tokens = result.last_hidden_state[0, 1:][result.ids_restore[0] if family == "ViTMAE" else ...]
    np.testing.assert_allclose(stacked(tmp_path / "cache")[0].reshape(8, 16).T, tokens, atol=3e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "processor", "mean", "deviation"),
    [
        ("SiglipVision", None, 0.5, 0.5),
        ("Dinov2", None, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ("Radio", None, 0, 1),  # the model normalises for itself
        ("Dinov2", {"do_normalize": False}, 0, 1),
        ("Dinov2", {"do_rescale": False, "image_mean": 127.5, "image_std": 51}, 0.5, 0.2),
    ],
)
def test_a_folder_is_normalised_as_its_model_expects(family, processor, mean, deviation, images, tmp_path):
    transformers = pytest.importorskip("transformers")
    if not hasattr(transformers, f"{family}Model"):
        pytest.skip(f"this transformers has no {family}")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 64, "patch_size": 8}
    model = getattr(transformers, f"{family}Model")(getattr(transformers, f"{family}Config")(**sizes)).eval()
    model.save_pretrained(tmp_path / "model")
    if processor:
        (tmp_path / "model/preprocessor_config.json").write_text(json.dumps(processor))
    extract(square := write_images(tmp_path / "square", ["a.png"], (64, 64)), str(tmp_path / "model"), grid=8)
    pixels = (np.asarray(Image.open(square / "a.png")) / 255 - mean) / deviation
    with torch.no_grad():
        tokens = model(torch.tensor(pixels).float().permute(2, 0, 1)[None]).last_hidden_state[0, -64:]
    np.testing.assert_allclose(stacked(tmp_path / "cache")[0].reshape(8, 64).T, tokens, atol=3e-3)


def test_a_damaged_image_is_named_and_the_rest_are_cached(images, tmp_path):
    whole = (images / "b.jpg").read_bytes()
    (images / "b.jpg").write_bytes(whole[:-300])
    (images / "a.png").write_text("no image")
    with pytest.raises(hcompile.SkippedImagesError, match=r"has 2 images, but left out 2: .*a\.png.*b\.jpg"):
        extract(images, patch_backbone())
    assert open_features(tmp_path / "cache", None).names == NAMES[2:]
    (images / "b.jpg").write_bytes(whole)
    (images / "a.png").unlink()
    assert extract(images, patch_backbone()) == 1 and open_features(tmp_path / "cache", None).names == NAMES[1:]


def test_a_wrapper_keeps_its_own_forward(images):
    wrapper = torch.nn.Sequential(OrderedDict(vision_model=torch.nn.AvgPool2d(16), after=torch.nn.Hardtanh(6, 7)))
    extract(images, wrapper)
    assert (stacked(images.parent / "cache") == 6).all()


@pytest.mark.parametrize("extra", [0, 1, 5])
def test_tokens_after_class_and_register_tokens(images, extra):
    grids = patch_backbone()
    extract(images, grids)
    extract(images, lambda x: F.pad(grids(x).flatten(2), (extra, 0)).transpose(1, 2).numpy(), "tokens")
    assert np.array_equal(stacked(images.parent / "tokens"), stacked(images.parent / "cache"))


@pytest.mark.parametrize(
    ("backbone", "message"),
    [
        (lambda x: {"tokens": x}, "not a dict"),
        (lambda x: x.mean(dim=(2, 3)), r"not \[1, 3\]"),
        (lambda x: F.avg_pool2d(x, 14).flatten(2).transpose(1, 2), "patch_size"),
        (lambda x: F.avg_pool2d(x, 16) * 1e9, "beyond float16"),
        (lambda x: torch._assert(False, "one line\n  and the next"), "one line and the next"),
        (lambda x: x.view(5), "the backbone fails on a 7x7 grid: shape"),
    ],
)
def test_a_backbone_that_does_not_fit_leaves_no_cache(images, tmp_path, backbone, message):
    with pytest.raises(InputError, match=message):
        extract(images, backbone, grid=7)
    assert list(tmp_path.iterdir()) == [images]


def test_only_new_and_edited_images_are_computed_again(images):
    assert [extract(images, patch_backbone(), limit=limit) for limit in (2, None, None)] == [2, 2, 0]
    (images / "b.jpg").rename(images / "renamed.jpg")
    Image.new("RGB", (96, 64), "red").save(images / "a.png")
    assert extract(images, backbone := patch_backbone()) == 1 and backbone.calls == 3  # two are probes
    extract(images, patch_backbone(), "fresh")
    assert np.array_equal(stacked(images.parent / "cache"), stacked(images.parent / "fresh"))


@pytest.mark.parametrize(
    ("seed", "options", "message"),
    [(1, {}, "other features"), (0, {"grid": 4}, "grid"), (0, {"letterbox": "center"}, "letterbox top-left")],
)
def test_features_of_two_kinds_never_share_a_cache(images, tmp_path, seed, options, message):
    extract(images, patch_backbone(), limit=2)
    before = contents(tmp_path)
    with pytest.raises(InputError, match=message):
        extract(images, patch_backbone(seed), **options)
    assert contents(tmp_path) == before


def test_a_cache_loses_no_image_to_a_smaller_run_or_to_another_folder(images, tmp_path):
    extract(images, patch_backbone())
    before = contents(tmp_path / "cache")
    assert extract(images, patch_backbone(), limit=2) == 0
    with pytest.raises(InputError, match=r"holds the images of .*images; choose another"):
        extract(write_images(tmp_path / "others", ["a.png"], (50, 40)), patch_backbone())
    assert contents(tmp_path / "cache") == before
    assert extract(images.rename(tmp_path / "moved"), patch_backbone()) == 0


def test_someone_elses_folder_is_no_cache(images, tmp_path):
    before = contents(tmp_path)
    with pytest.raises(InputError, match="not a feature cache"):
        extract(images, patch_backbone(), "images")
    assert contents(tmp_path) == before


def test_a_full_disk_leaves_the_earlier_cache_whole(images, tmp_path):
    extract(images, patch_backbone(), limit=2)
    before = contents(tmp_path)
    with pytest.raises(InputError, match="cannot write"), full_disk():
        extract(images, patch_backbone())
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_a_killed_run_is_unusable_until_it_is_resumed(images, tmp_path, monkeypatch):
    script = """
import sys, hcompile, torch
from hcompile.data import extraction
def save(path, array, save=extraction.write_array, saved=[]):
    if len(saved) == 2:
        path.write_bytes(b"half")
        print("ready", flush=True)
        sys.stdin.read()
    saved.append(save(path, array))
extraction.write_array = save
hcompile.extract_features(sys.argv[1], torch.nn.AvgPool2d(16), sys.argv[2], grid="4x6")
"""
    monkeypatch.setattr("hcompile.outputs.PATIENCE", 0.1)
    with python(script, images, tmp_path / "cache") as process:
        assert process.stdout.readline() == "ready\n"
        with pytest.raises(InputError, match="another run"):
            extract(images, torch.nn.AvgPool2d(16))
        process.send_signal(signal.SIGKILL)
    with pytest.raises(InputError, match="lacks 2 of its images"):
        open_features(tmp_path / "cache", None)
    assert [extract(images, torch.nn.AvgPool2d(16), name) for name in ("cache", "fresh")] == [2, 4]
    assert contents(tmp_path / "cache") == contents(tmp_path / "fresh") and len(list(tmp_path.iterdir())) == 3


def test_annotations_choose_the_images_and_their_order(images, tmp_path):
    listed = [{"id": k, "file_name": n, "width": 48, "height": 32} for k, n in enumerate(["sub\\c.png", "a.png"])]
    (images / "labels.json").write_text(json.dumps({"images": listed, "categories": []}))
    hcompile.extract_features(None, patch_backbone(), tmp_path / "some", annotations=images / "labels.json", grid=GRID)
    extract(images, patch_backbone())
    assert np.array_equal(stacked(tmp_path / "some"), stacked(tmp_path / "cache")[[3, 0]])


def test_a_damaged_cache_is_refused(images, tmp_path):
    extract(images, patch_backbone())
    row = next((tmp_path / "cache").glob("*.npy"))
    for damage in (lambda: np.save(row, FEATURES[0, :5]), lambda: row.write_bytes(row.read_bytes()[:200])):
        damage()
        with pytest.raises(InputError, match=r"\.npy"):
            stacked(tmp_path / "cache")
    with edited_json(tmp_path / "cache/cache.json") as index:
        index["format_version"] = 9
    with pytest.raises(InputError, match="format version 9"):
        stacked(tmp_path / "cache")


def test_a_cache_moves_with_its_images(images, tmp_path):
    extract(images, patch_backbone())
    shutil.copytree(tmp_path, moved := tmp_path / "moved")
    assert open_features(moved / "cache", None).folder.resolve() == moved / "images"


SAVERS = {
    "a.npy": lambda path: np.save(path, FEATURES),
    "fortran.npy": lambda path: np.save(path, np.asfortranarray(FEATURES.astype(">f8"))),
    "tokens.npy": lambda path: np.save(path, FEATURES.reshape(3, CHANNELS, 24).transpose(0, 2, 1)),
    "a.npz": lambda path: np.savez_compressed(path, FEATURES),
    "a.pt": lambda path: torch.save(torch.tensor(FEATURES).float().requires_grad_(), path),
    "dict.pth": lambda path: torch.save({"features": torch.tensor(FEATURES), "ids": [1, 2, 3]}, path),
    "a.safetensors": lambda path: safetensors.torch.save_file({"x": torch.tensor(FEATURES)}, path),
}


@pytest.mark.parametrize("name", SAVERS)
def test_every_form_of_stored_features_reads_the_same(tmp_path, name):
    SAVERS[name](tmp_path / name)
    assert np.array_equal(stacked(tmp_path / name, GRID), FEATURES)


def test_a_tensor_in_memory_even_in_bfloat16():
    tensor = torch.tensor(FEATURES).bfloat16().requires_grad_()
    assert np.array_equal(stacked(tensor), tensor.detach().float())


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros((0, 8, *GRID)), "holds no images"),
        (np.zeros((2, 8)), r"\[2, 8\]"),
        (np.zeros((2, 8, *GRID), np.uint8), "not uint8"),
        (np.zeros((2, *GRID, 8)), "has a 6x8 grid, not 4x6; if it is"),
        (np.zeros((2, 25, 8)), "class token"),
        (np.array([{}]), "Python objects"),
    ],
)
def test_an_array_of_another_kind_is_refused(tmp_path, array, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(InputError, match=message):
        open_features(tmp_path / "a.npy", GRID)


def test_a_header_that_promises_more_than_the_file_holds(tmp_path):
    with (tmp_path / "a.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f2", "fortran_order": False, "shape": (10**4,) * 4})
    with refused_cheaply("greater than file size"):
        open_features(tmp_path / "a.npy", None)


@pytest.mark.parametrize("says", ["by its attributes", "by the RADIO within"])
def test_a_wrapped_backbone_that_normalises_for_itself_gets_plain_pixels(says, tmp_path):
    wrapper = torch.nn.Sequential(torch.nn.AvgPool2d(16))
    if says == "by its attributes":
        wrapper.image_mean, wrapper.image_std = 0, 1
    else:
        wrapper[0].input_conditioner = SimpleNamespace(norm_mean=0.5)
        wrapper.register_forward_hook(lambda _, __, x: SimpleNamespace(summary=None, features=x))
    Image.new("RGB", (32, 32), (255, 51, 0)).save(tmp_path / "a.png")
    hcompile.extract_features(tmp_path / "a.png", wrapper, tmp_path / "cache", grid=2)
    np.testing.assert_allclose(open_features(tmp_path / "cache", None)[0][:, 0, 0], [1, 0.2, 0], atol=1e-3)
