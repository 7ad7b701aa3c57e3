"""One node of an ONNX graph with its inputs at hand, as a rule reads it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import torch

from hcompile.compiler.frontend.exported.calls import Unsupported

# A constant is an array. What depends on the model's inputs is a tensor on torch's meta device, which has only a shape.
Operand = np.ndarray | torch.Tensor | None


@dataclass(frozen=True)
class Node:
    proto: onnx.NodeProto
    operands: Sequence[Operand]
    opset: int

    @cached_property
    def attributes(self) -> dict[str, Any]:
        values = {each.name: onnx.helper.get_attribute_value(each) for each in self.proto.attribute}
        return {name: value.decode() if isinstance(value, bytes) else value for name, value in values.items()}

    @property
    def x(self) -> torch.Tensor:
        return self.tensor(0)

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [self.tensor(position) for position in range(len(self.operands))]

    def tensor(self, position: int) -> Any:
        """None for an input that is left out."""
        operand = self.operands[position] if position < len(self.operands) else None
        if not isinstance(operand, np.ndarray):
            return operand
        return torch.from_numpy(operand.astype(np.float32 if operand.dtype.kind in "fV" else operand.dtype))

    def get(self, name: str, default: Any = None, position: int | None = None) -> Any:
        """An attribute, or the input at `position` that later opsets have in its place."""
        operand = self.operands[position] if position is not None and position < len(self.operands) else None
        if isinstance(operand, torch.Tensor):
            raise Unsupported(f"its {name} input depends on the model's input")
        return self.attributes.get(name, default) if operand is None or not operand.size else operand.tolist()

    def number(self, name: str, default: float | None, position: int) -> Any:
        """Exporters write a scalar as a list of one, too."""
        value = self.get(name, default, position)
        return value[0] if isinstance(value, list) else value
