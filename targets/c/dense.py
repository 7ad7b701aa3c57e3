"""Matrix products on a tile. A word is four bytes of one location's channels: what one lane multiplies at a time.

Outputs in blocks of sixteen lie in the lanes, and each word is repeated across them. For a few outputs left over,
that would waste most lanes: there the words lie in the lanes, which are added up at the end.
"""

from itertools import product

import numpy as np

from hcompile.compiler import ir
from hcompile.targets.c.elementwise import Loop
from hcompile.targets.c.isa import PORTABLE, Isa
from hcompile.targets.c.layout import MATRIX_TILE, Buffer, Layout, round_up
from hcompile.targets.c.source import ELEMENTS, Lines, Tables, address

BLOCK = 16
TOTAL_COST = 4  # of adding up a vector's lanes, in products


class Products:
    """Emits one path's products. Those of one shape share a function, which `functions` collects."""

    def __init__(self, layout: Layout, tables: Tables, isa: Isa) -> None:
        self.layout, self.tables, self.isa = layout, tables, isa
        self.functions = Lines()
        self.defined: set[str] = set()

    def emit(self, code: Lines, value: ir.Value) -> None:
        op = self.layout.ops[value]
        assert isinstance(op, ir.Dense)
        if (squared := self.layout.squared(value)) is not None:
            return self.squares(code, op, squared, self.layout.buffers[value])
        x, y = self.layout.buffers[op.inputs[0]], self.layout.buffers[value]
        (outputs, channels), per_word = op.weight.shape, 32 // x.bits
        bias = op.bias + op.weight @ (x.offset + (self.isa.byte_shift if x.bits == 8 else 0))
        words, left = -(-channels // per_word), outputs % BLOCK
        in_blocks = outputs - left if outputs == 1 or left * (-(-words // BLOCK) + TOTAL_COST) < words else outputs
        operands = code.let(f"const {ELEMENTS[x.bits]} *", address(x))
        results = code.let("i32 *", address(y))

        def padded(weight: np.ndarray, rows: int, columns: int) -> np.ndarray:
            return np.pad(weight, ((0, rows - len(weight)), (0, columns - channels)))

        if in_blocks:
            width = round_up(in_blocks, BLOCK)
            packed = padded(op.weight[:in_blocks], width, words * per_word).reshape(-1, BLOCK, words, per_word)
            weights = self.tables.integers(packed.transpose(0, 2, 1, 3), x.bits)
            biases, first = self.tables.integers(bias[:in_blocks], 32, BLOCK), 0
            groups = self.groups(width if self.isa.lanes > 1 else in_blocks)
            steps = words * sum(count * MATRIX_TILE // self.isa.tiles[vectors] for vectors, count in groups)
            for vectors, count in groups:
                function, stop = self.blocks(x, y, words, vectors, steps), first + count * vectors * self.isa.lanes
                with code.block(f"for (int o = {first}; o < {stop}; o += {vectors * self.isa.lanes})"):
                    where = f"{weights} + (o / {BLOCK} * {words * BLOCK} + o % {BLOCK}) * {per_word}"
                    code(f"{function}(pass, count, {operands}, {where}, {biases} + o, {results} + o);")
                first = stop
        length = round_up(words, BLOCK) * per_word
        most = max(self.isa.tiles) * self.isa.tiles[max(self.isa.tiles)] // 4
        for first in range(in_blocks, outputs, most):
            rows = op.weight[first : first + most]
            weights = self.tables.integers(padded(op.weight[in_blocks:], outputs - in_blocks, length), x.bits)
            where = f"{weights} + {(first - in_blocks) * length}, {self.tables.integers(bias[in_blocks:], 32)}"
            function = self.rows(x, y, words, length, len(rows))
            code(f"{function}(count, {operands}, {where} + {first - in_blocks}, {results} + {first});")

    def groups(self, outputs: int) -> list[tuple[int, int]]:
        """How many times to take how many vectors of outputs, as evenly as the registers allow."""
        vectors, most = -(-outputs // self.isa.lanes), max(self.isa.tiles)
        count = -(-vectors // most)
        if len(self.isa.tiles) == 1:
            return [(most, count)]
        fewer, larger = divmod(vectors, count)
        return [group for group in ((fewer + 1, larger), (fewer, count - larger)) if group[1]]

    def operand(self, lines: Lines, operation: str, bits: int, pointer: str) -> str:
        element = f"int{bits}_t" if operation == "weights" else ELEMENTS[bits]
        kind = self.isa.vector if self.isa.lanes > 1 else f"const {element} *"
        return lines.let(kind, self.isa(f"{operation}{bits}", pointer))

    def heading(self, name: str, x: Buffer, first: str = "") -> str:
        self.defined.add(name)
        operands = f"const {ELEMENTS[x.bits]} *x, const int{x.bits}_t *w, const int32_t *bias, i32 *y"
        return f"{self.isa.prefix} APART void {name}({first}int count, {operands})"

    def blocks(self, x: Buffer, y: Buffer, words: int, vectors: int, steps: int) -> str:
        isa, code, per_word, locations = self.isa, self.functions, 32 // x.bits, self.isa.tiles[vectors]
        # Each turn of the loop also fetches one channel of the next tile of features; those should last out the tile.
        spread = 2 * steps // len(self.layout.graph.input.scale) if isa.lanes == BLOCK else 1
        unrolled = max(each for each in (1, 2, 3) if words % each == 0 and each <= max(spread, 1))
        name = f"blocks_{x.bits}_{words}_{vectors}_{unrolled}_{x.stride}_{y.stride}_{isa.name}"
        if name in self.defined:
            return name
        outputs = range(0, vectors * isa.lanes, isa.lanes)
        each_run = f"for (; count > 0; count -= {locations}, x += {locations * x.stride}, y += {locations * y.stride})"
        with code.block(self.heading(name, x, "struct pass *pass, ")), code.block(each_run):
            sums = {
                (i, o): code.let(isa.vector, isa("load32_32", f"bias + {o}"))
                for i, o in product(range(locations), outputs)
            }
            fetching = isa.lanes > 1
            code(f"struct ahead ahead = look_ahead(pass, {words // unrolled});" if fetching else "(void)pass;")
            with code.block(f"for (size_t k = 0; k < {words * per_word}; k += {unrolled * per_word})"):
                if fetching:
                    code("FETCH(ahead.at, 2);", "ahead.at += ahead.step;")
                for step in range(unrolled):
                    at = {o: ((o // BLOCK * words + step) * BLOCK + o % BLOCK) * per_word for o in outputs}
                    weights = {o: self.operand(code, "weights", x.bits, f"w + k * {BLOCK} + {at[o]}") for o in outputs}
                    for i in range(locations):
                        word = self.operand(code, "repeat", x.bits, f"x + k + {i * x.stride + step * per_word}")
                        for o in outputs:
                            code(f"{sums[i, o]} = {isa(f'dot{x.bits}', sums[i, o], word, weights[o])};")
            for (i, o), total in sums.items():
                code(isa("store32_32", f"y + {i * y.stride + o}", total) + ";")
        return name

    def rows(self, x: Buffer, y: Buffer, words: int, length: int, rows: int) -> str:
        isa, code, per_word = self.isa, self.functions, 32 // x.bits
        name = f"rows_{x.bits}_{words}_{rows}_{x.stride}_{y.stride}_{isa.name}"
        if name in self.defined:
            return name
        with (
            code.block(self.heading(name, x)),
            code.block(f"for (; count > 0; count -= 4, x += {4 * x.stride}, y += {4 * y.stride})"),
        ):
            sums = {each: code.let(isa.vector, isa("splat32", 0)) for each in product(range(4), range(rows))}
            with code.block(f"for (size_t k = 0; k < {words * per_word}; k += {isa.lanes * per_word})"):
                operands = [self.operand(code, "operands", x.bits, f"x + k + {i * x.stride}") for i in range(4)]
                for o in range(rows):
                    weights = self.operand(code, "weights", x.bits, f"w + k + {o * length}")
                    for i, operand in enumerate(operands):
                        code(f"{sums[i, o]} = {isa(f'dot{x.bits}', sums[i, o], operand, weights)};")
            for (i, o), total in sums.items():
                code(f"y[{i * y.stride + o}] = {PORTABLE('add32', isa('total', total), f'bias[{o}]')};")
        return name

    def squares(self, code: Lines, op: ir.Dense, source: ir.Value, y: Buffer) -> None:
        """Each row is the product of x and weight * x, in 16-bit pairs where both fit."""
        proven = self.layout.ranges[source]
        isa = self.isa if proven.channels > 1 else PORTABLE
        largest = max(proven.magnitude, (np.abs(op.weight) * proven.magnitudes).max())
        bits = 16 if isa.lanes > 1 and self.layout.buffers[source].bits <= 16 and largest < 2**15 else 32
        loop, lanes = Loop(code, self.layout, self.tables, isa, bits, proven.channels), isa.lanes * 32 // bits
        x, sums = loop.read(source, 0), []
        for row in op.weight:
            # Lanes beyond the last channel hold anything, and weigh nothing.
            row = np.pad(row, (0, -len(row) % lanes))
            weighted = x if (row == 1).all() else loop.apply("mul", x, loop.constant(row))
            sums.append(total := loop.each_location.let(isa.vector, isa("splat32", 0)))
            more = (
                isa("dot16", total, x, weighted)
                if bits == 16
                else loop.apply("add", total, loop.apply("mul", x, weighted))
            )
            loop.each_vector(f"{total} = {more};")
        with code.block("for (int i = 0; i < count; i++)"):
            code(*loop.each_location.lines)
            with code.block(f"for (int c = 0; c < {proven.channels}; c += {lanes})"):
                code(*loop.each_vector.lines)
            for o, (total, bias) in enumerate(zip(sums, op.bias, strict=True)):
                code(f"({address(y)})[i * {y.stride} + {o}] = {PORTABLE('add32', isa('total', total), bias)};")
