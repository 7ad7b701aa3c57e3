"""Finds where a target first leaves the interpreter."""

from pathlib import Path

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir import interpreter
from hcompile.compiler.ir.interpreter import Outputs
from hcompile.errors import HcompileError
from hcompile.targets import get_target
from hcompile.targets.support import supported_graph


def first_divergence(graph: ir.Graph, target: str, folder: Path, given: list[np.ndarray], outputs: Outputs) -> str:
    """For the inputs of one image, on which the target gave `outputs`, which are wrong."""
    emitted = supported_graph(target, graph)
    inputs = given if emitted.specs else graph.as_maps(given)
    expected = interpreter.evaluate(emitted, *inputs)
    try:
        traced: dict[ir.Value, np.ndarray] = getattr(get_target(target), "trace", lambda *_: {})(
            folder, emitted, *inputs
        )
    except HcompileError:
        traced = {}  # an edited artifact may no longer have the values that were emitted
    for value, found in sorted(traced.items()):
        if found.shape == expected[value].shape and len(differing := np.argwhere(found != expected[value])):
            at = tuple(differing[0])
            return (
                f"layer {emitted.labels[value]} ({type(emitted.ops[value]).__name__}), row {at[1]}, column {at[2]}, "
                f"channel {at[3]}: {found[at]:.0f} instead of {expected[value][at]}"
            )
    for name, found, wanted in zip(graph.outputs, outputs, interpreter.run(graph, *given), strict=True):
        if len(differing := np.argwhere(found != wanted)):
            at = tuple(differing[0])
            if spec := graph.specs.get(name):
                place = f"{spec.name}, index {[*map(int, at)]}"
            else:
                place = f"{name}, location {at[1]}, channel {at[2] if len(at) > 2 else 0}"
            return f"{place}: {found[at]:.7g} instead of {wanted[at]:.7g}"
    return "no fixed place: a second run agrees with the interpreter"
