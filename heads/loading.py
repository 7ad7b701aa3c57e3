"""From a checkpoint to a head that can be trained further."""

import msgspec
import torch
from torch import nn

from hcompile.compiler.frontend.checkpoint import Checkpoint
from hcompile.compiler.frontend.cofiber import count_bands
from hcompile.compiler.frontend.roles import assign_roles
from hcompile.errors import InputError, prefixed, reading
from hcompile.heads.base import BuiltInHead, Layout
from hcompile.heads.cofiber import Layers
from hcompile.heads.cofiber_family import CofiberHead
from hcompile.heads.models import make_head
from hcompile.settings import Settings


def load_head(checkpoint: Checkpoint, settings: Settings) -> BuiltInHead:
    """Any checkpoint in the published layouts, whatever it calls its tensors, or a variant that was made here."""
    state = checkpoint.tensors
    with reading(f"the layout in {checkpoint.path}", msgspec.ValidationError):
        layout = msgspec.convert(checkpoint.training.get("layout", {}), Layout)
    if layout.is_standard and checkpoint.program:
        raise InputError(f"{checkpoint.path} has its own architecture; this takes the heads that train and fit know")
    if layout.is_standard:
        with prefixed(checkpoint.path):
            return _holding(assign_roles(state), settings).eval()
    if not (checkpoint.program and checkpoint.class_names):
        raise InputError(f"{checkpoint.path} lacks the program or the class names that were saved with its head")
    with reading(f"the tensors in {checkpoint.path}", RuntimeError, LookupError, ArithmeticError, TypeError):
        channels = checkpoint.program.listing.shape[1] or 0
        head = make_head(layout, channels, len(checkpoint.class_names), settings)
        head.load_state_dict({name: torch.tensor(tensor) for name, tensor in state.items()})
    return head.eval()


@torch.no_grad()
def _holding(layers: Layers, settings: Settings) -> CofiberHead:
    bottleneck, hidden = (len(layer.weight) if layer else None for layer in (layers.project, layers.hidden))
    layout = Layout(count_bands(layers, settings), bool(layers.norms), bottleneck, hidden)
    head = CofiberHead(layout, layers.channels, len(layers.classes.weight), settings)
    if layers.project and layers.project.bias.any():
        head.project.bias = nn.Parameter(torch.zeros(len(layers.project.bias)))
    if layers.box_scales is not None:
        head.scale_params = nn.Parameter(torch.tensor(layers.box_scales).float())
    elif head.scale_params is not None:
        head.scale_params.fill_(1)
    for own, stored in zip(head.layers, layers, strict=True):
        for parameter, array in zip(own[1:], stored[1:], strict=True):
            if parameter is not None:
                parameter.copy_(torch.tensor(array))
    return head
