"""Fits a decoder's preset to a network's outputs: where each field lies, on which grids, and with which anchors."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.host import TensorSpec
from hcompile.errors import InputError
from hcompile.runtime.decode import read_field
from hcompile.runtime.descriptions import Decoding, Field, Length, Level, Source
from hcompile.runtime.presets import Anchors, Preset
from hcompile.settings import FRAME_LOGITS, Settings

Frame = tuple[int, int]

CHANNELS_FIRST, CHANNELS_LAST, ANCHORS_FIRST = (2, 0, 1), (0, 1, 2), (1, 0, 2)
# For outputs that their widths do not tell apart. Each is matched at the start of a word.
HINTS = {
    "classes": r"cls|class|score|hm|heat",
    "boxes": r"reg|b?box|ltrb|loc",
    "objectness": r"ctr|cent|cnt|obj",
    "sizes": r"wh|size",
    "offsets": r"reg|off",
}
LARGEST_SHARE = 2  # decoded boxes that stay below this are shares of the frame, and not pixels


class Returned(NamedTuple):
    """One output of a network."""

    spec: TensorSpec
    grids: list[ir.Grid]  # of its parts in the float graph, which are its levels if it keeps them apart
    sample: np.ndarray  # for one image, without the batch axis


class _Table(NamedTuple):
    """An output, read as a row for each anchor of each location."""

    name: str
    source: Source
    grids: tuple[ir.Grid, ...]

    @property
    def width(self) -> int:
        return self.source.stop


def fit_preset(
    preset: Preset, settings: Settings, outputs: Sequence[Returned], frame: Frame, input_grids: list[ir.Grid]
) -> Decoding:
    if not (coding := preset.box_coding or settings.box_form) or coding == FRAME_LOGITS:
        raise InputError("this decoder reads boxes at locations; give --box-form logs or --box-form distances")
    anchors = _parse_anchors(settings.anchors) if settings.anchors else None
    count = len(anchors[0] if anchors else preset.anchors(16) if preset.anchors else [1])
    # Some models return both their raw maps and the boxes that they decoded from them.
    wanted = [k for k, each in enumerate(outputs) if (each.sample.ndim > 2) != preset.is_decoded]
    by_grids: dict[tuple[ir.Grid, ...], list[_Table]] = {}
    for k in wanted or range(len(outputs)):
        table = _as_table(k, outputs[k], preset, count, frame, input_grids)
        by_grids.setdefault(table.grids, []).append(table)
    found = [_find_fields(preset, settings, tables) for tables in by_grids.values()]
    if len({tuple((name, x.stop - x.start) for name, x in sorted(each.items())) for each in found}) > 1:
        raise InputError("its levels differ in their outputs or their classes; choose among them with --outputs")
    fields = {name: [each[name] for each in found] for name in found[0]}
    samples = [each.sample for each in outputs]
    values = {name: read_field(samples, msgspec.to_builtins(sources)) for name, sources in fields.items()}
    grids = [grid for each in by_grids for grid in each]
    if preset.is_decoded:
        unit = _decoded_unit(values["boxes"], frame)
        levels = [Level(grid, (1, 1), [unit]) for grid in grids]
    else:
        levels = _levels(preset, settings, grids, frame, anchors)
        if coding == "deltas" and np.median(values["boxes"][:, 2:]) > 8:
            raise InputError("its boxes are too large for logarithms; it may have decoded them already")
    return Decoding(
        class_count=values["classes"].shape[1],
        frame=frame,
        box_coding=coding,
        levels=levels,
        fields=fields,
        logits=_logit_fields(preset, values),
        **{name: getattr(preset, name) for name in ("powers", "centre", "candidates", "clipping")},
    )


def _as_table(
    position: int, output: Returned, preset: Preset, anchors: int, frame: Frame, input_grids: list[ir.Grid]
) -> _Table:
    name, shape, first = output.spec.name, output.sample.shape, output.spec.channels_first
    advice = "; give its own --anchors" * bool(preset.anchors)
    if len(shape) == 4 and shape[0] == anchors:
        grids, stored, axes = [shape[1:3]], (anchors, shape[1] * shape[2], shape[3]), ANCHORS_FIRST
    elif len(shape) == 3:
        channels, rows, columns = shape if first else (shape[2], *shape[:2])
        if channels % anchors:
            raise InputError(f"the {channels} channels of {name} are not for {anchors} anchors{advice}")
        grids, width, axes = [(rows, columns)], channels // anchors, CHANNELS_FIRST if first else CHANNELS_LAST
        stored = (anchors, width, rows * columns) if first else (1, rows * columns * anchors, width)
    elif len(shape) in (1, 2):
        first = len(shape) == 2 and (first if preset.channels_first is None else preset.channels_first)
        stored, axes = (1, shape[0], math.prod(shape[1:])), CHANNELS_FIRST if first else CHANNELS_LAST
        count = stored[2 if first else 1]
        choices = [[(1, count)]] if preset.is_decoded else [output.grids, input_grids, *_pyramids(frame)]
        fitting = (each for each in choices if anchors * sum(map(math.prod, each)) == count)
        grids = next((x for x in fitting if preset.is_decoded or all(_stride(grid, frame) for grid in x)), [])
        if not grids:
            each = f", with {anchors} anchors each" * bool(preset.anchors)
            raise InputError(f"the {count} rows of {name} are not the locations of any levels{each}{advice}")
    else:
        raise InputError(f"{name} has the shape {list(output.spec.shape)}, which is no map or list of locations")
    return _Table(name, Source(position, stored, axes, 0, stored[axes[2]]), tuple(grids))


def _pyramids(frame: Frame) -> Iterator[list[ir.Grid]]:
    for finest, coarsest in itertools.combinations_with_replacement(range(1, 9), 2):
        yield [(-(-frame[1] >> k), -(-frame[0] >> k)) for k in range(finest, coarsest + 1)]


def _stride(grid: ir.Grid, frame: Frame) -> float | None:
    """Halving rounds down in pooling and up in a padded convolution. None if the grid is no map of the frame."""
    usual = [2.0**k for k in range(11)] + [frame[0] / grid[1]]
    fitting = [x for x in usual if abs(frame[0] / x - grid[1]) < 1 and abs(frame[1] / x - grid[0]) < 1]
    return fitting[0] if fitting else None


def _find_fields(preset: Preset, settings: Settings, tables: list[_Table]) -> dict[Field, Source]:
    """Among the outputs for one level, or for all levels at once."""
    widths = {"boxes": 4 * (settings.box_bins or 1), "objectness": 1, "sizes": 2, "offsets": 2}
    if len(tables) == 1 and preset.packed:
        classes = tables[0].width - sum(widths.get(name, 0) for name in preset.packed)
        ends = itertools.pairwise(itertools.accumulate((widths.get(x, classes) for x in preset.packed), initial=0))
        parts = (msgspec.structs.replace(tables[0].source, start=start, stop=stop) for start, stop in ends)
        if classes > 0:
            return dict(zip(preset.packed, parts, strict=True))
    names = [name for name in preset.fields if name != preset.optional or len(tables) == len(preset.fields)]
    orders = itertools.permutations(tables) if len(tables) == len(names) else ()
    fits = [dict(zip(names, order, strict=True)) for order in orders]
    fits = [fit for fit in fits if all(x.width == widths.get(name, x.width) for name, x in fit.items())]
    if not fits:
        needed = ", ".join(f"{name} ({widths.get(name, 'K')})" for name in preset.packed or preset.fields)
        listed = ", ".join(f"{table.name} ({table.width})" for table in tables[:8])
        advice = "; choose among its outputs with --outputs" * (len(tables) > len(preset.fields))
        raise InputError(f"a location needs {needed}, but it has {listed}{advice}")
    support = [sum(_is_hinted(table.name, name) for name, table in fit.items()) for fit in fits]
    if not settings.outputs and support.count(max(support)) > 1:
        listed = ", ".join(table.name for table in tables)
        raise InputError(
            f"neither widths nor names tell {listed} apart; list them with --outputs, in the order {', '.join(names)}"
        )
    return {name: table.source for name, table in fits[0 if settings.outputs else np.argmax(support)].items()}


def _is_hinted(output: str, name: Field) -> bool:
    return bool(re.search(rf"(?i)(?<![a-z])({HINTS[name]})", output))


def _parse_anchors(text: str) -> Sequence[Anchors]:
    levels = [[size.strip().lower().split("x") for size in level.split(",")] for level in text.split("/")]
    try:
        anchors = msgspec.convert(levels, list[list[tuple[Length, Length]]], strict=False)
    except msgspec.ValidationError:
        raise InputError(f"--anchors must look like 10x13,16x30/30x61,62x45, not {text!r}") from None
    if len(set(map(len, anchors))) > 1:
        raise InputError("--anchors must give each level as many anchors")
    return anchors


def _levels(
    preset: Preset, settings: Settings, grids: list[ir.Grid], frame: Frame, anchors: Sequence[Anchors] | None
) -> list[Level]:
    if anchors and len(anchors) != len(grids):
        raise InputError(f"it has {len(grids)} levels, and --anchors gives {len(anchors)}; separate levels with /")
    levels, strides = [], [0.0] * len(grids)
    for rank, k in enumerate(sorted(range(len(grids)), key=grids.__getitem__, reverse=True)):
        rows, columns = grids[k]
        if not (stride := _stride(grids[k], frame)):
            raise InputError(f"its {rows}x{columns} output is no map of a frame of {frame[1]}x{frame[0]} pixels")
        strides[k] = stride = 2 * max(strides) if stride <= max(strides) else stride  # as when two grids are 1x1
        unit = 1 if preset.box_coding is None and settings.box_units == "pixels" else stride
        if not (own := anchors[rank] if anchors else preset.anchors(stride) if preset.anchors else [(unit, unit)]):
            raise InputError(f"there are no usual anchors for its stride of {stride:g}; give its own --anchors")
        steps = (frame[0] // columns, frame[1] // rows) if preset.whole_strides else (stride, stride)
        levels.append((k, Level(grids[k], steps, list(own))))
    return [level for _, level in sorted(levels)]


def _decoded_unit(boxes: np.ndarray, frame: Frame) -> tuple[float, float]:
    """Decoded boxes follow their locations across the frame, in its pixels or as shares of it."""
    low, high = np.quantile(boxes[:, :2], [0.05, 0.95], axis=0)
    unit = frame if high.max() < LARGEST_SHARE else (1, 1)
    if ((high - low) * unit < np.divide(frame, 4)).any() or (unit == frame and np.median(boxes[:, 2:]) < 0):
        raise InputError("its boxes do not spread over the image, so it has not decoded them")
    return unit


def _logit_fields(preset: Preset, values: dict[Field, np.ndarray]) -> list[Field]:
    """Exports differ in whether they keep a last sigmoid. Logits never all lie between 0 and 1."""
    scored = {"classes", "objectness", *(["boxes"] if preset.box_coding == "yolov5" else [])}
    logits = [name for name, x in values.items() if name in scored and not -1e-3 <= x.min() <= x.max() <= 1 + 1e-3]
    if logits and preset.probabilities:
        x = values[logits[0]]
        raise InputError(f"its {logits[0]} would be probabilities, but span {x.min():.3g} to {x.max():.3g}")
    return logits
