"""Frozen backbones: a Hugging Face model by name, or any callable."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from hcompile.compiler import ir
from hcompile.data.images import letterboxed
from hcompile.errors import InputError, blaming, require

DEFAULT_PATCH = 16
MOST_EXTRA_TOKENS = 16  # class and register tokens
IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))

# A callable takes normalised images, a torch tensor [N, 3, height, width]. It returns features [N, C, H, W], or
# tokens [N, L, C] that end with the patches'. Its attribute `patch_size`, if any, gives the pixels of a patch.
BackboneLike = str | Callable[[Any], Any]


@dataclass(frozen=True)
class Backbone:
    function: Callable[[Any], Any]
    patch_size: int
    mean_and_deviation: ArrayLike = IMAGENET

    def features(self, image: Image.Image, grid: ir.Grid, letterbox: str) -> np.ndarray:
        """float16 [C, H, W]."""
        import torch

        rows, columns = grid
        pixels = letterboxed(image, (columns * self.patch_size, rows * self.patch_size), letterbox)
        mean, deviation = np.asarray(self.mean_and_deviation, np.float32).reshape(2, -1, 1, 1)
        with torch.inference_mode(), blaming(InputError, f"the backbone fails on a {rows}x{columns} grid"):
            output = self.function(torch.from_numpy((pixels - mean) / deviation)[None])
        output = getattr(output, "last_hidden_state", output)
        if not isinstance(output, torch.Tensor | np.ndarray) or output.ndim not in (3, 4):
            found = list(output.shape) if hasattr(output, "shape") else f"a {type(output).__name__}"
            raise InputError(f"the backbone must give features [N, C, H, W] or tokens [N, L, C], not {found}")
        result = torch.as_tensor(output)[0].float().cpu()
        # As many extra tokens as a further row and column would make mean that the patch size is wrong.
        if result.ndim == 2 and 0 <= len(result) - rows * columns <= min(MOST_EXTRA_TOKENS, rows + columns):
            result = result[-rows * columns :].T.reshape(-1, rows, columns)
        if tuple(result.shape[1:]) != grid:
            raise InputError(
                f"the backbone gave {list(result.shape)} for a {rows}x{columns} grid of {self.patch_size}-pixel "
                "patches; if its patches are another size, set its attribute patch_size"
            )
        if not (stored := result.half()).isfinite().all():
            raise InputError("the backbone's features hold NaN, or values beyond float16")
        return np.ascontiguousarray(stored.numpy())


def backbone_name(backbone: BackboneLike) -> str:
    return backbone if isinstance(backbone, str) else getattr(backbone, "__qualname__", type(backbone).__qualname__)


def open_backbone(backbone: BackboneLike) -> Backbone:
    import torch

    model: Any = backbone if callable(backbone) else _pretrained(backbone)
    is_hugging_face = type(model).__module__.startswith("transformers.")
    statistics = _statistics(model.name_or_path) if is_hugging_face and model.name_or_path else IMAGENET
    model = getattr(model, "vision_model", model) if is_hugging_face else model
    patch_size = getattr(model, "patch_size", None) or getattr(getattr(model, "config", None), "patch_size", None)
    if not callable(backbone) and not isinstance(patch_size, int):
        raise InputError(f"{backbone} is not a vision transformer: it has no patch size")
    patch = patch_size or DEFAULT_PATCH
    if not isinstance(model, torch.nn.Module):
        return Backbone(model, patch)
    model.eval()  # or dropout would be on, and batch norm would learn from these images
    takes, like = inspect.signature(model.forward).parameters, next(model.parameters(), torch.empty(0))

    def run(pixels: torch.Tensor) -> Any:
        options: dict[str, Any] = {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in takes else {}
        if is_hugging_face and "noise" in takes:  # a masked autoencoder sorts its patches by this
            options["noise"] = torch.arange(pixels[0, 0].numel() // patch**2, device=like.device)[None].float()
        return model(pixels.to(like), **options)

    return Backbone(run, patch, statistics)


def _statistics(name: str) -> ArrayLike:
    """What the model's own image processor normalises with, if it has one."""
    from transformers import ImageProcessingMixin

    with suppress(OSError):
        found, _ = ImageProcessingMixin.get_image_processor_dict(name)
        if not found.get("do_normalize", True):
            return 0, 1
        return [
            np.broadcast_to(found.get(key) or usual, 3)
            for key, usual in zip(("image_mean", "image_std"), IMAGENET, strict=True)
        ]
    return IMAGENET


def _pretrained(name: str) -> Any:
    require("a backbone by name", "transformers")
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    with blaming(InputError, f"cannot load the backbone {name}"):
        model, loading = transformers.AutoModel.from_pretrained(name, trust_remote_code=False, output_loading_info=True)
    # The library fills in random numbers for these. Patch features use neither a pooler nor a mask token.
    if missing := sorted(key for key in loading["missing_keys"] if "pooler" not in key and "mask_token" not in key):
        raise InputError(f"the backbone {name} has no weights for {missing[0]}")
    if hasattr(model.config, "mask_ratio"):
        model.config.mask_ratio = 0.0
    return model.float()
