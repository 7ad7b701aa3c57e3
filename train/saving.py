"""Heads to checkpoints that compile with no further options, and back."""

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
from PIL import Image
from torch import nn

from hcompile.compiler.frontend.checkpoint import read_checkpoint, write_checkpoint
from hcompile.compiler.frontend.exported.calls import Exported
from hcompile.compiler.frontend.tracing import trace
from hcompile.data.leakage import record_images
from hcompile.errors import InputError
from hcompile.files import sha256
from hcompile.heads.base import BuiltInHead
from hcompile.outputs import replacing_file
from hcompile.provenance import Provenance
from hcompile.settings import Settings
from hcompile.terminal import complain
from hcompile.train.examples import Examples
from hcompile.train.plots import SOFTWARE
from hcompile.train.ranges import largest_value

SUFFIXES = (".pt", ".pth")
ALWAYS_RECORDED = ("grid", "stride", "letterbox", "box_form", "box_units")


def check_output(path: Path, command: str, plot: Path | None = None) -> None:
    """Before the work: only an earlier result of the same command may be replaced."""
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"the checkpoint's name must end in {' or '.join(SUFFIXES)}, unlike {path}")
    for file, is_ours in (
        (path, lambda: _training_of(path).get("command") == command),
        (plot, lambda: _is_our_plot(plot)),
    ):
        if file and file.exists() and not is_ours():
            raise InputError(f"{file} is there, and `hcompile {command}` did not write it; move it, or use another -o")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"cannot write into {path.parent}")


def save_head(
    path: Path,
    head: nn.Module,
    examples: Examples,
    settings: Settings,
    training: Mapping[str, Any],
    parent: Provenance | None = None,
    notes: Sequence[str] = (),
) -> None:
    """`examples` are those that it learned from, and `parent` is of a head that it started from.

    A head that its tensors alone do not describe is saved with its traced program.
    """
    defaults, training, parent = Settings(), {**training, "data": examples.digest()}, parent or Provenance()
    provenance = Provenance(
        notes=list(notes),
        backbone=parent.backbone or examples.features.record,
        training_images=record_images(examples.hashes, parent.training_images),
        largest_value=max(largest_value(head, examples), parent.largest_value or 0),
    )
    record = {
        name: value
        for name, value in msgspec.structs.asdict(settings).items()
        if name in ALWAYS_RECORDED or value != getattr(defaults, name)
    }
    program = _program_of(head, examples)
    if isinstance(head, BuiltInHead):
        training["layout"] = msgspec.to_builtins(head.layout)
    record |= {"class_names": examples.class_names, "category_ids": examples.category_ids, "training": training}
    record["provenance"] = msgspec.to_builtins(provenance)
    if path.exists() and any(_training_of(path).get(key) != training.get(key) for key in ("data", "from")):
        with replacing_file(kept := path.with_stem(f"{path.stem}.{sha256(path)[:8]}")) as draft:
            shutil.copy2(path, draft)
        complain(f"the earlier {path} was made from other data, so it is kept as {kept}")
    write_checkpoint(path, head.state_dict(), record, program=program)


def _program_of(head: nn.Module, examples: Examples) -> Exported | None:
    if isinstance(head, BuiltInHead) and head.layout.is_standard:
        return None
    program = trace(head, (examples.channels, *examples.features.grid))
    if isinstance(head, BuiltInHead) and head.ANY_GRID:
        program.listing.inputs[0].shape[2:] = None, None
    return program


def save_plot(path: Path, picture: bytes) -> None:
    with replacing_file(path) as draft:
        draft.write_bytes(picture)


def _training_of(path: Path) -> dict[str, Any]:
    try:
        return read_checkpoint(path).training
    except InputError:
        return {}


def _is_our_plot(path: Path | None) -> bool:
    try:
        with Image.open(str(path)) as picture:
            return picture.info.get("Software") == SOFTWARE
    except OSError:
        return False
