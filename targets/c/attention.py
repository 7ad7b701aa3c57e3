"""Attention as two ops: one lays out the keys and the values, and the other answers a tile of queries from them.

Queries lie in the lanes, so that a softmax needs no sum or maximum across a vector. Only a tile's scores are stored.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from hcompile.compiler import ir
from hcompile.compiler.ir.ranges import Range
from hcompile.compiler.passes import attention
from hcompile.compiler.passes.attention import Attention, Keys
from hcompile.templates import renderer

if TYPE_CHECKING:
    from hcompile.targets.c.layout import Layout
    from hcompile.targets.c.source import Kernel

QUERY_TILE = 64  # each path's own divides it
WORD = 4


@dataclass(frozen=True)
class Packing:
    """For each head: the keys' bytes, then each key's scale and bias, then for every four keys a word of each row.

    The rows are the values' channels, the values' units, and ones.
    """

    keys: Keys
    heads: int
    key_width: int
    value_width: int

    @property
    def rows(self) -> int:
        return self.value_width + 2

    @property
    def facts_at(self) -> int:
        return self.keys.padded * self.key_width

    @property
    def values_at(self) -> int:
        return self.facts_at + self.keys.padded * 2 * WORD

    @property
    def head_bytes(self) -> int:
        return self.values_at + self.keys.padded * self.rows

    @property
    def size(self) -> int:
        return self.heads * self.head_bytes


@dataclass(frozen=True, eq=False)
class PackKeys(ir.Op):
    """Of an attention's `by_key`. Its bytes do not lie location by location."""

    packing: Packing
    late: int


@dataclass(frozen=True, eq=False)
class Attend(ir.Op):
    """Of an attention's `by_query`, and its PackKeys."""

    packing: Packing
    early: int
    late: int


def fusable(ops: Sequence[ir.Op], ranges: Sequence[Range], value: ir.Value) -> tuple[Attention, Packing] | None:
    if not (found := attention.match(ops, ranges, value)):
        return None
    widths = [ranges[x].channels // found.heads for x in (found.keys, found.values)]
    packing = Packing(Keys(ranges[found.keys].locations), found.heads, *widths)
    return None if any(width % WORD for width in widths) else (found, packing)


def pack(layout: "Layout", kernel: "Kernel", value: ir.Value) -> None:
    op = layout.ops[value]
    assert isinstance(op, PackKeys)
    operands = _operands(layout, kernel, op.inputs, ("keys", "values", "scales", "biases", "units"))
    kernel.writes(layout.buffers[value], "0", "packed")
    # A product takes one operand with a sign and one without. Arm's takes two of a kind.
    unsigned = {"keys": kernel.isa.lanes > 1 and not kernel.isa.byte_shift, "values": bool(kernel.isa.byte_shift)}
    zeros = {name: 128 * each for name, each in unsigned.items()}
    tables = {
        "key_offsets": kernel.table(operands["keys"].offset + zeros["keys"], 8, 64),
        "value_offsets": kernel.table((operands["values"].offset + zeros["values"]).repeat(WORD), 8, 64),
        "bias_offsets": kernel.table(operands["biases"].offset + (1 << op.late >> 1), 32),
        "scale_offset": kernel.scalar(operands["scales"].offset[0]),
        "unit_offset": kernel.scalar(operands["units"].offset[0]),
    }
    _write(kernel, "attention_pack.c", op.packing, operands | tables | {"value_zero": zeros["values"]})


def attend(layout: "Layout", kernel: "Kernel", value: ir.Value) -> None:
    op, isa, y = layout.ops[value], kernel.isa, layout.buffers[value]
    assert isinstance(op, Attend)
    operands, packing = _operands(layout, kernel, op.inputs[:2], ("queries", "gains")), op.packing
    kernel.reads(layout.buffers[op.inputs[2]], "0", "packed")
    kernel.writes(y, name="y")
    vectors = max(isa.tiles)
    tile, padded = vectors * isa.lanes if isa.lanes > 1 else 1, packing.keys.padded
    sizes = {"scores": ("i16", padded), "peaks": ("i16", 2 * packing.keys.blocks), "words": ("u8", packing.key_width)}
    sizes |= {"weights": ("u8", attention.BLOCK), "totals": ("i32", packing.rows), "sums": ("i32", packing.rows)}
    for name, (element, count) in sizes.items():
        kernel.scratch(element, int(element[1:]) // 8 * count * tile, name)
    facts = {
        "y": y,
        "early": op.early,
        "late": kernel.scalar(op.late),
        "query_offsets": kernel.table(operands["queries"].offset, 8),
        "gain_offsets": kernel.table(operands["gains"].offset, 32),
        "reciprocals": kernel.table(packing.keys.reciprocals, 16),
        "exponential": kernel.table(attention.EXPONENTIAL, 16),
        "widest": vectors,
        "together": isa.tiles[vectors],
        "dot": "exact_dot8" if "exact_dot8" in isa.templates else "dot8",
    }
    _write(kernel, "attention_vectors.c" if isa.lanes > 1 else "attention_portable.c", packing, operands | facts)


def _operands(layout: "Layout", kernel: "Kernel", values: Sequence[ir.Value], names: Sequence[str]) -> dict[str, Any]:
    """Their buffers, each with a pointer of the same name."""
    for name, value in zip(names, values, strict=True):
        kernel.reads(layout.buffers[value], name=name)
    return {name: layout.buffers[value] for name, value in zip(names, values, strict=True)}


def _write(kernel: "Kernel", template: str, packing: Packing, facts: dict[str, Any]) -> None:
    shared = {"isa": kernel.isa, "packing": packing, "order": packing.keys, "recipe": attention}
    kernel(*renderer(__file__)(template, facts | shared).splitlines())
