"""How the C library's caller holds a graph's inputs and outputs."""

from hcompile.compiler import ir
from hcompile.compiler.ir.ranges import output_shapes
from hcompile.targets.c.standalone import Interface, Tensor


def takes_bytes(graph: ir.Graph, value: ir.Value) -> bool:
    """Whether the input comes as bytes that are its integers already. Any other comes as float32."""
    spec = graph.specs.get(graph.inputs[value].name)
    return spec is not None and spec.dtype == "uint8" and graph.format_of(value).keeps_bytes()


def interface(graph: ir.Graph) -> Interface:
    def tensor(name: str, shape: tuple[int, ...], dtype: str = "") -> Tensor:
        spec = graph.specs.get(name)
        return {
            "shape": list(spec.shape if spec else (1, *shape)),
            "dtype": dtype or (spec.dtype if spec else "float32"),
        }

    return {
        "inputs": [
            tensor(op.name, (len(op.scale), *op.grid), "uint8" if takes_bytes(graph, value) else "float32")
            for value, op in graph.inputs.items()
        ],
        "outputs": [tensor(name, shape) for name, shape in output_shapes(graph).items()],
        "channels": sum(len(op.scale) for op in graph.inputs.values()),
    }
