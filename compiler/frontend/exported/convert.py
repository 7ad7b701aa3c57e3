"""From recorded calls to a float graph, which is checked against torch's own run of those calls."""

import math
from typing import Any

import numpy as np
import torch

from hcompile.compiler import ir
from hcompile.compiler.detector import INPUT_NAME, OUTPUT_NAMES, Detector, finish_head
from hcompile.compiler.frontend.exported.archive import MAX_ELEMENTS
from hcompile.compiler.frontend.exported.calls import Exported, Unsupported, replay
from hcompile.compiler.frontend.exported.index_tensor import CHANNEL_MASK, IMAGE, ROW, SIDE_MASK, Cells, Tracker, varies
from hcompile.compiler.frontend.exported.output_activation import refuse_if_decoded
from hcompile.compiler.frontend.exported.rules import Rules
from hcompile.compiler.ir.floatgraph import FloatGraph, FloatInput
from hcompile.errors import InputError
from hcompile.settings import Settings

WIDTHS = {"class_logits": None, "box_logs": 4, "centerness_logits": 1}


def convert(exported: Exported, grid: ir.Grid, settings: Settings) -> tuple[FloatGraph, Detector]:
    listing = exported.listing
    images, channels, *sides = listing.shape
    if any(side not in (None, wanted) for side, wanted in zip(sides, grid, strict=True)):
        raise InputError(f"it was exported for a {sides[0]}x{sides[1]} grid, not {grid[0]}x{grid[1]}")
    shape = (images or 1, channels, *grid)
    if not 0 < math.prod(shape) <= MAX_ELEMENTS or not 0 < shape[0] <= SIDE_MASK or channels > CHANNEL_MASK:
        raise InputError(f"its input {list(shape)} is too large; export it with a batch of one")
    if name := next((name for name, each in exported.tensors.items() if not each.isfinite().all()), None):
        raise InputError(f"tensor {name} holds NaN or infinity")

    def constants() -> dict[str, Any]:
        return {name: (x.double() if x.is_floating_point() else x).clone() for name, x in exported.tensors.items()}

    graph = Tracker(FloatInput((), INPUT_NAME, grid, channels), shape[0])
    outputs = replay(listing, constants() | {listing.input: graph.as_maps(0)}, Rules(graph))
    roles = _roles([path for path, _ in outputs], settings.outputs)
    by_role, orders = [], []
    for (name, width), leaves in zip(WIDTHS.items(), roles, strict=True):
        try:
            parts = [_as_locations(graph, outputs[leaf][1], width) for leaf in leaves]
        except Unsupported as error:
            raise InputError(f"cannot use its {name}: {error}") from error
        by_role.append([value for values, _ in parts for value in values])
        orders.append([(leaf, order) for leaf, (_, order) in zip(leaves, parts, strict=True)])
    grids = [[graph.grids[value] for value in values] for values in by_role]
    if any(each != grids[0] for each in grids) or len({graph.widths[value] for value in by_role[0]}) > 1:
        raise InputError(f"its three outputs must cover the same grids with the same classes, but cover {grids}")
    places = [outputs[leaf][0] for leaf in roles[0]]
    spread = [each for each in grids[0] if each != (1, 1)]
    # Levels in a list under one key are taken as they come. Sets of keys that share a grid are rivals.
    if len(set(spread)) < len(spread) and len({tuple(path[:-1]) for path in places}) > 1:
        listed = ", ".join(".".join(path) for path in places[:6])
        raise InputError(f"it returns {listed}, some for the same grid; return the main outputs alone")
    head, detector = finish_head(graph, _reductions(graph, grids[0]), by_role)
    refuse_if_decoded(head)

    features = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    direct = replay(listing, constants() | {listing.input: features.clone()}, lambda _, op, given: op(*given))
    values = head.evaluate(features)
    for role, name in enumerate(WIDTHS):
        ours = torch.cat([values[x].flatten(1, 2) for x in head.outputs[name].values], dim=1)
        theirs = torch.cat([direct[leaf][1].flatten()[order] for leaf, order in orders[role]], dim=1).double()
        if not theirs.isfinite().all():
            raise InputError(f"its {name} are not finite on ordinary features")
        # Not the largest difference: a value on the edge of a step may fall either way.
        if not (ours - theirs).abs().mean() <= 1e-4 * theirs.abs().mean():
            raise InputError(f"hcompile cannot follow how it computes its {name}: the result differs from torch's")
    return head, detector


def _roles(paths: list[list[str]], named: str | None) -> list[list[int]]:
    """For each output, the returned tensors that make it up."""

    def under(key: str) -> list[int]:
        """Auxiliary outputs may repeat a key further in."""
        outermost = [k for k, path in enumerate(paths) if key in path[:1]]
        return outermost or [k for k, path in enumerate(paths) if key in path and not key.isdecimal()]

    tops = list(dict.fromkeys(path[0] for path in paths if path))
    default = tops if tops == ["0", "1", "2"] else OUTPUT_NAMES
    roles = [under(key.strip()) for key in (named.split(",") if named else default)]
    if len(roles) != 3 or not all(roles):
        returned = ", ".join(dict.fromkeys(".".join(path) or "one tensor" for path in paths[:12]))
        raise InputError(
            f"it returns {returned}; say which are the class logits, box logs and centerness logits "
            "with --outputs, by key or position, as in --outputs cls,reg,ctr"
        )
    return roles


def _as_locations(graph: Tracker, cells: Any, width: int | None) -> tuple[list[ir.Value], torch.Tensor]:
    """A value for each band in a returned tensor, and the position in that tensor of each element of [N, L, C]."""
    if not isinstance(cells, Cells) or not 2 <= len(cells.shape) <= 4 or cells.shape[0] != graph.images:
        raise Unsupported("it must be computed from the features, with images along its first axis")
    names, order = cells.names, torch.arange(cells.shape.numel()).view(cells.shape)
    by_channel = [axis for axis in range(1, names.ndim) if varies(names, axis, CHANNEL_MASK)]
    rows_third = names.ndim == 4 and varies(names, 2, SIDE_MASK << ROW)
    single = [
        axis for axis in ((1, 3) if rows_third else (names.ndim - 1, 1)) if names.shape[axis] == 1 and names.ndim > 2
    ]
    fits = [
        axis for axis in (names.ndim - 1, 1) if names.ndim > 2 and names.shape[axis] == (width or names.shape[axis])
    ]
    axis = next(iter([each for each in fits if each in by_channel] or single or fits[-1:]), None)
    names, order = (x.unsqueeze(-1) if axis is None else x.movedim(axis, -1) for x in (names, order))
    if width and names.shape[-1] != width:
        raise Unsupported(f"it needs {width} a location, and has the shape {list(cells.shape)}")
    order = order.flatten(1, -2)
    if names.ndim == 4:
        return [graph.from_maps(Cells(names.permute(0, 3, 1, 2)))], order
    groups = graph.gather([names[0].numpy()])
    places = [graph.as_maps(group.values[0]).names[0, 0].flatten().numpy() % (1 << IMAGE) for group in groups]
    in_order = np.array_equal(np.concatenate([group.vectors for group in groups]), np.arange(names.shape[1]))
    if not in_order or not all(np.array_equal(group.places, each) for group, each in zip(groups, places, strict=True)):
        raise Unsupported("its locations must run band by band, row by row")
    return [group.values[0] for group in groups], order


def _reductions(graph: Tracker, bands: list[ir.Grid]) -> list[float]:
    """Each band's stride in input cells. Halving rounds down in pooling and up in a padded convolution."""
    grid = graph.grids[0]
    odd = [step for step in range(3, 32) if step.bit_count() > 1]
    usual = [*(2**k for k in range(10)), *odd, *(1 / k for k in range(2, 17))]
    found: dict[ir.Grid, float] = {}
    for band in sorted(set(bands), reverse=True):
        # On a small grid a stride of 3 leaves as many rows as one of 4, so the stride that the head takes comes first.
        taken = _step_to(graph, band[0])
        candidates = [taken, *usual] if taken in odd else usual
        fitting = (
            each
            for each in candidates
            if each not in found.values()
            and all(abs(side / each - own) < 1 for side, own in zip(grid, band, strict=True))
        )
        if (reduction := next(fitting, None)) is None:
            raise InputError(f"its {band[0]}x{band[1]} output is no whole stride of the {grid[0]}x{grid[1]} grid")
        found[band] = reduction
    return [found[band] for band in bands]


def _step_to(graph: Tracker, rows: int) -> int:
    """Of what takes the input's rows straight to so many. Padding may shorten the first step, so it is the second."""
    steps = [
        int(op.row_index[2, 0] - op.row_index[1, 0])
        for op in graph.ops
        if isinstance(op, ir.Resample)
        and len(op.row_index) == rows > 2
        and graph.grids[op.inputs[0]][0] == graph.grids[0][0]
    ]
    return max(steps, default=0)
