"""A network's own inputs, from arrays or from a .npy or .npz file."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hcompile.compiler.ir.host import TensorSpec
from hcompile.data.features import ARCHIVES, Features, FeaturesLike, map_array
from hcompile.errors import InputError, prefixed
from hcompile.runtime.arrays import as_array, as_input


class Arrays(NamedTuple):
    label: str
    by_name: dict[str | int, Callable[[], np.ndarray]]  # or by position

    @property
    def shapes(self) -> dict[str | int, tuple[int, ...]]:
        """For one image."""
        return {name: (1, *array().shape[1:]) for name, array in self.by_name.items()}

    def ordered(self, names: Sequence[str]) -> "Arrays":
        """For inputs of these names. Other names leave only the order to go by, so the shapes must differ."""
        if self.by_name.keys() >= set(names):
            return Arrays(self.label, {name: self.by_name[name] for name in names})
        is_named = any(isinstance(key, str) and not key.startswith("arr_") for key in self.by_name)
        if len(self.by_name) != len(names) or (is_named and len(set(self.shapes.values())) < len(names)):
            found = ", ".join(map(str, self.by_name)) if is_named else len(self.by_name)
            raise InputError(
                f"the model takes the inputs {', '.join(names)}, but the arrays of {self.label} are {found}; "
                "give a .npz file with an array of each of those names"
            )
        return self


def open_arrays(source: FeaturesLike) -> Arrays:
    """A list of batches holds several inputs, and a list of images one."""
    label, content = "the data", source
    if isinstance(source, str | PathLike):
        if (path := Path(source)).suffix.lower() not in ARCHIVES:
            return Arrays(str(path), {0: partial(map_array, path)})
        from hcompile.compiler.frontend.tensorfile import load_safely

        label, content = str(path), load_safely(path, "data")  # type: ignore[assignment]
    if isinstance(content, Mapping):
        named: dict[Any, Any] = dict(content)
    elif isinstance(content, tuple) or (isinstance(content, list) and all(getattr(x, "ndim", 0) == 4 for x in content)):
        named = dict(enumerate(content))
    else:
        named = {0: content}
    if not named:
        raise InputError(f"{label} holds no arrays")
    return Arrays(label, {name: partial(np.asarray, as_array(array)) for name, array in named.items()})


def open_inputs(arrays: Arrays, specs: Sequence[TensorSpec]) -> Features:
    label, by_name = arrays.ordered([spec.name for spec in specs])
    pairs = list(zip(by_name.values(), specs, strict=True))
    with prefixed(label):
        for array, spec in pairs:
            as_input(np.atleast_1d(array())[:1], spec)
    counts = {len(array()) for array, _ in pairs}
    if len(counts) > 1 or not min(counts):
        raise InputError(f"{label} holds no images" if len(counts) == 1 else f"the arrays of {label} differ in length")

    def read(index: int) -> np.ndarray | tuple[np.ndarray, ...]:
        with prefixed(label):
            image = tuple(as_input(np.array(array()[index][None]), spec)[0] for array, spec in pairs)
        return image if len(image) > 1 else image[0]

    return Features(label, counts.pop(), read, (1, 1))
