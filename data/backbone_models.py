"""The models of Hugging Face and timm, and .pt2 files, as functions from normalised images to features."""

import inspect
import math
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import nn

from hcompile.compiler import ir
from hcompile.data.backbone import DEFAULT_PATCH, MOST_EXTRA_TOKENS, Backbone, BackboneLike
from hcompile.errors import InputError, blaming, prefixed, reading, require
from hcompile.files import read_json
from hcompile.terminal import complain

PROCESSOR = "preprocessor_config.json"
TRIAL_SIZE = (256, 320)  # of the image that shows a CNN's strides
LEAST_DEPTH = 0.1  # the share of a CNN's layers before its map; a transformer's only one is its patch embedding
IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
# By model type, where its makers always use the same. A "vit" or a "clip" may have any, and the defaults of
# transformers' processors are no guide: it gives DINOv2 those of CLIP.
USUAL_STATISTICS = dict.fromkeys(("dinov2", "dinov2_with_registers", "vit_mae"), IMAGENET) | dict.fromkeys(
    ("siglip", "siglip_vision_model"), ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))
)


def make_backbone(given: BackboneLike) -> Backbone:
    if not callable(given) and str(given).lower().endswith(".pt2"):
        return _from_program(Path(str(given)))
    whole: Any = given if callable(given) else _load(str(given))
    is_hugging_face = _is_from(whole, "transformers")
    path = str(whole.name_or_path) if is_hugging_face else "" if callable(given) else str(given)
    name = path or getattr(whole, "__qualname__", type(whole).__qualname__)
    with reading(f"the mean and deviation of {name}", TypeError):
        mean, deviation = (np.broadcast_to(each, 3).astype(float).tolist() for each in _statistics(whole, name))
    model = getattr(whole, "vision_model", whole) if is_hugging_face else whole
    if isinstance(model, nn.Module):
        model.eval()  # or dropout would be on, and batch norm would learn from these images
    with blaming(InputError, f"{name} cannot be used as a backbone"):
        function, patch_size, depth = _adapted(model)
    return Backbone(function, name, bool(path), patch_size, mean, deviation, depth)


class _Adapted(NamedTuple):
    function: Any
    patch_size: int
    depth: int = 0


def _adapted(model: Any) -> _Adapted:
    patch_size, depth = (
        getattr(model, name, None) or getattr(getattr(model, "config", None), name, 0)
        for name in ("patch_size", "num_hidden_layers")
    )
    if _is_from(model, "timm") and hasattr(model, "num_prefix_tokens"):
        stride = patch_size or model.feature_info[-1]["reduction"]
        return _Adapted(_TimmTransformer(model), stride, len(model.blocks))
    if _is_from(model, "timm") or (_is_from(model, "transformers") and not hasattr(model.config, "hidden_size")):
        return _shortened(model)
    if _is_from(model, "transformers") and not (patch_size and isinstance(patch_size, int)):
        raise ValueError("it is neither a CNN nor a vision transformer with one patch size")
    if _is_from(model, "transformers") and getattr(model.config, "num_detection_tokens", None):
        raise ValueError("its detection tokens follow its patches, which is unsupported")
    patch_size = patch_size or DEFAULT_PATCH
    return _Adapted(_Module(model, patch_size, depth) if isinstance(model, nn.Module) else model, patch_size, depth)


def _is_from(model: Any, library: str) -> bool:
    return type(model).__module__.startswith(f"{library}.")


def _moved(images: torch.Tensor, model: nn.Module) -> torch.Tensor:
    """To the model's own device and float type."""
    like = next(model.parameters(), images)
    return images if (like.device, like.dtype) == (images.device, images.dtype) else images.to(like)


class _Module(nn.Module):
    def __init__(self, model: nn.Module, patch_size: int, depth: int) -> None:
        super().__init__()
        self.model, self.patch_size, takes = model, patch_size, inspect.signature(model.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in takes else {}
        self.options |= {"output_hidden_states": True} if _is_from(model, "transformers") and depth else {}
        self.is_masked = _is_from(model, "transformers") and "noise" in takes
        if self.is_masked:
            cast(Any, model).config.mask_ratio = 0.0

    def forward(self, images: torch.Tensor) -> Any:
        images, options = _moved(images, self.model), dict[str, Any](self.options)
        if self.is_masked:  # a masked autoencoder sorts its patches by this
            patches = math.prod(images.shape[2:]) // self.patch_size**2
            options["noise"] = torch.arange(patches, device=images.device)[None].float()
        return self.model(images, **options)


class _TimmTransformer(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: torch.Tensor) -> Any:
        last, blocks = self.model.forward_intermediates(_moved(images, self.model), output_fmt="NLC")
        return SimpleNamespace(last_hidden_state=last, hidden_states=[None, *blocks])


class _Reached(Exception):
    pass


class _EarlyStages(nn.Module):
    """A CNN up to one of its parts. No two libraries remove later stages in one way, but all can be interrupted."""

    def __init__(self, model: nn.Module, last: str) -> None:
        super().__init__()
        self.model, self.last = model, last

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        found = []

        def stop(_: nn.Module, __: object, output: Any) -> None:
            found.append(_first(output).clone())
            if not torch.compiler.is_exporting():  # it cannot follow that, and the front end drops unused calls
                raise _Reached

        with self.model.get_submodule(self.last).register_forward_hook(stop), suppress(_Reached):
            self.model(_moved(images, self.model))
        return found[0]


def _first(output: Any) -> Any:
    """Hugging Face's blocks may return a tuple."""
    return output[0] if isinstance(output, tuple) and output else output


def _shortened(model: nn.Module) -> _Adapted:
    """To the last stage whose stride is nearest to 16. A stage is the outermost part that gives such a map."""
    ended: list[tuple[str, tuple[int, ...]]] = []  # each part, and the shape of its output

    def note(name: str, output: Any) -> None:
        ended.append((name, tuple(getattr(_first(output), "shape", ()))))

    parts = list(model.named_modules())[1:]
    hooks = [part.register_forward_hook(lambda _, __, y, name=name: note(name, y)) for name, part in parts]
    try:
        with torch.no_grad():
            model(_moved(torch.zeros(1, 3, *TRIAL_SIZE), model))
    finally:
        for hook in hooks:
            hook.remove()
    ran = {name for name, _ in ended}  # a list of parts never runs, so its members lie no deeper for it

    def nesting(name: str) -> int:
        return sum(name[:end] in ran for end, letter in enumerate(name) if letter == ".")

    maps = [
        (abs(math.log2(stride / DEFAULT_PATCH)), nesting(name), -position, name, stride)
        for position, (name, shape) in enumerate(ended, 1)
        for stride in (DEFAULT_PATCH // 2, DEFAULT_PATCH, 2 * DEFAULT_PATCH)
        if tuple(side * stride for side in shape[2:]) == TRIAL_SIZE and position >= LEAST_DEPTH * len(ended)
    ]
    if not maps:
        raise ValueError("none of its stages gives a map [N, C, H, W] with a stride near 16")
    *_, last, stride = min(maps)
    return _Adapted(_EarlyStages(model, last), stride)


def _from_program(path: Path) -> Backbone:
    from hcompile.compiler.frontend.exported.archive import read_archive
    from hcompile.compiler.frontend.exported.convert import run_by_torch

    program = read_archive(path, path)
    shapes = [each.shape for each in program.listing.inputs]
    if len(shapes) != 1 or len(shapes[0]) != 4 or shapes[0][0] not in (1, None) or shapes[0][1] != 3:
        raise InputError(f"the backbone {path} must take one image [1, 3, height, width], not {shapes}")
    own_size = shapes[0][2:]

    def function(images: torch.Tensor) -> torch.Tensor:
        if any(side not in (None, given) for side, given in zip(own_size, images.shape[2:], strict=True)):
            raise ValueError("it was exported for {} x {} pixels; export it again, or change --grid".format(*own_size))
        return run_by_torch(program, lambda: [images], torch.float32)[0]

    height, width = (side or 2 * 14 * 16 for side in own_size)
    with prefixed(path), torch.no_grad():
        shape = function(torch.zeros(1, 3, height, width)).shape
    sizes = [size for size in range(1, 65) if not (height % size or width % size)]
    if len(shape) == 3:
        sizes = [size for size in sizes if 0 <= shape[1] - height * width // size**2 <= MOST_EXTRA_TOKENS]
    else:
        sizes = [size for size in sizes if shape[2:] == (height // size, width // size)]
    if not sizes:
        raise InputError(f"the backbone {path} must first return features or tokens, not {list(shape)}")
    grid = (height // sizes[0], width // sizes[0]) if all(own_size) else None
    return Backbone(function, str(path), True, sizes[0], list(IMAGENET[0]), list(IMAGENET[1]), own_grid=grid)


class PixelBackbone(nn.Module):
    """From pixels of 0 to 255, [N, 3, H, W], to features. This is what is compiled."""

    def __init__(self, backbone: Backbone, grid: ir.Grid) -> None:
        super().__init__()
        self.backbone, self.stacked, self.grid = backbone.function, backbone.stacked, grid
        self.mean, self.deviation = torch.tensor([backbone.mean, backbone.deviation]).reshape(2, 3, 1, 1).clone()

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.stacked(self.backbone((pixels / 255 - self.mean) / self.deviation), self.grid)


def _statistics(model: Any, name: str) -> tuple[Any, Any]:
    """The mean and the deviation, for pixels from 0 to 1."""
    if hasattr(model, "image_mean") and hasattr(model, "image_std"):
        return model.image_mean, model.image_std
    if _is_from(model, "timm") and {"mean", "std"} <= getattr(model, "pretrained_cfg", {}).keys():
        return model.pretrained_cfg["mean"], model.pretrained_cfg["std"]
    parts = model.modules() if hasattr(model, "modules") else [model]
    if any(hasattr(getattr(part, "input_conditioner", None), "norm_mean") for part in parts):
        return 0, 1  # RADIO normalises for itself
    if not _is_from(model, "transformers"):
        return IMAGENET
    from transformers import ImageProcessingMixin

    found: dict[str, Any] = {}
    with suppress(*() if Path(name, PROCESSOR).exists() else [OSError]):
        found = ImageProcessingMixin.get_image_processor_dict(name)[0] if model.name_or_path else {}
    if any(map(found.get, ("do_flip_channel_order", "do_flip_channels"))):
        raise InputError(f"the backbone {name} takes BGR images, which is unsupported")
    if stated := _stated_statistics(found):
        return stated
    if usual := USUAL_STATISTICS.get(kind := model.config.model_type):
        complain(f"{name} states no mean and deviation, so those usual for {kind} are assumed: {usual}")
        return usual
    remedy = f"put the {PROCESSOR} that it was published with in its folder"
    raise InputError(
        f"the backbone {name} does not say how its images are normalised; "
        + (remedy if model.name_or_path else "set its attributes image_mean and image_std")
    )


def _stated_statistics(processor: dict[str, Any]) -> tuple[Any, Any] | None:
    """EfficientNet's processor may subtract 1 as it rescales, and may divide by the deviation once more."""
    rescales = processor.get("do_rescale", True)
    gain = 255 * processor.get("rescale_factor", 1 / 255) if rescales else 255
    mean, deviation = processor.get("image_mean"), processor.get("image_std")
    again: Any = deviation if processor.get("include_top") else 1
    if processor.get("do_normalize") is False:
        mean, deviation = 0, 1
    if mean is None or deviation is None:
        return None
    return np.add(mean, bool(rescales and processor.get("rescale_offset"))) / gain, np.multiply(deviation, again) / gain


def _load(name: str) -> Any:
    config = Path(name, "config.json")
    if config.is_file():
        is_timm = isinstance(fields := read_json(config), dict) and "architecture" in fields
        return _from_timm(name, f"local-dir:{name}") if is_timm else _pretrained(name)
    if name.startswith("timm/"):
        return _from_timm(name, f"hf-hub:{name}")
    if "/" in name or Path(name).exists():
        return _pretrained(name)
    return _from_timm(name, name)


def _from_timm(name: str, source: str) -> Any:
    require("this backbone", "timm")
    import timm

    with blaming(InputError, f"cannot load the backbone {name}"):
        model = timm.create_model(source, pretrained=True)
        if getattr(model, "dynamic_img_size", True):
            return model
        return timm.create_model(source, pretrained=True, dynamic_img_size=True)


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
    return model.float()
