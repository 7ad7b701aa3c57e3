"""C text under construction: indented lines, and the constant tables that all paths share."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

import numpy as np

from hcompile.targets.c.layout import Buffer, round_up

ELEMENTS = {8: "u8", 16: "i16", 32: "i32"}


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
        flat = values.ravel().astype(f"int{bits}")
        return self._name(flat.dtype.name, np.pad(flat, (0, round_up(flat.size, multiple) - flat.size)))

    def floats(self, values: np.ndarray) -> str:
        return self._name("float32", values.astype(np.float32))

    def _name(self, dtype: str, values: np.ndarray) -> str:
        return self.names.setdefault((dtype, values.tobytes()), f"table{len(self.names)}")

    def text(self) -> str:
        tables = ((np.frombuffer(data, dtype), name) for (dtype, data), name in self.names.items())
        return "".join(
            f"TABLE {'float' if values.dtype.kind == 'f' else f'{values.dtype}_t'} {name}[] = {listed(values)};\n"
            for values, name in tables
        )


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
    """Of a location in a ring, or of the tile in a stage's own buffer."""
    base = f"({ELEMENTS[buffer.bits]} *)(memory + {buffer.at})"
    return f"{base} + (size_t)({location} % {buffer.capacity}) * {buffer.stride}" if buffer.is_ring else base
