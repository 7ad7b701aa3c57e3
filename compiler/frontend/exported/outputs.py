"""Finds the classes, boxes and centerness among what a program returns, and the band of each."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.detector import OUTPUT_NAMES, Detector, NotAHead, UnusualHead, finish_head
from hcompile.compiler.frontend.exported.calls import Unsupported
from hcompile.compiler.frontend.exported.index_tensor import ROW, SIDE_MASK, IndexTensor, Tracker, collapsed, varies
from hcompile.compiler.frontend.output_activation import sample_outputs
from hcompile.compiler.ir.floatgraph import FloatGraph
from hcompile.errors import InputError
from hcompile.settings import FRAME_LOGITS

IN_ORDER = "0,1,2"
WIDTHS = (None, 4, 1)
CLEAR_GAP = 2  # by which a trained head's typical box output, or centerness, exceeds its typical class logit

Returned = Sequence[tuple[list[str], Any]]  # the keys and positions that lead to each tensor, and that tensor


class Reading(NamedTuple):
    graph: FloatGraph
    detector: Detector
    sources: list[list[tuple[int, int | None]]]  # for each output: its returned tensors, and their axes of channels
    keys: Sequence[str]


def find_outputs(graph: Tracker, returned: Returned, named: str | None, has_queries: bool) -> Reading:
    """Three tensors with no names may come in any order that their shapes, or else their values, make plain.

    If it `has_queries`, its boxes do not depend on their locations, so those need not lie on a grid.
    """
    if named or list(dict.fromkeys(path[0] for path, _ in returned if path)) != IN_ORDER.split(","):
        chosen = [key.strip() for key in named.split(",")] if named else OUTPUT_NAMES
        return _read(graph, returned, chosen, has_queries)
    readings, faults = [], []
    for keys in itertools.permutations(IN_ORDER.split(",")):
        try:
            readings.append(_read(graph, returned, keys, has_queries))
        except InputError as error:
            faults.append(error)
        if readings and readings[0].detector.class_count not in (1, 4):
            return readings[0]
    if not readings:
        raise faults[0]
    if readings[0].detector.class_count == 1:  # the score is the same either way, so doubt is no reason to refuse
        classes, _, centerness = map(np.median, sample_outputs(readings[0].graph))
        return readings[-1] if classes > centerness + CLEAR_GAP else readings[0]
    for reading in readings:
        classes, boxes, _ = map(np.median, sample_outputs(reading.graph))
        if boxes > classes + CLEAR_GAP:
            return reading
    raise InputError(
        "it has 4 classes, so neither shapes nor values tell its classes from its boxes; give the positions of its "
        f"classes, boxes and centerness: {' or '.join('--outputs ' + ','.join(each.keys) for each in readings)}"
    )


def _read(graph: Tracker, returned: Returned, keys: Sequence[str], has_queries: bool) -> Reading:
    paths = [path for path, _ in returned]
    roles = [_under(key, paths) for key in keys]
    if len(keys) != 3 or len(set(keys)) != 3 or not all(roles):
        listed = ", ".join(dict.fromkeys(".".join(path) or "one tensor" for path in paths[:12]))
        if len(paths) < 3:
            raise NotAHead(f"it returns {listed}, which is unsupported; return classes, boxes and centerness apart")
        raise NotAHead(
            f"it returns {listed}; --outputs must name three of these, by key or position: the classes, the boxes and "
            f"the centerness, as in --outputs cls,reg,ctr{'' if keys == OUTPUT_NAMES else ', not ' + ','.join(keys)}"
        )
    by_role, sources = [], []
    for name, width, leaves in zip(OUTPUT_NAMES, WIDTHS, roles, strict=True):
        try:
            parts = [_as_locations(graph, returned[leaf][1], width) for leaf in leaves]
        except Unsupported as error:
            raise NotAHead(f"cannot use its {name}: {error}") from error
        by_role.append([value for values, _ in parts for value in values])
        sources.append([(leaf, axis) for leaf, (_, axis) in zip(leaves, parts, strict=True)])
    grids = [[graph.shapes[value].grid for value in values] for values in by_role]
    if any(each != grids[0] for each in grids) or len({graph.shapes[value].channels for value in by_role[0]}) > 1:
        raise NotAHead(f"its three outputs must cover the same grids with the same classes, but cover {grids}")
    places, spread = [paths[leaf] for leaf in roles[0]], [each for each in grids[0] if each != (1, 1)]
    # Levels in a list under one key are taken as they come. Sets of keys that share a grid are rivals.
    if len(set(spread)) < len(spread) and len({tuple(path[:-1]) for path in places}) > 1:
        listed = ", ".join(".".join(path) for path in places[:6])
        raise UnusualHead(f"it returns {listed}, some for the same grid; return the main outputs alone")
    return Reading(*finish_head(graph, _reductions(graph, grids[0], has_queries), by_role), sources, keys)


def _under(key: str, paths: list[list[str]]) -> list[int]:
    """Auxiliary outputs may repeat a key further in."""
    outermost = [k for k, path in enumerate(paths) if key in path[:1]]
    return outermost or [k for k, path in enumerate(paths) if key in path and not key.isdecimal()]


def channels_last(tensor: Any, axis: int | None) -> Any:
    return tensor.unsqueeze(-1) if axis is None else tensor.movedim(axis, -1)


def _as_locations(graph: Tracker, x: Any, width: int | None) -> tuple[list[ir.Value], int | None]:
    """A value for each band in a returned tensor, and its axis of channels if it has one."""
    if not isinstance(x, IndexTensor) or not 2 <= len(x.shape) <= 4 or x.shape[0] != graph.images:
        raise Unsupported("it must be computed from the features, with images along its first axis")
    shape, last = x.shape, len(x.shape) - 1
    ends = (last, 1) if last > 1 else ()
    rows_third = last == 3 and varies(collapsed(x.place) >> ROW & SIDE_MASK, 2)
    single = [axis for axis in (ends[::-1] if rows_third else ends) if shape[axis] == 1]
    fits = [axis for axis in ends if shape[axis] == (width or shape[axis])]
    stacked = [each for each in fits[::-1] if not varies(x.place, each)]  # from values of one channel
    axis = next(iter([each for each in fits if varies(x.channel, each)] or single or stacked or fits[-1:]), None)
    x = x.map(lambda part: channels_last(part, axis))
    if width and x.shape[-1] != width:
        raise Unsupported(f"it needs {width} a location, and has the shape {list(shape)}")
    if len(x.shape) == 4:
        return [graph.from_maps(x.map(lambda part: part.permute(0, 3, 1, 2)))], axis
    if len(x.shape) > 4:
        raise Unsupported(f"it has the shape {list(shape)}")
    groups = graph.gather([x.map(lambda part: part[0])])
    in_order = np.array_equal(np.concatenate([group.vectors for group in groups]), np.arange(x.shape[1]))
    if not in_order or not all(
        np.array_equal(group.places, graph.as_maps(group.values[0]).place[0, 0].flatten()) for group in groups
    ):
        raise Unsupported("its locations must run band by band, row by row")
    return [group.values[0] for group in groups], axis


def _reductions(graph: Tracker, bands: list[ir.Grid], has_queries: bool) -> list[float]:
    """Each band's stride in input cells. Halving rounds down in pooling and up in a padded convolution."""
    grid = graph.shapes[0].grid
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
        if (reduction := next(fitting, 1 if has_queries else None)) is None:
            fault = f"its {band[0]}x{band[1]} output is no whole stride of the {grid[0]}x{grid[1]} grid"
            raise NotAHead(fault + f"; if those are queries, give --box-form {FRAME_LOGITS}" * (band[0] == 1))
        found[band] = reduction
    return [found[band] for band in bands]


def _step_to(graph: Tracker, rows: int) -> int:
    """Of what takes the input's rows straight to so many. Padding may shorten the first step, so it is the second."""
    steps = [
        int(op.row_index[2, 0] - op.row_index[1, 0])
        for op in graph.ops
        if isinstance(op, ir.Resample)
        and len(op.row_index) == rows > 2
        and graph.shapes[op.inputs[0]].grid[0] == graph.shapes[0].grid[0]
    ]
    steps += [
        op.window.stride[0]
        for op, shape in zip(graph.ops, graph.shapes, strict=True)
        if isinstance(op, ir.Conv | ir.MaxPool)
        and shape.grid[0] == rows
        and graph.shapes[op.inputs[0]].grid[0] == graph.shapes[0].grid[0]
    ]
    return max(steps, default=0)
