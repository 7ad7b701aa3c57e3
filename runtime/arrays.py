"""Users' arrays as the float32 that heads take."""

from typing import Any

import numpy as np

from hcompile.errors import reading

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
