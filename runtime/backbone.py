"""Frozen backbones: a Hugging Face model by name, or any callable."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from hcompile.compiler import ir
from hcompile.errors import InputError
from hcompile.runtime.images import letterboxed

DEFAULT_PATCH = 16

# A callable takes normalised images, a torch tensor [N, 3, height, width]. It returns features [N, C, H, W], or
# tokens [N, L, C] that end with the patches'. Its attribute `patch_size`, if any, gives the pixels of a patch.
BackboneLike = str | Callable[[Any], Any]


@dataclass(frozen=True)
class Backbone:
    function: Callable[[Any], Any]
    patch_size: int

    def features(self, image: Image.Image, grid: ir.Grid, letterbox: str) -> np.ndarray:
        """float16 [C, H, W], computed in float32."""
        import torch

        rows, columns = grid
        pixels = letterboxed(image, (columns * self.patch_size, rows * self.patch_size), letterbox)
        with torch.inference_mode():
            output = self.function(torch.from_numpy(pixels)[None])
        result = torch.as_tensor(getattr(output, "last_hidden_state", output))[0].float().cpu()
        if result.ndim == 2 and 0 <= len(result) - rows * columns <= 16:  # class and register tokens come first
            result = result[-rows * columns :].T.reshape(-1, rows, columns)
        if tuple(result.shape[1:]) != grid:
            raise InputError(
                f"the backbone gave {list(result.shape)} for a {rows}x{columns} grid; are its patches {self.patch_size} pixels?"
            )
        if not (stored := result.half()).isfinite().all():
            raise InputError("the backbone's features hold NaN, or values beyond float16")
        return np.ascontiguousarray(stored.numpy())


def backbone_name(backbone: BackboneLike) -> str:
    return backbone if isinstance(backbone, str) else getattr(backbone, "__qualname__", type(backbone).__qualname__)


def open_backbone(backbone: BackboneLike) -> Backbone:
    if callable(backbone):
        return Backbone(backbone, getattr(getattr(backbone, "config", backbone), "patch_size", DEFAULT_PATCH))
    try:
        import transformers
    except ImportError as error:
        raise InputError("a backbone by name needs transformers: pip install transformers") from error
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    try:
        model = transformers.AutoModel.from_pretrained(backbone, trust_remote_code=False).float().eval()
    except Exception as error:  # the hub's errors share no base class
        raise InputError(f"cannot load the backbone {backbone}: {str(error).strip().splitlines()[0]}") from error
    model = getattr(model, "vision_model", model)
    if not isinstance(getattr(model.config, "patch_size", None), int):
        raise InputError(f"{backbone} is not a vision transformer: it has no patch size")
    resizes = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
    options = {"interpolate_pos_encoding": True} if resizes else {}
    return Backbone(lambda pixels: model(pixel_values=pixels, **options), model.config.patch_size)
