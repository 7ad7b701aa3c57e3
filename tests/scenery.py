"""Made-up images, and a backbone small enough for any test."""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from reference import CHANNELS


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
