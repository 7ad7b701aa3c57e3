"""Users' arrays as the float32 that heads take."""

from typing import Any

import numpy as np

from hcompile.errors import reading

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
    if values.dtype == np.float16 and values.size and LEAST_HALF * EXPONENT_GAP:
        bits = np.left_shift(values.view(np.int16), 13, dtype=np.int32, order="C")
        bits &= SIGN_AND_MAGNITUDE
        widened = np.multiply(bits.view(np.float32), EXPONENT_GAP, out=bits.view(np.float32))
        if max(widened.max(), -widened.min()) < 2**16:  # infinity and NaN land above
            return widened
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(values, np.float32)
