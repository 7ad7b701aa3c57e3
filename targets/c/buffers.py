"""The form in which each stored value is held: its width, its offset and its stride."""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Literal

import numpy as np

from hcompile.compiler import ir
from hcompile.targets.c.attention import Attend, PackKeys
from hcompile.targets.c.fusion import Fusion
from hcompile.targets.c.interface import takes_bytes
from hcompile.targets.c.ops import BLOCK, Deliver, Patches, only_adds

LINE = 64  # bytes in a cache line, and in the widest vector


@dataclass(eq=False)
class Buffer:
    """Holds value - offset: unsigned in 8 bits, signed in 16 or 32."""

    bits: int
    offset: np.ndarray
    stride: int  # elements from one location to the next
    extent: Literal["tile", "ring", "whole"] = "tile"
    capacity: int = 0  # locations
    at: int = 0  # bytes into a thread's own memory, or for a whole one into the shared memory

    @property
    def pitch(self) -> int:
        return self.stride * self.bits // 8

    @property
    def size(self) -> int:
        return round_up(self.capacity * self.pitch, LINE)


class Buffers(Fusion):
    def __init__(self, graph: ir.Graph) -> None:
        super().__init__(graph)
        self.buffers: dict[ir.Value, Buffer] = {}
        for value in sorted(self.stored):
            self.buffers[value] = self._buffer(value)

    def _buffer(self, value: ir.Value) -> Buffer:
        op, proven = self.ops[value], self.ranges[value]
        if isinstance(op, Patches):
            x = self.buffers[op.inputs[0]]
            return Buffer(x.bits, x.offset[op.channels(len(x.offset))], _stride(proven.channels, x.bits))
        if isinstance(op, PackKeys):
            return Buffer(8, np.zeros(1, int), -(-op.packing.size // proven.locations))
        for reader in filter(_reads_padding, (self.ops[each] for each in self.readers[value])):
            padding = reader.padding if isinstance(reader, Patches) else 0
            proven = replace(proven, low=np.minimum(proven.low, padding), high=np.maximum(proven.high, padding))
        bits = next(bits for bits in (8, 16, 32) if bits >= self._least_bits(value) and proven.span < 2**bits)
        offset = fitting_offset(proven.low, proven.high, bits, self._free_offset(value, bits) if bits < 32 else None)
        is_close = proven.channels == 1
        if isinstance(op, ir.Input):  # a picture's few channels
            is_close = proven.channels <= 4 and (bits == 8 or takes_bytes(self.graph, self.original(value)))
        if is_close:
            return Buffer(bits, offset, proven.channels)
        # Loops write whole blocks, and the last part of a Concat can begin anywhere in one.
        sizes = [self.ranges[x].channels for x in op.inputs] if isinstance(op, ir.Concat) else [proven.channels]
        written = max(at + round_up(size, BLOCK) for at, size in zip(accumulate([0, *sizes]), sizes, strict=False))
        return Buffer(bits, offset, _stride(written, bits))

    def _least_bits(self, value: ir.Value) -> int:
        op = self.ops[value]
        if isinstance(op, ir.Dense | ir.MatMul | ir.ReduceMax | Attend | Deliver):
            return 32
        readers = [self.readers[x][0] if isinstance(self.ops[x], Patches) else x for x in self.readers[value]]
        matrices = [each for x in readers if isinstance(each := self.ops[x], ir.Dense) and self.squared(x) is None]
        if matrices:
            return max(operand_bits(each.weight) for each in matrices)
        if self.is_shuffle(value):  # bytes are moved faster than they are converted
            return self.buffers[op.inputs[0]].bits
        # Bytes cost a widening at each read, which pays only where they save much memory.
        return 8 if self.is_deep or isinstance(op, ir.Input) else 16

    def _free_offset(self, value: ir.Value, bits: int) -> np.ndarray:
        """The offset at which storing the value takes no addition."""
        op, proven = self.ops[value], self.ranges[value]
        if value in self.buffers:
            return self.buffers[value].offset
        if isinstance(op, ir.Select):
            return self._free_offset(op.inputs[0], bits)[op.channels]
        if isinstance(op, ir.Concat):
            return np.concatenate([self._free_offset(x, bits) for x in op.inputs])
        if isinstance(op, ir.MaxPool | ir.Gather) or (isinstance(op, ir.Resample) and op.is_copy):
            return self._free_offset(op.inputs[0], bits)
        if isinstance(op, ir.Sum) and only_adds(op):
            return self._free_offset(op.inputs[0], bits) + op.bias
        if isinstance(op, ir.Requantize) and bits == 8:
            return np.full(proven.channels, op.low)
        return fitting_offset(proven.low, proven.high, bits)


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def fits(low: np.ndarray, high: np.ndarray, bits: int) -> bool:
    least = 0 if bits == 8 else -(2 ** (bits - 1))
    return bool(low.min() >= least and high.max() < least + 2**bits)


def fitting_offset(low: np.ndarray, high: np.ndarray, bits: int, wanted: np.ndarray | None = None) -> np.ndarray:
    """The one that is wanted if that will do, else none, else one for all channels, else one each."""
    least = 0 if bits == 8 else -(2 ** (bits - 1))
    choices = (wanted, np.zeros_like(low), np.full_like(low, low.min() - least))
    return next((each for each in choices if each is not None and fits(low - each, high - each, bits)), low - least)


def _stride(channels: int, bits: int) -> int:
    size = round_up(channels, BLOCK) * bits // 8
    size = round_up(size, LINE) if size > 4 * LINE else size
    size += LINE * (size % 1024 == 0)  # or a tile's locations would compete for a few sets of the cache
    return size * 8 // bits


def operand_bits(weight: np.ndarray) -> int:
    return next(bits for bits in (8, 16, 32) if bits == 32 or np.abs(weight + 0.5).max() < 2 ** (bits - 1))


def _reads_padding(op: ir.Op) -> bool:
    if isinstance(op, ir.Conv | Patches):
        return op.window.is_padded
    return isinstance(op, ir.Gather) and op.index.min() < 0
