"""Records an nn.Module's forward pass with torch.export, and reads it as it would a .pt2 file."""

import copy
import inspect
import io
import logging
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from hcompile.compiler.frontend.exported.archive import read_archive
from hcompile.compiler.frontend.exported.calls import Exported
from hcompile.errors import InputError, blaming


def trace(module: nn.Module, inputs: Sequence[Any]) -> Exported:
    """`inputs` is one image's [C, H, W], or a list with a tensor or a whole shape for each input.

    The module itself is left as it is.
    """
    tensors = [_example(each) for each in ([(1, *inputs)] if isinstance(inputs[0], int) else inputs)]
    if _takes_list(module, len(tensors)):
        return _recorded(module, (tensors,))
    try:
        return _recorded(module, tuple(tensors))
    except InputError:
        with suppress(InputError):  # with no annotation, it may still take a list of one
            return _recorded(module, (tensors,))
        raise


def _recorded(module: nn.Module, examples: tuple[Any, ...]) -> Exported:
    name, sizes = type(module).__name__, ", ".join(str(list(x.shape)) for x in tree_leaves(examples))
    head = plain_copy(module, examples)
    head.register_forward_hook(lambda _, __, outputs: _as_plain_container(outputs))
    archive = io.BytesIO()
    quiet = logging.root.manager.disable
    try:
        logging.disable()
        with (
            blaming(InputError, f"torch.export cannot trace {name} on {sizes}"),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            program = torch.export.export(head, examples, strict=False)
            program.example_inputs = None
            torch.export.save(program, archive)
    finally:
        logging.disable(quiet)
    return read_archive(archive, name)


def _example(x: torch.Tensor | Sequence[int]) -> torch.Tensor:
    """Export reads only its shape and type."""
    if not isinstance(x, torch.Tensor):
        return torch.empty(tuple(x))
    return torch.empty(x.shape, dtype=torch.float32 if x.is_floating_point() else x.dtype)


def _takes_list(module: nn.Module, count: int) -> bool:
    """Whether its inputs go in as one list: its annotation says so, or it has one parameter for several."""
    parameters = list(inspect.signature(module.forward).parameters.values())
    if not parameters or parameters[0].kind == inspect.Parameter.VAR_POSITIONAL:
        return False
    return bool(re.search(r"(?i)\b(list|sequence|tuple)\b", str(parameters[0].annotation))) or count > len(parameters)


def _as_plain_container(outputs: Any) -> Any:
    """torch.export saves no class that it was not told of."""
    if is_dataclass(outputs):
        return {field.name: getattr(outputs, field.name) for field in fields(outputs)}
    return outputs._asdict() if hasattr(outputs, "_asdict") else outputs


def plain_copy(module: nn.Module, examples: tuple[Any, ...]) -> nn.Module:
    """In eval mode on the CPU, without Brevitas's layers."""
    # Pruning and weight norm leave computed weights on the module, which deepcopy refuses.
    computed = (x for part in module.modules() for x in vars(part).values() if isinstance(x, torch.Tensor))
    head = copy.deepcopy(module, {id(x): x.detach().clone() for x in computed}).cpu().float().eval()
    if not any(type(part).__module__.startswith("brevitas.") for part in head.modules()):
        return head
    from hcompile.compiler.frontend.brevitas_layers import without_brevitas

    random = torch.Generator().manual_seed(0)
    filled = tree_map_only(torch.Tensor, lambda x: torch.randn(x.shape, generator=random).to(x.dtype), examples)
    return without_brevitas(head, filled)


def guess_channels(module: nn.Module) -> int | None:
    """From its first layer. A wrong guess fails to trace."""
    for part in module.modules():
        for attribute in ("in_channels", "in_features", "num_features", "normalized_shape"):
            if size := getattr(part, attribute, None):
                return int(size[0] if isinstance(size, tuple) else size)
    return None
