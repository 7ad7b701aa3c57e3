"""Records an nn.Module's forward pass with torch.export, and reads it as it would a .pt2 file."""

import copy
import io
import logging
import warnings
from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import nn

from hcompile.compiler.frontend.exported.archive import read_archive
from hcompile.compiler.frontend.exported.calls import Exported
from hcompile.errors import InputError, blaming


def trace(module: nn.Module, shape: Sequence[int]) -> Exported:
    """`shape` is one image's [C, H, W]. The module itself is left as it is."""
    name, example = type(module).__name__, torch.empty(1, *shape)  # export reads only its shape
    head = plain_copy(module, shape)
    head.register_forward_hook(lambda _, __, outputs: _as_plain_container(outputs))
    archive = io.BytesIO()
    quiet = logging.root.manager.disable
    try:
        logging.disable()
        with (
            blaming(InputError, f"torch.export cannot trace {name} on features of {list(shape)}"),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            program = torch.export.export(head, (example,), strict=False)
            program.example_inputs = None
            torch.export.save(program, archive)
    finally:
        logging.disable(quiet)
    return read_archive(archive, name)


def _as_plain_container(outputs: Any) -> Any:
    """torch.export saves no class that it was not told of."""
    if is_dataclass(outputs):
        return {field.name: getattr(outputs, field.name) for field in fields(outputs)}
    return outputs._asdict() if hasattr(outputs, "_asdict") else outputs


def plain_copy(module: nn.Module, shape: Sequence[int]) -> nn.Module:
    """In eval mode on the CPU, without Brevitas's layers."""
    # Pruning and weight norm leave computed weights on the module, which deepcopy refuses.
    computed = (x for part in module.modules() for x in vars(part).values() if isinstance(x, torch.Tensor))
    head = copy.deepcopy(module, {id(x): x.detach().clone() for x in computed}).cpu().float().eval()
    if not any(type(part).__module__.startswith("brevitas.") for part in head.modules()):
        return head
    from hcompile.compiler.frontend.brevitas_layers import without_brevitas

    return without_brevitas(head, torch.randn(1, *shape, generator=torch.Generator().manual_seed(0)))


def guess_channels(module: nn.Module) -> int | None:
    """From its first layer. A wrong guess fails to trace."""
    for part in module.modules():
        for attribute in ("in_channels", "in_features", "num_features", "normalized_shape"):
            if size := getattr(part, attribute, None):
                return int(size[0] if isinstance(size, tuple) else size)
    return None
