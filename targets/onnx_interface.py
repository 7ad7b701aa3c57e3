"""A model's inputs and outputs as callers hold them, for the targets that write ONNX."""

import math
from collections.abc import Iterable, Mapping

import numpy as np
import onnx
from onnx import helper

from hcompile.compiler.ir.host import TensorSpec
from hcompile.targets.onnx_builder import OnnxBuilder, ints

OPSET = 13
CHANNELS_FIRST, CHANNELS_LAST = [0, 3, 1, 2], [0, 2, 3, 1]
Shapes = Mapping[str, tuple[int, ...]]  # of one image, by the graph's names


class Interface:
    """`inputs` are [C, H, W], and `outputs` are [locations, channels] or [locations]. So they stay, without a spec."""

    def __init__(self, inputs: Shapes, outputs: Shapes, specs: Mapping[str, TensorSpec]) -> None:
        self.inputs, self.outputs = inputs, outputs
        self.specs = {
            name: specs.get(name) or TensorSpec(name, (1, *shape), name in inputs, batch="N")
            for name, shape in {**inputs, **outputs}.items()
        }
        self.names = {spec.name for spec in self.specs.values()}

    def read(self, nodes: OnnxBuilder, name: str, channels_first: bool = True, dtype: str = "float32") -> str:
        """An input as [N, C, H, W], or else as [N, H, W, C]."""
        spec, (channels, *grid) = self.specs[name], self.inputs[name]
        x, shape = spec.name, (channels, *grid) if spec.channels_first else (*grid, channels)
        if spec.shape != (1, *shape):
            x = nodes("Reshape", x, ints(-1, *shape))
        if spec.channels_first != channels_first:
            x = nodes("Transpose", x, perm=CHANNELS_FIRST if channels_first else CHANNELS_LAST)
        return x if spec.dtype == dtype else nodes.cast(x, np.dtype(dtype))

    def for_each_image(self, nodes: OnnxBuilder, values: np.ndarray) -> str:
        first = self.specs[next(iter(self.inputs))]
        images = nodes("Div", nodes("Gather", nodes("Shape", first.name), ints(0)), ints(first.shape[0]))
        return nodes("Expand", values, nodes("Concat", images, ints(*values.shape), axis=0))

    def write(self, nodes: OnnxBuilder, name: str, parts: list[str]) -> None:
        """An output, from its parts' float32 rows."""
        spec, shape = self.specs[name], self.outputs[name]
        if len(parts) > 1 and (spec.shape, spec.channels_first, spec.dtype) == ((1, *shape), False, "float32"):
            nodes("Concat", *parts, axis=1, name=spec.name)  # a Reshape after it would be one more copy
            return
        y = nodes("Concat", *parts, axis=1) if len(parts) > 1 else parts[0]
        if spec.channels_first and math.prod(shape) > max(shape):
            y = nodes("Transpose", y, perm=[0, 2, 1])
        y = y if spec.dtype == "float32" else nodes.cast(y, np.dtype(spec.dtype))
        nodes("Reshape", y, ints(-1, *spec.shape[1:]), name=spec.name)

    def model(self, nodes: OnnxBuilder) -> onnx.ModelProto:
        model = nodes.model(self._declared(self.inputs), self._declared(self.outputs), {"": OPSET})
        onnx.checker.check_model(model, full_check=True)
        return model

    def _declared(self, names: Iterable[str]) -> list[onnx.ValueInfoProto]:
        return [
            helper.make_tensor_value_info(
                spec.name, helper.np_dtype_to_tensor_dtype(np.dtype(spec.dtype)), [spec.batch or None, *spec.shape[1:]]
            )
            for spec in (self.specs[name] for name in names)
        ]
