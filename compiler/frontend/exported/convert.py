"""From recorded calls to a float graph, which is checked against torch's own run of those calls."""

import math
from functools import reduce
from typing import Any

import numpy as np
import torch

from hcompile.compiler import ir
from hcompile.compiler.detector import INPUT_NAME, OUTPUT_NAMES
from hcompile.compiler.frontend.exported.calls import MAX_ELEMENTS, Exported, replay
from hcompile.compiler.frontend.exported.index_tensor import MOST_CHANNELS, SIDE_MASK, Tracker
from hcompile.compiler.frontend.exported.outputs import Reading, channels_last, find_outputs
from hcompile.compiler.frontend.exported.rules import Rules, writes_through_views
from hcompile.compiler.ir.floatgraph import FloatBuilder, FloatInput
from hcompile.compiler.passes.fold import rewrite
from hcompile.errors import InputError

LARGE = 2**22  # elements of the input, beyond which the check saves memory


def convert(exported: Exported, grid: ir.Grid, outputs: str | None) -> Reading:
    listing = exported.listing
    images, channels, *sides = listing.shape
    if any(side not in (None, wanted) for side, wanted in zip(sides, grid, strict=True)):
        raise InputError(f"it was exported for a {sides[0]}x{sides[1]} grid, not {grid[0]}x{grid[1]}")
    shape = (images or 1, channels, *grid)
    if not 0 < math.prod(shape) <= MAX_ELEMENTS or not 0 < shape[0] <= SIDE_MASK or channels > MOST_CHANNELS:
        advice = "export it with a batch of one" if shape[0] > 1 else f"the limit is {MAX_ELEMENTS:,} elements"
        raise InputError(f"its input {list(shape)} is too large; {advice}")
    if name := next((name for name, each in exported.tensors.items() if not each.isfinite().all()), None):
        raise InputError(f"tensor {name} holds NaN or infinity")
    graph = Tracker(FloatInput((), INPUT_NAME, grid, channels), shape[0], writes_through_views(listing))
    reading = find_outputs(graph, replay(exported, lambda: graph.as_maps(0), Rules(graph), torch.float64), outputs)
    _check(exported, reading, shape)
    return reading


def _check(exported: Exported, reading: Reading, shape: tuple[int, ...]) -> None:
    is_large = math.prod(shape) > LARGE
    head, dtype = (rewrite(reading.graph, _tap_by_tap), torch.float32) if is_large else (reading.graph, torch.float64)

    def features() -> torch.Tensor:
        """Made anew for each run, so that it is freed as soon as it has been read."""
        return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=dtype)

    def perform(_: object, op: Any, given: list[Any]) -> Any:
        return given[0].copy_(op(*given)) if op.in_place else op(*given)

    direct = [tensor for _, tensor in replay(exported, features, perform, dtype)]
    values = head.evaluate(features(), outputs_only=True)
    for name, sources in zip(OUTPUT_NAMES, reading.sources, strict=True):
        ours = torch.cat([values[x].flatten(1, 2) for x in head.outputs[name].values], dim=1)
        theirs = torch.cat([channels_last(direct[leaf], axis).flatten(1, -2) for leaf, axis in sources], 1).to(dtype)
        if not theirs.isfinite().all():
            raise InputError(f"its {name} are not finite on ordinary features")
        # Not the largest difference: a value on the edge of a step may fall either way.
        if not ours.sub_(theirs).abs_().mean() <= 1e-4 * theirs.abs_().mean():
            raise InputError(f"hcompile cannot follow how it computes its {name}: the result differs from torch's")


def _tap_by_tap(new: FloatBuilder, op: ir.Op, _: ir.Value) -> ir.Value | None:
    """W [a; b] = W_a a + W_b b, added up as it goes, so that a convolution's shifted inputs never exist at once."""

    def late(x: ir.Value) -> ir.Value:
        return new.add(new.ops[x]) if isinstance(new.ops[x], ir.Resample) else x

    if isinstance(op, ir.Dense) and isinstance(joined := new.ops[op.inputs[0]], ir.Concat):
        weights = np.split(op.weight, np.cumsum([new.shapes[x].channels for x in joined.inputs])[:-1], axis=1)
        pairs = zip(joined.inputs, weights, strict=True)
        terms = ((np.ones(1), new.add(ir.Dense((late(x),), weight, 0 * op.bias))) for x, weight in pairs)
    elif isinstance(op, ir.Sum) and len(op.inputs) > 2 and len({new.shapes[x] for x in op.inputs}) == 1:
        terms = zip(op.gains, map(late, op.inputs), strict=True)  # type: ignore[assignment]
    else:
        return None
    return reduce(lambda total, term: new.sum([(1, total), term]), terms, new.sum([next(terms)], op.bias))
