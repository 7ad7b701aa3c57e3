"""What makes a graph a detection head. The quantizer and the targets see only its inputs and outputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, NamedTuple

from msgspec import Meta

from hcompile.compiler import ir
from hcompile.compiler.ir.ranges import InvalidGraph, output_grids
from hcompile.errors import InputError

if TYPE_CHECKING:
    from hcompile.compiler.ir.floatgraph import FloatBuilder, FloatGraph

INPUT_NAME = "features"
OUTPUT_NAMES = CLASSES, BOXES, CENTERNESS = "class_logits", "box_logs", "centerness_logits"


class NotAHead(InputError):
    """A model whose outputs are not a head's three. It may still compile as a network."""


class UnusualHead(NotAHead):
    """One that is all but a head, and was most likely meant as one."""


class Band(NamedTuple):
    """One part of each output. Its locations lie `reduction` input cells apart."""

    reduction: Annotated[int, Meta(ge=1, le=2**16)] | Annotated[float, Meta(ge=2**-16, le=2**16)]
    rows: int
    columns: int


@dataclass(frozen=True)
class Detector:
    """A network has no bands, and no classes unless it has a decoder."""

    class_count: int
    bands: list[Band]

    @property
    def sizes(self) -> dict[str, int]:
        return {"classes": self.class_count} if self.class_count else {}

    def check(self, graph: ir.Graph) -> None:
        shapes = [(name, output[0].scale.shape) for name, output in graph.outputs.items()]
        if shapes != list(zip(OUTPUT_NAMES, [(self.class_count,), (4,), ()], strict=True)):
            raise InvalidGraph(f"a head needs {self.class_count} classes, 4 boxes and 1 centerness a location")
        if any(grids != [band[1:] for band in self.bands] for grids in output_grids(graph).values()):
            raise InvalidGraph("its outputs do not lie on the grids of its bands")


def finish_head(
    builder: "FloatBuilder", reductions: Sequence[float], outputs: Sequence[Sequence[ir.Value]]
) -> tuple["FloatGraph", Detector]:
    """`outputs` holds the values of each of OUTPUT_NAMES, band by band."""
    from hcompile.compiler.ir.floatgraph import FloatOutput

    named = {name: FloatOutput(tuple(x), name == CENTERNESS) for name, x in zip(OUTPUT_NAMES, outputs, strict=True)}
    shapes = [builder.shapes[value] for value in outputs[0]]
    bands = [Band(reduction, *shape.grid) for reduction, shape in zip(reductions, shapes, strict=True)]
    return builder.finish(named), Detector(shapes[0].channels, bands)
