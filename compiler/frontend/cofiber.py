"""Builds the float graph of a Threshold Prototype, Cofiber Linear or Cofiber Threshold head from its tensors."""

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.detector import INPUT_NAME, Detector, finish_head
from hcompile.compiler.frontend.roles import Layer, Roles
from hcompile.compiler.ir.expression import ACTIVATIONS
from hcompile.compiler.ir.floatgraph import (
    Activation,
    FloatBuilder,
    FloatGraph,
    FloatInput,
    Normalize,
    bilinear_taps,
    pooling_taps,
)
from hcompile.errors import InputError
from hcompile.settings import Settings


def build_head(roles: Roles, grid: ir.Grid, settings: Settings) -> tuple[FloatGraph, Detector]:
    count = count_bands(roles, settings)
    if min(grid) < 2 ** (count - 1):
        raise InputError(
            f"its {count} bands need a grid of at least {2 ** (count - 1)} a side, not {grid[0]}x{grid[1]}"
        )
    if roles.hidden and not settings.activation:
        raise InputError(
            f"it has a hidden layer ({roles.hidden.name}) but does not record its activation; "
            "pass --activation gelu or --activation relu, whichever it was trained with"
        )
    graph = FloatBuilder(FloatInput((), INPUT_NAME, grid, roles.channels))
    bands = []
    remainder = 0
    for number in range(count):
        band = remainder
        if number < count - 1:
            band, remainder = _split(graph, remainder, grid, roles.channels, f"band{number}")
            grid = (grid[0] // 2, grid[1] // 2)
        bands.append(_predict(graph, band, number, roles, settings))
    return finish_head(graph, [2**number for number in range(count)], list(zip(*bands, strict=True)))


def count_bands(roles: Roles, settings: Settings) -> int:
    counts = {
        "norms": len(roles.norms),
        "box scales": 0 if roles.box_scales is None else len(roles.box_scales),
        "as --bands": settings.bands or 0,
    }
    stated = {source: count for source, count in counts.items() if count}
    if len(set(stated.values())) > 1:
        raise InputError(f"its band count is unclear: {', '.join(f'{n} {source}' for source, n in stated.items())}")
    if len(roles.norms) > 1 and roles.box_scales is None and not settings.bands:
        raise InputError(
            f"it has {len(roles.norms)} bands but no scale_params; "
            f"if it was trained without them, pass --bands {len(roles.norms)}"
        )
    return max(stated.values(), default=1)


def _split(graph: FloatBuilder, x: ir.Value, grid: ir.Grid, channels: int, scope: str) -> tuple[ir.Value, ir.Value]:
    rows, columns = grid
    coarse = graph.add(ir.Resample((x,), *pooling_taps(rows), *pooling_taps(columns)), f"{scope}/pool")
    taps = (*bilinear_taps(rows // 2, rows), *bilinear_taps(columns // 2, columns))
    smooth = graph.add(ir.Resample((coarse,), *taps), f"{scope}/upsample")
    difference = ir.Sum((x, smooth), np.outer([1.0, -1.0], np.ones(channels)), np.zeros(channels))
    return graph.add(difference, f"{scope}/subtract"), coarse


def _predict(graph: FloatBuilder, x: ir.Value, number: int, roles: Roles, settings: Settings) -> tuple[ir.Value, ...]:
    scope = f"band{number}"

    def dense(source: ir.Value, layer: Layer, gain: float = 1.0) -> ir.Value:
        return graph.add(ir.Dense((source,), layer.weight * gain, layer.bias * gain), f"{scope}/{layer.name}")

    if roles.norms:
        norm = roles.norms[number]
        x = graph.add(Normalize((x,), settings.norm_eps), f"{scope}/norm")
        x = graph.add(ir.Sum((x,), norm.weight[None], norm.bias), f"{scope}/{norm.name}")
    if roles.project:
        x = dense(x, roles.project)
    classes, box_inputs = dense(x, roles.classes), x
    if roles.hidden and settings.activation:
        hidden = Activation((dense(x, roles.hidden),), ACTIVATIONS[settings.activation])
        box_inputs = graph.add(hidden, f"{scope}/{settings.activation}")
    boxes = dense(box_inputs, roles.boxes, 1.0 if roles.box_scales is None else roles.box_scales[number])
    return classes, boxes, dense(x, roles.centerness)
