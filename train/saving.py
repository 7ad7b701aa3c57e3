"""Heads to checkpoints that compile with no further options, and back."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from PIL import Image
from torch import nn

from hcompile.compiler.frontend.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from hcompile.compiler.frontend.cofiber import count_bands
from hcompile.compiler.frontend.roles import Roles, assign_roles
from hcompile.compiler.frontend.tracing import trace
from hcompile.errors import InputError, prefixed, reading
from hcompile.heads.models import Head, Layout, make_head
from hcompile.outputs import replacing_file
from hcompile.settings import Settings
from hcompile.train.examples import Examples
from hcompile.train.plots import SOFTWARE

SUFFIXES = (".pt", ".pth")
ALWAYS_RECORDED = ("grid", "stride", "letterbox", "box_units")


def check_output(path: Path, command: str, plot: Path | None = None) -> None:
    """Before the work: only an earlier result of the same command may be replaced."""
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"the checkpoint's name must end in {' or '.join(SUFFIXES)}, unlike {path}")
    for file, is_ours in ((path, lambda: _command_of(path) == command), (plot, lambda: _is_our_plot(plot))):
        if file and file.exists() and not is_ours():
            raise InputError(f"{file} is there, and `hcompile {command}` did not write it; move it, or use another -o")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"cannot write into {path.parent}")


def save_head(path: Path, head: nn.Module, examples: Examples, settings: Settings, training: Mapping[str, Any]) -> None:
    """A head that its tensors alone do not describe is saved with its traced program."""
    defaults, training = Settings(), dict(training)
    record = {
        name: value
        for name, value in msgspec.structs.asdict(settings).items()
        if name in ALWAYS_RECORDED or value != getattr(defaults, name)
    }
    standard = isinstance(head, Head) and head.layout.is_standard
    program = None if standard else trace(head, (examples.channels, *examples.features.grid))
    if isinstance(head, Head):
        training["layout"] = msgspec.to_builtins(head.layout)
    record |= {"class_names": examples.class_names, "category_ids": examples.category_ids, "training": training}
    write_checkpoint(path, head.state_dict(), record, program=program)


def save_plot(path: Path, picture: bytes) -> None:
    with replacing_file(path) as draft:
        draft.write_bytes(picture)


def load_head(checkpoint: Checkpoint, settings: Settings) -> Head:
    """Any checkpoint in the published layouts, whatever it calls its tensors, or a variant that was made here."""
    state = checkpoint.tensors
    with reading(f"the layout in {checkpoint.path}", msgspec.ValidationError):
        layout = msgspec.convert(checkpoint.training.get("layout", {}), Layout)
    if layout.is_standard and checkpoint.program:
        raise InputError(f"{checkpoint.path} has its own architecture; this takes the heads that train and fit know")
    if layout.is_standard:
        with prefixed(checkpoint.path):
            layout, state = _standard(assign_roles(state), settings)
    with reading(f"the tensors in {checkpoint.path}", RuntimeError, KeyError):
        classes, width = state["cls_weight"].shape
        channels = state["project.weight"].shape[1] if layout.bottleneck else width // layout.inputs_a_channel
        head = make_head(layout, channels, classes, settings)
        head.load_state_dict({name: torch.tensor(tensor) for name, tensor in state.items()})
    return head.eval()


def _standard(roles: Roles, settings: Settings) -> tuple[Layout, dict[str, np.ndarray]]:
    bands, project, hidden = count_bands(roles, settings), roles.project, roles.hidden
    layers = {"cls_": roles.classes, "ctr_": roles.centerness}
    layers |= {"reg_hidden.": hidden} if hidden else {"reg_": roles.boxes}
    if project:  # its bias, if it has one, moves into the layers that read it
        layers = {name: each._replace(bias=each.bias + each.weight @ project.bias) for name, each in layers.items()}
    layers |= {"reg_out.": roles.boxes} if hidden else {}
    layers |= {f"scale_norms.{band}.": norm for band, norm in enumerate(roles.norms)}
    state = {f"{name}{part}": getattr(layer, part) for name, layer in layers.items() for part in ("weight", "bias")}
    state |= {"project.weight": project.weight} if project else {}
    scales = np.ones(bands) if roles.box_scales is None else roles.box_scales
    if bands > 1:
        state["scale_params"] = scales
    else:
        state |= {name: state[name] * scales[0] for name in state if name.startswith(("reg_out", "reg_w", "reg_b"))}
    bottleneck, units = (len(layer.weight) if layer else None for layer in (project, hidden))
    return Layout(bands, bool(roles.norms), bottleneck, units), state


def _command_of(path: Path) -> object:
    try:
        return read_checkpoint(path).training.get("command")
    except InputError:
        return None


def _is_our_plot(path: Path | None) -> bool:
    try:
        with Image.open(str(path)) as picture:
            return picture.info.get("Software") == SOFTWARE
    except OSError:
        return False
