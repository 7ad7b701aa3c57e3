"""A threshold graph as one ONNX model of standard ops."""

import numpy as np
import onnx

from hcompile.compiler import ir
from hcompile.compiler.ir.ranges import output_shapes
from hcompile.compiler.passes.patterns import joined
from hcompile.targets.onnx_builder import ints
from hcompile.targets.onnx_int8.encoding import Encoded, fits_float32, real, with_offset
from hcompile.targets.onnx_int8.nodes import F32, REFUSAL
from hcompile.targets.onnx_int8.rules import Rules
from hcompile.targets.onnx_int8.saturation import without_saturation
from hcompile.targets.onnx_interface import Interface


def build_model(graph: ir.Graph) -> onnx.ModelProto:
    emitter = Emitter(graph)
    return without_saturation(emitter.interface.model(emitter.nodes), emitter.nodes)


class Emitter:
    def __init__(self, graph: ir.Graph) -> None:
        shapes = {op.name: (len(op.scale), *op.grid) for op in graph.inputs.values()}
        self.interface = Interface(shapes, output_shapes(graph), graph.specs)
        graph, origins, replaced = joined(graph)
        self.rules = Rules(graph, self.interface, [f"v{origin}" for origin in origins])
        self.nodes = self.rules.nodes
        self.exact: dict[ir.Value, Encoded] = {}  # the given graph's values that a tensor holds whole
        for value, origin in enumerate(origins):
            x = self.rules.tensor(value)
            if x.range.magnitude <= self.rules.wanted(value).window and origin not in replaced:
                self.exact[origin] = x
        for self.nodes.scope, output in graph.outputs.items():
            self.join(output, self.nodes.scope)

    def exact_runtimes_only(self) -> str:
        """A 0, read from text. Runtimes that rewrite arithmetic cannot do that, so they refuse the model."""
        return self.nodes("Cast", np.array(["0"]), to=onnx.TensorProto.INT64, name=self.nodes.unreserved(REFUSAL))

    def join(self, output: ir.Output, name: str) -> None:
        """One output of the model, from its parts."""
        nodes, parts = self.nodes, []
        for value, scale in output:
            x = with_offset(nodes, self.rules.tensor(value), F32)
            tensor, gain = x.name, scale.astype(float) * x.step
            if not fits_float32(gain):
                tensor, gain = real(nodes, x, F32), scale
            shape = nodes("Concat", self.exact_runtimes_only(), ints(x.range.locations, *scale.shape), axis=0)
            scaled = nodes.affine(tensor, F32, gain, columns=x.columns)
            parts.append(nodes("Reshape", scaled, shape))
        self.interface.write(nodes, name, parts)
