"""Frozen backbones: a Hugging Face model by name, or any callable."""

import inspect
import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from hcompile.compiler import ir
from hcompile.data.images import letterboxed
from hcompile.errors import InputError, SetupError, blaming, prefixed, reading, require
from hcompile.provenance import LAST, BackboneRecord
from hcompile.terminal import complain

DEFAULT_PATCH = 16
MOST_EXTRA_TOKENS = 16  # class and register tokens
PROBE_VALUES, PROBE_GRID = 64, (8, 8)
PROCESSOR = "preprocessor_config.json"
IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
# By model type, where its makers always use the same. A "vit" or a "clip" may have any, and the defaults of
# transformers' processors are no guide: it gives DINOv2 those of CLIP.
USUAL_STATISTICS = dict.fromkeys(("dinov2", "dinov2_with_registers", "vit_mae"), IMAGENET) | dict.fromkeys(
    ("siglip", "siglip_vision_model"), ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))
)

# A callable takes normalised images, a torch tensor [N, 3, height, width]. It returns features [N, C, H, W], or
# tokens [N, L, C] that end with the patches'. Its attribute `patch_size`, if any, gives the pixels of a patch.
# To give intermediate blocks, it has `num_hidden_layers`, and returns `last_hidden_state` and `hidden_states` as
# a Hugging Face model does.
BackboneLike = str | Callable[[Any], Any]


@dataclass(frozen=True)
class Backbone:
    function: Callable[[Any], Any]
    name: str
    loadable: bool
    patch_size: int
    mean: list[float]
    deviation: list[float]
    depth: int = 0  # how many blocks it gives the outputs of
    blocks: tuple[int, ...] = (LAST,)

    def with_blocks(self, blocks: Sequence[int]) -> "Backbone":
        if beyond := [block for block in blocks if block >= self.depth]:
            has = f"the blocks 0 to {self.depth - 1}" if self.depth else "only its last output"
            raise InputError(f"the backbone {self.name} gives {has}, not block {beyond[0]}")
        return replace(self, blocks=tuple(blocks))

    def stacked(self, output: Any, grid: ir.Grid) -> Any:
        """Its function's output as features [N, C, H, W]: the blocks, one after another along the channels.

        An intermediate block's size varies hugely between locations, so each gets a LayerNorm without weights.
        """
        import torch

        last = getattr(output, "last_hidden_state", getattr(output, "features", output))  # the second is RADIO's
        if self.blocks != (LAST,) and len(getattr(output, "hidden_states", None) or ()) != self.depth + 1:
            raise SetupError(f"the backbone {self.name} does not give its blocks as hidden_states; use --blocks last")
        parts = []
        for block in self.blocks:
            x = self._on_grid(last if block == LAST else output.hidden_states[block + 1], grid)
            parts.append(x if block == LAST else torch.layer_norm(x.movedim(1, 3), x.shape[1:2]).movedim(3, 1))
        return torch.cat(parts, 1)

    def features(self, image: Image.Image, grid: ir.Grid, letterbox: str) -> np.ndarray:
        """float16 [C, H, W]."""
        import torch

        rows, columns = grid
        pixels = letterboxed(image, (columns * self.patch_size, rows * self.patch_size), letterbox)
        mean, deviation = np.asarray([self.mean, self.deviation], np.float32).reshape(2, -1, 1, 1)
        with torch.inference_mode(), blaming(SetupError, f"the backbone fails on a {rows}x{columns} grid"):
            output = self.function(torch.from_numpy((pixels - mean) / deviation)[None])
        if not (stored := self.stacked(output, grid)[0].half().cpu()).isfinite().all():
            raise InputError("the backbone's features hold NaN, or values beyond float16")
        return np.ascontiguousarray(stored.numpy())

    def _on_grid(self, output: Any, grid: ir.Grid) -> Any:
        import torch

        rows, columns = grid
        if not isinstance(output, torch.Tensor | np.ndarray) or output.ndim not in (3, 4):
            found = list(output.shape) if hasattr(output, "shape") else f"a {type(output).__name__}"
            raise SetupError(f"the backbone must give features [N, C, H, W] or tokens [N, L, C], not {found}")
        result = torch.as_tensor(output).float()
        # As many extra tokens as a further row and column would make mean that the patch size is wrong.
        if result.ndim == 3 and 0 <= result.shape[1] - rows * columns <= min(MOST_EXTRA_TOKENS, rows + columns):
            result = result[:, -rows * columns :].transpose(1, 2).unflatten(2, grid)
        if tuple(result.shape[2:]) != grid:
            raise SetupError(
                f"the backbone gave {list(result.shape[1:])} for a {rows}x{columns} grid of {self.patch_size}-pixel "
                "patches; if its patches are another size, set its attribute patch_size"
            )
        return result

    def record(self, grid: ir.Grid, letterbox: str) -> BackboneRecord:
        """The small probe lets records of different grids compare, unless the backbone takes only one size."""
        probes = self._probe(grid)
        with suppress(InputError):
            probes |= self._probe(PROBE_GRID) if grid != PROBE_GRID else {}
        return BackboneRecord(
            name=self.name,
            letterbox=letterbox,
            probes=probes,
            loadable=self.loadable,
            input_size=(grid[1] * self.patch_size, grid[0] * self.patch_size),
            mean=self.mean,
            deviation=self.deviation,
            blocks=list(self.blocks),
        )

    def check_gives(self, wanted: BackboneRecord, whose: str) -> None:
        rows, columns = min((tuple(map(int, grid.split("x"))) for grid in wanted.probes), key=math.prod)
        with prefixed(f"comparing {self.name} with {wanted.name}"):
            found = self.with_blocks(wanted.blocks).record((rows, columns), wanted.letterbox)
        if not wanted.matches(found):
            advice = "use that backbone" + " with the weights that it had then" * (self.name == wanted.name)
            raise InputError(f"{whose} features of {wanted}, but {self.name} gives other ones; {advice}")

    def _probe(self, grid: ir.Grid) -> dict[str, list[float]]:
        picture = Image.fromarray((np.arange(48 * 48 * 3) ** 2 % 251).astype(np.uint8).reshape(48, 48, 3))
        values = self.features(picture, grid, "top-left").ravel()
        return {"{}x{}".format(*grid): values[:: len(values) // PROBE_VALUES | 1].tolist()}


def parse_blocks(given: str | int | Sequence[int | str] | None) -> list[int] | None:
    """In the backbone's order, from text such as "2,last"."""
    if given is None:
        return None
    words = str(given).split(",") if isinstance(given, str | int) else map(str, given)
    numbers = [word.strip().replace("last", str(LAST)) for word in words]
    if not numbers or not all(re.fullmatch(r"-1|[0-9]{1,3}", number) for number in numbers):
        raise InputError(f"--blocks takes numbers from 0 and the word last, as in 2,last; not {given!r}")
    return sorted({*map(int, numbers)}, key=lambda block: (block == LAST, block))


def open_backbone(backbone: BackboneLike) -> Backbone:
    import torch

    whole: Any = backbone if callable(backbone) else _pretrained(str(backbone))
    is_hugging_face = type(whole).__module__.startswith("transformers.")
    model = getattr(whole, "vision_model", whole) if is_hugging_face else whole
    patch_size, depth = (
        getattr(model, name, None) or getattr(getattr(model, "config", None), name, 0)
        for name in ("patch_size", "num_hidden_layers")
    )
    if not callable(backbone) and not (patch_size and isinstance(patch_size, int)):
        raise InputError(f"{backbone} is not a vision transformer: it has no patch size")
    patch, path = patch_size or DEFAULT_PATCH, str(whole.name_or_path) if is_hugging_face else ""
    name = path or getattr(whole, "__qualname__", type(whole).__qualname__)
    with reading(f"the mean and deviation of {name}", TypeError):
        statistics = _statistics(whole, name, is_hugging_face)
        mean, deviation = (np.broadcast_to(each, 3).astype(float).tolist() for each in statistics)
    if not isinstance(model, torch.nn.Module):
        return Backbone(model, name, False, patch, mean, deviation, depth)
    model.eval()  # or dropout would be on, and batch norm would learn from these images
    takes, like = inspect.signature(model.forward).parameters, next(model.parameters(), torch.empty(0))

    def run(pixels: torch.Tensor) -> Any:
        options: dict[str, Any] = {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in takes else {}
        if is_hugging_face and depth:
            options["output_hidden_states"] = True
        if is_hugging_face and "noise" in takes:  # a masked autoencoder sorts its patches by this
            options["noise"] = torch.arange(pixels[0, 0].numel() // patch**2, device=like.device)[None].float()
        return model(pixels.to(like), **options)

    return Backbone(run, name, bool(path), patch, mean, deviation, depth)


def _statistics(model: Any, name: str, is_hugging_face: bool) -> tuple[Any, Any]:
    """The mean and the deviation, for pixels from 0 to 1."""
    if hasattr(model, "image_mean") and hasattr(model, "image_std"):
        return model.image_mean, model.image_std
    parts = model.modules() if hasattr(model, "modules") else [model]
    if any(hasattr(getattr(part, "input_conditioner", None), "norm_mean") for part in parts):
        return 0, 1  # RADIO normalises for itself
    if not is_hugging_face:
        return IMAGENET
    from transformers import ImageProcessingMixin

    found: dict[str, Any] = {}
    with suppress(*() if Path(name, PROCESSOR).exists() else [OSError]):
        found = ImageProcessingMixin.get_image_processor_dict(name)[0] if model.name_or_path else {}
    gain = 255 * found.get("rescale_factor", 1 / 255) if found.get("do_rescale", True) else 255
    if found.get("do_normalize") is False:
        return 0, 1 / gain
    if None not in (found.get("image_mean"), found.get("image_std")):
        return np.divide(found["image_mean"], gain), np.divide(found["image_std"], gain)
    if usual := USUAL_STATISTICS.get(kind := model.config.model_type):
        complain(f"{name} states no mean and deviation, so those usual for {kind} are assumed: {usual}")
        return usual
    remedy = f"put the {PROCESSOR} that it was published with in its folder"
    raise InputError(
        f"the backbone {name} does not say how its images are normalised; "
        + (remedy if model.name_or_path else "set its attributes image_mean and image_std")
    )


def _pretrained(name: str) -> Any:
    require("a backbone by name", "transformers")
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    with blaming(InputError, f"cannot load the backbone {name}"):
        # A checkpoint may have chosen this name. A model's configuration can ask for code: its own, or a hub's kernel.
        model, loading = transformers.AutoModel.from_pretrained(
            name, trust_remote_code=False, attn_implementation=None, output_loading_info=True
        )
    # The library fills in random numbers for these. Patch features use neither a pooler nor a mask token.
    if missing := sorted(key for key in loading["missing_keys"] if "pooler" not in key and "mask_token" not in key):
        raise InputError(f"the backbone {name} has no weights for {missing[0]}")
    if hasattr(model.config, "mask_ratio"):
        model.config.mask_ratio = 0.0
    return model.float()
