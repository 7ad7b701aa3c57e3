"""Every head beyond the small ones, narrowed to 32 channels: it learns, and it compiles."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import reference
import torch
import torch.nn.functional as F
from synthetic import write_labelled

import hcompile
from hcompile.compiler import ir
from hcompile.compiler.frontend.checkpoint import read_checkpoint
from hcompile.compiler.ir import interpreter
from hcompile.heads import prototypes, pyramids, readouts
from hcompile.heads.loading import load_head
from hcompile.heads.models import LAYOUTS, SMALL, count_parameters, decoder_for, make_head, module_of, settings_for
from hcompile.settings import Given, Settings
from hcompile.train import trainer
from hcompile.train.evaluation import evaluate
from hcompile.train.examples import open_training_set
from hcompile.train.recipe import parse_recipe
from hcompile.train.saving import save_head
from hcompile.verify.scoring import coco_figures
from hcompile.verify.verdict import widening

MILLIONS = {  # of parameters, as published for 768 channels and 80 classes
    **{"wavelet": 1.02, "depth_fusion": 0.99, "hook_fcos": 2.42, "slim_fcos": 2.51, "prototype_contrastive": 1.41},
    **{"stride16_centernet": 2.38, "baseline_fcos": 16.14, "feature_graph": 2.81, "scale_classify": 1.62},
    **{"adaptive_query": 1.10, "cascade_pool": 2.76, "sparse_query": 1.89, "patch_assembly": 5.65},
    **{"mutual_attention": 5.13, "relational_corners": 3.09, "optimal_transport": 0.13},
    **{"tropical": 0.07, "compression": 0.07, "curvature": 0.07},
}
NAMES = [name for name in LAYOUTS if name not in SMALL]
WITH_ATTENTION = {"adaptive_query", "cascade_pool", "sparse_query", "mutual_attention"}
IMAGES, GRID = 4, (8, 10)


def stacked(name, **changes):
    return replace(LAYOUTS[name], blocks=len(module_of(LAYOUTS[name]).BLOCKS), **changes)


def narrow(name):
    return stacked(name, hidden=LAYOUTS[name].hidden and 32)


@pytest.mark.parametrize("name", NAMES)
def test_a_head_is_near_its_published_size(name):
    layout = stacked(name)
    with torch.device("meta" if name == "baseline_fcos" else "cpu"):
        head = make_head(layout, 768 * layout.blocks, 80, Settings(grid=(40, 40)))
    assert count_parameters(head) == pytest.approx(MILLIONS[name] * 1e6, rel=0.1)


@pytest.mark.parametrize("name", NAMES)
def test_a_heads_bands_are_its_outputs_on_an_odd_grid(name):
    layout = narrow(name)
    settings = settings_for(layout, Settings(grid=(9, 11)))
    outputs = make_head(layout, 8 * layout.blocks, 3, settings)(torch.randn(2, 8 * layout.blocks, 9, 11))
    locations = len(decoder_for(layout, settings).centres)
    assert [each.shape for each in outputs] == [(2, locations, 3), (2, locations, 4), (2, locations)]


def small_head(module, classes=3):
    torch.manual_seed(0)
    head = module(module.LAYOUT, 6, classes, Settings(grid=(4, 5)))
    for each in head.parameters():
        each.data += 0.2 * torch.randn_like(each)
    return head.requires_grad_(False), torch.randn(1, 6, 4, 5)


def test_a_haar_step_loses_nothing():
    x = torch.randn(1, 2, 4, 6)
    mean, across, down, diagonal = pyramids.haar_step(x)
    torch.testing.assert_close(mean, F.avg_pool2d(x, 2))
    torch.testing.assert_close(mean - across + down - diagonal, x[..., ::2, 1::2])
    torch.testing.assert_close(mean + across - down - diagonal, x[..., 1::2, ::2])


def test_a_gaussians_logit_is_its_mahalanobis_distance_but_for_a_constant():
    head, x = small_head(prototypes.OptimalTransport)
    precisions = head.precision_weight.abs() / 6
    distances = (precisions * (x - head.prototypes.weight / precisions) ** 2).sum(1)
    assert (head.classify(x)[0] + distances / 2).std((1, 2)).max() < 1e-4 < distances.std()


def test_a_tropical_logit_follows_its_winning_channel_alone_in_training_too():
    head, x = small_head(prototypes.Tropical, classes=1)
    gains = torch.cat([head.classify(x + 1e-2 * step[:, None, None]) - head.classify(x) for step in torch.eye(6)])
    assert gains.amax(0).allclose(torch.tensor(1e-2), atol=1e-4) and gains.sum(0).median() < 1.1e-2
    assert torch.equal(head.train().classify(x), head.eval().classify(x))


def test_a_location_that_is_no_surprise_meets_no_prototype():
    head, x = small_head(prototypes.Compression)
    x[..., 0, 0] = x.flatten(2)[..., 1:].mean(2)
    is_bias = (head.classify(x) == head.class_bias).all(1)[0]
    assert is_bias[0, 0] and is_bias.float().mean() < 0.5


def test_cosines_ignore_the_lengths_of_prototypes_and_embeddings():
    layer, x = readouts.Cosine(6, 3).requires_grad_(False), torch.randn(1, 6, 2, 2)
    before = layer(x)
    for each in (layer.prototypes.weight, layer.embed.weight, layer.embed.bias):
        each *= 7
    torch.testing.assert_close(layer(x), before)


@pytest.fixture(scope="module")
def overfitted(tmp_path_factory):
    """From a name to its checkpoint, the features that it learned, and its AP50 on them."""
    folder = tmp_path_factory.mktemp("every_head")
    labelled = write_labelled(folder, IMAGES)
    one_block = F.avg_pool2d(torch.tensor(np.load(labelled["features"])).float(), 2)

    @cache
    def train(name, weight_bits=None):
        layout = narrow(name)
        features = torch.cat([one_block.roll(block, 1) for block in range(layout.blocks)], 1).numpy()
        examples, settings = open_training_set(labelled["annotations"], features, Given({"weight_bits": weight_bits}))
        settings, is_small = settings_for(layout, settings), not layout.hidden
        rate = 0.1 if is_small else 0.0045 / module_of(layout).RATE
        options = {"steps": 300 if is_small else 150, "learning_rate": rate, "weight_decay": 0}
        run = trainer.Trainer(examples, examples.subset([]), settings, parse_recipe("aligned", options))
        with pytest.MonkeyPatch.context() as patch:  # a plain array cannot say that it is a stack
            patch.setattr(trainer, "with_blocks_of", lambda layout, _: layout)
            head = run.train(layout, weight_bits)
        save_head(path := folder / f"{name}{weight_bits}.pt", head, examples, settings, run.record("train", name))
        return path, features, coco_figures(evaluate(head, examples, decoder_for(layout, settings)))["AP50"]

    return train


def assert_close_to_float(artifact, path, features):
    """Returns the integer head's outputs."""
    found = interpreter.run(artifact.program.graph, features)
    with torch.no_grad():
        head = load_head(read_checkpoint(path), artifact.program.manifest.settings)
        wanted = [each.numpy() for each in head(torch.tensor(features))]
    assert np.less(reference.errors(found, wanted), [0.1 * widening(each.std()) for each in wanted]).all()
    return found


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_head_overfits_a_few_images(name, overfitted):
    assert overfitted(name)[2] > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("is_calibrated", [True, False], ids=["calibrated", "uncalibrated"])
@pytest.mark.parametrize("name", NAMES)
def test_a_head_compiles_exactly_and_stays_close_to_float(name, is_calibrated, overfitted, tmp_path):
    path, features, _ = overfitted(name)
    onnx = hcompile.compile_head(path, "onnx-int8", tmp_path / "onnx", calib=features if is_calibrated else None)
    wanted = assert_close_to_float(onnx, path, features[:1])
    folders = [onnx.folder, hcompile.compile_head(onnx.folder, "c", tmp_path / "c").folder]
    if name in WITH_ATTENTION:
        with pytest.raises(hcompile.InputError, match="lava does not support attention"):
            hcompile.compile_head(path, "lava", tmp_path / "lava")
    else:
        folders.append(hcompile.compile_head(onnx.folder, "lava", tmp_path / "lava", time_steps=1).folder)
    for folder in folders:
        with hcompile.load(folder, threads=1) as head:
            assert not reference.mismatches(head(features[:1]), wanted), folder.name


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tropical", "compression", "stride16_centernet"])
def test_lavas_stock_models_agree(name, overfitted, tmp_path):
    path, features, _ = overfitted(name)
    lava = hcompile.compile_head(path, "lava", tmp_path / "lava", calib=features, time_steps=1)
    with hcompile.load(lava.folder, stock_models=True) as head:
        assert not reference.mismatches(head(features[:1]), interpreter.run(lava.program.graph, features[:1]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["optimal_transport", "slim_fcos", "prototype_contrastive", "sparse_query"])
def test_the_compiler_keeps_the_integers_of_a_head_that_was_trained_for_few_bits(name, overfitted, tmp_path):
    path, features, ap50 = overfitted(name, 3)
    artifact = hcompile.compile_head(path, "onnx-int8", tmp_path / "onnx")
    assert_close_to_float(artifact, path, features)
    wide = [op for op in artifact.program.graph.ops if isinstance(op, ir.Conv) and op.groups == 1]
    assert ap50 > 0.8 and all(np.abs(op.weight).max() <= 4 for op in wide)
