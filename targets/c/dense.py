"""Matrix products on a tile. A word is four bytes of one location's channels: what one lane multiplies at a time.

Outputs in blocks of sixteen lie in the lanes, and each word is repeated across them. For a few outputs left over,
that would waste most lanes: there the words lie in the lanes, which are added up at the end.
"""

from collections.abc import Callable, Iterator
from itertools import product

import numpy as np

from hcompile.compiler import ir
from hcompile.targets.c.buffers import LINE, round_up
from hcompile.targets.c.isa import PORTABLE
from hcompile.targets.c.layout import MATRIX_TILE, Layout
from hcompile.targets.c.ops import BLOCK, GroupedDense
from hcompile.targets.c.source import ELEMENTS, Kernel, Lines

CACHED_WEIGHTS = 2**19  # a graph with more fetches them ahead of their use
OVERLAP, OVERLAPPED_WORDS = 4, range(32, 129, 4)  # locations that leave registers free; weights that stay in the cache

Totals = dict[tuple[int, int], str]  # by location and first output


class MatrixProduct:
    """One Dense, in one kernel."""

    def __init__(self, layout: Layout, kernel: Kernel, value: ir.Value) -> None:
        op = layout.ops[value]
        assert isinstance(op, ir.Dense)
        self.layout, self.kernel, self.isa, self.op, self.stage = layout, kernel, kernel.isa, op, layout.stage_of[value]
        self.x = x = layout.buffers[op.inputs[0]]
        self.groups, self.per_word = op.groups if isinstance(op, GroupedDense) else 1, 32 // x.bits
        self.words, self.dot = -(-op.weight.shape[1] // self.per_word), self.isa.dot(x.bits, op.weight)
        self.in_blocks = layout.outputs_in_blocks(value, x.bits) if value in layout.stored else len(op.bias)
        zero = (x.offset + self.isa.shift_of(x.bits)).reshape(self.groups, -1, 1)
        self.table = ""
        self.bias = op.bias + (op.weight.reshape(self.groups, -1, op.weight.shape[1]) @ zero).ravel()

    def spans(self) -> list[range]:
        """The first output of each turn, for each number of outputs a turn: as even as the registers allow."""
        unit = BLOCK if self.isa.lanes > 1 else max(self.isa.tiles)
        units, most = -(-self.in_blocks // unit), max(self.isa.tiles) * self.isa.lanes // unit
        if self.groups > 1:
            turn = unit * max(k for k in range(1, most + 1) if units // self.groups % k == 0)
            return [range(0, self.in_blocks, turn)]
        fewer, larger = divmod(units, max(-(-units // most), 1))
        middle = larger * (fewer + 1) * unit
        spans = [range(0, middle, (fewer + 1) * unit), range(middle, units * unit, max(fewer, 1) * unit)]
        return [span for span in spans if span]

    def store(self, value: ir.Value) -> None:
        """All its sums, as they are."""
        code, y, outputs = self.kernel, self.layout.buffers[value], len(self.op.bias)
        results = code.writes(y)
        for span in self.spans():
            with code.block(f"for (size_t c = {span.start}; c < {span.stop}; c += {span.step})"):
                code(self._call(span.step, "c", "0", "count", f"{results} + c", y.stride))
        length = round_up(self.words, BLOCK) * self.per_word
        most = max(self.isa.tiles) * self.isa.tiles[max(self.isa.tiles)] // 4
        for first in range(self.in_blocks, outputs, most):
            left = self._padded(self.op.weight[self.in_blocks :], outputs - self.in_blocks, length)
            weights = code.table(left, self.x.bits)
            biases, done = code.table(self.bias[self.in_blocks :], 32), first - self.in_blocks
            function = self._rows(y.stride, length, min(most, outputs - first))
            constants = f"{weights} + {done * length}, {biases} + {done}"
            code(f"{function}(count, {code.reads(self.x)}, {constants}, {results} + {first});")

    def fuse(self, turn: int, sums: str, lines: list[str], each_location: Callable[[str, str], None]) -> None:
        """Leaves `turn` outputs from `c` in `sums`, for the locations from `at`, and has `each_location` read them."""
        code, most = self.kernel, max(self.isa.tiles) * self.isa.lanes
        has_room = turn == most == LINE and self.words in OVERLAPPED_WORDS and min(self.stage.counts) >= 4 * OVERLAP
        if lines and has_room and not self.layout.follows_features(self.stage):
            return self._overlap(sums, lines, each_location)
        with code.block(f"for (size_t at = 0; at < (size_t)count; at += {MATRIX_TILE})"):
            code(f"const size_t end = (size_t)min32(count, (int32_t)at + {MATRIX_TILE});")
            with code.block(f"for (size_t o = 0; o < {turn}; o += {most})"):
                code(self._call(min(turn, most), "(c + o)", "at", "(int)(end - at)", f"{sums} + o", turn))
            each_location("at", "end")

    def _overlap(self, sums: str, lines: list[str], each_location: Callable[[str, str], None]) -> None:
        """Products leave half the vector units idle, so the lines for the locations before are spread among them."""
        code, share, outputs = self.kernel, self.words // OVERLAP, range(0, LINE, self.isa.lanes)
        operands, weights, biases = self._addresses("c", f"(at + {OVERLAP})")
        few = self._blocks(len(outputs), LINE, {OVERLAP, *(count % OVERLAP for count in self.stage.counts)}, 0)
        fetched = min(-(-4 * self.words // max(self.stage.counts)), share) * (self.layout.weights > CACHED_WEIGHTS)
        first = self._addresses("c", "0")[0]
        code(f"{few}(pass, 0, {OVERLAP}, {first}, {weights}, {biases}, {sums});", "size_t at = 0;")
        with code.block(f"for (; at + {2 * OVERLAP} <= (size_t)count; at += {OVERLAP})"):
            code(f"const {ELEMENTS[self.x.bits]} *x = {operands};", f"const int{self.x.bits}_t *w = {weights};")
            totals, step = self._start(code, OVERLAP, outputs, biases), share * self.per_word
            with code.block(f"for (size_t i = at; i < at + {OVERLAP}; i++, x += {step}, w += {step * BLOCK})"):
                ahead = f"(uintptr_t)({weights}) + {4 * LINE * self.words} + i * {fetched * LINE}"
                code(*(f"FETCH_LINE({ahead} + {k * LINE}, 2);" for k in range(fetched)))
                for k in range(share):
                    self._multiply(code, totals, "x", "w", k)
                    code(*lines[len(lines) * k // share : len(lines) * (k + 1) // share])
            self._finish(code, totals, sums, LINE)
        left = f"count - (int)at - {OVERLAP}"
        code(f"{few}(pass, 0, {left}, {operands}, {weights}, {biases}, {sums} + {OVERLAP * LINE});")
        each_location("at", "(size_t)count")

    def _addresses(self, c: str, first: str) -> tuple[str, str, str]:
        """Of the operands at the tile's location `first`, and of the weights and biases for the outputs from `c`."""
        code, x, row = self.kernel, self.x, self.words * self.per_word
        if not self.table:
            packed = self._padded(self.op.weight[: self.in_blocks], round_up(self.in_blocks, BLOCK), row)
            self.table = code.table(packed.reshape(-1, BLOCK, self.words, self.per_word).transpose(0, 2, 1, 3), x.bits)
        weights = f"{self.table} + ({c} / {BLOCK} * {self.words * BLOCK} + {c} % {BLOCK}) * {self.per_word}"
        operands = f"{code.reads(x)} + {first} * {x.stride}"
        operands += f" + {c} / {self.in_blocks // self.groups} * {row}" if self.groups > 1 else ""
        return operands, weights, f"{code.table(self.bias[: self.in_blocks], 32, BLOCK)} + {c}"

    def _call(self, width: int, c: str, first: str, count: str, results: str, stride: int) -> str:
        """Sums `width` outputs from `c`, at `count` of the tile's locations from `first`."""
        (operands, weights, biases), vectors, step = self._addresses(c, first), width // self.isa.lanes, 0
        most = self.isa.tiles[vectors]
        # The next turn's weights are fetched at a pace that lasts the tile.
        if self.isa.lanes > 1 and self.layout.weights > CACHED_WEIGHTS and not self.layout.follows_features(self.stage):
            step = min(-(-width * 4 // max(max(self.stage.counts) // most, 1)), LINE)
        ahead = f"(uintptr_t)({weights}) + ({width * 4} + {first} / {most} * {step}) * {self.words}" if step else "0"
        function = self._blocks(vectors, stride, self.stage.counts, step)
        return f"{function}(pass, {ahead}, {count}, {operands}, {weights}, {biases}, {results});"

    def _padded(self, weight: np.ndarray, rows: int, columns: int) -> np.ndarray:
        return np.pad(weight.astype(f"int{self.x.bits}"), ((0, rows - len(weight)), (0, columns - weight.shape[1])))

    def _operand(self, code: Lines, operation: str, pointer: str) -> str:
        bits = self.x.bits
        element = f"int{bits}_t" if operation == "weights" else ELEMENTS[bits]
        kind = self.isa.vector if self.isa.lanes > 1 else f"const {element} *"
        return code.let(kind, self.isa(f"{operation}{bits}", pointer))

    def _define(self, stem: str, first: str, code: Lines) -> str:
        operands = f"const {ELEMENTS[self.x.bits]} *x, const int{self.x.bits}_t *w, const int32_t *bias, i32 *y"
        return self.kernel.functions.define(stem, f"{first}int count, {operands}", code)

    def _each_run(self, code: Lines, locations: int, stride: int, counts: set[int]) -> Iterator[int]:
        """How many locations to take at once, within the block that does so: most runs, then each possible last one."""
        if max(counts) >= locations:
            onward = f"count -= {locations}, x += {locations * self.x.stride}, y += {locations * stride}"
            with code.block(f"for (; count >= {locations}; {onward})"):
                yield locations
        for left in sorted({count % locations for count in counts} - {0}):
            with code.block(f"if (count == {left})"):
                yield left

    def _start(self, code: Lines, locations: int, outputs: range, biases: str) -> Totals:
        places = product(range(locations), outputs)
        return {(i, o): code.let(self.isa.vector, self.isa("load32_32", f"{biases} + {o}")) for i, o in places}

    def _multiply(self, code: Lines, totals: Totals, x: str, w: str, k: int) -> None:
        """Adds the products of the k-th word from those addresses."""
        locations, outputs = (dict.fromkeys(axis) for axis in zip(*totals, strict=True))
        at = {o: ((o // BLOCK * self.words + k) * BLOCK + o % BLOCK) * self.per_word for o in outputs}
        weights = {o: self._operand(code, "weights", f"{w} + {at[o]}") for o in outputs}
        for i in locations:
            word = self._operand(code, "repeat", f"{x} + {i * self.x.stride + k * self.per_word}")
            code(*(f"{totals[i, o]} = {self.isa(self.dot, totals[i, o], word, weights[o])};" for o in outputs))

    def _finish(self, code: Lines, totals: Totals, y: str, stride: int) -> None:
        code(*(self.isa("store32_32", f"{y} + {i * stride + o}", total) + ";" for (i, o), total in totals.items()))

    def _blocks(self, vectors: int, stride: int, counts: set[int], step: int) -> str:
        """The function. With each word it fetches `step` more bytes from `ahead`."""
        isa, code, words, layout = self.isa, Lines(), self.words, self.layout
        unrolled = 2 if isa.lanes == BLOCK else 1
        fetches_features = isa.lanes > 1 and layout.follows_features(self.stage)
        if fetches_features and isa.lanes == BLOCK:
            # Each turn of the loop fetches one channel of the next tile of features; those should last out the tile.
            steps = words * sum(len(span) * MATRIX_TILE // isa.tiles[span.step // isa.lanes] for span in self.spans())
            unrolled = min(max(2 * steps // layout.ranges[0].channels, 1), 3)
        unrolled = max(each for each in range(1, unrolled + 1) if words % each == 0)
        for locations in self._each_run(code, isa.tiles[vectors], stride, counts):
            totals = self._start(code, locations, range(0, vectors * isa.lanes, isa.lanes), "bias")
            if fetches_features:
                code(f"struct ahead next = look_ahead(pass, {words // unrolled});")
            with code.block(f"for (size_t k = 0; k < {words * self.per_word}; k += {unrolled * self.per_word})"):
                if fetches_features:
                    code("FETCH(next.at, 2);", "next.at += next.step;")
                elif step:
                    code(*(f"FETCH_LINE(ahead + {at}, 2);" for at in range(0, step * unrolled, LINE)))
                    code(f"ahead += {step * unrolled};")
                for k in range(unrolled):
                    self._multiply(code, totals, "x + k", f"w + k * {BLOCK}", k)
            self._finish(code, totals, "y", stride)
        return self._define("blocks", "struct pass *pass, uintptr_t ahead, ", code)

    def _rows(self, stride: int, length: int, rows: int) -> str:
        isa, code, per_word = self.isa, Lines(), self.per_word
        for locations in self._each_run(code, 4, stride, self.stage.counts):
            sums = {each: code.let(isa.vector, isa("splat32", 0)) for each in product(range(locations), range(rows))}
            with code.block(f"for (size_t k = 0; k < {self.words * per_word}; k += {isa.lanes * per_word})"):
                operands = [self._operand(code, "operands", f"x + k + {i * self.x.stride}") for i in range(locations)]
                for o in range(rows):
                    weights = self._operand(code, "weights", f"w + k + {o * length}")
                    for i, operand in enumerate(operands):
                        code(f"{sums[i, o]} = {isa(self.dot, sums[i, o], operand, weights)};")
            for (i, o), total in sums.items():
                code(f"y[{i * stride + o}] = {PORTABLE('add32', isa('total', total), f'bias[{o}]')};")
        return self._define("rows", "", code)
