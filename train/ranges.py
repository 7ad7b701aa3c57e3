"""How large a head's values get. A checkpoint records that, so that it compiles well with no calibration data."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from hcompile.compiler.ir.floatgraph import significant
from hcompile.train.examples import Examples

SAMPLED_IMAGES = 32


class _Observer(TorchFunctionMode):
    """It sees the result of every torch call, where hooks would see only those of modules."""

    largest = 0.0

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.is_floating_point() and result.numel():
            self.largest = max(self.largest, float(result.abs().nan_to_num(posinf=0).max()))  # a mask is infinite
        return result


@torch.no_grad()
def largest_value(head: nn.Module, examples: Examples) -> float:
    sample, observer = examples.spread(SAMPLED_IMAGES), _Observer()
    head.eval()
    for index in range(len(sample)):
        features = sample.image(index)
        with observer:
            head(features.clone())  # the copy is a result too
    return significant(observer.largest)
