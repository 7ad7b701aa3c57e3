"""Reads a checkpoint's tensors and recorded settings, without running any code that it holds."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch

from hcompile.compiler.frontend.exported.archive import is_archive, read_archive
from hcompile.compiler.frontend.exported.calls import Exported, Listing
from hcompile.compiler.frontend.tensorfile import load_safely
from hcompile.compiler.frontend.weights import find_weights
from hcompile.errors import InputError, prefixed, reading
from hcompile.files import sha256
from hcompile.outputs import replacing_file
from hcompile.provenance import Provenance

FORMAT_VERSION = 2
RECORD_KEY = "hcompile"
MAX_VALUES = 2**25


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    sha256: str
    tensors: dict[str, np.ndarray]
    settings: dict[str, Any] = field(default_factory=dict)
    class_names: list[str] | None = None
    category_ids: list[int] | None = None
    training: dict[str, Any] = field(default_factory=dict)
    program: Exported | None = None  # the head's forward pass, where its layout is not a known one
    provenance: Provenance = field(default_factory=Provenance)


class _Record(msgspec.Struct):
    """All else in the record is a setting."""

    format_version: int = 1
    class_names: list[str] | None = None
    category_ids: list[int] | None = None
    training: dict[str, Any] = {}
    program: tuple[str, dict[str, Any]] | None = None
    provenance: Provenance = Provenance()


def read_checkpoint(path: Path) -> Checkpoint:
    if path.suffix.lower() == ".onnx":
        raise InputError(f"{path} is an ONNX model, and this command takes only the checkpoint of a head")
    if path.suffix.lower() == ".pt2" or is_archive(path):
        program = read_archive(path, path)
        return Checkpoint(path, sha256(path), _to_arrays(program.tensors, path), program=program)
    content = load_safely(path, "checkpoint")
    if not isinstance(content, Mapping):
        raise InputError(f"{path} holds a {type(content).__name__}, not a state dict")
    fields = content.get(RECORD_KEY, {})
    if not isinstance(fields, Mapping) or fields.get("format_version", 1) not in (1, FORMAT_VERSION):
        raise InputError(f"{path}: its {RECORD_KEY!r} entry is not a dict of settings in format 1 or {FORMAT_VERSION}")
    with reading(f"the {RECORD_KEY!r} entry of {path}", msgspec.MsgspecError):
        record = msgspec.convert(fields, _Record)
        listing = record.program and _read_listing(record.program[0], record.format_version)
        if record.program and not all(isinstance(each, torch.Tensor) for each in record.program[1].values()):
            raise ValueError("its program's constants are not tensors")
    if record.program:
        _to_arrays(record.program[1], path)  # for its checks
    with prefixed(path):
        state, notes = find_weights({key: value for key, value in content.items() if key != RECORD_KEY})
    return Checkpoint(
        path,
        sha256(path),
        _apply_pruning_masks(_to_arrays(state, path), path),
        {key: value for key, value in fields.items() if key not in _Record.__struct_fields__ and value is not None},
        record.class_names or None,
        record.category_ids,
        record.training,
        Exported(listing, record.program[1]) if record.program and listing else None,
        msgspec.structs.replace(record.provenance, notes=[*record.provenance.notes, *notes]),
    )


def _read_listing(text: str, version: int) -> Listing:
    fields = msgspec.json.decode(text, type=dict)
    if version == 1:  # it held one `input`, and that input's `shape`
        fields.setdefault("inputs", [{"name": fields.get("input"), "shape": fields.get("shape")}])
    return msgspec.convert(fields, Listing)


def write_checkpoint(
    path: Path, state: Mapping[str, torch.Tensor], record: Mapping[str, Any], program: Exported | None = None
) -> None:
    """`record` holds settings, and may hold `class_names`, `category_ids`, `training` and `provenance`."""
    fields = {"format_version": FORMAT_VERSION, **record}
    if program:
        fields["program"] = (msgspec.json.encode(program.listing).decode(), dict(program.tensors))
    with replacing_file(path) as draft, draft.open("wb") as file:
        torch.save({"state_dict": dict(state), RECORD_KEY: fields}, file)


def _to_arrays(state: dict[str, torch.Tensor], path: Path) -> dict[str, np.ndarray]:
    # A sparse or repeated tensor is far larger than its file.
    if sum(tensor.numel() for tensor in state.values()) > MAX_VALUES:
        raise InputError(f"{path} holds more than {MAX_VALUES:,} values, far beyond any head; save the head alone")
    arrays = {}
    for name, tensor in state.items():
        if tensor.is_complex() or tensor.is_meta or tensor.is_quantized:
            raise InputError(f"{path}: tensor {name} does not hold plain real numbers")
        arrays[name] = tensor.detach().to_dense().double().numpy()
        if not (np.abs(arrays[name]) <= np.finfo(np.float32).max).all():
            raise InputError(f"{path}: tensor {name} holds NaN, infinity or values beyond float32")
    return arrays


def _apply_pruning_masks(arrays: dict[str, np.ndarray], path: Path) -> dict[str, np.ndarray]:
    """torch.nn.utils.prune keeps `x` as `x_orig` and `x_mask`."""
    for name in [name.removesuffix("_orig") for name in arrays if name.endswith("_orig")]:
        original, mask = arrays.pop(f"{name}_orig"), arrays.pop(f"{name}_mask", None)
        if mask is None or mask.shape != original.shape:
            raise InputError(f"{path}: tensor {name}_orig has no {name}_mask of its shape")
        arrays[name] = original * mask + 0.0
    return arrays
