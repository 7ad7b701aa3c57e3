"""Units of units.v, and the streams between them."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hcompile.compiler import ir
from hcompile.compiler.ir.ranges import signed_bits


@dataclass(frozen=True)
class Stream:
    """A location of it can be complete once each of its `sources` has given that location."""

    name: str
    bits: int
    channels: int
    grid: ir.Grid | None
    sources: frozenset[int]

    @property
    def locations(self) -> int:
        return self.grid[0] * self.grid[1] if self.grid else 1

    @property
    def words(self) -> int:
        return self.locations * self.channels

    @property
    def extent(self) -> str:
        return f"{' x '.join(map(str, (*(self.grid or ()), self.channels)))} an image"


@dataclass(frozen=True)
class Unit:
    kind: str
    name: str
    comment: str
    inputs: dict[str, Stream]
    output: Stream
    parameters: dict[str, int | str]

    def ready(self, port: str) -> str:
        return f"{self.name}_{port}_ready"


@dataclass
class Netlist:
    inputs: dict[str, Stream] = field(default_factory=dict)
    outputs: dict[str, Stream] = field(default_factory=dict)
    units: list[Unit] = field(default_factory=list)
    roms: dict[str, str] = field(default_factory=dict)
    scope: str = ""
    comment: str = ""

    def add(self, kind: str, inputs: list[Stream], parameters: dict[str, Any], **changes: Any) -> Stream:
        """The unit's output is like its first input, but for `changes`."""
        name = f"{self.scope}_{kind}{len(self.units)}"
        output = replace(inputs[0], **{"name": f"{name}_y", **changes})
        ports = dict(zip("ab", inputs, strict=False))
        widths = {port.upper(): stream.bits for port, stream in (ports | {"y": output}).items()}
        self.units.append(Unit(kind, name, self.comment, ports, output, widths | parameters))
        return output

    def rom(self, table: np.ndarray, bits: int) -> str:
        """A file with a line for each row of `table`, whose first column takes the lowest bits. Its name, quoted."""
        rows = table.reshape(len(table), -1)
        planes = (rows[:, :, None] >> np.arange(bits) & 1).astype(np.uint8).reshape(len(rows), -1)
        digits = -(-planes.shape[1] // 4)
        lines = (line.tobytes()[::-1].hex()[-digits:] for line in np.packbits(planes, axis=1, bitorder="little"))
        name = f"rom/{self.scope.lstrip('_')}_{len(self.roms)}.hex"
        self.roms[name] = "".join(f"{line}\n" for line in lines)
        return f'"{name}"'

    def readers(self) -> dict[Stream, list[str]]:
        """The ready wires of each stream's readers."""
        wires: dict[Stream, list[str]] = {stream: [] for stream in self.inputs.values()}
        for unit in self.units:
            wires[unit.output] = []
            for port, stream in unit.inputs.items():
                wires[stream].append(unit.ready(port))
        return wires


def bits_of(values: np.ndarray) -> int:
    return signed_bits(int(values.min()), int(values.max()))
