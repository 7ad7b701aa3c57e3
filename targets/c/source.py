"""C text under construction: indented lines, functions, and the constant tables that all paths share."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

import numpy as np

from hcompile.targets.c.buffers import LINE, Buffer, round_up
from hcompile.targets.c.isa import Isa

ELEMENTS = {8: "u8", 16: "i16", 32: "i32"}
MOST_SOURCE_BYTES = 2**20  # of tables; a compiler takes a second or two for so many


class Lines:
    def __init__(self, names: Iterator[int] | None = None) -> None:
        self.lines: list[str] = []
        self.names = names or count()
        self.depth = 0

    def __call__(self, *lines: str) -> None:
        self.lines += ["    " * self.depth + line if line else "" for line in lines]

    def let(self, kind: str, expression: str) -> str:
        name = f"t{next(self.names)}"
        self(f"{kind}{'' if kind.endswith('*') else ' '}{name} = {expression};")
        return name

    @contextmanager
    def block(self, heading: str = "") -> Iterator[None]:
        self(f"{heading} {{".lstrip())
        self.depth += 1
        yield
        self.depth -= 1
        self("}")


class Tables:
    def __init__(self) -> None:
        self.names: dict[tuple[str, bytes], str] = {}

    def integers(self, values: np.ndarray, bits: int, multiple: int = 1) -> str:
        """Wrapped to `bits`, and followed by zeros up to a multiple of `multiple` elements."""
        flat = values.ravel().astype(f"<i{bits // 8}")
        return self._name(flat.dtype.name, np.pad(flat, (0, round_up(flat.size, multiple) - flat.size)))

    def floats(self, values: np.ndarray) -> str:
        return self._name("float32", values.astype(np.float32))

    def _name(self, dtype: str, values: np.ndarray) -> str:
        return self.names.setdefault((dtype, values.tobytes()), f"table{len(self.names)}")

    def written(self, in_source: set[str]) -> tuple[str, bytes]:
        """The C text, and the file of weights if they are too many for a compiler. `in_source` never go there."""
        is_large = sum(len(data) for _, data in self.names) > MOST_SOURCE_BYTES
        lines, file = [], bytearray()
        for (dtype, data), name in self.names.items():
            kind = "float" if dtype == "float32" else f"{dtype}_t"
            if is_large and name not in in_source:
                lines.append(f"#define {name} ((const {kind} *)(pass->weights + {len(file)}))\n")
                file += data + bytes(-len(data) % LINE)
            else:
                lines.append(f"TABLE {kind} {name}[] = {listed(np.frombuffer(data, dtype))};\n")
        return "".join(lines), bytes(file)


class Functions:
    """One path's functions. Those of the same text are one, so that like layers share their code."""

    def __init__(self, isa: Isa, tables: Tables) -> None:
        self.isa, self.tables = isa, tables
        self.names: dict[str, str] = {}
        self.scratch_bytes = 0

    def define(self, stem: str, parameters: str, body: Lines) -> str:
        text = "\n".join([f"({parameters}) {{", *(f"    {line}" for line in body.lines), "}"])
        return self.names.setdefault(text, f"{stem}{len(self.names)}_{self.isa.name}")

    def text(self) -> str:
        return "\n\n".join(f"{self.isa.prefix} APART void {name}{text}" for text, name in self.names.items())


class Kernel(Lines):
    """A function that works on the `count` locations from `start`. What differs between like layers is a parameter."""

    def __init__(self, functions: Functions) -> None:
        super().__init__()
        self.functions, self.isa = functions, functions.isa
        self.parameters: dict[str, tuple[str, str]] = {}
        self.scratch_bytes = 0

    def parameter(self, kind: str, argument: str, name: str = "") -> str:
        known = [each for each, given in self.parameters.items() if given == (kind, argument) and kind.endswith("*")]
        name = name or next(iter(known), f"p{len(self.parameters)}")
        self.parameters[name] = kind, argument
        return name

    def scalar(self, value: int) -> str:
        return self.parameter("int32_t ", literal(int(value)))

    def table(self, values: np.ndarray, bits: int, multiple: int = 1) -> str:
        return self.parameter(f"const int{bits}_t *", self.functions.tables.integers(values, bits, multiple))

    def reads(self, buffer: Buffer, location: str = "start", name: str = "") -> str:
        return self.parameter(f"const {ELEMENTS[buffer.bits]} *", address(buffer, location), name)

    def writes(self, buffer: Buffer, location: str = "start", name: str = "") -> str:
        return self.parameter(f"{ELEMENTS[buffer.bits]} *", address(buffer, location), name)

    def scratch(self, element: str, size: int, name: str = "") -> str:
        at, self.scratch_bytes = self.scratch_bytes, self.scratch_bytes + round_up(size, LINE)
        self.functions.scratch_bytes = max(self.functions.scratch_bytes, self.scratch_bytes)
        return self.parameter(f"{element} *", f"({element} *)(memory + SCRATCH_AT + {at})", name)

    def call(self, stem: str) -> str:
        """Defines the function, and gives the statement that calls it."""
        declared = ["struct pass *pass, uint32_t start, int count"]
        declared += [kind + name for name, (kind, _) in self.parameters.items()]
        arguments = ", ".join(["pass, start, count", *(argument for _, argument in self.parameters.values())])
        return f"{self.functions.define(stem, ', '.join(declared), self)}({arguments});"


def listed(values: np.ndarray) -> str:
    """An array's initializer."""
    is_float = values.dtype.kind == "f"
    words, across = list(map(_float_literal if is_float else literal, values.tolist())), 6 if is_float else 16
    return "{\n" + "".join(f" {','.join(words[at : at + across])},\n" for at in range(0, len(words), across)) + "}"


def literal(value: int) -> str:
    return "INT32_MIN" if value == -(2**31) else str(value)


def _float_literal(value: float) -> str:
    """Hexadecimal, which every compiler reads to the bit."""
    mantissa, exponent = float(value).hex().split("p")
    return f"{mantissa.rstrip('0')}p{exponent}f"


def address(buffer: Buffer, location: str = "start") -> str:
    """Of a location, or of the tile in a stage's own buffer."""
    base = f"({ELEMENTS[buffer.bits]} *)({'pass->shared' if buffer.extent == 'whole' else 'memory'} + {buffer.at})"
    return base if buffer.extent == "tile" or location == "0" else f"{base} + {distance(buffer, location)}"


def distance(buffer: Buffer, location: str) -> str:
    """In elements, from the buffer's first."""
    return f"(size_t)({f'({location}) % {buffer.capacity}' if buffer.extent == 'ring' else location}) * {buffer.stride}"
