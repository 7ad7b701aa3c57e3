"""A function of one tensor, element by element, as plain data."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch


@dataclass(frozen=True)
class Expression:
    """One of torch's ATen ops. Its arguments are constants and other expressions, in the order of its schema.

    `Expression("gelu", (X, "tanh"))` is a plain activation; `Expression("exp", (RELU,))` is composed of two.
    """

    op: str
    arguments: tuple[Any, ...]
    overload: str = "default"

    @cached_property
    def size(self) -> int:
        """How many ops it applies."""
        return sum(each.size for each in self.arguments if isinstance(each, Expression)) + bool(self.arguments)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if not self.arguments:
            return x
        function, named = getattr(getattr(torch.ops.aten, self.op), self.overload), {}
        for parameter, each in zip(function._schema.arguments, self.arguments, strict=False):
            if isinstance(each, Expression):
                each = each(x)
            elif each is not None and "Tensor" in str(parameter.type):
                each = x.new_tensor(each)
            named[parameter.name] = each != 0 if parameter.name == "condition" else each
        return function(**named).to(x.dtype)


X = Expression("x", ())  # the tensor itself
RELU, SIGMOID, GELU = Expression("relu", (X,)), Expression("sigmoid", (X,)), Expression("gelu", (X, "none"))
COMPARISONS = ("gt", "ge", "lt", "le", "eq", "ne")
ACTIVATIONS = {"gelu": GELU, "relu": RELU}
