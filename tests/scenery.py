"""Made-up images, and a backbone small enough for any test."""

import json
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from reference import CHANNELS

from hcompile.data.features import open_features


def write_images(folder, names, size=(96, 64)):
    for seed, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        coarse = np.random.default_rng(seed).integers(0, 256, (8, 12, 3), np.uint8)
        Image.fromarray(coarse).resize(size).save(folder / name)
    return folder


def patch_backbone(seed=0, patch=16):
    """A plain function that counts its calls."""
    weight = torch.randn(CHANNELS, 3, patch, patch, generator=torch.Generator().manual_seed(seed)) / (2 * patch)

    def backbone(pixels):
        backbone.calls += 1
        return F.conv2d(pixels, weight, stride=patch)

    backbone.calls, backbone.patch_size = 0, patch
    return backbone


NAMES = [f"{k}.png" for k in range(4)]


def write_split(folder, seed, names=NAMES):
    folder.mkdir()
    for k, name in enumerate(names):
        Image.fromarray(np.random.default_rng([seed, k]).integers(0, 256, (8, 12, 3), np.uint8)).resize((96, 64)).save(
            folder / name
        )
    labels = {
        "images": [{"id": k, "file_name": name, "width": 96, "height": 64} for k, name in enumerate(names)],
        "categories": [{"id": 1, "name": "a"}, {"id": 2, "name": "b"}],
        "annotations": [{"image_id": k, "category_id": 1 + k % 2, "bbox": [8, 8, 60, 40]} for k in range(len(names))],
    }
    (folder / "labels.json").write_text(json.dumps(labels))


def stacked(source, grid=None):
    features = open_features(source, grid)
    return np.stack([features[row] for row in range(len(features))])


STAGES = [patch_backbone(seed) for seed in range(4)]


def deep(pixels):
    return SimpleNamespace(last_hidden_state=STAGES[3](pixels), hidden_states=[stage(pixels) for stage in STAGES[:3]])


deep.num_hidden_layers = 2
