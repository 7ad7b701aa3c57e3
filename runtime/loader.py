"""A compiled head, ready to call."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from hcompile.compiler.ir.interpreter import Outputs
from hcompile.errors import InputError, RangeError, SetupError, refuse_unused
from hcompile.runtime.arrays import as_array, as_float32
from hcompile.runtime.artifact import Program, check_unaltered, read_artifact
from hcompile.targets import get_target
from hcompile.targets.base import RunOptions
from hcompile.targets.support import start


def load(folder: str | PathLike[str], *, threads: int | None = None, stock_models: bool = False) -> "CompiledHead":
    """Start an emitted folder in its target's own runtime. A Lava or C folder holds code, which this runs."""
    return CompiledHead(Path(folder), RunOptions(threads, stock_models))


class CompiledHead:
    def __init__(self, folder: Path, options: RunOptions) -> None:
        self.program = read_artifact(folder)
        check_unaltered(folder, self.program.manifest)
        target = get_target(self.program.manifest.target)
        if options.stock_models and not hasattr(target, "second_runtime"):
            refuse_unused("stock_models", f"{folder} is not a Lava network")
        self.class_names = self.program.class_names
        self.decoder = self.program.decoder()
        self._runner = start(self.program.manifest.target, folder, self.program.graph, options)
        self._closed = False

    def __call__(self, features: ArrayLike, names: Sequence[str] | None = None) -> Outputs:
        """Features [N, C, H, W] to class logits [N, L, K], box logs [N, L, 4] and centerness logits [N, L]."""
        if self._closed:
            raise InputError("this head is closed; load it again")
        batch = _float_features(self.program, features)
        # A runner that finds each channel's extremes as it reads them saves a pass as long as its own.
        if len(batch) and (with_extremes := getattr(self._runner, "with_extremes", None)):
            outputs, extremes = with_extremes(batch)
            _check_range(self.program, batch, names, extremes)
            return outputs
        if len(batch):
            _check_range(self.program, batch, names)
            return self._runner(batch)
        empty = np.zeros((0, len(self.decoder.centres), self.program.class_count + 5), np.float32)
        return empty[..., 5:], empty[..., 1:5], empty[..., 0]

    def detect(
        self, features: ArrayLike, sizes: Sequence[tuple[int, int]], names: Sequence[str] | None = None
    ) -> list[np.ndarray]:
        """For each image, given its (width, height): rows of x1, y1, x2, y2, score and class index."""
        if not all(np.shape(size) == (2,) and min(size) > 0 for size in sizes):
            raise InputError("each size must be a width and a height above 0")
        classes, boxes, centerness = self(features, names)
        if len(sizes) != len(classes):
            raise InputError(f"there are {len(sizes)} sizes for {len(classes)} images")
        return [self.decoder(classes[k], boxes[k], centerness[k], *size) for k, size in enumerate(sizes)]

    def close(self) -> None:
        self._closed = True
        self._runner.close()

    def __enter__(self) -> "CompiledHead":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def check_shape(program: Program, shape: Sequence[int]) -> None:
    """`shape` is one image's."""
    if tuple(shape) != program.feature_shape:
        wanted, found = (" x ".join(map(str, each)) for each in (program.feature_shape, shape))
        raise SetupError(f"the head takes features of {wanted} (channels, rows, columns), but these are {found}")


def checked_features(program: Program, features: ArrayLike, names: Sequence[object] | None = None) -> np.ndarray:
    batch = _float_features(program, features)
    _check_range(program, batch, names)
    return batch


def _float_features(program: Program, features: ArrayLike) -> np.ndarray:
    batch = as_array(features)
    if batch.ndim != 4 or batch.dtype.kind not in "fiu":
        raise InputError(f"features must be numbers of shape [N, C, H, W], not {batch.dtype} {list(batch.shape)}")
    check_shape(program, batch.shape[1:])
    return as_float32(batch)


def _check_range(
    program: Program, batch: np.ndarray, names: Sequence[object] | None, extremes: np.ndarray | None = None
) -> None:
    form = program.input_format
    for k, (name, image) in enumerate(zip(names or range(len(batch)), batch, strict=True)):
        if violation := form.objection(image, None if extremes is None else extremes[k]):
            if not np.isfinite(image).all():
                raise InputError(f"the features of image {name} {violation}")
            remedy = "" if form.max_exponent else "; calibrate on features like these, or compile without --calib"
            raise RangeError(f"the features of image {name} {violation}{remedy}")
