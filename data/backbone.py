"""Frozen backbones: a model by name, a .pt2 file, or any callable."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from msgspec.structs import asdict
from PIL import Image

from hcompile.compiler import ir
from hcompile.errors import InputError, SetupError, blaming, prefixed
from hcompile.provenance import LAST, BackboneRecord
from hcompile.runtime.descriptions import Preprocessing
from hcompile.runtime.preprocess import preprocess
from hcompile.settings import Letterbox

DEFAULT_PATCH = 16
MOST_EXTRA_TOKENS = 16  # class and register tokens
PROBE_VALUES, PROBE_GRID = 64, (8, 8)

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
    own_grid: ir.Grid | None = None  # if it takes only one size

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

    def preprocessing(self, grid: ir.Grid, letterbox: str) -> Preprocessing:
        """To the pixels that it takes."""
        size = grid[1] * self.patch_size, grid[0] * self.patch_size
        return Preprocessing(size=size, letterbox=cast(Letterbox, letterbox))

    def features(self, image: Image.Image, grid: ir.Grid, letterbox: str) -> np.ndarray:
        return as_stored(self(preprocess(image, asdict(self.preprocessing(grid, letterbox)))))

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        """From uint8 [height, width, 3] to float32 [C, H, W]."""
        import torch

        from hcompile.data.backbone_models import PixelBackbone

        grid = pixels.shape[0] // self.patch_size, pixels.shape[1] // self.patch_size
        image = torch.from_numpy(pixels.transpose(2, 0, 1).astype(np.float32, order="C"))
        with torch.inference_mode(), blaming(SetupError, "the backbone fails on a {}x{} grid".format(*grid)):
            return PixelBackbone(self, grid)(image[None])[0].cpu().numpy()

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


def as_stored(features: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        stored = np.ascontiguousarray(features, np.float16)
    if not np.isfinite(stored).all():
        raise InputError("the backbone's features hold NaN, or values beyond float16")
    return stored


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
    from hcompile.data.backbone_models import make_backbone  # it imports torch

    return make_backbone(backbone)
