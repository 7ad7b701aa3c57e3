"""Ops that read each channel at other locations: resampling, pooling, gathering and depthwise convolution."""

from collections.abc import Callable
from itertools import product

import numpy as np

from hcompile.compiler import ir
from hcompile.targets.c.buffers import LINE, Buffer, operand_bits, round_up
from hcompile.targets.c.isa import PORTABLE, Isa
from hcompile.targets.c.loops import Lanes, Run
from hcompile.targets.c.schedule import taps
from hcompile.targets.c.source import ELEMENTS, Kernel, Lines, distance

MOST_UNROLLED_TAPS = 9
MOST_WORDS = 28  # of one channel's interleaved kernel
WEIGHT_REGISTERS = 6  # of each sixteen
HALVES = ("low", "high")


def padding(kernel: Kernel, x: Buffer, values: np.ndarray | int = 0) -> str:
    """The address of a location that holds these."""
    stored = np.pad(values - x.offset, (0, LINE))
    return f"(const {ELEMENTS[x.bits]} *){kernel.table(stored, x.bits)}"


def interleaves(op: ir.Op, x: Buffer, isa: Isa) -> bool:
    """Whether it is a depthwise convolution that products of words can do."""
    if not isinstance(op, ir.Conv) or x.bits > 16 or isa is PORTABLE:
        return False
    return operand_bits(op.weight) <= x.bits and _words(op, x) <= MOST_WORDS


def _words(op: ir.Conv, x: Buffer) -> int:
    return -(-op.window.kernel[0] * x.bits // 32) * op.window.kernel[1]


class WindowReader:
    """Reads the channels from `first` of a stored value on `grid`."""

    def __init__(self, run: Run, x: Buffer, grid: ir.Grid, first: int) -> None:
        self.run, self.kernel, self.x, self.grid, self.first = run, run.kernel, x, grid, first
        self.part = slice(first, first + run.channels)
        self.base, self.pointer = run.kernel.reads(x, "0"), f"const {ELEMENTS[x.bits]} *"

    def gather(self, op: ir.Gather, bits: int) -> Lanes:
        lines = self.run.each_location
        index = lines.let("int32_t", f"{self.kernel.table(op.index, 32)}[start + i]")
        where = f"{self.base} + {distance(self.x, index)}"
        where = f"{index} < 0 ? {padding(self.kernel, self.x)} : {where}" if op.index.min() < 0 else where
        return self.run.fetch(self.x, lines.let(self.pointer, where), self.first, bits)

    def max_pool(self, op: ir.MaxPool) -> Lanes:
        bits = self.run.lane_bits(self.x.bits)
        rows, columns = (index.T for index in op.window.inner_taps(self.grid))
        least = "0" if bits == 8 else f"INT{bits}_MIN"
        largest = self._over_taps(rows, columns, bits, "max", least, lambda stored, *_: stored)
        return Lanes(bits, largest, self.x.offset[self.part])

    def resample(self, op: ir.Resample, bits: int) -> Lanes:
        run, (row_taps, column_taps) = self.run, (op.row_index.shape[1], op.column_index.shape[1])
        is_copy = op.is_copy and op.row_weight.all() and op.column_weight.all()
        bits = run.lane_bits(max(bits, self.x.bits, 8 if is_copy else 16))

        def weight(rows: np.ndarray, across: np.ndarray, y: str, x: str) -> int | str:
            if np.ptp(rows) == 0 and np.ptp(across) == 0:
                return int((rows * across.flat[0]).astype(np.int32).flat[0])
            return PORTABLE("mul32", f"{self.kernel.table(rows, 32)}[{y}]", f"{self.kernel.table(across, 32)}[{x}]")

        def term(stored: list[str], s: object, t: object, lines: Lines) -> list[str]:
            gain = weight(op.row_weight, op.column_weight, f"row * {row_taps} + {s}", f"column * {column_taps} + {t}")
            if gain == 1:
                return stored
            factor = run.constant(bits, gain) if isinstance(gain, int) else run.splat(bits, gain, lines)
            return run.apply(f"mul{bits}", stored, factor)

        rows = taps(op.row_index, op.row_weight, self.grid[0])
        columns = taps(op.column_index, op.column_weight, self.grid[1])
        total = self._over_taps(rows, columns, bits, "add", "0", term)
        # The taps read what is stored, so the offset is added once, with their whole weight.
        offset = self.x.offset[self.part]
        if not offset.any():
            return Lanes(bits, total, offset)
        gain = weight(op.row_weight.sum(axis=1), op.column_weight.sum(axis=1), "row", "column")
        if isinstance(gain, int):
            return Lanes(bits, total, offset * gain)
        added = run.apply(f"mul{bits}", run.constant(bits, offset), run.splat(bits, gain, run.each_location))
        return Lanes(bits, run.apply(f"add{bits}", total, added), run.zero)

    def depthwise(self, op: ir.Conv) -> Lanes:
        run, weight = self.run, op.weight[self.part]
        if interleaves(op, self.x, run.isa):
            return self._interleaved(op)
        length = round_up(run.channels, LINE)
        table = self.kernel.table(np.pad(weight.T, ((0, 0), (0, length - run.channels))), 32)

        def term(stored: list[str], s: object, t: object, _: Lines) -> list[str]:
            where = f"{table} + ({s} * {op.window.kernel[1]} + {t}) * {length} + c"
            return run.apply("mul32", stored, run.load(32, 32, where))

        places = zip(op.window.taps(self.grid), self.grid, strict=True)
        rows, columns = (np.where(index < side, index, -1).clip(-1).T for index, side in places)
        total = self._over_taps(rows, columns, 32, "add", "0", term)
        return Lanes(32, total, op.bias[self.part] + weight.sum(axis=1) * self.x.offset[self.part])

    def _over_taps(
        self,
        rows: np.ndarray,
        columns: np.ndarray,
        bits: int,
        combine: str,
        identity: str,
        term: Callable[[list[str], object, object, Lines], list[str]],
    ) -> list[str]:
        """`rows` and `columns` are [outputs, taps], with -1 for padding."""
        run, kernel, x, width = self.run, self.kernel, self.x, self.grid[1]
        row_table, column_table = kernel.table(rows, 32), kernel.table(columns, 32)
        is_padded, is_in_rows = min(rows.min(), columns.min()) < 0, x.extent == "whole" or x.capacity % width == 0
        run.nest.uses_grid = True

        def row_of(s: object, lines: Lines) -> tuple[str, str]:
            index = lines.let("int32_t", f"{row_table}[row * {rows.shape[1]} + {s}]")
            first = f"(uint32_t){f'max32({index}, 0)' if is_padded else index} * {width}"
            return index, lines.let(self.pointer, f"{self.base} + {distance(x, first)}") if is_in_rows else first

        def tap(row: tuple[str, str], s: object, t: object, lines: Lines) -> list[str]:
            index = lines.let("int32_t", f"{column_table}[column * {columns.shape[1]} + {t}]")
            where = f"{self.base} + {distance(x, f'{row[1]} + (uint32_t){index}')}"
            where = f"{row[1]} + (size_t){index} * {x.stride}" if is_in_rows else where
            where = f"({row[0]} | {index}) < 0 ? {padding(kernel, x)} : {where}" if is_padded else where
            return term([*run.fetch(x, lines.let(self.pointer, where), self.first, bits).vectors], s, t, lines)

        if rows.shape[1] * columns.shape[1] > MOST_UNROLLED_TAPS:
            return run.accumulate(
                run.splat(bits, identity),
                f"for (size_t s = 0; s < {rows.shape[1]}; s++) for (size_t t = 0; t < {columns.shape[1]}; t++)",
                lambda total: run.apply(f"{combine}{bits}", total, tap(row_of("s", run.body), "s", "t", run.body)),
            )
        starts = [row_of(s, run.nest.each_row) for s in range(rows.shape[1])]
        places = product(range(rows.shape[1]), range(columns.shape[1]))
        total, *others = (tap(starts[s], s, t, run.each_location) for s, t in places)
        for other in others:
            total = run.apply(f"{combine}{bits}", total, other)
        return total

    def _interleaved(self, op: ir.Conv) -> Lanes:
        """Rows are interleaved into a row of words, so that one product takes several taps of a column."""
        run, isa, x, (rows, columns) = self.run, self.run.isa, self.x, op.window.kernel
        run.nest.uses_grid = run.nest.channels_outside = True
        if op not in run.nest.shared:
            run.nest.shared[op] = self._interleave_rows(op.window)
        length, per_word = round_up(run.channels, LINE), 32 // x.bits
        padded = np.pad(op.kernels[self.part, ..., 0], ((0, length - run.channels), (0, -rows % per_word), (0, 0)))
        words = padded.reshape(length, -1, per_word, columns).transpose(1, 3, 0, 2)
        table, dot = self.kernel.table(words, x.bits), isa.dot(x.bits, words.reshape(-1, per_word))
        bias = op.bias[self.part] + op.weight[self.part].sum(axis=1) * (x.offset[self.part] + isa.shift_of(x.bits))
        if _words(op, x) * len(run.starts(32)) > WEIGHT_REGISTERS * (1 if isa.lanes == 8 else 2):
            run.constants = run.body
        total = run.constant(32, bias)
        where = f"{run.nest.shared[op]} + column * {op.window.stride[1] * x.stride} + {self.first}"
        corner = run.each_location.let("const i32 *", where)
        for k, (group, t) in enumerate(np.ndindex(words.shape[:2])):
            places = (f"{table} + ({k * length + start} + c) * {per_word}" for start in run.starts(32))
            weights = [run.constants.let(isa.vector, isa(f"weights{x.bits}", place)) for place in places]
            at = group * self._row_words(op.window) + t * op.window.dilation[1] * x.stride
            total = run.apply(dot, total, run.load(32, 32, f"{corner} + c + {at}"), weights)
        return Lanes(32, total, run.zero)

    def _row_words(self, window: ir.Window) -> int:
        return round_up((window.before[1] + self.grid[1] + window.after[1]) * self.x.stride, LINE) + 2 * LINE

    def _interleave_rows(self, window: ir.Window) -> str:
        """Emits what fills the padded rows of words for each row of outputs, and gives their address."""
        kernel, isa, x, code = self.kernel, self.run.isa, self.x, self.run.nest.each_row
        (height, width), row_words, per_word = self.grid, self._row_words(window), 32 // x.bits
        size, all_rows = isa.lanes * per_word, range(window.kernel[0])
        groups = [all_rows[first : first + per_word] for first in all_rows[::per_word]]
        words = kernel.scratch("i32", 4 * row_words * len(groups))
        blank = kernel.scratch(ELEMENTS[x.bits], width * x.pitch + LINE)
        zero = np.pad(-x.offset, (0, x.stride - len(x.offset)))
        if window.before[0] or window.after[0]:
            below = (height + window.before[0] - window.dilation[0] * (window.kernel[0] - 1) - 1) // window.stride[0]
            across, above = self.run.nest.columns, -(-window.before[0] // window.stride[0])
            is_near = f"(int)start < {above * across} || (int)start + count > {(below + 1) * across}"
            with kernel.block(f"for (size_t k = 0; ({is_near}) && k < {width}; k++)"):
                kernel(f"memcpy({blank} + k * {x.stride}, {kernel.table(zero, x.bits)}, {x.pitch});")
        repeated = (zero - isa.shift_of(x.bits)).repeat(per_word).astype(f"<i{x.bits // 8}")
        zero_words = kernel.table(repeated.view("<i4"), 32)
        for number, group in enumerate(groups):
            row = f"{words} + {number * row_words}"
            sources = []
            for s in group:
                index = code.let("size_t", f"row * {window.stride[0]} + {s * window.dilation[0]} - {window.before[0]}")
                inside = f"{self.base} + {distance(x, f'{index} * {width}')}"
                sources.append(code.let(self.pointer, f"{index} < {height} ? {inside} : {blank}"))
            with code.block(f"for (size_t k = 0; k < {width * x.stride}; k += {size})"):
                for start, vector in zip(range(0, size, isa.lanes), _zipped(code, isa, x.bits, sources), strict=True):
                    code(isa("store32_32", f"{row} + {window.before[1] * x.stride + start} + k", vector) + ";")
            # The last vector of a row can reach into the padding after it, which is then filled for each row.
            after = kernel if width * x.stride % size == 0 else code
            sides = [(kernel, 0, window.before[1]), (after, window.before[1] + width, window.after[1])]
            for lines, first, count in sides:
                if count:
                    with lines.block(f"for (size_t k = {first}; k < {first + count}; k++)"):
                        _fill(lines, isa, f"{row} + k * {x.stride}", zero_words, x.stride)
        return words


def _fill(code: Lines, isa: Isa, target: str, source: str, words: int) -> None:
    if words % isa.lanes:
        return code(f"memcpy({target}, {source}, {4 * words});")
    with code.block(f"for (size_t j = 0; j < {words}; j += {isa.lanes})"):
        code(isa("store32_32", f"{target} + j", isa("load32_32", f"{source} + j")) + ";")


def _zipped(code: Lines, isa: Isa, bits: int, rows: list[str]) -> list[str]:
    """Vectors of words, from the vector at `k` in each row. A missing row's share of a word may be anything."""
    if len(rows) == 1:
        widened = [isa(f"load32_{bits}", f"{rows[0]} + k + {j * isa.lanes}") for j in range(32 // bits)]
        return [isa("operand8", each) for each in widened] if bits == 8 else widened
    loaded = [code.let(isa.vector, isa(f"spread{bits}", isa(f"operands{bits}", f"{row} + k"))) for row in rows]
    pairs = [loaded]
    if bits == 8:
        a, b, c, d = [*loaded, *loaded][:4]
        pairs = [[code.let(isa.vector, isa(f"zip8_{half}", *two)) for two in ((a, b), (c, d))] for half in HALVES]
    return [isa(f"zip16_{half}", *two) for two in pairs for half in HALVES]
