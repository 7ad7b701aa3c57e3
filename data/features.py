"""Features, one image at a time, from an array, a file, a cache or a folder of images."""

import hashlib
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from os import PathLike
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from msgspec.structs import asdict

from hcompile.compiler import ir
from hcompile.data.backbone import Backbone, as_stored
from hcompile.data.cache import INDEX, read_index, row_path, view_paths
from hcompile.data.images import Size, image_size, list_images, open_image
from hcompile.data.views import View
from hcompile.errors import InputError, prefixed, reading
from hcompile.files import sha256
from hcompile.provenance import BackboneRecord
from hcompile.runtime.arrays import as_array
from hcompile.runtime.descriptions import Preprocessing
from hcompile.runtime.preprocess import preprocess
from hcompile.settings import MAX_GRID_SIDE
from hcompile.terminal import complain

CHANNELS_LAST = "if it is [N, H, W, C], save it as [N, C, H, W] by transpose(0, 3, 1, 2)"
ARCHIVES = (".pt", ".pth", ".npz", ".safetensors")
KEPT_IMAGES = 64  # whose features a backbone need not compute again

FeaturesLike = str | PathLike[str] | np.ndarray | tuple[np.ndarray, ...] | Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Features:
    label: str
    count: int
    read: Callable[[int], Any]
    grid: ir.Grid
    names: list[str] | None = None  # of the images, relative to `folder`
    size: Callable[[int], Size] | None = None
    folder: Path | None = None
    describe: Callable[[], BackboneRecord] | None = None
    file_hash: Callable[[int], str] = field(default=lambda _: "")  # the SHA-256 of an image's file, if it is known
    backbone: Backbone | None = None  # if reading runs one
    views: Callable[[int], list[View]] = field(default=lambda _: [])  # the augmented ones that are stored of an image
    read_view: Callable[[int, View], np.ndarray] | None = None
    pixels: "Features | None" = None  # what that backbone takes
    is_stored: bool = True  # else each is made from its image's file when it is read
    start: Callable[[], object] = field(default=lambda: None)  # what the first read would otherwise wait for

    @property
    def record(self) -> BackboneRecord | None:
        """What made them. A plain array does not say."""
        return self.describe() if self.describe else None

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> np.ndarray:
        """[C, H, W]. A network's are as it takes them, and a tuple if it takes several."""
        return self.read(index)

    def check_channels(self, wanted: int) -> None:
        if (channels := len(self[0])) != wanted:
            advice = f"; {CHANNELS_LAST}" if self.grid[1] == wanted else ""
            raise InputError(f"the head takes {wanted} channels, but {self.label} has {channels}{advice}")

    def check_layout(self) -> None:
        """For when no head or grid says which axis holds the channels."""
        channels, rows, columns = self[0].shape
        if not self.names and (columns > max(channels, rows) or channels == rows != columns):
            raise InputError(
                f"{self.label} is {[len(self), channels, rows, columns]}, which is ambiguous: {CHANNELS_LAST}; "
                f"if it does have {channels} channels, say so with --grid {rows}x{columns}"
            )


def fingerprint(image: np.ndarray, precision: type = np.float32) -> str:
    """Tells images apart, whichever float type their features came in. Empty for a constant, which is no image."""
    image = image[0] if isinstance(image, tuple) else image
    with np.errstate(over="ignore"):
        sample: np.ndarray = image.ravel()[:: max(1, image.size // 4096) | 1].astype(precision)
    return hashlib.sha256(sample.tobytes()).hexdigest()[:16] if sample.min() < sample.max() else ""


def is_folder(source: object) -> bool:
    return isinstance(source, str | PathLike) and Path(source).is_dir()


def is_image_folder(source: object) -> bool:
    return is_folder(source) and not Path(str(source), INDEX).exists()


def open_features(source: FeaturesLike, grid: ir.Grid | None, default_grid: ir.Grid | None = None) -> Features:
    """`grid`, if given, must be the data's. Tokens are laid out on it, or else on `default_grid` if they fill that."""
    if not isinstance(source, str | PathLike):
        array = as_array(source)
        features = _from_array("the features", lambda: array, grid, default_grid)
    elif (path := Path(source)).is_dir():
        features = _from_cache(path)
    elif path.suffix.lower() in ARCHIVES:
        tensor = _load_tensor(path)
        features = _from_array(str(path), lambda: tensor, grid, default_grid)
    else:
        # Mapped anew for each image, so that pages already read do not count as this process's memory.
        features = _from_array(str(path), lambda: map_array(path), grid, default_grid)
    if not features.count:
        raise InputError(f"{features.label} holds no images")
    own = "{}x{}".format(*features.grid)
    if grid and features.grid != grid:
        advice = f"use features of that grid, or make the head for {own}"
        is_turned = not features.names and features[0].shape[:2] == grid
        raise InputError(
            f"{features.label} has a {own} grid, not {grid[0]}x{grid[1]}; {CHANNELS_LAST if is_turned else advice}"
        )
    if max(features.grid) > MAX_GRID_SIDE:
        raise InputError(f"{features.label} has a {own} grid, and the limit is {MAX_GRID_SIDE} a side; {CHANNELS_LAST}")
    return features


def find_images(
    folder: Path, sizes: Mapping[str, Size | None], limit: int | None, lenient: bool
) -> Callable[[Preprocessing], Features]:
    """The images named in `sizes`, else all; `folder` may be one image. The result prepares them for a model."""
    if not folder.exists():
        raise InputError(f"there is no folder or image {folder}")
    if folder.is_file():
        folder, names = folder.parent, [folder.name]
    else:
        names = (list(sizes) if sizes else list_images(folder))[:limit]
    missing = [name for name in names if not os.path.isfile(folder / name)]  # noqa: PTH113, a name may be too long
    if missing and (not lenient or missing == names):
        raise InputError(f"the image {missing[0]} is not in {folder}")

    def size(index: int) -> Size:
        return sizes.get(names[index]) or image_size(folder / names[index])

    def prepared(steps: Preprocessing) -> Features:
        def read(index: int, view: View | None = None) -> np.ndarray:
            image = open_image(folder / names[index], sizes.get(names[index]))
            return preprocess(view.render(image) if view else image, asdict(steps))

        found = Features(str(folder), len(names), read, steps.size[::-1], names, size, folder, read_view=read)
        return replace(found, file_hash=lambda index: sha256(folder / names[index]), is_stored=False)

    return prepared


def from_pixels(pixels: Features, run: Callable[[np.ndarray], np.ndarray]) -> Features:
    """Reading an image runs a backbone."""

    @lru_cache(maxsize=KEPT_IMAGES)
    def read(index: int, view: View | None = None) -> np.ndarray:
        assert pixels.names and pixels.read_view
        image = pixels.read_view(index, view) if view else pixels[index]
        with prefixed(pixels.names[index]):
            return as_stored(run(image))

    return replace(pixels, read=read, read_view=read, pixels=pixels)


def _from_cache(folder: Path) -> Features:
    index = read_index(folder)
    if missing := sum(not all(map(Path.exists, view_paths(folder, index, row))) for row in index.images):
        raise InputError(
            f"the cache {folder} lacks {missing} of its images; run `hcompile features` again to finish it"
        )

    channels = cache(lambda: map_array(row_path(folder, index.images[0])).shape[:1])

    def views(position: int) -> list[View]:
        row = index.images[position]
        return [view for number in range(row.views) if (view := index.view(row, number))]

    def read(position: int, view: View | None = None) -> np.ndarray:
        path = row_path(folder, index.images[position], view)
        image = map_array(path)
        if image.shape != (*channels(), *index.grid) or image.dtype != np.float16:
            raise InputError(f"{path} does not fit its cache; delete it and run `hcompile features` again")
        return np.array(image)

    names, sizes = [row.name for row in index.images], [row.size for row in index.images]
    return Features(
        str(folder),
        len(names),
        read,
        index.grid,
        names,
        sizes.__getitem__,
        folder / index.folder,
        lambda: index.record,
        lambda row: index.images[row].sha256,
        views=views,
        read_view=read,
    )


def _from_array(label: str, array: Callable[[], Any], grid: ir.Grid | None, default_grid: ir.Grid | None) -> Features:
    shape, dtype = array().shape, array().dtype
    if len(shape) not in (3, 4) or dtype.kind != "f" or not all(shape[1:]):
        raise InputError(f"{label} must be floats [N, C, H, W] or tokens [N, L, C], not {dtype} {list(shape)}")
    features = Features(label, shape[0], lambda index: np.array(array()[index]), shape[2:])
    if len(shape) == 4:
        return features
    # A head made for an oblong grid is no reason to guess a square one.
    is_known = default_grid and (math.prod(default_grid) == shape[1] or default_grid[0] != default_grid[1])
    rows, columns = (known := grid or (default_grid if is_known else None)) or (math.isqrt(shape[1]),) * 2
    if rows * columns != shape[1]:
        raise InputError(
            f"{label} is {list(shape)}: as tokens [N, L, C], its {shape[1]} do not fill a {rows}x{columns} grid; "
            "drop any class token, or make the head for their own --grid, or save [N, C, H, W]"
        )
    if not known:
        complain(
            f"the {shape[1]} tokens of {label} are taken as a {rows}x{columns} grid; if that is wrong, give --grid"
        )
    return replace(features, read=lambda index: features[index].T.reshape(-1, rows, columns), grid=(rows, columns))


def map_array(path: Path) -> np.ndarray:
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
