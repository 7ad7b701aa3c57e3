"""A compiled model, ready to call."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hcompile.compiler.ir.interpreter import Outputs
from hcompile.compiler.ir.ranges import output_shapes
from hcompile.errors import InputError, RangeError, SetupError, refuse_unused
from hcompile.runtime.arrays import as_array, as_float32, as_input, of_image
from hcompile.runtime.artifact import Program, check_unaltered, read_artifact
from hcompile.runtime.decode import DecodingFunction
from hcompile.runtime.user_decoder import load_function
from hcompile.targets import get_target
from hcompile.targets.base import RunOptions
from hcompile.targets.support import start


def load(
    folder: str | PathLike[str],
    *,
    threads: int | None = None,
    stock_models: bool = False,
    decoder: str | DecodingFunction | None = None,
) -> "CompiledHead":
    """Start an emitted folder in its target's own runtime. A Lava or C folder holds code, which this runs."""
    return CompiledHead(Path(folder), RunOptions(threads, stock_models), decoder)


def with_function(program: Program, decoder: str | DecodingFunction | None) -> Program:
    """A folder that was compiled with a decoder of the user's own has to be given it again."""
    decoding, own = program.manifest.decoding, program.manifest.settings.decoder
    if decoder is not None and decoding and decoding.box_coding == "function":
        return replace(program, function=load_function(decoder, decoding.class_count)[0])
    if decoder not in (None, own):
        refuse_unused("decoder", f"the model is already compiled, {f'with {own}' if own else 'without one'}")
    return program


class CompiledHead:
    def __init__(self, folder: Path, options: RunOptions, decoder: str | DecodingFunction | None = None) -> None:
        program = read_artifact(folder)
        check_unaltered(folder, program.manifest)
        self.program = with_function(program, decoder)
        target = get_target(self.program.manifest.target)
        if options.stock_models and not hasattr(target, "second_runtime"):
            refuse_unused("stock_models", f"{folder} is not a Lava network")
        self.class_names = self.program.class_names
        self._runner = start(self.program.manifest.target, folder, self.program.graph, options)
        form = self.program.input_formats[0]
        self._usual_peaks = None if form.max_exponent else form.usual_peaks()
        self._closed = False

    @cached_property
    def decoder(self) -> Any:
        return self.program.decoder()

    def __call__(self, features: Any, *more: ArrayLike, names: Sequence[str] | None = None) -> Outputs:
        """A network takes its own inputs, and gives its own outputs.

        A head goes from features [N, C, H, W] to class logits [N, L, K], box logs [N, L, 4] and centerness [N, L].
        """
        if self._closed:
            raise InputError("this head is closed; load it again")
        program = self.program
        inputs = _as_inputs(program, features, more)
        if not len(inputs[0]):
            shapes = output_shapes(program.graph).values()
            empty = (np.zeros((0, *spec.shape[1:]), spec.dtype) for spec in program.manifest.outputs)
            return tuple(empty) or tuple(np.zeros((0, *shape), np.float32) for shape in shapes)
        # A runner that finds each channel's extremes as it reads them saves a pass as long as its own.
        with_extremes = getattr(self._runner, "with_extremes", None)
        if with_extremes and len(inputs) == 1 and inputs[0].dtype == np.float32:
            outputs, extremes = with_extremes(inputs[0])
            if not self._is_usual(extremes):
                _check_range(program, inputs, names, extremes)
            return outputs
        _check_range(program, inputs, names)
        return self._runner(*inputs)

    def _is_usual(self, extremes: np.ndarray) -> bool:
        """Settles most calls in a few steps. The whole check takes a tenth as long as a small network."""
        if len(extremes) > 1 or not self._usual_peaks:
            return False
        peaks, (lower, upper) = np.abs(extremes[0]), self._usual_peaks
        return bool(np.count_nonzero(peaks <= upper) == peaks.size and np.count_nonzero(peaks >= lower))

    def detect(
        self, features: Any, sizes: Sequence[tuple[int, int]], names: Sequence[str] | None = None
    ) -> list[np.ndarray]:
        """For each image, given its (width, height): rows of x1, y1, x2, y2, score and class index."""
        if not all(np.shape(size) == (2,) and min(size) > 0 for size in sizes):
            raise InputError("each size must be a width and a height above 0")
        decoder, inputs = self.decoder, _as_inputs(self.program, features)
        if len(sizes) != len(inputs[0]):
            raise InputError(f"there are {len(sizes)} sizes for {len(inputs[0])} images")
        outputs = self(*inputs, names=names)
        return [decoder.decode(of_image(outputs, k, len(sizes)), size) for k, size in enumerate(sizes)]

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


def checked_inputs(program: Program, given: Sequence[ArrayLike], names: Sequence[object]) -> list[np.ndarray]:
    inputs = _as_inputs(program, given[0], given[1:])
    _check_range(program, inputs, names)
    return inputs


def _as_inputs(program: Program, first: Any, more: Sequence[Any] = ()) -> list[np.ndarray]:
    """Several may come one by one, in a list, or in a dict by name."""
    specs, given = program.inputs, [first, *more]
    if isinstance(first, Mapping) and not more:
        given = [first[spec.name] for spec in specs] if first.keys() == {spec.name for spec in specs} else []
    elif isinstance(first, list | tuple) and first and getattr(first[0], "ndim", 0) == len(specs[0].shape):
        given = [*first, *more]
    if len(given) != len(specs):
        raise InputError(f"give an array for each input of the model: {', '.join(spec.name for spec in specs)}")
    if program.is_head:
        return [_float_features(program, given[0])]
    inputs = [as_input(x, spec) for x, spec in zip(given, specs, strict=True)]
    if len(set(map(len, inputs))) > 1:
        raise InputError(f"the inputs hold different numbers of images: {[len(x) for x in inputs]}")
    return inputs


def _float_features(program: Program, features: ArrayLike) -> np.ndarray:
    batch = as_array(features)
    if batch.ndim != 4 or batch.dtype.kind not in "fiu":
        raise InputError(f"features must be numbers of shape [N, C, H, W], not {batch.dtype} {list(batch.shape)}")
    check_shape(program, batch.shape[1:])
    return as_float32(batch)


def _check_range(
    program: Program, inputs: list[np.ndarray], names: Sequence[object] | None, extremes: np.ndarray | None = None
) -> None:
    steps = program.manifest.preprocessing
    for spec, form, batch in zip(program.inputs, program.input_formats, program.graph.as_maps(inputs), strict=True):
        if spec.dtype == "uint8":
            continue
        for k, (name, image) in enumerate(zip(names or range(len(batch)), batch, strict=True)):
            if not (violation := form.objection(image, None if extremes is None else extremes[k])):
                continue
            what = f"the {'features' if program.is_head else f'values of the input {spec.name}'} of image {name}"
            if not np.isfinite(image).all():
                raise InputError(f"{what} {violation}")
            is_within = form.floor.max() <= image.min() <= image.max() <= form.ceiling.min()
            if is_within and steps and steps.could_give(image):
                continue  # a dark picture
            remedy = "" if form.max_exponent else "; calibrate on features like these, or compile without --calib"
            if remedy and not program.is_head:
                remedy = "; prepare them as the calibration data was, or calibrate on data like them"
            raise RangeError(f"{what} {violation}{remedy}")
