"""Loops over a tile's locations and channels, and the vectors that hold a run of one location's channels."""

import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from hcompile.targets.c.buffers import LINE, Buffer, fitting_offset
from hcompile.targets.c.isa import PORTABLE, Isa
from hcompile.targets.c.ops import BLOCK
from hcompile.targets.c.source import Kernel, Lines

LONG_BODY = 32  # operations; a processor does not see past so many, and would wait for each result in turn

Ends = tuple[np.ndarray, np.ndarray]  # each channel's least and greatest value


@dataclass(frozen=True)
class Lanes:
    """A value is its lanes plus `offset`, which is added only where something needs it. Both wrap at `bits`."""

    bits: int
    vectors: Sequence[str]
    offset: np.ndarray


class Nest:
    """A kernel's loops: over a tile's locations `i`, which lie at `row` and `column`, and over its channels `c`."""

    def __init__(self, kernel: Kernel, channels: int, columns: int, isa: Isa | None = None) -> None:
        self.kernel, self.channels, self.columns = kernel, channels, columns
        self.isa = isa or (kernel.isa if channels > 1 else PORTABLE)
        self.runs: list[Run] = []
        self.each_row, self.first, self.last = Lines(kernel.names), Lines(kernel.names), Lines(kernel.names)
        self.uses_grid = self.channels_outside = False
        self.abreast = 1  # locations in one turn; more where they lie end to end, and one would not fill it
        self.shared: dict[object, str] = {}  # between the runs

    def spans(self, most: int = 0) -> list[range]:
        """The first channel of each turn, for each of the widths that cover the channels."""
        most = most or (4 * self.isa.lanes if self.isa.lanes > 1 else 1)
        whole, left = divmod(-(-self.channels // BLOCK) * BLOCK if self.isa.lanes > 1 else self.channels, most)
        spans = [range(0, whole * most, most), range(whole * most, whole * most + left, left or 1)]
        return [span for span in spans if span]

    def write(self) -> None:
        """`first` and `last` come before and after all channels of a location."""
        code, fused = self.kernel, any(run.product for run in self.runs)
        with ExitStack() as rows:
            ends = "0", "(size_t)count"
            if self.uses_grid and not fused:
                rows.enter_context(code.block("for (size_t at = 0, end; at < (size_t)count; at = end)"))
                code(f"const size_t row = (start + at) / {self.columns}, left = (start + at) % {self.columns};")
                code(f"end = (size_t)min32(count, (int32_t)(at + {self.columns} - left));", *self.each_row.lines)
                ends = "at", "end"
            is_narrow = sum(len(run.span) for run in self.runs) == 1
            is_long = not self.uses_grid and len(self.runs[0].body.lines) >= LONG_BODY and self.isa.lanes == BLOCK
            if (fused or self.channels_outside or is_narrow or is_long) and not self.last.lines:
                for run in self.runs:
                    self._channels_first(run, ends)
            else:
                self._locations_first(ends)

    def _channels_first(self, run: "Run", ends: tuple[str, str]) -> None:
        code, lines = self.kernel, [*self._place(bool(run.product)), *run.each_location.lines, *run.body.lines]
        if self.uses_grid and run.product:
            lines = [f"const size_t row = (start + i) / {self.columns};", *self.each_row.lines, *lines]
        is_straight = not any(line.endswith("{") for line in lines)

        def each_location(first: str, end: str) -> None:
            in_pairs = is_straight and self.isa.lanes == BLOCK and len(run.body.lines) >= LONG_BODY
            with code.block(f"for (size_t i = {first}; i < {end}; i += {self.abreast * (1 + in_pairs)})"):
                code(*(_in_pairs(lines, end, self.abreast) if in_pairs else lines))

        with code.block(run.heading):
            code(*run.each_turn.lines)
            if run.product:
                run.product(lines if is_straight and self.abreast == 1 else [], each_location)
            else:
                each_location(*ends)

    def _locations_first(self, ends: tuple[str, str]) -> None:
        code = self.kernel
        with code.block(f"for (size_t i = {ends[0]}; i < {ends[1]}; i++)"):
            code(*self._place(False), *self.first.lines)
            for run in self.runs:
                code(*run.each_location.lines)
                with code.block(run.heading):
                    code(*run.each_turn.lines, *run.body.lines)
            code(*self.last.lines)

    def _place(self, is_fused: bool) -> list[str]:
        column = f"(start + i) % {self.columns}" if is_fused else "left + (i - at)"
        return [f"const size_t column = {column};"] if self.uses_grid else []


def _in_pairs(lines: list[str], end: str, step: int) -> list[str]:
    """Each line for the location `i`, and again for the next. An odd last location is computed twice."""
    own = {"i", *(found[1] for line in lines if (found := re.match(r"[\w *]+[ *](\w+) = ", line)))}
    again = (re.sub(r"\w+", lambda word: word[0] + "_next" * (word[0] in own), line) for line in lines)
    return [
        f"const size_t i_next = i + {step} < {end} ? i + {step} : i;",
        *chain.from_iterable(zip(lines, again, strict=True)),
    ]


class Run:
    """One loop over channels, `span.step` of them a turn. Each line goes where it is computed least often."""

    def __init__(self, nest: Nest, span: range) -> None:
        self.nest, self.kernel, self.isa, self.channels, self.span = nest, nest.kernel, nest.isa, nest.channels, span
        self.each_turn, self.each_location, self.body = (Lines(nest.kernel.names) for _ in range(3))
        # Emits a product, and after each run of its locations a loop over them. It may spread that loop's lines too.
        self.product: Callable[[list[str], Callable[[str, str], None]], None] | None = None
        self.constants = self.each_turn  # where tables are loaded: the body, once the registers are taken
        self.zero = np.zeros(self.channels, np.int64)
        nest.runs.append(self)

    @property
    def heading(self) -> str:
        return f"for (size_t c = {self.span.start}; c < {self.span.stop}; c += {self.span.step})"

    def lane_bits(self, bits: int) -> int:
        return bits if self.isa.lanes > 1 else 32

    def starts(self, bits: int) -> range:
        """Each vector's first channel."""
        return range(0, self.span.step, self.isa.lanes * 32 // bits)

    def apply(self, operation: str, *operands: object) -> list[str]:
        """To each vector. An operand that is no list serves them all."""
        count = max(len(each) for each in operands if isinstance(each, list))
        columns = (each if isinstance(each, list) else [each] * count for each in operands)
        return [self.body.let(self.isa.vector, self.isa(operation, *row)) for row in zip(*columns, strict=True)]

    def splat(self, bits: int, scalar: str, lines: Lines | None = None) -> list[str]:
        vector = (lines or self.each_turn).let(self.isa.vector, self.isa(f"splat{bits}", scalar))
        return [vector] * len(self.starts(bits))

    def constant(self, bits: int, values: np.ndarray | int) -> list[str]:
        wrapped = np.atleast_1d(values).astype(f"int{bits}")
        if (wrapped == wrapped[0]).all():
            return self.splat(bits, self.kernel.scalar(wrapped[0]) if wrapped[0] else "0")
        if self.nest.abreast > 1:
            wrapped = np.tile(np.pad(wrapped, (0, -len(wrapped) % BLOCK)), self.nest.abreast)
        return self.load(bits, bits, f"{self.kernel.table(wrapped, bits, LINE)} + c", self.constants)

    def load(self, bits: int, stored: int, pointer: str, lines: Lines | None = None) -> list[str]:
        """Elements of `stored` bits into lanes that are no narrower."""
        is_half = bits == stored and self.span.step * bits <= self.isa.lanes * 16
        operation = "load_half" if is_half else f"load{bits}_{stored}"
        places = (f"{pointer} + {start}" for start in self.starts(bits))
        return [(lines or self.body).let(self.isa.vector, self.isa(operation, place)) for place in places]

    def fetch(self, buffer: Buffer, pointer: str, first: int, bits: int) -> Lanes:
        """The channels from `first` of the location at `pointer`, in lanes of at least `bits`."""
        bits = self.lane_bits(max(bits, buffer.bits))
        vectors = self.load(bits, buffer.bits, f"{pointer} + {first} + c")
        return Lanes(bits, vectors, buffer.offset[first : first + self.channels])

    def store(self, lane_bits: int, vectors: list[str], bits: int, pointer: str) -> None:
        """No more than the turn's channels, since other threads own what follows."""
        isa, size = self.isa, self.isa.lanes * 4
        for start, vector in zip(self.starts(lane_bits), vectors, strict=True):
            left, where = (self.span.step - start) * lane_bits // 8, f"{pointer} + c + {start}"
            if left >= size:
                self.body(isa(f"store32_{bits if isa is PORTABLE else 32}", where, vector) + ";")
                continue
            if done := size // 2 * (left >= size // 2):
                self.body(isa("store_half", where, vector) + ";")
            if left > done:
                self.body(isa("store_part", f"{where} + {done * 8 // bits}", vector, done // 16) + ";")

    def rebased(self, x: Lanes, offset: np.ndarray | int = 0) -> list[str]:
        """The lanes of the same value with another offset."""
        change = (x.offset - offset).astype(f"int{x.bits}")
        if not change.any():
            return list(x.vectors)
        return self.apply(f"add{x.bits}", list(x.vectors), self.constant(x.bits, change))

    def packed(self, x: Lanes, bits: int) -> Lanes:
        """Saturating."""
        if f"pack{x.bits}_{bits}" not in self.isa.templates:
            return self.packed(self.packed(x, 16), bits)
        count = x.bits // bits
        vectors = [*x.vectors, *[x.vectors[-1]] * (-len(x.vectors) % count)]
        return Lanes(bits, self.apply(f"pack{x.bits}_{bits}", *(vectors[k::count] for k in range(count))), x.offset)

    def converted(self, x: Lanes, bits: int, ends: Ends) -> Lanes:
        """To another width. The value's span fits the narrower of the two."""
        if x.bits == bits:
            return x
        offset = fitting_offset(*ends, min(bits, x.bits), x.offset)
        x = Lanes(x.bits, self.rebased(x, offset), offset)
        if bits < x.bits:
            return self.packed(x, bits)
        while x.bits < bits:
            halves = [self.isa(f"widen{x.bits}_{half}", vector) for vector in x.vectors for half in ("low", "high")]
            kept = halves[: len(self.starts(2 * x.bits))]
            x = replace(x, bits=2 * x.bits, vectors=[self.body.let(self.isa.vector, half) for half in kept])
        return x

    def accumulate(self, start: list[str], loops: str, step: Callable[[list[str]], list[str]]) -> list[str]:
        """Variables that `step` updates within the heading `loops`."""
        totals = [self.body.let(self.isa.vector, each) for each in start]
        with self.body.block(loops):
            self.body(*(f"{total} = {new};" for total, new in zip(totals, step(totals), strict=True)))
        return totals
