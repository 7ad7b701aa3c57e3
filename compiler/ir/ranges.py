"""Shapes and proven ranges, by interval arithmetic for each channel. A graph is valid if `prove` accepts it."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hcompile.compiler import ir
from hcompile.errors import InputError

MAX_CHANNELS_READ = 2**24
MAX_SIDE, MAX_LOCATIONS = 2**16, 2**22  # a list of tokens is one long row
NAME = "[A-Za-z][A-Za-z0-9_]*"  # targets write these names into code


class InvalidGraph(InputError):
    pass


@dataclass(frozen=True, eq=False)
class Range:
    """Holds for every input. `reach` also bounds each partial sum on the way, in whatever order it is taken."""

    grid: ir.Grid | None
    low: np.ndarray
    high: np.ndarray
    reach: int

    @property
    def channels(self) -> int:
        return len(self.low)

    @property
    def locations(self) -> int:
        return self.grid[0] * self.grid[1] if self.grid else 1

    @property
    def magnitudes(self) -> np.ndarray:
        return np.maximum(-self.low, self.high)

    @property
    def magnitude(self) -> int:
        return int(self.magnitudes.max())

    @property
    def bounds(self) -> tuple[int, int]:
        """The least and the greatest value of any channel."""
        return int(self.low.min()), int(self.high.max())

    @property
    def span(self) -> int:
        return int((self.high - self.low).max())

    @property
    def bits(self) -> int:
        """The signed width that holds it."""
        return signed_bits(*self.bounds)


def signed_bits(low: int, high: int) -> int:
    return max(max(high, 0).bit_length(), max(-low - 1, 0).bit_length()) + 1


def exact_type(magnitude: float) -> np.dtype:
    """The narrower float type that holds every integer up to `magnitude`."""
    return np.dtype(np.float32 if magnitude <= ir.FLOAT32_LIMIT else np.float64)


def prove(graph: ir.Graph) -> list[Range]:
    _require(bool(graph.ops) and isinstance(graph.ops[0], ir.Input), "the first op must be an input")
    _require(len(graph.labels) == len(graph.ops) and bool(graph.outputs), "labels or outputs are missing")
    names = [*(op.name for op in graph.inputs.values()), *graph.outputs]
    _require(len(set(names)) == len(names), "two inputs or outputs have one name")
    _require(all(re.fullmatch(NAME, name) for name in names), f"the name of an input or output is not {NAME}")
    ranges: list[Range] = []
    read, inputs = 0, graph.inputs
    for value, op in enumerate(graph.ops):
        try:
            _require(all(0 <= source < value for source in op.inputs), "an input is not an earlier value")
            _require(value - 1 in inputs or not isinstance(op, ir.Exponent), "it must follow an input")
            read += sum(ranges[source].channels for source in op.inputs)
            _require(read <= MAX_CHANNELS_READ, f"the ops up to here read more than {MAX_CHANNELS_READ:,} channels")
            ranges.append(infer(op, [ranges[source] for source in op.inputs]))
        except InvalidGraph as error:
            raise InvalidGraph(f"%{value} ({type(op).__name__}, {graph.labels[value]}): {error}") from None
    _require(all(0 <= value < len(ranges) for value in graph.output_values), "an output is not a value")
    for name, output in graph.outputs.items():
        _require(len({part.scale.shape for part in output}) == 1, f"the parts of {name} differ in their channels")
        for value, scale in output:
            _require(ranges[value].grid, f"{name} has no grid")
            _require(ranges[value].magnitude < ir.OUTPUT_LIMIT, f"the output {name} can reach 2^23")
            _require(scale.ndim < 2 and scale.size == ranges[value].channels, f"{name} needs one scale a channel")
            _require(bool(np.isfinite(scale).all() and scale.all()), f"a scale of {name} is 0 or not finite")
    sizes = {op.name: ranges[value].locations * op.scale.size for value, op in inputs.items()}
    sizes |= {name: sum(ranges[x].locations * scale.size for x, scale in each) for name, each in graph.outputs.items()}
    for name, spec in graph.specs.items():
        fits = min(spec.shape, default=0) > 0 and math.prod(spec.shape) == sizes.get(name)
        _require(fits, f"the shape {list(spec.shape)} does not fit {name}")
    return ranges


def output_grids(graph: ir.Graph) -> dict[str, list[ir.Grid]]:
    """Of each output's parts."""
    ranges = prove(graph)
    return {name: [ranges[part.value].grid or (1, 1) for part in output] for name, output in graph.outputs.items()}


def output_shapes(graph: ir.Graph) -> dict[str, tuple[int, ...]]:
    """For one image."""
    return {
        name: (sum(rows * columns for rows, columns in grids), *graph.outputs[name][0].scale.shape)
        for name, grids in output_grids(graph).items()
    }


def reachable_steps(op: ir.Threshold, x: Range) -> tuple[np.ndarray, np.ndarray]:
    """The thresholds that x can lie on both sides of, and the level for each count of them reached."""
    first, last = op.reached(x.bounds)
    return op.thresholds[first:last], op.levels[first : last + 1]


def infer(op: ir.Op, inputs: Sequence[Range]) -> Range:
    """The range of one op's value. Bounds are worked out in float64: exact below the limit, and never wrapping."""
    arity = {ir.Input: 0, ir.Exponent: 0, ir.Constant: 0, ir.Product: 2, ir.MatMul: 2}
    arity |= dict.fromkeys((ir.Sum, ir.Concat), len(inputs) or 1)
    _require(len(inputs) == arity.get(type(op), 1), "wrong number of inputs")
    grids = {x.grid for x in inputs[: 1 if isinstance(op, ir.MatMul) else None] if x.grid}
    _require(len(grids) <= 1, "its inputs lie on different grids")
    grid = grids.pop() if grids else None
    lows, highs = [x.low.astype(float) for x in inputs], [x.high.astype(float) for x in inputs]
    reach = 0.0
    match op:
        case ir.Input():
            _require(
                all(x.shape == (op.scale.size,) for x in (op.scale, op.low, op.high, op.floor, op.ceiling)),
                "shapes differ",
            )
            _require(op.scale.size > 0 and bool((np.isfinite(op.scale) & (op.scale > 0)).all()), "bad scales")
            _require(bool(((op.low <= 0) & (op.high >= 0)).all()), "the range must hold 0")
            _require(max(-op.low.min(), op.high.max()) <= 2**16, "the input is wider than 17 bits")
            grid, low, high = op.grid, op.low, op.high
        case ir.Exponent():
            _require(1 <= op.high <= 64, "the largest exponent must be within 1..64")
            low, high = np.zeros(1), np.full(1, op.high)
        case ir.Constant():
            _require(op.values.ndim == 3 and op.values.size > 0, "it is not [rows, columns, channels]")
            grid, low, high = op.values.shape[:2], op.values.min(axis=(0, 1)), op.values.max(axis=(0, 1))
        case ir.Dense():
            _require(op.bias.ndim == 1 and op.weight.shape == (op.bias.size, inputs[0].channels), "shapes differ")
            low, high, reach = _sum_bounds(op.weight * lows[0], op.weight * highs[0], op.bias)
        case ir.Conv():
            grid = _window_grid(op.window, grid)
            low, high, reach = _conv_bounds(op, lows[0], highs[0])
        case ir.Resample():
            grid, low, high, reach = _resample_bounds(op, inputs[0])
        case ir.Sum():
            _require(op.bias.ndim == 1 and op.gains.shape == (len(inputs), op.bias.size), "shapes differ")
            _require(all(x.channels in (1, op.bias.size) for x in inputs), "channel counts differ")
            at_low, at_high = (
                np.stack([gain * end for gain, end in zip(op.gains, ends, strict=True)], axis=1)
                for ends in (lows, highs)
            )
            low, high, reach = _sum_bounds(at_low, at_high, op.bias)
        case ir.Threshold():
            low, high, reach = _threshold_bounds(op, inputs[0])
        case ir.Requantize():
            _require(0 <= op.shift < 30 and op.low <= op.high, "bad shift or limits")
            _require(max(-op.low, op.high) < ir.SUM_LIMIT, "its limits reach 2^30")
            low, high = (np.clip(op.unclipped(end), op.low, op.high) for end in (inputs[0].low, inputs[0].high))
            reach = inputs[0].magnitude + op.half
        case ir.MaxPool():
            before, grid, low, high = grid or (1, 1), _window_grid(op.window, grid), lows[0], highs[0]
            taps = zip(op.window.inner_taps(before), before, strict=True)
            _require(all(_within(index, side) for index, side in taps), "a window lies wholly in the padding")
        case ir.ReduceMax():
            _require(op.groups > 0 and inputs[0].channels % op.groups == 0, "its groups do not divide the channels")
            low, high = (ends[0].reshape(op.groups, -1).max(axis=1) for ends in (lows, highs))
        case ir.MatMul():
            low, high, reach = _matmul_bounds(op, *inputs)
        case ir.Gather():
            _require(grid and op.index.ndim == 2 and _within(op.index + 1, inputs[0].locations + 1), "no such location")
            grid, (low, high) = op.index.shape, _with_zero(lows[0], highs[0], op.index.min() < 0)
        case ir.Product():
            widths = {x.channels for x in inputs}
            _require(len(widths - {1}) <= 1, "channel counts differ")
            corners = np.array([a * b for a in (lows[0], highs[0]) for b in (lows[1], highs[1])])
            low, high = corners.min(axis=0), corners.max(axis=0)
            if op.inputs[0] == op.inputs[1]:
                low = np.clip(0, lows[0], highs[0]) ** 2
        case ir.Select():
            _require(op.channels.ndim == 1 and _within(op.channels, inputs[0].channels), "no such channel")
            low, high = lows[0][op.channels], highs[0][op.channels]
        case ir.Concat():
            _require(all(x.grid == grid for x in inputs), "its inputs lie on different grids")
            low, high = np.concatenate(lows), np.concatenate(highs)
        case _:
            raise InvalidGraph("not an integer op")
    _require(low.size > 0, "it has no channels")
    _check_grid(grid or (1, 1))
    reach = max(reach, -low.min(), high.max())
    _require(reach < ir.SUM_LIMIT, f"it can reach {reach:.3g}, and the limit is 2^30")
    return Range(grid, low.astype(np.int64), high.astype(np.int64), int(reach))


def _sum_bounds(at_low: np.ndarray, at_high: np.ndarray, bias: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Each row holds one sum's terms, with the inputs at either end of their ranges."""
    least, most = np.minimum(at_low, at_high), np.maximum(at_low, at_high)
    partial = np.maximum(-np.minimum(least, 0).sum(axis=1), np.maximum(most, 0).sum(axis=1))
    return least.sum(axis=1) + bias, most.sum(axis=1) + bias, float((partial + np.abs(bias)).max(initial=0))


def _with_zero(low: np.ndarray, high: np.ndarray, is_padded: bool) -> tuple[np.ndarray, np.ndarray]:
    return (np.minimum(low, 0), np.maximum(high, 0)) if is_padded else (low, high)


def _window_grid(window: ir.Window, grid: ir.Grid | None) -> ir.Grid:
    _require(grid is not None, "its input has no grid")
    steps, padding = window.kernel + window.stride + window.dilation, window.before + window.after
    _require(min(steps) > 0 and min(padding) >= 0 and max(steps + padding) <= MAX_SIDE, "bad window")
    _check_grid(result := window.output_grid(grid or (1, 1)))
    _require(max(window.kernel) * max(result) <= MAX_LOCATIONS, "its window is too large")
    return result


def _conv_bounds(op: ir.Conv, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    _require(op.groups > 0 and len(low) % op.groups == op.bias.size % op.groups == 0, "its groups are uneven")
    row = op.window.size * len(low) // op.groups
    _require(op.bias.ndim == 1 and op.weight.shape == (op.bias.size, row), "shapes differ")
    weight, ends = op.weight.reshape(op.groups, -1, row), _with_zero(low, high, op.window.is_padded)
    at_low, at_high = ((weight * end[op.read_channels][:, None]).reshape(-1, row) for end in ends)
    return _sum_bounds(at_low, at_high, op.bias)


def _matmul_bounds(op: ir.MatMul, a: Range, b: Range) -> tuple[np.ndarray, np.ndarray, float]:
    _require(a.grid and b.grid, "its input has no grid")
    _require(op.heads > 0 and b.channels % op.heads == 0, "its heads do not divide the channels")
    _require(a.channels == (b.channels if op.over == "channels" else op.heads * b.locations), "channel counts differ")
    _require(b.locations * b.channels <= MAX_CHANNELS_READ, "its second input is too large")
    left, right = (np.stack([x.low, x.high]).astype(float).reshape(2, op.heads, 1, -1) for x in (a, b))
    corners = left[:, None] * (right if op.over == "channels" else right.swapaxes(2, 3))
    terms = (end(corners, axis=(0, 1)).reshape(-1, corners.shape[-1]) for end in (np.min, np.max))
    low, high, reach = _sum_bounds(next(terms), next(terms), np.zeros(1))
    repeats = b.locations if op.over == "channels" else 1
    return low.repeat(repeats), high.repeat(repeats), reach


def _resample_bounds(op: ir.Resample, x: Range) -> tuple[ir.Grid, np.ndarray, np.ndarray, float]:
    _require(x.grid is not None, "its input has no grid")
    sums = []
    axes = ((op.row_index, op.row_weight), (op.column_index, op.column_weight))
    for (index, weight), side in zip(axes, x.grid or (), strict=True):
        _require(index.ndim == 2 and index.shape == weight.shape and _within(index, side), "bad taps")
        _check_grid((len(index), 1))
        signed = np.stack([np.maximum(weight, 0).sum(axis=1), np.maximum(-weight, 0).sum(axis=1)], axis=1)
        sums.append(np.unique(signed, axis=0).astype(float))
    rows, columns = sums
    _require(len(rows) * len(columns) <= MAX_LOCATIONS, "its taps are too varied")
    positive, negative = (rows @ columns.T).ravel(), (rows @ columns.T[::-1]).ravel()
    positive, negative = np.unique(np.stack([positive, negative]), axis=1)[:, :, None]
    _require(len(positive) * x.channels <= MAX_CHANNELS_READ, "its taps are too varied")
    low, high = (positive * x.low - negative * x.high).min(axis=0), (positive * x.high - negative * x.low).max(axis=0)
    gain = max(rows.sum(axis=1).max(), 1) * max(columns.sum(axis=1).max(), 1)
    return (len(op.row_index), len(op.column_index)), low, high, gain * x.magnitude


def _threshold_bounds(op: ir.Threshold, x: Range) -> tuple[np.ndarray, np.ndarray, float]:
    _require(op.thresholds.ndim == 1 and op.thresholds.shape == op.steps.shape and op.steps.size > 0, "shapes differ")
    _require(bool((np.diff(op.thresholds) > 0).all()), "thresholds must rise")
    _require(np.abs(op.thresholds).max() < ir.SUM_LIMIT and abs(op.base) < ir.SUM_LIMIT, "a constant reaches 2^30")
    levels = op.levels
    first, last = op.reached(x.low), op.reached(x.high)
    reachable = [levels[start : stop + 1] for start, stop in zip(first, last, strict=True)]
    low, high = np.array([each.min() for each in reachable]), np.array([each.max() for each in reachable])
    return low, high, abs(op.base) + float(np.abs(op.steps).sum(dtype=float))


def _check_grid(grid: Sequence[int]) -> None:
    _require(all(1 <= side <= MAX_SIDE for side in grid), f"a side is not in 1..{MAX_SIDE}")
    _require(math.prod(grid) <= MAX_LOCATIONS, f"it has more than {MAX_LOCATIONS:,} locations")


def _within(index: np.ndarray, size: int) -> bool:
    return index.size > 0 and index.min() >= 0 and index.max() < size


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise InvalidGraph(otherwise)
