"""The choices of a width for each matrix that trade size against error best."""

from typing import NamedTuple

import numpy as np
import torch

from hcompile.compiler import ir
from hcompile.compiler.ir import interpreter
from hcompile.compiler.ir.builder import TooWide
from hcompile.compiler.ir.host import evenly_spaced
from hcompile.compiler.ir.storage import weight_bytes
from hcompile.quantize.lowering import lower
from hcompile.quantize.objective import Named, squared_error
from hcompile.quantize.planner import Planner

MOST_CHOICES = 12
MOST_PARTIAL = 400
MEASURED_IMAGES = 8

Bits = dict[ir.Value, int]


class Choice(NamedTuple):
    bits: Bits
    graph: ir.Graph
    bytes: int
    error: float  # the square root of the objective's loss, on calibration images


class _Estimate(NamedTuple):
    bytes: float
    squared_error: float
    bits: Bits


def frontier(planner: Planner, max_bytes: int | None) -> list[Choice]:
    """Largest first. It holds the best choice within `max_bytes`, and none that overflows the accumulators."""
    assert planner.images is not None
    chosen = evenly_spaced(len(planner.images), MEASURED_IMAGES)
    matrices, images = planner.matrices, np.stack([planner.images[index] for index in chosen]).astype(np.float32)
    widest, overflow = planner.settings.weight_bits, None

    def named(outputs: interpreter.Outputs) -> Named:
        return {name: torch.tensor(np.atleast_3d(x)) for name, x in zip(planner.graph.outputs, outputs, strict=True)}

    exact = named(planner.tile(images))
    objective = planner.objective.fitted([exact])

    def loss(found: interpreter.Outputs) -> float:
        return float(squared_error(objective, named(found), exact))

    def lowered(bits: Bits) -> Choice | None:
        nonlocal overflow
        matrices.bits = dict(bits)
        try:
            graph = lower(planner.graph, planner.untuned_plan())
        except TooWide as error:
            overflow = error
            return None
        outputs = interpreter.run(planner.tiling.of_integers(graph), images)
        return Choice(bits, graph, weight_bytes(graph), loss(outputs) ** 0.5)

    full = lowered(dict.fromkeys(matrices.bits, widest))
    # The errors of different matrices are nearly independent, so their squares add up.
    estimates = [_Estimate(0, 0, {})]
    for owner in list(matrices.bits):
        options = []
        for bits in range(2, widest + 1):
            matrices.bits[owner] = bits
            with torch.no_grad():
                error = loss(planner.tile(images, matrices.in_float_graph(owner)))
            options.append((np.ceil(matrices.ops[owner].weight.size * bits / 8), error, bits))
        estimates = _best(
            [
                _Estimate(each.bytes + size, each.squared_error + error, each.bits | {owner: bits})
                for each in estimates
                for size, error, bits in options
            ],
            MOST_PARTIAL,
        )
    wanted = _best(estimates, MOST_CHOICES)
    if max_bytes:
        fixed_bytes = full.bytes - estimates[-1].bytes if full else 0
        wanted += [each for each in estimates if each.bytes + max(fixed_bytes, 0) <= max_bytes][-1:]
    distinct = {tuple(each.bits.values()): each.bits for each in wanted}
    choices = [choice for bits in distinct.values() if (choice := lowered(bits))]
    if not choices and overflow:
        raise TooWide(f"no choice of widths fits: at the narrowest, {str(overflow).partition(';')[0]}")
    return sorted(choices, key=lambda choice: -choice.bytes)


def _best(estimates: list[_Estimate], most: int) -> list[_Estimate]:
    """Those that nothing smaller beats, smallest first, evenly thinned by size."""
    kept: list[_Estimate] = []
    for each in sorted(estimates, key=lambda each: each[:2]):
        if not kept or each.squared_error < kept[-1].squared_error:
            kept.append(each)
    sizes = [each.bytes for each in kept]
    picks = np.searchsorted(sizes, np.linspace(sizes[0], sizes[-1], most), side="right") - 1
    return kept if len(kept) <= most else [kept[index] for index in np.unique(picks)]
