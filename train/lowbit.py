"""Quantization-aware training: the head computes with the integer weights that the compiler will find in it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from hcompile.heads.base import BuiltInHead
from hcompile.heads.cofiber_family import CofiberHead
from hcompile.quantize.weights import quant_layer

Change = Callable[[Tensor], Tensor]


class _Changed(nn.Module):
    def __init__(self, change: Change) -> None:
        super().__init__()
        self.change = change

    def forward(self, tensor: Tensor) -> Tensor:
        return self.change(tensor)


def one_gain_a_band(head: CofiberHead) -> AbstractContextManager[None]:
    """The compiler folds each band's gains into the shared matrices. Only equal gains leave those on their grid."""
    names = [f"scale_norms.{band}.weight" for band in range(len(head.scale_norms))]
    return _changing(head, [(name, lambda gain: gain.mean().repeat(len(gain))) for name in names])


def rounded_weights(head: BuiltInHead, bits: int) -> AbstractContextManager[None]:
    """Each row keeps the scale that the compiler's own Brevitas quantizer fits to it now."""
    return _changing(head, [(name, _rounding(weight, bits)) for name, weight in head.matrices().items()])


def _rounding(weight: Tensor, bits: int) -> Change:
    rows = weight.detach().flatten(1).cpu().numpy()
    layer = quant_layer(rows, bits, reads_bytes=False).to(weight.device).requires_grad_(False)
    return lambda latent: layer.weight_quant(latent.flatten(1)).value.view_as(latent)


@contextmanager
def _changing(head: BuiltInHead, changes: Iterable[tuple[str, Change]]) -> Iterator[None]:
    """Afterwards the tensors hold their changed values."""
    places = []
    for name, change in changes:
        owner, _, attribute = name.rpartition(".")
        places.append((head.get_submodule(owner), attribute))
        parametrize.register_parametrization(*places[-1], _Changed(change))
    yield
    with torch.no_grad():
        for place in places:
            parametrize.remove_parametrizations(*place)
