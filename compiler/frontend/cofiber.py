"""Builds the float graph of a Threshold Prototype, Cofiber Linear or Cofiber Threshold head from its tensors."""

import re
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from hcompile.compiler import ir
from hcompile.compiler.detector import INPUT_NAME, Detector, finish_head
from hcompile.compiler.ir.expression import ACTIVATIONS
from hcompile.compiler.ir.floatgraph import Activation, FloatBuilder, FloatGraph, FloatInput, Normalize
from hcompile.errors import InputError
from hcompile.heads.cofiber import Layer, Layers, predict, split
from hcompile.settings import Settings

EXPORT = "save the head with torch.export, as a .pt2 file"


def build_head(layers: Layers, grid: ir.Grid, settings: Settings) -> tuple[FloatGraph, Detector]:
    count = count_bands(layers, settings)
    if min(grid) < 2 ** (count - 1):
        raise InputError(
            f"its {count} bands need a grid of at least {2 ** (count - 1)} a side, not {grid[0]}x{grid[1]}"
        )
    graph = _Builder(FloatInput((), INPUT_NAME, grid, layers.channels), settings)
    bands = split(graph, 0, count)
    outputs = predict(graph, map(graph.normalize, bands) if layers.norms else bands, layers)
    return finish_head(graph, [2**number for number in range(count)], list(zip(*outputs, strict=True)))


def resolve_settings(layers: Layers, settings: Settings) -> tuple[Settings, list[str]]:
    """With what the tensors say, and notes on what they leave open."""
    project, hidden, activation, notes = layers.project, layers.hidden, settings.activation, []
    if settings.outputs:
        raise InputError("--outputs is for an exported program or a module; a state dict's names say what is what")
    # The published bottleneck is linear. A bias, a place in a Sequential or a lone layer suggests that this one is not.
    unusual = project and (re.search(r"\.\d+$", project.name) or not (hidden or project.name == "project"))
    if project and (unusual or project.bias.any()):
        if hidden and activation != "none":
            raise InputError(f"an activation may follow its layer {project.name}; {EXPORT}")
        if not activation:
            raise InputError(
                f"an activation may follow its layer {project.name}; pass --activation relu, --activation gelu or "
                f"--activation none, or else {EXPORT}"
            )
    if hidden and not activation:
        raise InputError(
            f"it has a hidden layer ({hidden.name}) but does not record its activation; "
            f"pass --activation gelu or --activation relu if it was trained with one of those; otherwise {EXPORT}"
        )
    if project and activation != "none" and not (hidden and project.name == "project"):
        notes.append(f"{'no activation' if hidden or not activation else activation} follows the layer {project.name}")
    if activation and not (hidden or project):
        notes.append(f"--activation {activation} is unused: the head has no hidden layer")
        activation = None
    if not (layers.norms or settings.bands) and layers.box_scales is None:
        notes.append("read as one band, since no norms or scale_params count them; --bands gives another number")
    return replace(settings, activation=activation, bands=count_bands(layers, settings)), notes


def count_bands(layers: Layers, settings: Settings) -> int:
    counts = {
        "norms": len(layers.norms),
        "box scales": 0 if layers.box_scales is None else len(layers.box_scales),
        "as --bands": settings.bands or 0,
    }
    stated = {source: count for source, count in counts.items() if count}
    if len(set(stated.values())) > 1:
        raise InputError(f"its band count is unclear: {', '.join(f'{n} {source}' for source, n in stated.items())}")
    if len(layers.norms) > 1 and layers.box_scales is None and not settings.bands:
        raise InputError(
            f"it has {len(layers.norms)} bands but no scale_params; "
            f"if it was trained without them, pass --bands {len(layers.norms)}"
        )
    return max(stated.values(), default=1)


class _Builder(FloatBuilder):
    """The cofiber head's `Ops` on values of the float graph."""

    def __init__(self, first: FloatInput, settings: Settings) -> None:
        super().__init__(first)
        self.settings = settings

    def named(self, name: str, x: ir.Value) -> str:
        """Within the band that `x` lies on."""
        return f"band{(self.shapes[0].grid[0] // self.shapes[x].grid[0]).bit_length() - 1}/{name}"

    def pool(self, x: ir.Value) -> ir.Value:
        rows, columns = map(ir.pooling_taps, self.shapes[x].grid)
        return self.add(ir.Resample((x,), *rows, *columns), self.named("pool", x))

    def subtract_upsampled(self, x: ir.Value, coarse: ir.Value) -> ir.Value:
        rows, columns = map(ir.bilinear_taps, self.shapes[coarse].grid, self.shapes[x].grid)
        smooth = self.add(ir.Resample((coarse,), *rows, *columns), self.named("upsample", x))
        return self.sum([(1, x), (-1, smooth)], 0, self.named("subtract", x))

    def normalize(self, x: ir.Value) -> ir.Value:
        return self.add(Normalize((x,), self.settings.norm_eps), self.named("norm", x))

    def linear(self, *layers: Layer) -> Callable[[ir.Value, Layer | None], Iterator[ir.Value]]:
        def results(x: ir.Value, norm: Layer | None) -> Iterator[ir.Value]:
            x = self.sum([(norm.weight, x)], norm.bias, self.named(norm.name, x)) if norm else x
            return (self.add(ir.Dense((x,), weight, bias), self.named(name, x)) for name, weight, bias in layers)

        return results

    def activate(self, x: ir.Value) -> ir.Value:
        name = self.settings.activation or "none"
        return self.add(Activation((x,), ACTIVATIONS[name]), self.named(name, x)) if name in ACTIVATIONS else x

    def finish_boxes(self, x: ir.Value, scale: float | None) -> ir.Value:
        last = self.ops[x]
        assert isinstance(last, ir.Dense)
        if scale is None:
            return x
        return self.add(ir.Dense(last.inputs, last.weight * scale, last.bias * scale), self.labels[x])
