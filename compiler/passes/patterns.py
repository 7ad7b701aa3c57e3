"""Shapes in a threshold graph that several targets look for."""

from collections.abc import Sequence

from hcompile.compiler import ir
from hcompile.compiler.ir.ranges import output_grids
from hcompile.errors import InputError


def squared_operand(ops: Sequence[ir.Op], op: ir.Op) -> ir.Value | None:
    """x, where `op` is a weighted sum of the squares of x."""
    if isinstance(op, ir.Dense) and isinstance(source := ops[op.inputs[0]], ir.Product):
        return source.inputs[0] if source.inputs[0] == source.inputs[1] else None
    return None


def aligned_parts(graph: ir.Graph) -> list[dict[str, ir.Part]]:
    """The first part of every output, then the second, and so on. For a target that gives them location by location."""
    (first, grids), *others = output_grids(graph).items()
    if other := next((name for name, own in others if own != grids), None):
        raise InputError(f"outputs on different grids, as {first} and {other} are, are not supported by this target")
    return [{name: output[k] for name, output in graph.outputs.items()} for k in range(len(grids))]
