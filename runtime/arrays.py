"""Users' arrays as heads and networks take them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hcompile.compiler.ir.host import TensorSpec
from hcompile.errors import InputError, SetupError, reading

BLOCK = 1 << 16  # values, which stay in the processor's cache between the passes
SIGN_AND_MAGNITUDE = np.int32(-0x70000001)  # clears the three copies of the sign that widening leaves
EXPONENT_GAP = np.float32(2.0 ** (127 - 15))
LEAST_HALF = np.int32(1 << 13).view(np.float32)


def as_array(features: Any) -> np.ndarray:
    """From a torch tensor too, wherever it lies, without importing torch."""
    if hasattr(features, "detach"):
        features = features.detach().cpu()
        features = features.float() if str(features.dtype) == "torch.bfloat16" else features
    with reading("the features", TypeError):
        return np.asarray(features)


def as_input(values: Any, spec: TensorSpec) -> np.ndarray:
    """Any number of images, in the input's own type."""
    array, sides = as_array(values), spec.shape[1:]
    if array.shape[1:] != sides or not array.ndim:
        advice = "; add an axis for the batch, with x[None]" * (array.shape == sides)
        if len(sides) == 3 and array.shape[1:] in ((*sides[1:], sides[0]), (sides[2], *sides[:2])):
            advice = f"; put the channels {'before' if spec.channels_first else 'after'} the rows and columns"
        wanted = ", ".join(map(str, sides))
        raise SetupError(f"the input {spec.name} has the shape [N, {wanted}], not {list(array.shape)}{advice}")
    if array.dtype.kind not in ("iu" if spec.dtype == "uint8" else "fiu"):
        advice = "; give the pixels from 0 to 255, without normalising them" * (spec.dtype == "uint8")
        raise SetupError(f"the input {spec.name} is {spec.dtype}, not {array.dtype}{advice}")
    if spec.dtype == "uint8" != array.dtype.name and array.size and not 0 <= array.min() <= array.max() <= 255:
        raise InputError(f"the input {spec.name} is uint8, but these values span {array.min()} to {array.max()}")
    with np.errstate(over="ignore"):
        return as_float32(array) if spec.dtype == "float32" else np.ascontiguousarray(array, spec.dtype)


def as_batch(images: Sequence[Any]) -> list[np.ndarray]:
    """An array for each input. An image of a model with several is a tuple."""
    return [np.stack(each) for each in zip(*(x if isinstance(x, tuple) else (x,) for x in images), strict=True)]


def of_image(outputs: Sequence[np.ndarray], index: int, count: int) -> tuple[np.ndarray, ...]:
    """One of `count` images' share of each output, without the batch axis if there is one."""
    return tuple(y[index] if len(y) == count else np.split(y, count)[index] for y in outputs)


def as_float32(values: np.ndarray) -> np.ndarray:
    """numpy's own cast from float16 takes longer than a head does, and moving the bits is several times faster."""
    # The bits pass through float32 subnormals, which a library may have told the processor to flush.
    if values.dtype == np.float16 and LEAST_HALF * EXPONENT_GAP:
        halves, widened = values.reshape(-1).view(np.int16), np.empty(values.size, np.float32)
        if all(_widen(halves[at : at + BLOCK], widened[at : at + BLOCK]) for at in range(0, values.size, BLOCK)):
            return widened.reshape(values.shape)
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(values, np.float32)


def _widen(halves: np.ndarray, widened: np.ndarray) -> bool:
    """Returns whether all were finite: infinity and NaN land just above the largest float16."""
    bits = widened.view(np.int32)
    bits[:] = halves
    bits <<= 13
    bits &= SIGN_AND_MAGNITUDE
    widened *= EXPONENT_GAP
    return max(widened.max(), -widened.min()) < 2**16
