"""The host's part, as compiler/ir/host.py defines it: all the floating point that a path has."""

from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir import host
from hcompile.targets.c.buffers import round_up
from hcompile.targets.c.interface import takes_bytes
from hcompile.targets.c.isa import PORTABLE, Isa
from hcompile.targets.c.layout import FEATURE_TILE, Layout
from hcompile.targets.c.source import ELEMENTS, Lines, Tables

QUAD = 4  # words that are transposed together
PLANES_AHEAD = 4  # no processor guesses so long a stride; more would evict each other, on a grid such as 32 x 32
TILES_AHEAD = 6


def emit_floats(code: Lines, inputs: Sequence["InputLoader"], tables: Tables, isa: Isa) -> None:
    for loader in inputs:
        if not loader.is_bytes:
            _Quantizer(code, loader, tables, isa).emit()
    _peak(code, isa)
    _scale(code, isa)


class InputLoader:
    """How one input reaches its buffer."""

    def __init__(self, layout: Layout, value: ir.Value) -> None:
        op = layout.graph.inputs[moved := layout.original(value)]
        self.number, self.buffer = layout.inputs.index(value), layout.buffers[value]
        self.form = layout.graph.format_of(moved)
        self.stage, self.channels, self.spec = layout.stage_of[value], len(op.scale), layout.graph.specs.get(op.name)
        self.phase = next(k for k, phase in enumerate(layout.phases) if self.stage in phase)
        self.channels_first = self.spec is None or self.spec.channels_first
        self.is_bytes = takes_bytes(layout.graph, moved)
        self.is_one_word = self.buffer.bits == 8 and self.buffer.stride <= 4
        self.words = 1 if self.is_one_word else round_up(-(-self.channels * self.buffer.bits // 32), QUAD)

    @property
    def limits(self) -> np.ndarray:
        """Each channel's least and greatest float that is not refused."""
        form, largest = self.form, np.finfo(np.float32).max
        margin = 0 if form.max_exponent else host.MOST_EXCESS * (form.ceiling.astype(float) - form.floor) / 2
        return np.clip([form.floor - margin, form.ceiling + margin], -largest, largest).astype(np.float32)

    @property
    def exponent_limits(self) -> np.ndarray:
        with np.errstate(over="ignore"):
            return self.form.exponent_limits().astype(np.float32).view(np.int32)


class _Quantizer:
    """From channel planes to a tile. Channels are packed into words, location by location, and the words transposed.

    On the way it keeps each channel's largest bits, signed and unsigned: its greatest float and its least, or a NaN.
    Each word has sixteen lanes for either, which its channels take in turn.
    """

    def __init__(self, code: Lines, loader: InputLoader, tables: Tables, isa: Isa) -> None:
        self.code, self.loader, self.tables, self.isa = code, loader, tables, isa
        self.buffer, self.form, self.channels = loader.buffer, loader.form, loader.channels
        self.per_word, self.element = 32 // self.buffer.bits, ELEMENTS[self.buffer.bits]
        self.plane = loader.stage.locations if loader.channels_first else FEATURE_TILE
        self.padded = np.minimum(np.arange(loader.words * self.per_word), self.channels - 1)
        scales, self.scaling = (
            (1 / self.form.scale, "mul") if self.form.has_exact_reciprocals() else (self.form.scale, "div")
        )
        self.limits = tables.floats(np.stack([scales, self.form.low, self.form.high], axis=1)[self.padded])

    def emit(self) -> None:
        arguments = f"const float *features, int count, float power, {self.element} *tile, i32 *extremes"
        with self.code.block(f"{self.isa.prefix} void quantize{self.loader.number}_{self.isa.name}({arguments})"):
            if self.isa is PORTABLE:
                self.by_channel()
            elif self.loader.is_one_word:
                self.by_word()
            else:
                self.by_quad()

    def by_channel(self) -> None:
        code, bits = self.code, self.buffer.bits
        with code.block(f"for (size_t c = 0; c < {self.channels}; c++)"):
            constants = self.constants("c")
            code("int32_t most = 0, least = 0;")
            with code.block("for (int i = 0; i < count; i++)"):
                code(f"const float x = features[c * {self.plane} + i];")
                code("most = max32(most, float_bits(x));", "least = max_unsigned(least, float_bits(x));")
                stored = f"{self.rounded('x', *constants)} - {self.tables.integers(self.buffer.offset, 32)}[c]"
                code(PORTABLE(f"store32_{bits}", f"tile + i * {self.buffer.stride} + c", stored) + ";")
            self.keep_extremes(["most"], ["least"], f"c / {self.per_word} * 16 + c % {self.per_word}")

    def find_planes(self, channels: int) -> None:
        """Of that many channels from `first`."""
        code = self.code
        code(f"const float *planes = features + first * {self.plane};", f"size_t step = {self.plane};")
        with code.block(f"if (count < FEATURE_TILE || first + {channels} > {self.channels})"):
            code(f"planes = pad_planes(spare, {channels}, planes, step, {self.channels} - first, count);")
            code("step = FEATURE_TILE;")

    def by_word(self) -> None:
        """The few channels of a picture: four locations' words are closed up at a time."""
        code, isa, channels = self.code, self.isa, self.channels
        code("ALIGNED int32_t packed[1][FEATURE_TILE];", f"ALIGNED float spare[{channels} * FEATURE_TILE];")
        code("const size_t first = 0, k = 0, at = 0;", "int i = 0;")
        self.find_planes(channels)
        self.pack_word(channels)
        order = self.tables.integers(np.arange(16).reshape(4, 4)[:, :channels], 8, 16)
        with code.block(f"for (; i * {channels} + 16 <= count * {channels}; i += 4)"):
            closed = isa("pick", "packed[0] + i", isa("load_piece", order))
            code(isa("store_piece", f"tile + i * {channels}", closed) + ";")
        code(f"for (; i < count; i++) memcpy(tile + i * {channels}, packed[0] + i, {channels});")

    def by_quad(self) -> None:
        code, isa, channels = self.code, self.isa, QUAD * self.per_word
        code(f"ALIGNED int32_t packed[{QUAD}][FEATURE_TILE];", f"ALIGNED float spare[{channels} * FEATURE_TILE];")
        with code.block(f"for (size_t first = 0; first < {self.channels}; first += {channels})"):
            self.find_planes(channels)
            with code.block(f"for (size_t k = 0; k < {QUAD}; k++)"):
                code(f"const size_t at = first / {self.per_word} + k;")
                self.pack_word(self.per_word)
            with code.block(f"for (int i = 0; i < count; i += {isa.lanes})"):
                rows = [code.let(isa.vector, isa("load32_32", f"packed[{k}] + i")) for k in range(QUAD)]
                rows = _transposed(code, isa, rows)
                corner = code.let(f"{self.element} *", f"tile + (size_t)i * {self.buffer.stride} + first")
                for location in range(isa.lanes):
                    where = f"{corner} + {location * self.buffer.stride}"
                    code(isa("store_part", where, rows[location % QUAD], location // QUAD) + ";")

    def pack_word(self, planes: int) -> None:
        code, isa, starts = self.code, self.isa, range(0, FEATURE_TILE, self.isa.lanes)
        saturates = self.buffer.bits == 8 and "narrow" in isa.templates and (self.buffer.offset == self.form.low).all()
        most, least, channels = [], [], []
        for j in range(planes):
            channel = f"(at * {self.per_word} + {j})"
            scale, low, high = self.constants(channel)
            ahead = f"{j * self.plane + TILES_AHEAD * FEATURE_TILE}"
            ahead = ahead if self.loader.is_one_word else f"({channel} + {PLANES_AHEAD}) * {self.plane}"
            code(f"FETCH((uintptr_t)features + {ahead} * sizeof(float), 1);")
            floats = [code.let(isa.floats, isa("float_load", f"planes + {j} * step + {start}")) for start in starts]
            code(*(f"HOLD({x});" for x in floats))
            channels.append([self.rounded(x, scale, None if saturates else low, high) for x in floats])
            seen = [isa("float_bits", x) for x in floats]
            most.append(code.let(isa.vector, reduce(partial(isa, "max32"), seen)))
            least.append(code.let(isa.vector, reduce(partial(isa, "max_unsigned"), seen)))
        missing = self.per_word - planes  # the last channel stands in for these
        most, least = most + most[-1:] * missing, least + least[-1:] * missing
        channels += channels[-1:] * missing
        for start, values in zip(starts, zip(*channels, strict=True), strict=True):
            word = self.narrowed(values) if saturates else self.shifted(values)
            code(isa("store32_32", f"packed[k] + {start}", word) + ";")
        self.keep_extremes(most, least, "at * 16")
        code(f"planes += {planes} * step;")

    def shifted(self, values: Sequence[str]) -> str:
        """Each stored form, made unsigned, is a digit of the word."""
        isa, bits = self.isa, self.buffer.bits
        sign, shifts = 2**15 if bits == 16 else 0, bits * np.arange(self.per_word)
        offsets = ((sign - self.buffer.offset[self.padded]).reshape(-1, self.per_word) << shifts).sum(axis=1)
        word = isa("splat32", f"{self.tables.integers(offsets, 32)}[at]")
        for value, shift in zip(values, shifts, strict=True):
            word = isa("add32", word, isa("shift_left", value, shift) if shift else value)
        return isa("xor", word, isa("splat32", "-0x7fff8000")) if sign else word

    def narrowed(self, values: Sequence[str]) -> str:
        """Fewer operations, for bytes that count from the low end: narrowing to them clips there."""
        lows = self.tables.integers(self.form.low[self.padded].repeat(4), 16)
        pairs = (self.isa("narrow", *values[j : j + 2], f"{lows} + at * 16 + {4 * j}") for j in (0, 2))
        return self.isa("narrow_again", *pairs)

    def constants(self, channel: str) -> list[str]:
        scale, low, high = (f"{self.limits}[3 * {channel} + {k}]" for k in range(3))
        scale += " * power" if self.form.max_exponent else ""
        return [self.code.let(self.isa.floats, self.isa("float_splat", each)) for each in (scale, low, high)]

    def rounded(self, x: str, scale: str, low: str | None, high: str) -> str:
        isa = self.isa
        steps = isa(f"float_{self.scaling}", x, scale)
        clipped = isa("float_min", isa("float_max", steps, low) if low else steps, high)
        return self.code.let(isa.vector, isa("float_round", clipped))

    def keep_extremes(self, most: list[str], least: list[str], lane: str) -> None:
        isa = self.isa
        for merged, larger, start in ((most, "max32", 0), (least, "max_unsigned", 16 * self.loader.words)):
            while len(merged) > 1:
                merged = [self.code.let(isa.vector, isa(larger, *pair)) for pair in _zipped(isa, merged)]
            where = f"extremes + {start} + {lane}"
            self.code(isa("store32_32", where, isa(larger, merged[0], isa("load32_32", where))) + ";")


def _zipped(isa: Isa, vectors: list[str]) -> list[tuple[str, str]]:
    pairs = zip(vectors, vectors[len(vectors) // 2 :], strict=False)
    return [(isa("zip_low", *pair), isa("zip_high", *pair)) for pair in pairs]


def _transposed(code: Lines, isa: Isa, rows: list[str]) -> list[str]:
    """Four vectors, within each 128 bits."""
    for _ in range(2):
        rows = [code.let(isa.vector, half) for pair in _zipped(isa, rows) for half in pair]
    return rows


def _peak(code: Lines, isa: Isa) -> None:
    """The bits of an image's largest magnitude, which order as the floats do."""
    with code.block(f"{isa.prefix} int32_t peak_{isa.name}(const float *features, size_t size)"):
        code(f"int32_t lanes[{isa.lanes}], peak = 0;")
        code(f"{isa.vector} peaks = {isa('splat32', 0)};")

        def widen(each: Isa, peak: str) -> None:
            bits = each("float_bits", each("float_load", "features + i"))
            code(f"{peak} = {each('max32', peak, each('and', bits, each('splat32', 'INT32_MAX')))};")

        with code.block(f"for (size_t i = 0; i + {isa.lanes} <= size; i += {isa.lanes})"):
            widen(isa, "peaks")
        with code.block(f"for (size_t i = size - size % {isa.lanes}; i < size; i++)"):
            widen(PORTABLE, "peak")
        code(isa("store32_32", "lanes", "peaks") + ";")
        code(f"for (int i = 0; i < {isa.lanes}; i++) peak = max32(peak, lanes[i]);", "return peak;")


def _scale(code: Lines, isa: Isa) -> None:
    """`scale` keeps each location's channels together, and `scale_planes` writes them `plane` floats apart."""
    arguments = "const i32 *x, size_t stride, int count, int channels, const float *scales, float *y"

    def scaled(each: Isa, integers: str, scales: str) -> str:
        return each("float_mul", each("float_from", integers), scales)

    with (
        code.block(f"{isa.prefix} void scale_{isa.name}({arguments})"),
        code.block("for (; count > 0; count--, x += stride, y += channels)"),
    ):
        code("int c = 0;")
        for each in dict.fromkeys((isa, PORTABLE)):
            with code.block(f"for (; c + {each.lanes} <= channels; c += {each.lanes})"):
                value = scaled(each, each("load32_32", "x + c"), each("float_load", "scales + c"))
                code(each("float_store", "y + c", value) + ";")
    with code.block(f"{isa.prefix} void scale_planes_{isa.name}({arguments}, size_t plane)"):
        code("size_t c = 0;")
        if isa.lanes > 1:
            code(f"const size_t last = (size_t)count - {isa.lanes};")
            with (
                code.block(f"for (; count >= {isa.lanes} && c + {QUAD} <= (size_t)channels; c += {QUAD})"),
                code.block(f"for (size_t next = 0; next < (size_t)count; next += {isa.lanes})"),
            ):
                code("const size_t i = next < last ? next : last;")
                places = (f"x + (i + {k}) * stride + c" for k in range(QUAD))
                rows = [code.let(isa.vector, isa("load_parts", place, f"{QUAD} * stride")) for place in places]
                for k, row in enumerate(_transposed(code, isa, rows)):
                    value = scaled(isa, row, isa("float_splat", f"scales[c + {k}]"))
                    code(isa("float_store", f"y + (c + {k}) * plane + i", value) + ";")
        with code.block("for (; c < (size_t)channels; c++) for (size_t i = 0; i < (size_t)count; i++)"):
            code(f"y[c * plane + i] = {scaled(PORTABLE, 'x[i * stride + c]', 'scales[c]')};")
