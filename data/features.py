"""Features, one image at a time, from an array, a file, a cache or a folder of images."""

import hashlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from os import PathLike
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from hcompile.compiler import ir
from hcompile.data.backbone import Backbone, BackboneLike, open_backbone
from hcompile.data.cache import INDEX, read_index, row_path
from hcompile.data.images import Size, image_size, list_images, open_image
from hcompile.errors import InputError, reading
from hcompile.runtime.arrays import as_array

FeaturesLike = str | PathLike[str] | np.ndarray


@dataclass(frozen=True)
class Features:
    label: str
    count: int
    read: Callable[[int], np.ndarray]
    grid: ir.Grid
    names: list[str] | None = None  # of the images, relative to `folder`
    size: Callable[[int], Size] | None = None
    folder: Path | None = None
    letterbox: str | None = None
    backbone: Callable[[], Backbone] | None = None  # opened on first use

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> np.ndarray:
        """[C, H, W]"""
        return self.read(index)

    def check_letterbox(self, letterbox: str) -> None:
        if self.letterbox not in (None, letterbox):
            raise InputError(
                f"{self.label} was made with the letterbox {self.letterbox}, but the head's is {letterbox}"
            )


def fingerprint(image: np.ndarray) -> str:
    """Tells images apart, whichever float type their features came in. Empty for a constant, which is no image."""
    sample = image.ravel()[:: max(1, image.size // 4096) | 1].astype(np.float32)
    return hashlib.sha256(sample.tobytes()).hexdigest()[:16] if sample.min() < sample.max() else ""


def is_image_folder(source: FeaturesLike) -> bool:
    return isinstance(source, str | PathLike) and Path(source).is_dir() and not (Path(source) / INDEX).exists()


def open_features(source: FeaturesLike, grid: ir.Grid | None) -> Features:
    """`grid`, if given, must be the data's; tokens are laid out on it."""
    if not isinstance(source, str | PathLike):
        array = as_array(source)
        features = _from_array("the features", lambda: array, grid)
    elif (path := Path(source)).is_dir():
        features = _from_cache(path)
    elif path.suffix.lower() in (".pt", ".pth", ".npz", ".safetensors"):
        tensor = _load_tensor(path)
        features = _from_array(str(path), lambda: tensor, grid)
    else:
        # Mapped anew for each image, so that pages already read do not count as this process's memory.
        features = _from_array(str(path), lambda: _map_array(path), grid)
    if not features.count:
        raise InputError(f"{features.label} holds no images")
    if grid and features.grid != grid:
        own = "x".join(map(str, features.grid))
        raise InputError(f"{features.label} has a {own} grid, not {grid[0]}x{grid[1]}; its head needs --grid {own}")
    return features


def from_images(
    folder: Path,
    backbone: BackboneLike | None,
    grid: ir.Grid,
    letterbox: str,
    sizes: Mapping[str, Size] | None = None,
    limit: int | None = None,
) -> Features:
    """The images named in `sizes`, else all; `folder` may be one image. Reading one runs the backbone."""
    if not folder.exists():
        raise InputError(f"there is no folder or image {folder}")
    if backbone is None:
        raise InputError(f"{folder} is not a feature cache; to use the images in it, name a --backbone")
    if folder.is_file():
        folder, names = folder.parent, [folder.name]
    else:
        names = (list(sizes) if sizes else list_images(folder))[:limit]
    if missing := next((name for name in names if not (folder / name).is_file()), None):
        raise InputError(f"the image {missing} is not in {folder}")
    opened = cache(lambda: open_backbone(backbone))

    @lru_cache(maxsize=64)
    def read(index: int) -> np.ndarray:
        image = open_image(folder / names[index], sizes.get(names[index]) if sizes else None)
        return opened().features(image, grid, letterbox)

    def size(index: int) -> Size:
        return (sizes or {}).get(names[index]) or image_size(folder / names[index])

    return Features(str(folder), len(names), read, grid, names, size, folder, letterbox, opened)


def _from_cache(folder: Path) -> Features:
    index = read_index(folder)
    if missing := sum(not row_path(folder, row).exists() for row in index.images):
        raise InputError(
            f"the cache {folder} lacks {missing} of its images; run `hcompile features` again to finish it"
        )

    channels = cache(lambda: _map_array(row_path(folder, index.images[0])).shape[:1])

    def read(position: int) -> np.ndarray:
        path = row_path(folder, index.images[position])
        image = _map_array(path)
        if image.shape != (*channels(), *index.grid) or image.dtype != np.float16:
            raise InputError(f"{path} does not fit its cache; delete it and run `hcompile features` again")
        return np.array(image)

    names, sizes = [row.name for row in index.images], [row.size for row in index.images]
    return Features(
        str(folder), len(names), read, index.grid, names, sizes.__getitem__, folder / index.folder, index.letterbox
    )


def _from_array(label: str, array: Callable[[], Any], grid: ir.Grid | None) -> Features:
    shape, dtype = array().shape, array().dtype
    if len(shape) not in (3, 4) or dtype.kind != "f" or not all(shape[1:]):
        raise InputError(f"{label} must be floats [N, C, H, W] or tokens [N, L, C], not {dtype} {list(shape)}")
    features = Features(label, shape[0], lambda index: np.array(array()[index]), shape[2:])
    if len(shape) == 4:
        return features
    rows, columns = grid or (math.isqrt(shape[1]),) * 2
    if rows * columns != shape[1]:
        raise InputError(
            f"{label} is {list(shape)}: as tokens [N, L, C], its {shape[1]} do not fill a {rows}x{columns} grid; "
            "drop any class token, or give --grid, or save [N, C, H, W]"
        )
    return replace(features, read=lambda index: features[index].T.reshape(-1, rows, columns), grid=(rows, columns))


def _map_array(path: Path) -> np.ndarray:
    with reading(f"the features {path}", SyntaxError, OverflowError, TypeError, TokenError):
        return np.lib.format.open_memmap(path, "r")


def _load_tensor(path: Path) -> np.ndarray:
    import torch

    from hcompile.compiler.frontend.tensorfile import load_safely

    content = load_safely(path, "features")
    if isinstance(content, Mapping):
        content = next(iter(content.values())) if len(content) == 1 else content.get("features")
    if not isinstance(content, torch.Tensor):
        raise InputError(f"{path} holds neither one tensor nor a dict with one named 'features'")
    return as_array(content)
