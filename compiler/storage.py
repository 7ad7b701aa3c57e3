"""The saved form of a threshold graph: a safetensors file, with the op list as JSON in its header."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from hcompile.compiler import ir
from hcompile.compiler.ranges import InvalidGraph, prove
from hcompile.errors import InputError, reading

FORMAT_VERSION = 1
FLOAT_FIELDS = ("scale", "floor", "ceiling")
KINDS = {kind.__name__: kind for kind in ir.OPS}


class _Array(msgspec.Struct):
    """Floats are stored as they are. Integers are stored less `low`, in `bits` bits each, low bit first."""

    tensor: str
    shape: tuple[int, ...]
    low: int = 0
    bits: int | None = None


class _Op(msgspec.Struct):
    kind: str
    label: str
    inputs: tuple[int, ...]
    fields: dict[str, Any]


class _Header(msgspec.Struct):
    format_version: int
    ops: list[_Op]
    bands: list[tuple[int, list[tuple[int, _Array]]]]


def packed_bits(values: np.ndarray) -> int:
    return max(1, (int(values.max()) - int(values.min())).bit_length())


def to_bytes(graph: ir.Graph) -> bytes:
    tensors: dict[str, np.ndarray] = {}

    def store(value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        name = str(len(tensors))
        if value.dtype.kind == "f":
            tensors[name] = np.ascontiguousarray(value, np.float32)
            return _Array(name, value.shape)
        low, bits = int(value.min()), packed_bits(value)
        planes = ((value.reshape(-1, 1) - low) >> np.arange(bits)) & 1
        tensors[name] = np.packbits(planes.astype(np.uint8), bitorder="little")
        return _Array(name, value.shape, low, bits)

    ops = [
        _Op(
            type(op).__name__,
            label,
            op.inputs,
            {f.name: store(getattr(op, f.name)) for f in dataclasses.fields(op)[1:]},
        )
        for op, label in zip(graph.ops, graph.labels, strict=True)
    ]
    bands = [(band.reduction, [(out.value, store(out.scale)) for out in band.outputs]) for band in graph.bands]
    header = msgspec.json.encode(_Header(FORMAT_VERSION, ops, bands)).decode()
    return safetensors.numpy.save(tensors, metadata={"hcompile": header})


def load_graph(path: Path) -> ir.Graph:
    faults = (SafetensorError, msgspec.MsgspecError, KeyError, TypeError, OverflowError, InvalidGraph)
    with reading(f"the graph {path}", *faults), safe_open(path, "numpy") as file:
        fields = msgspec.json.decode((file.metadata() or {})["hcompile"], type=dict)
        if (version := fields.get("format_version")) != FORMAT_VERSION:
            raise InputError(f"{path} has format version {version}; this hcompile reads {FORMAT_VERSION}")
        header = msgspec.convert(fields, _Header)

        def fetch(array: _Array, is_float: bool) -> np.ndarray:
            stored = file.get_tensor(array.tensor)
            if is_float:
                return stored.astype(np.float32).reshape(array.shape)
            count, bits = math.prod(array.shape), array.bits or 0
            if not 1 <= bits <= 41 or abs(array.low) > 2**40 or stored.size != (count * bits + 7) // 8:
                raise ValueError(f"tensor {array.tensor} does not fit its description")
            planes = np.unpackbits(stored, count=count * bits, bitorder="little").reshape(count, bits)
            return (planes @ (1 << np.arange(bits, dtype=np.int64)) + array.low).reshape(array.shape)

        def rebuild(saved: _Op) -> ir.Op:
            kind = KINDS[saved.kind]
            values = [
                fetch(msgspec.convert(saved.fields[field.name], _Array), is_float=field.name in FLOAT_FIELDS)
                if field.type is np.ndarray
                else msgspec.convert(saved.fields[field.name], field.type)
                for field in dataclasses.fields(kind)[1:]
            ]
            return kind(saved.inputs, *values)

        bands = tuple(
            ir.Band(reduction, tuple(ir.Output(value, fetch(scale, is_float=True)) for value, scale in outputs))
            for reduction, outputs in header.bands
        )
        graph = ir.Graph(tuple(map(rebuild, header.ops)), tuple(op.label for op in header.ops), bands)
        prove(graph)
        return graph
