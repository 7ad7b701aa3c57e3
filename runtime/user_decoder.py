"""A user's own decoder. It runs only where the user names it."""

import runpy
from pathlib import Path

import numpy as np

from hcompile.errors import InputError, blaming
from hcompile.runtime.arrays import as_array
from hcompile.runtime.decode import DecodingFunction


def load_function(decoder: str | DecodingFunction, classes: int | None = None) -> tuple[DecodingFunction, Path | None]:
    """FILE.py:FUNCTION, whose file is run as an import would run it, or a callable. Returns the file too."""
    function, file = decoder, None
    if isinstance(decoder, str):
        place, _, name = decoder.rpartition(":")
        if not (place.endswith(".py") and (file := Path(place)).is_file()):
            raise InputError(f"the decoder {decoder} should be FILE.py:FUNCTION, with a Python file that exists")
        with blaming(InputError, f"cannot run {file}"):
            function = runpy.run_path(place).get(name, "")
    if not callable(function):
        raise InputError(f"the decoder {decoder} is no function")

    def checked(*outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        with blaming(InputError, "the decoder failed"):
            boxes, scores = map(as_array, function(*outputs))
        if scores.ndim != 2 or boxes.shape != (len(scores), 4) or scores.shape[1] != (classes or scores.shape[1] or 1):
            found = f"{list(boxes.shape)} and {list(scores.shape)}"
            raise InputError(f"a decoder must return boxes [L, 4] and scores [L, {classes or 'K'}], not {found}")
        return boxes, scores

    return checked, file
