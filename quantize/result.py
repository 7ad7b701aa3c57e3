"""What quantizing a network gives."""

from collections.abc import Callable
from typing import NamedTuple

from hcompile.compiler import ir
from hcompile.compiler.ir.floatgraph import FloatGraph


class QuantizedNetwork(NamedTuple):
    graph: ir.Graph
    fake_quantized: Callable[[], FloatGraph]
    plan: list[tuple[str, str]]  # each layer that has a choice, and that choice in words
    errors: dict[str, float]  # each output's root mean square error, on calibration images
