"""Opens .pt, .pth, .ckpt, .safetensors and .npz files without running any code that they hold."""

import pickle
import re
import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from hcompile.errors import InputError, reading

FREE_BYTES, MOST_EXPANSION = 256 << 20, 20  # an archive may unpack to the first, plus the second times its size
WAY_OUT = "save the weights alone, with torch.save(head.state_dict(), path), or export the head with torch.export"

MOST_CLASSES = 200  # of pickled objects, in one file


class Skipped:
    """Stands in for a pickled object, whose own class is neither imported nor run."""

    def __init__(self, *_: object) -> None: ...
    def __setstate__(self, _: object) -> None: ...

    def __setitem__(self, *_: object) -> None:
        raise pickle.UnpicklingError(f"Can only SETITEM a dict, not {type(self)}")  # torch 2.9 has no such check

    def __str__(self) -> str:
        return type(self).__name__


# torch fills only plain dicts and lists, so these stand in for their subclasses.
FILLED: dict[str, Any] = {"SETITEM": lambda *_: OrderedDict(), "append": lambda *_: [], "extend": lambda *_: []}


def load_safely(path: Path, what: str) -> object:
    with reading(f"the {what} {path}"), path.open("rb") as file:
        start = file.read(64)
    if not start:
        raise InputError(f"the {what} {path} is empty")
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the {what}; fetch it with `git lfs pull`")
    try:
        mappable = start.startswith(b"PK\x03\x04") and _check_archive(path)
        content = _load(path, mappable)
    except InputError:
        raise
    except Exception as error:  # a damaged archive can fail anywhere in these readers
        raise InputError(f"{path} {_diagnosis(str(error), what)}") from error
    if isinstance(content, Skipped):
        raise InputError(f"{path} {_diagnosis(f'GLOBAL {content}', what)}")
    return content


def _check_archive(path: Path) -> bool:
    """Returns whether its entries lie in the file as they are. torch checks neither their sizes nor their sums."""
    with zipfile.ZipFile(path) as archive:
        entries = archive.infolist()
        if (size := sum(entry.file_size for entry in entries)) > FREE_BYTES + MOST_EXPANSION * path.stat().st_size:
            raise InputError(f"{path} would unpack to {size >> 20:,} MiB; if it is meant to, save it uncompressed")
        for entry in entries:
            if entry.CRC:  # torch can be told to write none
                with archive.open(entry) as content:
                    while content.read(1 << 20):
                        pass
    return all(entry.compress_type == zipfile.ZIP_STORED for entry in entries)


def _load(path: Path, mappable: bool) -> object:
    if path.suffix.lower() == ".safetensors":
        return safetensors.torch.load_file(path)
    if path.suffix.lower() == ".npz":
        with np.load(path) as arrays:
            numbers = ((name, array) for name, array in arrays.items() if array.dtype.kind not in "US")
            return {name: torch.from_numpy(x.astype(x.dtype.newbyteorder("="), copy=False)) for name, x in numbers}
    stand_ins: dict[str, Any] = {"getattr": lambda *_: Skipped, "torch.Skipped": Skipped}  # its result may be called
    for _ in range(2 * MOST_CLASSES):
        allowed: list[Any] = [(kind, home + name) for name, kind in stand_ins.items() for home in ("", "builtins.")]
        try:
            with (
                torch.serialization.safe_globals(allowed),
                torch.sparse.check_sparse_tensor_invariants(),
                warnings.catch_warnings(),
            ):
                warnings.simplefilter("ignore")
                return torch.load(path, map_location="cpu", weights_only=True, mmap=mappable)
        except pickle.UnpicklingError as error:  # torch names one class at a time
            if found := re.search(r"GLOBAL (\S+) was not an allowed", str(error)):
                stand_ins[found[1]] = type(found[1], (Skipped,), {})
            elif found := re.search(rf"only ({'|'.join(FILLED)}).* <class '{__name__}\.(\S+)'>", str(error)):
                stand_ins[found[2]] = type(found[2], (), {"__new__": FILLED[found[1]]})
            else:
                raise
    raise InputError(f"{path} holds pickled objects of more than {MOST_CLASSES} classes; {WAY_OUT}")


def _diagnosis(complaint: str, what: str) -> str:
    if found := re.search(r"GLOBAL (\S+)", complaint):
        return f"holds a pickled {found[1]}, and loading that would run its code; {WAY_OUT}"
    if re.search("TorchScript|allow_pickle|persistent_load", complaint):
        return f"holds TorchScript or pickled objects, and loading those would run their code; {WAY_OUT}"
    if re.search("Can only build|dictionary update sequence|Unsupported operand 139", complaint):
        return f"holds a pickled object that torch's safe reader cannot skip; {WAY_OUT}"
    if "Unsupported operand 149" in complaint:  # a frame, with which later protocols begin
        return f"was pickled with a protocol that cannot be read safely; {WAY_OUT}"
    if "not in the zipfile format" in complaint:
        return (
            f"is not a {what} file in torch's zip format: it is damaged, or holds pickled objects in an older format "
            f"or protocol that this torch cannot read safely; {WAY_OUT}"
        )
    # Around the cause, torch advises loading the file unsafely.
    cause = " ".join(complaint.rpartition("WeightsUnpickler error:")[2].partition("Check the documentation")[0].split())
    return f"is damaged, truncated or not a {what} file; copy or save it again ({cause})"
