"""Computes all that lies between a value and stored ones, in the narrowest lanes that the proven ranges allow."""

from dataclasses import replace

import numpy as np

from hcompile.compiler import ir
from hcompile.targets.c.buffers import fits, fitting_offset, round_up
from hcompile.targets.c.isa import PORTABLE
from hcompile.targets.c.layout import Layout
from hcompile.targets.c.loops import Ends, Lanes, Nest, Run
from hcompile.targets.c.ops import BLOCK, Butterflies, Deliver, Magnitude, only_adds
from hcompile.targets.c.windows import WindowReader

LONGEST_LOOKUP = 8192  # inputs between a Threshold's first step and its last; beyond that it is searched
REGISTER_LOOKUP, PERMUTED = 256, 64  # 16-bit levels that fit in registers, and that one permutation chooses from


class VectorExpression(Run):
    """`first` is always the channel of a value that c = 0 stands for."""

    def __init__(self, layout: Layout, nest: Nest, span: range) -> None:
        super().__init__(nest, span)
        self.layout = layout
        self.sums = ""  # the address of this location's, where a product is fused
        self.known: dict[tuple[ir.Value, int, int], Lanes] = {}
        self.narrow: dict[ir.Value, bool] = {}

    def ends(self, value: ir.Value, first: int) -> Ends:
        proven = self.layout.ranges[value]
        part = slice(first, first + self.channels) if proven.channels > 1 else slice(1)
        return proven.low[part] + self.zero, proven.high[part] + self.zero

    def is_narrow(self, value: ir.Value) -> bool:
        """Whether 16-bit lanes can have it at little cost."""
        if value not in self.narrow:
            buffer = self.layout.buffers.get(value)
            is_single = self.layout.ranges[value].channels == 1
            cheap = self._computes_narrow(value) if buffer is None else buffer.bits <= 16 or is_single
            self.narrow[value] = cheap and self.isa.lanes > 1 and self.layout.ranges[value].span < 2**16
        return self.narrow[value]

    def _computes_narrow(self, value: ir.Value) -> bool:
        op, proven = self.layout.ops[value], self.layout.ranges[value]
        if self.isa.lanes == 1 or proven.span >= 2**16 or isinstance(op, ir.Dense | ir.Conv | Butterflies):
            return False
        if isinstance(op, ir.Threshold):
            return self._short_table(value) is not None
        return proven.bits <= 16 if isinstance(op, ir.Requantize) else all(map(self.is_narrow, op.inputs))

    def _is_short(self, value: ir.Value) -> bool:
        """Whether signed 16-bit lanes can have it without an offset."""
        return self.is_narrow(value) and self.layout.ranges[value].bits <= 16

    def read(self, value: ir.Value, first: int, bits: int) -> Lanes:
        """In lanes of `bits`, which its span must fit."""
        is_single, bits = self.layout.ranges[value].channels == 1, self.lane_bits(bits)
        first = 0 if is_single else first
        if (value, first, bits) not in self.known:
            if (buffer := self.layout.buffers.get(value)) is None:
                result = self.compute(value, first, bits)
            else:
                where = self.kernel.reads(buffer, "start" if self.layout.ranges[value].grid else "0")
                where += f" + i * {buffer.stride}" if self.layout.ranges[value].grid else ""
                if is_single:
                    scalar = f"*({where})"
                    if buffer.offset[0]:
                        scalar = PORTABLE("add32", scalar, self.kernel.scalar(buffer.offset[0]))
                    result = Lanes(bits, self.splat(bits, scalar, self.each_location), self.zero)
                else:
                    result = self.converted(self.fetch(buffer, where, first, bits), bits, self.ends(value, first))
            self.known[value, first, bits] = result
        return self.known[value, first, bits]

    def exact(self, value: ir.Value, first: int, bits: int) -> list[str]:
        return self.rebased(self.read(value, first, bits))

    def compute(self, value: ir.Value, first: int, bits: int) -> Lanes:
        bits = self.lane_bits(bits)
        return self.converted(self._compute(value, first, bits), bits, self.ends(value, first))

    def _compute(self, value: ir.Value, first: int, wanted: int) -> Lanes:
        """In whichever lanes suit the op."""
        op, part = self.layout.ops[value], slice(first, first + self.channels)
        bits = 16 if self._computes_narrow(value) else 32
        match op:
            case ir.Exponent():
                exponent = self.kernel.parameter("int32_t ", f"exponent(pass, {self.layout.inputs.index(value - 1)})")
                return Lanes(32, [exponent], self.zero)
            case ir.Constant():
                return self._constant(op, part, wanted)
            case ir.Dense():
                return Lanes(32, self.load(32, 32, self.sums), self.zero)
            case ir.Sum() if only_adds(op) and (shift := self._shift_that_can_add(op, wanted)):
                return self._requantize(shift, first, 32, op.bias[part])
            case ir.Sum() if only_adds(op):
                x = self.read(op.inputs[0], first, wanted)
                return replace(x, offset=x.offset + op.bias[part])
            case ir.Sum():
                return self._sum(op, first, bits)
            case ir.Threshold():
                return self._threshold(value, first, wanted)
            case ir.Requantize():
                return self._requantize(op, first, wanted)
            case ir.Product():
                factors = [self.exact(x, first, bits) for x in op.inputs]
                return Lanes(bits, self.apply(f"mul{bits}", *factors), self.zero)
            case Magnitude():
                bits = 16 if bits == 16 and self.layout.ranges[value].bits <= 16 else 32
                return Lanes(bits, self.apply(f"abs{bits}", self.exact(op.inputs[0], first, bits)), self.zero)
            case ir.Select() if self.layout.is_shuffle(value):
                held = self.layout.buffers[op.inputs[0]]
                where = f"{self.kernel.reads(held)} + i * {held.stride} + {self.kernel.table(op.channels, 32)}[c]"
                return Lanes(32, self.load(32, held.bits, where), held.offset[op.channels])
            case ir.Select():
                return self.read(op.inputs[0], int(op.channels[first]), wanted)
            case Deliver():
                return self.read(op.inputs[0], first, wanted)
            case Butterflies():
                return self._butterflies(op)
        grid = self.layout.ranges[op.inputs[0]].grid
        assert grid
        window = WindowReader(self, self.layout.buffers[op.inputs[0]], grid, first)
        match op:
            case ir.Resample():
                return window.resample(op, wanted if op.is_copy else bits)
            case ir.Gather():
                return window.gather(op, wanted)
            case ir.MaxPool():
                return window.max_pool(op)
            case ir.Conv():
                return window.depthwise(op)
        raise TypeError(f"there is no loop for {type(op).__name__}")

    def _constant(self, op: ir.Constant, part: slice, wanted: int) -> Lanes:
        values = op.values.reshape(-1, op.values.shape[2])[:, part]
        stored = 16 if fits(values, values, 16) else 32
        stride = round_up(self.channels, BLOCK) if self.channels > 1 else 1
        rows = np.pad(values, ((0, 0), (0, stride - self.channels)))
        table = self.kernel.table(np.pad(rows.ravel(), (0, 2 * BLOCK)), stored)
        bits = self.lane_bits(max(wanted, stored))
        return Lanes(bits, self.load(bits, stored, f"{table} + (start + i) * {stride} + c"), self.zero)

    def _sum(self, op: ir.Sum, first: int, bits: int) -> Lanes:
        part = slice(first, first + self.channels)
        total, offset = list[str](), op.bias[part]
        for gains, source in zip(op.gains[:, part], op.inputs, strict=True):
            if not gains.any():
                continue
            x = self.read(source, first, bits)
            term, offset = list(x.vectors), offset + gains * x.offset
            if total and (gains == -1).all():
                total = self.apply(f"sub{bits}", total, term)
            else:
                term = term if (gains == 1).all() else self.apply(f"mul{bits}", term, self.constant(bits, gains))
                total = self.apply(f"add{bits}", total, term) if total else term
        return Lanes(bits, total or self.constant(bits, 0), offset)

    def _shift_that_can_add(self, op: ir.Sum, wanted: int) -> ir.Requantize | None:
        """The op before, if it never clips, and has room to add the bias along with its half."""
        (value,), shift = op.inputs, self.layout.ops[op.inputs[0]]
        if wanted < 32 or not isinstance(shift, ir.Requantize) or value in self.layout.stored or self.is_narrow(value):
            return None
        x = self.layout.ranges[shift.inputs[0]]
        has_room = np.abs(op.bias).max() << shift.shift < ir.SUM_LIMIT
        return shift if has_room and shift.never_clips(x.low, x.high) else None

    def _requantize(self, op: ir.Requantize, first: int, wanted: int, added: np.ndarray | None = None) -> Lanes:
        """Packing saturates, so a result that is wanted narrow is clipped by it, or after it in fewer vectors."""
        (source,), (low, high) = op.inputs, self.ends(op.inputs[0], first)
        if added is not None:
            lifted = self.rebased(self.read(source, first, 32), -op.half - (added << op.shift))
            return Lanes(32, self.apply("shift32", lifted, self.kernel.scalar(op.shift)), self.zero)
        product = self._high_product(op, first)
        to_bytes = wanted == 8 and not product and op.high - op.low < 256 and abs(op.low << op.shift) < ir.SUM_LIMIT
        base = op.low if to_bytes else 0
        lift = op.half - (base << op.shift)
        if product:
            x = Lanes(16, product, self.zero)
        else:
            is_short = self.is_narrow(source) and op.shift < 16 and fits(low + lift, high + lift, 16)
            bits = 16 if is_short and fits(np.array(op.low - base), np.array(op.high - base), 16) else 32
            vectors = self.rebased(self.read(source, first, bits), -lift)
            vectors = self.apply(f"shift{bits}", vectors, self.kernel.scalar(op.shift)) if op.shift else vectors
            x = Lanes(bits, vectors, self.zero + base)
        if to_bytes or (wanted < x.bits == 32 and fits(np.array(op.low), np.array(op.high), 16)):
            x = self.packed(x, 8 if to_bytes else 16)
        vectors, least = list(x.vectors), 0 if x.bits == 8 else -(2 ** (x.bits - 1))
        if op.unclipped(low).min() < op.low and op.low - base > least:
            vectors = self.apply(f"max{x.bits}", vectors, self.constant(x.bits, op.low - base))
        if op.unclipped(high).max() > op.high and op.high - base < least + 2**x.bits - 1:
            vectors = self.apply(f"min{x.bits}", vectors, self.constant(x.bits, op.high - base))
        return replace(x, vectors=vectors)

    def _high_product(self, op: ir.Requantize, first: int) -> list[str]:
        """A product of two 16-bit numbers, shifted by 15, is one operation."""
        (value,), source = op.inputs, self.layout.ops[op.inputs[0]]
        if value in self.layout.stored or self.is_narrow(value) or not 0 < op.shift <= 15 or self.isa.lanes == 1:
            return []
        if not (all(map(self._is_short, source.inputs)) and fits(np.array(op.low), np.array(op.high), 16)):
            return []
        if isinstance(source, ir.Product):
            larger, smaller = sorted(source.inputs, key=lambda x: -self.layout.ranges[x].bits)
            if self.layout.ranges[smaller].magnitude >= 2**op.shift:
                return []
            factor = self.exact(smaller, first, 16)
            factor = self.apply("mul16", factor, self.constant(16, 2 ** (15 - op.shift))) if op.shift < 15 else factor
            return self.apply("mul_high16", self.exact(larger, first, 16), factor)
        if isinstance(source, ir.Sum) and len(source.inputs) == 1 and not source.bias.any():
            gains = source.gains[0, first : first + self.channels] << (15 - op.shift)
            if np.abs(gains).max() < 2**15:
                return self.apply("mul_high16", self.exact(source.inputs[0], first, 16), self.constant(16, gains))
        return []

    def _domain(self, value: ir.Value) -> range:
        """The inputs of a Threshold that its table needs; any others are clipped to them."""
        op = self.layout.ops[value]
        assert isinstance(op, ir.Threshold)
        proven = self.layout.ranges[op.inputs[0]]
        low, high = proven.bounds
        first, last = (int(each) for each in np.clip([op.thresholds[0] - 1, op.thresholds[-1]], low, high))
        is_as_short = high - low < REGISTER_LOOKUP and (high - low) // PERMUTED <= 2 * ((last - first) // PERMUTED) + 1
        return range(low, high + 1) if is_as_short else range(first, last + 1)

    def _short_table(self, value: ir.Value) -> np.ndarray | None:
        op, domain = self.layout.ops[value], self._domain(value)
        assert isinstance(op, ir.Threshold)
        if "permute16" not in self.isa.templates or len(domain) > REGISTER_LOOKUP or not self._is_short(op.inputs[0]):
            return None
        return op.levels[op.reached(domain)] if self.layout.ranges[value].bits <= 16 else None

    def _clipped(self, value: ir.Value, first: int, bits: int) -> Lanes:
        """A Threshold's input, clipped to its domain."""
        (source,), domain = self.layout.ops[value].inputs, self._domain(value)
        x, (low, high) = self.read(source, first, bits), self.ends(source, first)
        clips = [("max", domain[0], low.min() < domain[0]), ("min", domain[-1], high.max() > domain[-1])]
        for operation, end, acts in clips:
            if acts:
                x = Lanes(bits, self.apply(f"{operation}{bits}", self.rebased(x), self.constant(bits, end)), self.zero)
        return x

    def _threshold(self, value: ir.Value, first: int, wanted: int) -> Lanes:
        op, proven, domain = self.layout.ops[value], self.layout.ranges[value], self._domain(value)
        assert isinstance(op, ir.Threshold)
        low, high = proven.low.min(keepdims=True), proven.high.max(keepdims=True)
        base = int(fitting_offset(low, high, 8)[0]) if high - low < 256 else 0  # as bytes will store it

        def lookup(table: np.ndarray, index: list[str]) -> list[str]:
            return self.apply("lookup", self.kernel.table(table, 32), index)

        if (levels := self._short_table(value)) is not None:
            bits, base = (32, min(int(low[0]), 0)) if wanted == 32 and len(levels) <= PERMUTED else (16, base)
            found = self._permuted(levels - base, domain, self._clipped(value, first, bits))
            return Lanes(bits, found, self.zero + base)
        if len(domain) <= (LONGEST_LOOKUP if self.kernel.isa.lanes > 1 else REGISTER_LOOKUP):
            index = self.rebased(self._clipped(value, first, 32), domain[0])
            return Lanes(32, lookup(op.levels[op.reached(domain)] - base, index), self.zero + base)
        # Bisection without branches. Level k begins above entry k, and the level sought is among `left` from `index`.
        starts, left = np.concatenate([[0], op.thresholds - 1]), len(op.levels)
        x, index = self.exact(op.inputs[0], first, 32), self.splat(32, "0")
        while left > 1:
            probe = self.splat(32, str(left // 2))
            start = lookup(starts, self.apply("add32", index, probe))
            reached = self.apply("shift32", self.apply("sub32", start, x), 31)
            index, left = self.apply("add32", index, self.apply("and", reached, probe)), left - left // 2
        return Lanes(32, lookup(op.levels, index), self.zero)

    def _permuted(self, levels: np.ndarray, domain: range, x: Lanes) -> list[str]:
        """Only an index's low bits count, so the table is turned to where they begin. Wide lanes get no sign."""
        isa, size = self.isa, max(PERMUTED, 1 << (len(levels) - 1).bit_length())
        offset = int(x.offset[0])
        table = self.kernel.table(np.roll(np.pad(levels, (0, size - len(levels))), domain[0] - offset), 16)
        held = [self.constants.let(isa.vector, isa("load16_16", f"{table} + {at}")) for at in range(0, size, 32)]
        index, bit = self.rebased(x, offset), PERMUTED
        found = [self.apply(f"permute{x.bits}", index, *held[k : k + 2]) for k in range(0, len(held), 2)]
        while len(found) > 1:
            found = [self.apply("choose16", index, bit, *found[k : k + 2]) for k in range(0, len(found), 2)]
            bit *= 2
        return found[0]

    def _butterflies(self, op: Butterflies) -> Lanes:
        """A round on a pair of vectors takes the lowest bit of the lane's number, and makes it the highest."""
        x, lanes = self.exact(op.inputs[0], 0, 32), self.isa.lanes
        count, apart = len(x), 1
        if lanes > 1:
            x, apart = x + x[: count % 2], 2
            for bit in range(lanes.bit_length()):
                pair = [self.apply(half, x[::2], x[1::2]) for half in ("evens", "odds")]
                pair = [self.apply(each, *pair) for each in ("add32", "sub32")] if 1 << bit < op.size else pair
                x = [vector for two in zip(*pair, strict=True) for vector in two]
        while apart * lanes < op.size:
            steps = [("sub32" if k & apart else "add32", x[k & ~apart], x[k | apart]) for k in range(count)]
            x, apart = [self.body.let(self.isa.vector, self.isa(*step)) for step in steps], 2 * apart
        return Lanes(32, x[:count], self.zero)
