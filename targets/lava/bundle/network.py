"""Layers of neurons, the synapses between them, and their stored form.

A layer holds one strip of one value, as an array [wires, cells, channels]. Cells are the strip's locations. Wires are
the several neurons that one number may need, such as the gates of a staircase. Every connection takes one time step,
so a layer's `latency` is the step at which it holds the first strip of the first image.
"""

import json
import math
from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from scipy import sparse

from .host import InputFormat, TensorSpec

FORMAT_VERSION = 3
NETWORK = Path(__file__).with_name("network.npz")
QUICK_NETWORK = NETWORK.with_name("quick.npz")  # the same head in fewer steps, if that simulates faster

Grid = tuple[int, int]
Kind = Literal["port", "clock", "constant", "linear", "relu", "gate", "product", "square"]


@dataclass(eq=False)
class Layer:
    """Its neurons send their drive as it is, its ReLU, 1 if it is above 0, the product of two, or its square.

    The constant sends 1 at every step. A layer without drives stands for the host.
    """

    kind: Kind
    shape: tuple[int, int, int]
    magnitude: int  # of its spikes
    latency: int
    value: int  # of the threshold graph
    drives: tuple["Drive", ...] = field(default=(), repr=False)
    name: str = ""  # of the head's port, if it is one
    one_bit: bool = False
    bits: int = 0  # that hold its sums and its spikes
    constant: "Layer | None" = None  # its biases are weights from this
    group: int = 0  # the layers of one group share a stock process
    pattern: np.ndarray | None = None  # in format 1, what a clock on the host sends: [strip, cell]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_biased(self) -> bool:
        return self.kind != "constant" and any(drive.bias.any() for drive in self.drives)


@dataclass(frozen=True, eq=False)
class Synapses:
    """kron(wires, cells, channels) @ source >> shift, read `ahead` strips later than the one being made."""

    source: Layer
    wires: sparse.csr_array
    cells: sparse.csr_array
    channels: sparse.csr_array
    ahead: int = 0
    shift: int = 0

    @property
    def factors(self) -> tuple[sparse.csr_array, ...]:
        return self.wires, self.cells, self.channels

    @property
    def ready(self) -> int:
        return self.source.latency + self.ahead

    @property
    def reach(self) -> float:
        """No sum of these synapses is larger."""
        return self.source.magnitude * math.prod(map(largest_gain, self.factors))


def largest_gain(matrix: sparse.csr_array) -> float:
    """The largest sum of a row's magnitudes. scipy's own sum takes ten times as long on a small matrix."""
    return float(np.diff(np.append(0, np.abs(matrix.data).cumsum(dtype=float))[matrix.indptr]).max())


@dataclass(frozen=True, eq=False)
class Drive:
    """What arrives at a layer: a sum of synapses, and a bias [wires, channels]."""

    synapses: tuple[Synapses, ...]
    cells: int
    bias: np.ndarray

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.bias.shape[0], self.cells, self.bias.shape[1]


@dataclass(frozen=True, eq=False)
class Readout:
    """One part of one output. The host reads float32(layer) * scale."""

    layer: Layer
    grid: Grid
    scale: np.ndarray
    output: str


@dataclass(frozen=True, eq=False)
class Probe:
    """A value of the threshold graph is drive >> shift. No neuron listens to it."""

    value: int
    grid: Grid
    drive: Drive
    shift: int


@dataclass(frozen=True, eq=False)
class Input:
    """With binary spikes, the wires of the integer x carry code[:, x - low]."""

    layer: Layer
    flag: Layer | None  # the last number of its message: 1 at an image's first step. Format 1 has none
    code: np.ndarray | None = None
    low: int = 0


@dataclass(frozen=True)
class Strips:
    """Every grid is cut into `down` x `across` strips, which pass in reading order, one a time step."""

    down: int
    across: int

    @property
    def steps(self) -> int:
        return self.down * self.across

    def places(self, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
        """For each location [H, W]: the step of its image that carries it, and its cell in that strip."""
        (row_strip, row), (column_strip, column) = axis_places(grid[0], self.down), axis_places(grid[1], self.across)
        return np.add.outer(row_strip * self.across, column_strip), np.add.outer(row * (column.max() + 1), column)

    def cells(self, grid: Grid | None) -> int:
        return -(-grid[0] // self.down) * -(-grid[1] // self.across) if grid else 1


def axis_places(side: int, strips: int) -> tuple[np.ndarray, np.ndarray]:
    """For each row, or each column: its strip, and its slot in that strip."""
    strip = ((np.arange(side) + 1) * strips - 1) // side
    return strip, np.arange(side) - np.searchsorted(strip, strip)


@dataclass(frozen=True, eq=False)
class Network:
    layers: tuple[Layer, ...]  # each after its other sources
    strips: Strips
    grid: Grid
    input_format: InputFormat
    inputs: tuple[Input, ...]
    readouts: tuple[Readout, ...]
    probes: tuple[Probe, ...]
    specs: tuple[TensorSpec | None, ...] = ()  # of the input, and then of each output

    @property
    def latency(self) -> int:
        return max(each.layer.latency for each in self.readouts)


RECORDS: dict[str, Any] = {
    kind.__name__: kind for kind in (Layer, Synapses, Drive, Readout, Probe, Input, Strips, Network)
}


def save(network: Network, path: Path) -> None:
    """An .npz file, whose `layout` holds JSON that names the other arrays. Equal arrays are stored once."""
    arrays: dict[tuple[Any, ...], tuple[str, np.ndarray]] = {}
    numbers: dict[Layer, int] = {}

    def stored(item: Any) -> Any:
        if isinstance(item, np.ndarray):
            key = (item.dtype, item.shape, item.tobytes())
            return {"array": arrays.setdefault(key, (f"array{len(arrays)}", item))[0]}
        if sparse.issparse(item):
            entries = item.sorted_indices().tocoo()
            return {"matrix": item.shape, "entries": stored(np.array([entries.row, entries.col, entries.data], "i8"))}
        if isinstance(item, Layer):
            if item in numbers:
                return {"layer": numbers[item]}
            numbers[item] = len(numbers)
        if is_dataclass(item):
            parts = {each.name: stored(getattr(item, each.name)) for each in fields(item)}
            return {"record": type(item).__name__, "fields": parts}
        if isinstance(item, InputFormat):
            return {"input_format": stored(tuple(item))}
        if isinstance(item, TensorSpec):
            return {"spec": item}
        return [stored(each) for each in item] if isinstance(item, tuple) else item

    layout = json.dumps({"format_version": FORMAT_VERSION, "network": stored(network)}, default=int)
    np.savez_compressed(path, layout=np.array(layout.encode()), **dict(arrays.values()))  # type: ignore[arg-type]


def load(path: Path = NETWORK) -> Network:
    with np.load(path) as file:
        arrays = dict(file)
    layout = json.loads(arrays["layout"].item())
    if (version := layout["format_version"]) not in (1, 2, FORMAT_VERSION):
        raise ValueError(f"{path} has format version {version}, not {FORMAT_VERSION}")
    layers: list[Layer] = []

    def restored(item: Any) -> Any:
        match item:
            case {"record": name, "fields": parts}:
                record = object.__new__(RECORDS[name])  # a layer may be among its own sources
                if name == "Layer":
                    layers.append(record)
                given = {key: restored(part) for key, part in parts.items()}
                record.__init__(**given, **(_added_since_version_1(name, given) if version == 1 else {}))
                return record
            case {"array": name}:
                return arrays[name]
            case {"matrix": shape, "entries": entries}:
                rows, columns, weights = restored(entries)
                return sparse.csr_array((weights, (rows, columns)), tuple(shape))
            case {"layer": number}:
                return layers[number]
            case {"input_format": parts}:
                return InputFormat(*restored(parts))
            case {"spec": parts}:
                return TensorSpec(*restored(parts))
            case list():
                return tuple(map(restored, item))
        return item

    return restored(layout["network"])


def _added_since_version_1(record: str, given: dict[str, Any]) -> dict[str, Any]:
    if record == "Layer":
        one_bit = given["kind"] == "gate" or (given["kind"] == "port" and given["shape"][0] > 1)
        one_bit |= given["kind"] == "clock" and bool(np.isin(given["pattern"], (0, 1)).all())
        return {"one_bit": one_bit, "bits": (given["magnitude"] - 1).bit_length() + 1}
    return {"output": given["layer"].name} if record == "Readout" else {"flag": None} if record == "Input" else {}
