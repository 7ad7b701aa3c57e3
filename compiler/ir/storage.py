"""The saved form of a threshold graph: a safetensors file, with the op list as JSON in its header."""

import dataclasses
import hashlib
import math
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
import safetensors.numpy
from msgspec import Meta
from safetensors import SafetensorError, safe_open

from hcompile.compiler import ir
from hcompile.compiler.detector import INPUT_NAME, OUTPUT_NAMES
from hcompile.compiler.ir.host import TensorSpec
from hcompile.compiler.ir.ranges import InvalidGraph, prove, signed_bits
from hcompile.errors import check_version, reading

FORMAT_VERSION = 3
FLOAT_FIELDS = ("scale", "floor", "ceiling")
MAX_CONSTANTS = 2**27  # a bit in the file can be eight bytes in memory, and be used many times
MAX_OPS = 20_000
SHORTEST_PACKED_ROW = 16
KINDS = {kind.__name__: kind for kind in ir.OPS}


class _Array(msgspec.Struct, omit_defaults=True):
    """Floats are stored as they are. Integers are stored less `low`, in `bits` bits each, low bit first.

    A matrix with a few wide rows has `row_bits` instead. Each row is stored less the lowest signed number of its width.
    """

    tensor: str
    shape: Annotated[tuple[Annotated[int, Meta(ge=1)], ...], Meta(max_length=3)]
    low: int = 0
    bits: int | None = None
    row_bits: list[Annotated[int, Meta(ge=1, le=42)]] = []


class _Op(msgspec.Struct):
    kind: str
    label: str
    inputs: tuple[int, ...]
    fields: dict[str, Any]


class _Header(msgspec.Struct):
    format_version: int
    ops: list[_Op]
    outputs: dict[str, list[tuple[int, _Array]]]
    specs: dict[str, TensorSpec]


def packed_bits(values: np.ndarray) -> int:
    return max(1, (int(values.max()) - int(values.min())).bit_length())


def _row_bits(values: np.ndarray) -> list[int]:
    """Each row's signed width, if packing row by row is smaller. Bytes are quicker, so they have to lose a tenth."""
    if values.ndim != 2 or values.shape[1] < SHORTEST_PACKED_ROW:
        return []
    widths = list(map(signed_bits, values.min(axis=1).tolist(), values.max(axis=1).tolist()))
    common = packed_bits(values)
    return widths if np.mean(widths) < (common if common < 8 else 0.9 * common) else []


def stored_weights(graph: ir.Graph) -> list[np.ndarray]:
    """A matrix that several ops share is stored once."""
    weights = [op.weight for op in graph.ops if isinstance(op, ir.Dense | ir.Conv)]
    return list({(weight.shape, hashlib.sha1(weight.tobytes()).digest()): weight for weight in weights}.values())


def weight_bytes(graph: ir.Graph) -> int:
    bits = (sum(_row_bits(x)) * x.shape[1] or x.size * packed_bits(x) for x in stored_weights(graph))
    return sum((each + 7) // 8 for each in bits)


def to_bytes(graph: ir.Graph) -> bytes:
    arrays = [each for op in graph.ops for each in vars(op).values() if isinstance(each, np.ndarray)]
    _check_size(len(graph.ops), sum(each.size for each in arrays))
    tensors: dict[str, np.ndarray] = {}
    names: dict[tuple[object, ...], str] = {}

    def keep(tensor: np.ndarray) -> str:
        """Once, however many ops share it."""
        name = names.setdefault((tensor.dtype, tensor.shape, tensor.tobytes()), str(len(names)))
        tensors[name] = tensor
        return name

    def store(value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        if value.dtype.kind == "f":
            return _Array(keep(np.ascontiguousarray(value, np.float32)), value.shape)
        low, bits, row_bits = int(value.min()), packed_bits(value), _row_bits(value)
        array = _Array("", value.shape, row_bits=row_bits) if row_bits else _Array("", value.shape, low, bits)
        array.tensor = keep(_pack(array, value))
        return array

    ops = [
        _Op(
            type(op).__name__,
            label,
            op.inputs,
            {f.name: store(getattr(op, f.name)) for f in dataclasses.fields(op)[1:]},
        )
        for op, label in zip(graph.ops, graph.labels, strict=True)
    ]
    outputs = {name: [(value, store(scale)) for value, scale in output] for name, output in graph.outputs.items()}
    header = msgspec.json.encode(_Header(FORMAT_VERSION, ops, outputs, graph.specs)).decode()
    return safetensors.numpy.save(tensors, metadata={"hcompile": header})


def load_graph(path: Path) -> ir.Graph:
    faults = (SafetensorError, msgspec.MsgspecError, TypeError, LookupError, OverflowError, InvalidGraph)
    with reading(f"the graph {path}", *faults), safe_open(path, "numpy") as file:
        fields = msgspec.json.decode((file.metadata() or {}).get("hcompile", "{}"), type=dict)
        fields = _from_version_1(fields) if fields.get("format_version") == 1 else fields
        fields |= {"format_version": 3, "specs": {}} if fields.get("format_version") == 2 else {}
        check_version(path, fields.get("format_version"), FORMAT_VERSION)
        header = msgspec.convert(fields, _Header)
        described = [_typed_fields(op) for op in header.ops]
        arrays = [each for op in described for each in op.values() if isinstance(each, _Array)]
        arrays += [scale for output in header.outputs.values() for _, scale in output]
        _check_size(len(header.ops), sum(math.prod(array.shape) for array in arrays))

        def fetch(name: str, value: Any) -> Any:
            return _unpack(value, file.get_tensor(value.tensor), name) if isinstance(value, _Array) else value

        ops = tuple(
            KINDS[op.kind](op.inputs, **{name: fetch(name, value) for name, value in values.items()})
            for op, values in zip(header.ops, described, strict=True)
        )
        outputs = {
            name: tuple(ir.Part(value, fetch("scale", scale)) for value, scale in output)
            for name, output in header.outputs.items()
        }
        graph = ir.Graph(ops, tuple(op.label for op in header.ops), outputs, header.specs)
        prove(graph)
        return graph


def _from_version_1(header: dict[str, Any]) -> dict[str, Any]:
    """It held a detector, band by band. The manifest beside it has the bands too."""
    first, *others = header["ops"]
    first |= {"kind": "Input", "fields": {"name": INPUT_NAME} | first["fields"]}
    *wide, single = zip(*(outputs for _, outputs in header["bands"]), strict=True)
    outputs = (*wide, [(value, scale | {"shape": []}) for value, scale in single])
    return {"format_version": 2, "ops": [first, *others], "outputs": dict(zip(OUTPUT_NAMES, outputs, strict=True))}


def _check_size(ops: int, constants: int) -> None:
    if ops > MAX_OPS or constants > MAX_CONSTANTS:
        raise InvalidGraph(
            f"a graph may have {MAX_OPS:,} ops and {MAX_CONSTANTS:,} constants, not {ops:,} and {constants:,}"
        )


def _typed_fields(op: _Op) -> dict[str, Any]:
    if op.kind not in KINDS:
        raise ValueError(f"there is no op {op.kind!r}")
    types = {field.name: field.type for field in dataclasses.fields(KINDS[op.kind])[1:]}
    if op.fields.keys() != types.keys():
        raise ValueError(f"{op.kind} has the fields {list(types)}, not {list(op.fields)}")
    return {
        name: msgspec.convert(op.fields[name], _Array if kind is np.ndarray else kind) for name, kind in types.items()
    }


def _widths_and_lows(array: _Array) -> tuple[np.ndarray, np.ndarray]:
    """Of each run of integers that are stored alike, as columns."""
    widths = np.array(array.row_bits or [array.bits or 0])[:, None]
    return widths, -(2 ** (widths - 1)) if array.row_bits else np.array([[array.low]])


def _pack(array: _Array, values: np.ndarray) -> np.ndarray:
    widths, lows = _widths_and_lows(array)
    runs = values.astype(np.int64).reshape(len(widths), -1) - lows
    if array.bits == 8:  # a backbone's weights, for which the general way takes seconds
        return runs.astype(np.uint8).ravel()
    octets = runs.astype("<u8")[..., None].view(np.uint8)
    planes = np.unpackbits(octets, axis=2, count=widths.max(), bitorder="little")
    return np.packbits(planes[_used_planes(widths, runs.shape[1])], bitorder="little")


def _used_planes(widths: np.ndarray, length: int) -> np.ndarray:
    return np.broadcast_to((np.arange(widths.max()) < widths)[:, None], (len(widths), length, widths.max()))


def _unpack(array: _Array, stored: np.ndarray, field: str) -> np.ndarray:
    count = math.prod(array.shape)
    if field in FLOAT_FIELDS:
        if stored.dtype != np.float32 or stored.size != count or not np.isfinite(stored).all():
            raise ValueError(f"tensor {array.tensor} is not the finite float32 {field} described")
        return stored.reshape(array.shape)
    (widths, lows), is_sane = _widths_and_lows(array), array.row_bits or 1 <= (array.bits or 0) <= 41
    length, total = count // len(widths), count // len(widths) * int(widths.sum())
    if not is_sane or abs(array.low) > 2**40 or stored.shape != ((total + 7) // 8,):
        raise ValueError(f"tensor {array.tensor} does not fit its description")
    if (widths == 8).all():
        return (stored.reshape(len(widths), length) + lows).reshape(array.shape)
    planes = np.zeros((used := _used_planes(widths, length)).shape, np.uint8)
    planes[used] = np.unpackbits(stored, count=total, bitorder="little")
    return (np.einsum("rvb,b->rv", planes, 1 << np.arange(widths.max(), dtype=np.int64)) + lows).reshape(array.shape)
