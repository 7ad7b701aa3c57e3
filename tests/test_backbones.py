"""Backbones of each kind, alone and compiled together with their heads."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from backbone_cases import GRID, HEAD, SIZE, cached, small_cnn
from detectors import write_labels
from faults import refusal
from PIL import Image
from reference import CHANNELS, CLASSES, errors, forward, make_state, mismatches
from torch import nn

import hcompile
from hcompile import InputError
from hcompile.compiler.ir import interpreter
from hcompile.data.backbone import open_backbone
from hcompile.data.sources import FeatureReader, Requirements
from hcompile.job.backbone import prepare_backbone

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("photographed")]

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def pixels(folder="val"):
    return np.stack([np.asarray(Image.open(path)) for path in sorted(Path(folder).iterdir())])


def normalised(mean=IMAGENET[0], deviation=IMAGENET[1]):
    return torch.tensor((pixels() / 255 - mean) / deviation).float().permute(0, 3, 1, 2)


def assert_close(found, wanted):
    np.testing.assert_allclose(found, wanted.detach(), atol=2e-3 * wanted.abs().max().item())


def small_vit(transformers):
    sizes = {"hidden_size": CHANNELS, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    transformers.ViTModel(transformers.ViTConfig(image_size=32, **sizes), add_pooling_layer=False).save_pretrained(
        "vit"
    )
    Path("vit/preprocessor_config.json").write_text(json.dumps({"image_mean": 0.5, "image_std": 0.5}))
    return "vit"


@pytest.mark.parametrize("architecture", ["test_resnet", "test_convnext", "mobilenetv3_small_050", "test_vit"])
def test_a_timm_model_gives_its_own_map_of_stride_16(architecture):
    timm = pytest.importorskip("timm")
    model = timm.create_model(architecture, **{"dynamic_img_size": True} if "vit" in architecture else {}).eval()
    timm.models._hub.save_for_hf(model, Path("saved"), safe_serialization=True)
    images = normalised(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    maps = model.forward_intermediates(images, norm="vit" in architecture, intermediates_only=True)
    wanted = [each for each in maps if each.shape[2:] == GRID][-1]
    for name, backbone in (("by name", "saved"), ("object", model)):
        found, record = cached(backbone, name)
        assert_close(found, wanted)
        assert record.loadable == (backbone == "saved") and record.input_size == SIZE
    assert model(images).ndim == 2  # the user's own model is left whole
    traced = prepare_backbone(FeatureReader("saved").open_data(Requirements(grid=GRID), "val"))
    assert_close(traced.graph(traced.images[0][None])[0][0].T.reshape(-1, *GRID), wanted[0])
    assert not [label for label in traced.graph.labels if re.search(r"layer4|stages\.3|blocks\.5\.0", label)]


def test_a_model_whose_only_map_is_its_patch_embedding_is_refused():
    mixer = pytest.importorskip("timm").models.MlpMixer(img_size=(256, 320), embed_dim=8, num_blocks=4)
    with pytest.raises(InputError, match="none of its stages gives a map"):
        cached(mixer)


@pytest.mark.parametrize("family", ["ResNet", "ConvNext"])
def test_a_cnn_of_transformers_stops_at_its_stage_of_stride_16(family):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{family}Config")(hidden_sizes=[8, 16, 24, 32], depths=[1, 1, 2, 1])
    model = getattr(transformers, f"{family}Model")(config).eval()
    model.save_pretrained("saved")
    Path("saved/preprocessor_config.json").write_text(json.dumps({"image_mean": 0.4, "image_std": 0.3}))
    assert_close(cached("saved")[0], model(normalised(0.4, 0.3), output_hidden_states=True).hidden_states[3])


def test_a_stage_that_is_a_list_of_blocks_is_run_to_its_end():
    transformers = pytest.importorskip("transformers")
    model = transformers.PoolFormerModel(
        transformers.PoolFormerConfig(hidden_sizes=[8] * 4, layer_scale_init_value=1.0)
    )
    model.image_mean, model.image_std = IMAGENET
    assert_close(cached(model)[0], model(normalised(), output_hidden_states=True).hidden_states[2])


@pytest.mark.parametrize(
    ("architecture", "options", "grid"),
    [("vit_tiny_r_s16_p8_224", {"dynamic_img_size": True}, (2, 3)), ("xcit_nano_12_p16_224", {}, GRID)],
)
def test_a_timm_transformer_with_a_convolutional_stem_has_the_stride_of_that_stem(architecture, options, grid):
    model = pytest.importorskip("timm").create_model(architecture, depth=1, **options)
    found, _ = cached(model, grid=grid)
    tokens = model.forward_features(normalised(model.pretrained_cfg["mean"], model.pretrained_cfg["std"]))
    assert_close(found, tokens[:, 1:].mT.unflatten(2, grid))


def test_a_masked_autoencoder_given_as_a_module_keeps_every_patch():
    transformers = pytest.importorskip("transformers")
    model = transformers.ViTMAEModel(
        transformers.ViTMAEConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
    )
    found, _ = cached(model)
    whole = model(normalised(), interpolate_pos_encoding=True)
    tokens = torch.take_along_dim(whole.last_hidden_state[:, 1:], whole.ids_restore[..., None], 1)
    assert_close(found, tokens.mT.unflatten(2, GRID))


def test_tokens_after_the_patches_are_refused():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "num_detection_tokens": 5}
    model = transformers.YolosModel(transformers.YolosConfig(**sizes))
    model.image_mean, model.image_std = IMAGENET
    with pytest.raises(InputError, match="detection tokens follow its patches"):
        cached(model)


@pytest.mark.parametrize(
    "options",
    [{}, {"include_top": False}, {"rescale_offset": True, "rescale_factor": 1 / 127.5, "do_normalize": False}],
)
def test_images_are_normalised_as_the_saved_processor_does_it(options):
    transformers = pytest.importorskip("transformers")
    name, (mean, deviation) = small_vit(transformers), IMAGENET
    processor = transformers.EfficientNetImageProcessor(
        do_resize=False, image_mean=mean, image_std=deviation, **options
    )
    processor.save_pretrained(name)
    backbone = open_backbone(name)
    wanted = processor(list(pixels()), return_tensors="pt").pixel_values
    assert_close(normalised(backbone.mean, backbone.deviation), wanted)


def test_a_model_that_takes_bgr_is_refused():
    transformers = pytest.importorskip("transformers")
    transformers.MobileViTImageProcessor().save_pretrained(name := small_vit(transformers))
    with pytest.raises(InputError, match="takes BGR images"):
        open_backbone(name)


def test_a_timm_folder_never_runs_the_code_in_its_weights():
    timm = pytest.importorskip("timm")
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), Path("saved"), safe_serialization=False)

    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save(MakesAFolder(), "saved/pytorch_model.bin")
    with pytest.raises(InputError, match="cannot load the backbone saved"):
        open_backbone("saved")
    assert not Path("ran").exists()


def test_a_pt2_backbone_brings_its_own_grid_and_refuses_another():
    backbone = small_cnn()
    torch.export.save(torch.export.export(backbone, (torch.zeros(1, 3, 64, 96),)), "backbone.pt2")
    assert_close(cached("backbone.pt2", grid=None)[0], backbone(normalised()))
    with pytest.raises(InputError, match="exported for 64 x 96 pixels"):
        cached("backbone.pt2", "other", grid=8)


@pytest.mark.parametrize(("form", "target"), [("module", "onnx-int8"), ("pt2", "c"), ("module", "onnx-qdq")])
def test_a_whole_detector_goes_from_pixels_to_the_heads_outputs(form, target):
    backbone = given = small_cnn()
    if form == "pt2":
        torch.export.save(torch.export.export(backbone, (torch.zeros(1, 3, 64, 96),)), given := "backbone.pt2")
    hcompile.compile_head("model.pt", target, "whole", with_backbone=True, backbone=given, calib="calib", **HEAD)
    with hcompile.load("whole") as model:
        found = model(pixels())
        assert target == "onnx-qdq" or mismatches(found, interpreter.run(model.program.graph, pixels())) == 0
        for wrong, message in [(pixels() / 255, "pixels is uint8, not float64"), (pixels().astype(int) - 9, "span")]:
            with pytest.raises(InputError, match=message):
                model(wrong)
    assert max(errors(found, forward(make_state("box32"), backbone(normalised()).detach().numpy()))) < 0.08

    results = hcompile.run_head("whole", images="val")
    done = subprocess.run([sys.executable, "whole/detect.py", *sorted(Path("val").iterdir())], capture_output=True)
    assert json.loads(done.stdout) == results != []
    write_labels(Path("val.json"), results, SIZE, CLASSES)
    named = {"backbone": backbone} if form == "module" else {}
    report = hcompile.assert_parity("whole", annotations="val.json", images="val", **named)
    assert report.heads["float"].mAP > 0.1 and report.heads["integer"].agreement.class_logit_error < 0.08
    with pytest.raises(InputError, match="gives other ones"):
        hcompile.verify_head("whole", images="val", backbone=small_cnn())


def test_a_whole_transformer_compiles_but_not_for_a_chip(command, monkeypatch):
    backbone = small_vit(pytest.importorskip("transformers"))
    line = ["model.pt", "--activation", "gelu", "--grid", "4x6", "--backbone", backbone, "--calib", "calib"]
    assert command(*line, "--target", "onnx-int8", "--with-backbone", "-o", "whole")[0] == 0
    status, output, _ = command("verify", "whole", "--images", "val")
    assert status == 0 and "0 outputs differ from the integer head's in 12 images" in output
    assert command(*line, "--target", "lava")[0] == 0
    assert "The head alone compiles" in refusal(command("whole", "--target", "lava"))
    monkeypatch.setattr("hcompile.pipeline.make_planner", None)  # it is refused before any quantizing
    complaint = refusal(command(*line, "--target", "lava", "--with-backbone"))
    assert "does not support attention" in complaint and "leave out --with-backbone" in complaint


def test_a_network_follows_a_backbone_too():
    backbone, head = small_cnn(), nn.Conv2d(CHANNELS, 64 + CLASSES, 3, padding=1)
    sources = {"backbone": backbone, "calib": "calib", "decoder": "yolov8-raw", "grid": GRID}
    hcompile.compile_head(head, "onnx-int8", "alone", **sources)
    hcompile.compile_head(head, "onnx-int8", "whole", with_backbone=True, **sources)
    wanted = head(backbone(normalised())).detach().numpy()
    assert np.sqrt(np.mean((hcompile.load("whole")(pixels())[0] - wanted) ** 2)) < 0.05 * wanted.std()
    assert Path("whole/detect.py").exists() and not Path("alone/detect.py").exists()
    for folder in ("alone", "whole"):
        report = hcompile.verify_head(folder, images="val", backbone=backbone, checkpoint=head)
        assert not report.problems() and report.heads["onnx"].agreement.detections > 0.9


def test_with_backbone_needs_images_and_takes_no_features(command):
    cached(backbone := small_cnn())
    for calib in (None, "cache", np.zeros((2, CHANNELS, *GRID))):
        with pytest.raises(InputError, match="needs --calib to name a folder of images"):
            hcompile.compile_head("model.pt", "c", with_backbone=True, backbone=backbone, calib=calib, **HEAD)
    hcompile.compile_head(
        "model.pt", "onnx-int8", "whole", with_backbone=True, backbone=backbone, calib="calib", **HEAD
    )
    assert "this model takes images" in refusal(command("run", "whole", "--features", "cache"))
    assert "pass the head's own backbone" in refusal(command("verify", "whole", "--images", "val"))
