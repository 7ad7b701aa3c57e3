"""Small backbones, and their cached features."""

from pathlib import Path

import numpy as np
from networks import shaken
from reference import CHANNELS
from scenery import stacked
from torch import nn

import hcompile
from hcompile.data.cache import read_index

GRID, SIZE = (4, 6), (96, 64)
HEAD = {"activation": "gelu", "grid": GRID}


def cached(backbone, name="cache", **options):
    hcompile.extract_features("val", backbone, name, **{"grid": GRID} | options)
    return stacked(name).astype(np.float32), read_index(Path(name)).record


def small_cnn():
    layers = nn.Conv2d(3, 16, 5, 4, 2), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, CHANNELS, 3, 2, 1)
    return nn.Sequential(*layers).eval()


SIZES = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "patch_size": 8}
TRANSFORMERS = {
    "Dinov2": SIZES | {"image_size": 56, "use_swiglu_ffn": True},
    "Dinov2WithRegisters": SIZES | {"image_size": 56},
    "ViT": SIZES | {"image_size": 32, "intermediate_size": 64, "attn_implementation": "eager"},
    "DINOv3ViT": SIZES | {"intermediate_size": 64, "num_register_tokens": 2, "use_gated_mlp": True},
    "ResNet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 2]},
}


def from_transformers(name):
    import transformers

    config = getattr(transformers, f"{name}Config")(**TRANSFORMERS[name])
    return shaken(lambda: getattr(transformers, f"{name}Model")(config))


SMALL_VIT = {"img_size": 32, "embed_dim": 32, "depth": 2, "num_heads": 2}
TIMM = {
    "vit_tiny_patch16_224": SMALL_VIT
    | {"reg_tokens": 2, "qk_norm": True, "init_values": 0.1, "norm_layer": nn.RMSNorm},
    "vit_base_patch16_siglip_224": SMALL_VIT,
    "eva02_tiny_patch14_224": SMALL_VIT | {"patch_size": 8},
    "vit_small_patch16_dinov3": SMALL_VIT,
    "convnextv2_atto": {"depths": (1, 1, 1, 1), "dims": (8, 8, 16, 16)},
    "tf_mobilenetv3_small_075": {},
    "resnet10t": {},
}
