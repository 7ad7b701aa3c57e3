"""One loop for each stored value that is no Dense. It computes all that lies between that value and stored ones."""

from itertools import product

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.ranges import signed_bits
from hcompile.targets.c.isa import PORTABLE, Isa
from hcompile.targets.c.layout import Layout, is_shuffle
from hcompile.targets.c.schedule import taps
from hcompile.targets.c.source import ELEMENTS, Lines, Tables, address, literal

MOST_UNROLLED_TAPS = 9
LONGEST_LOOKUP = 8192  # inputs between a Threshold's first step and its last; beyond that it is searched


def emit_elementwise(code: Lines, layout: Layout, tables: Tables, isa: Isa, value: ir.Value) -> None:
    op, buffer = layout.ops[value], layout.buffers[value]
    at = 0
    for part in op.inputs if isinstance(op, ir.Concat) else (value,):
        channels = layout.ranges[part].channels
        chosen = PORTABLE if channels == 1 or is_shuffle(op) else isa
        narrow = chosen.lanes > 1 and buffer.bits <= 16 and _suits_16_bits(layout, part, value)
        loop = Loop(code, layout, tables, chosen, 16 if narrow else 32, channels)
        result = loop.compute(part, 0) if part == value else loop.read(part, 0)
        result = loop.plus(result, -buffer.offset[at : at + channels])
        target = loop.each_location.let(f"{ELEMENTS[buffer.bits]} *", f"{address(buffer)} + i * {buffer.stride} + {at}")
        loop.each_vector(chosen(f"store{loop.bits}_{buffer.bits}", f"{target} + c", result) + ";")
        with code.block("for (int i = 0; i < count; i++)"):
            code(*loop.each_location.lines)
            with code.block(f"for (int c = 0; c < {channels}; c += {chosen.lanes * 32 // loop.bits})"):
                code(*loop.each_vector.lines)
        at += channels


def _suits_16_bits(layout: Layout, value: ir.Value, root: ir.Value) -> bool:
    """Sums and products may wrap on the way to a result that fits. What is shifted or compared may not."""
    if value != root and value in layout.buffers:
        return layout.buffers[value].bits <= 16
    op = layout.ops[value]
    if isinstance(op, ir.Requantize):
        x = layout.ranges[op.inputs[0]]
        lifted = signed_bits(int(x.low.min()), int(x.high.max()) + op.half)
        if max(lifted, layout.ranges[value].bits, op.shift + 1) > 16:
            return False
    return not isinstance(op, ir.Threshold) and all(_suits_16_bits(layout, x, root) for x in set(op.inputs))


class Loop:
    """The body of a loop over a tile's locations `i`, and within it over `channels` channels `c`, a vector at a time.

    `first` is always the channel of a value that c = 0 stands for.
    """

    def __init__(self, code: Lines, layout: Layout, tables: Tables, isa: Isa, bits: int, channels: int) -> None:
        self.layout, self.tables, self.isa, self.bits, self.channels = layout, tables, isa, bits, channels
        self.each_location, self.each_vector = Lines(code.names), Lines(code.names)
        self.known: dict[tuple[ir.Value, int], str] = {}

    def apply(self, operation: str, *operands: object) -> str:
        return self.each_vector.let(self.isa.vector, self.isa(f"{operation}{self.bits}", *operands))

    def splat(self, scalar: object) -> str:
        return self.isa(f"splat{self.bits}", scalar)

    def constant(self, values: np.ndarray) -> str:
        if (values == values[0]).all():
            return self.splat(literal(int(values[:1].astype(f"int{self.bits}")[0])))
        return self.isa(f"load{self.bits}_{self.bits}", f"{self.tables.integers(values, self.bits, 32)} + c")

    def plus(self, x: str, values: np.ndarray) -> str:
        return self.apply("add", x, self.constant(values)) if values.any() else x

    def load(self, bits: int, pointer: str) -> str:
        return self.each_vector.let(self.isa.vector, self.isa(f"load{self.bits}_{bits}", pointer))

    def pointer(self, value: ir.Value) -> str:
        buffer = self.layout.buffers[value]
        where = f"{address(buffer)} + i * {buffer.stride}" if self.layout.ranges[value].grid else address(buffer, "0")
        return self.each_location.let(f"const {ELEMENTS[buffer.bits]} *", where)

    def read(self, value: ir.Value, first: int) -> str:
        single = self.layout.ranges[value].channels == 1
        first = 0 if single else first
        if (value, first) not in self.known:
            if (buffer := self.layout.buffers.get(value)) is None:
                result = self.compute(value, first)
            elif single:
                scalar = PORTABLE("add32", f"*{self.pointer(value)}", buffer.offset[0])
                result = self.each_location.let(self.isa.vector, self.splat(scalar))
            else:
                stored = self.load(buffer.bits, f"{self.pointer(value)} + {first} + c")
                result = self.plus(stored, buffer.offset[first : first + self.channels])
            self.known[value, first] = result
        return self.known[value, first]

    def compute(self, value: ir.Value, first: int) -> str:
        op, part = self.layout.ops[value], slice(first, first + self.channels)
        match op:
            case ir.Exponent():
                return "pass->exponent"
            case ir.Resample():
                return self.resample(op, part)
            case ir.Sum():
                total = None
                for gains, source in zip(op.gains[:, part], op.inputs, strict=True):
                    if total and (gains == -1).all():
                        total = self.apply("sub", total, self.read(source, first))
                    elif gains.any():
                        term = self.read(source, first)
                        term = term if (gains == 1).all() else self.apply("mul", term, self.constant(gains))
                        total = self.apply("add", total, term) if total else term
                return self.plus(total, op.bias[part]) if total else self.constant(op.bias[part])
            case ir.Threshold():
                return self.threshold(op, self.read(op.inputs[0], first))
            case ir.Requantize():
                x, proven = self.read(op.inputs[0], first), self.layout.ranges[op.inputs[0]]
                if op.shift:
                    x = self.apply("shift", self.apply("add", x, self.splat(op.half)), op.shift)
                if op.unclipped(proven.low[part]).min() < op.low:
                    x = self.apply("max", x, self.splat(op.low))
                if op.unclipped(proven.high[part]).max() > op.high:
                    x = self.apply("min", x, self.splat(op.high))
                return x
            case ir.Product():
                return self.apply("mul", *(self.read(source, first) for source in op.inputs))
            case ir.Select() if is_shuffle(op):
                buffer = self.layout.buffers[op.inputs[0]]
                where = f"{self.pointer(op.inputs[0])} + {self.tables.integers(op.channels, 32)}[c]"
                return self.plus(self.load(buffer.bits, where), buffer.offset[op.channels])
            case ir.Select():
                return self.read(op.inputs[0], int(op.channels[first]))
        raise TypeError(f"there is no loop for {type(op).__name__}")

    def threshold(self, op: ir.Threshold, x: str) -> str:
        def lookup(table: np.ndarray, index: str) -> str:
            return self.each_vector.let(self.isa.vector, self.isa("lookup", self.tables.integers(table, 32), index))

        below, last = int(op.thresholds[0]) - 1, int(op.thresholds[-1])
        if self.isa.lanes > 1 and last - below < LONGEST_LOOKUP:
            within = self.apply("min", self.apply("max", x, self.splat(below)), self.splat(last))
            levels = op.levels[op.reached(np.arange(below, last + 1))]
            return lookup(levels, self.apply("sub", within, self.splat(below)))
        # Bisection without branches. Level k begins above entry k, and the level sought is among `left` from `index`.
        starts, left = np.concatenate([[0], op.thresholds - 1]), len(op.levels)
        index = self.splat(0)
        while left > 1:
            probe = self.splat(left // 2)
            reached = self.apply("shift", self.apply("sub", lookup(starts, self.apply("add", index, probe)), x), 31)
            index, left = self.apply("add", index, self.isa("and", reached, probe)), left - left // 2
        return lookup(op.levels, index)

    def resample(self, op: ir.Resample, part: slice) -> str:
        source, grid = self.layout.buffers[op.inputs[0]], self.layout.ranges[op.inputs[0]].grid
        assert grid is not None
        (_, row_taps), (columns, column_taps) = op.row_index.shape, op.column_index.shape
        row, column = f"(start + i) / {columns}", f"(start + i) % {columns}"
        row_index = self.tables.integers(taps(op.row_index, op.row_weight, grid[0]), 16)
        column_index = self.tables.integers(taps(op.column_index, op.column_weight, grid[1]), 16)

        def weight(rows: np.ndarray, across: np.ndarray, y: str, x: str) -> str:
            if np.ptp(rows) == 0 and np.ptp(across) == 0:
                return literal(int((rows * across.flat[0]).astype(np.int32).flat[0]))
            return PORTABLE(
                "mul32", f"{self.tables.integers(rows, 32)}[{y}]", f"{self.tables.integers(across, 32)}[{x}]"
            )

        def term(lines: Lines, s: object, t: object) -> str:
            y, x = f"{row} * {row_taps} + {s}", f"{column} * {column_taps} + {t}"
            location = f"((uint32_t){row_index}[{y}] * {grid[1]} + (uint32_t){column_index}[{x}])"
            pointer = lines.let(f"const {ELEMENTS[source.bits]} *", address(source, location))
            stored = self.load(source.bits, f"{pointer} + {part.start} + c")
            gain = weight(op.row_weight, op.column_weight, y, x)
            return stored if gain == "1" else self.apply("mul", stored, lines.let(self.isa.vector, self.splat(gain)))

        if row_taps * column_taps <= MOST_UNROLLED_TAPS:
            total, *others = (term(self.each_location, s, t) for s, t in product(range(row_taps), range(column_taps)))
            for other in others:
                total = self.apply("add", total, other)
        else:
            lines = self.each_vector
            total = lines.let(self.isa.vector, self.splat(0))
            with lines.block(f"for (int s = 0; s < {row_taps}; s++) for (int t = 0; t < {column_taps}; t++)"):
                lines(f"{total} = {self.apply('add', total, term(lines, 's', 't'))};")
        # The taps read what is stored, so the offset is added once, with their whole weight.
        offset, gain = source.offset[part], weight(op.row_weight.sum(axis=1), op.column_weight.sum(axis=1), row, column)
        if gain.isdigit() or not offset.any():
            return self.plus(total, offset * int(gain)) if offset.any() else total
        return self.apply("add", total, self.apply("mul", self.constant(offset), self.splat(gain)))
