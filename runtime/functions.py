"""A user's own decoder. It runs only where the user names it."""

import runpy
from pathlib import Path
from typing import Any

from hcompile.errors import InputError, blaming
from hcompile.runtime.decode import DecodingFunction


def load_function(decoder: str | DecodingFunction) -> tuple[DecodingFunction, Path | None]:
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

    def guarded(*outputs: Any) -> Any:
        with blaming(InputError, "the decoder failed"):
            return function(*outputs)

    return guarded, file
