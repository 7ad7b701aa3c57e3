"""Reads a checkpoint's tensors and recorded settings, without running any code that it holds."""

import argparse
import pickle
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PosixPath
from typing import Any

import numpy as np
import safetensors.torch
import torch

from hcompile.errors import InputError, reading
from hcompile.files import sha256

FORMAT_VERSION = 1
RECORD_KEY = "hcompile"
CONTAINERS = ("state_dict", "model_state_dict", "head_state_dict", "head", "model", "module")
MAX_NESTING = 8


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    sha256: str
    tensors: dict[str, np.ndarray]
    settings: dict[str, Any] = field(default_factory=dict)
    class_names: list[str] | None = None


def read_checkpoint(path: Path) -> Checkpoint:
    content = load_safely(path, "checkpoint")
    if not isinstance(content, Mapping):
        raise InputError(f"{path} holds a {type(content).__name__}, not a state dict")
    record = content.get(RECORD_KEY, {})
    if not isinstance(record, Mapping) or record.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise InputError(f"{path}: its {RECORD_KEY!r} entry is not a dict of settings in format {FORMAT_VERSION}")
    settings = {key: value for key, value in record.items() if key not in ("format_version", "class_names")}
    names = record.get("class_names")
    if names is not None and not (isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)):
        raise InputError(f"{path}: its class_names are not a list of text")
    tensors = _apply_pruning_masks(_to_arrays(_find_state(content, path), path), path)
    return Checkpoint(path, sha256(path), tensors, settings, list(names) if names else None)


def load_safely(path: Path, what: str) -> object:
    with reading(f"the {what} {path}"), path.open("rb") as file:
        start = file.read(64)
    if not start:
        raise InputError(f"the {what} {path} is empty")
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the {what}; fetch it with `git lfs pull`")
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        if path.suffix.lower() == ".npz":
            with np.load(path) as arrays:
                return {name: torch.from_numpy(array) for name, array in arrays.items()}
        with torch.serialization.safe_globals(_inert_types()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged archive can fail anywhere in these readers
        found = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        if found:
            raise InputError(
                f"{path} holds a pickled {found[1]}, and loading that would run its code; "
                "save the weights alone, with torch.save(head.state_dict(), path)"
            ) from error
        raise InputError(f"{path} is damaged, truncated or not a {what} file; copy or save it again") from error


def _inert_types() -> list[Any]:
    """Plain data that training scripts save beside the weights."""
    rebuilders = [np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]]
    dtypes = [type(np.dtype(code)) for code in "?bBhHiIlLqQefd"]
    return [argparse.Namespace, PosixPath, np.ndarray, np.dtype, *rebuilders, *dtypes]


def _find_state(content: Mapping[Any, Any], path: Path) -> dict[str, torch.Tensor]:
    for _ in range(MAX_NESTING):
        inner = next((content[key] for key in CONTAINERS if isinstance(content.get(key), Mapping)), None)
        if inner is None:
            break
        content = inner
    state = {str(name): value for name, value in content.items() if isinstance(value, torch.Tensor)}
    if not state:
        raise InputError(f"{path} holds no tensors, at its top or under {', '.join(CONTAINERS)}")
    return state


def _to_arrays(state: dict[str, torch.Tensor], path: Path) -> dict[str, np.ndarray]:
    arrays = {}
    for name, tensor in state.items():
        if tensor.is_complex() or tensor.is_meta or tensor.is_quantized:
            raise InputError(f"{path}: tensor {name} does not hold plain real numbers")
        arrays[name] = tensor.detach().to_dense().double().numpy()
        if not np.isfinite(arrays[name]).all():
            raise InputError(f"{path}: tensor {name} holds NaN or infinity")
    return arrays


def _apply_pruning_masks(arrays: dict[str, np.ndarray], path: Path) -> dict[str, np.ndarray]:
    """torch.nn.utils.prune keeps `x` as `x_orig` and `x_mask`."""
    for name in [name.removesuffix("_orig") for name in arrays if name.endswith("_orig")]:
        original, mask = arrays.pop(f"{name}_orig"), arrays.pop(f"{name}_mask", None)
        if mask is None or mask.shape != original.shape:
            raise InputError(f"{path}: tensor {name}_orig has no {name}_mask of its shape")
        arrays[name] = original * mask + 0.0
    return arrays
