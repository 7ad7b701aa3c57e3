"""Kernels that only move bytes: the patches that a convolution multiplies, and shuffles of channels."""

import numpy as np

from hcompile.compiler import ir
from hcompile.targets.c.buffers import Buffer
from hcompile.targets.c.isa import Isa
from hcompile.targets.c.layout import Layout
from hcompile.targets.c.ops import Patches
from hcompile.targets.c.source import Kernel, Lines, distance
from hcompile.targets.c.windows import padding

PIECE = 16  # bytes
MOST_UNROLLED_COPIES = 16
MOST_UNROLLED_ROWS = 16


def patches(layout: Layout, kernel: Kernel, value: ir.Value) -> None:
    """Where a window lies inside the image, and its taps side by side, each of its rows is one copy."""
    op, y = layout.ops[value], layout.buffers[value]
    assert isinstance(op, Patches)
    x, (height, width) = layout.buffers[op.inputs[0]], layout.stage_of[op.inputs[0]].grid
    (rows, columns), stride, dilation, before, _ = op.window
    across, size = layout.stage_of[value].grid[1], len(x.offset) // op.groups * x.bits // 8
    base, results = f"(const u8 *){kernel.reads(x, '0')}", f"(u8 *){kernel.writes(y)}"
    is_flat = op.groups == 1 and size == dilation[1] * x.pitch and rows <= MOST_UNROLLED_ROWS
    across_taps = op.window.taps((height, width))[1]
    inner = np.flatnonzero((across_taps[0] >= 0) & (across_taps[-1] < width)).tolist()

    def row_at(s: object) -> tuple[str, str]:
        index = kernel.let("size_t", f"row * {stride[0]} + {s} * {dilation[0]} - {before[0]}")
        return index, f"{base} + {distance(x, f'{index} * {width}')} * {x.bits // 8}"

    with kernel.block("for (size_t i = 0; i < (size_t)count;)"):
        kernel(f"const size_t row = (start + i) / {across}, column = (start + i) % {across};")
        kernel(f"u8 *to = {results} + i * {y.pitch};")
        if is_flat and inner:
            indices, starts = zip(*map(row_at, range(rows)), strict=True)
            is_inside = f"{indices[0]} < {height} && {indices[-1]} < {height} && column - {inner[0]} < {len(inner)}"
            with kernel.block(f"if ({is_inside})"):
                kernel(f"const size_t run = (size_t)min32(count - (int32_t)i, {inner[-1] + 1} - (int32_t)column);")
                corner = f"(column * {stride[1]} - {before[1]}) * {x.pitch}"
                sources = [kernel.let("const u8 *", f"{start} + {corner}") for start in starts]
                step = stride[1] * x.pitch
                with kernel.block(f"for (size_t at = 0; at < run * {step}; at += {step}, to += {y.pitch})"):
                    for s, source in enumerate(sources):
                        _copy(kernel, kernel.isa, f"to + {s * columns * size}", f"{source} + at", columns * size)
                kernel("i += run;", "continue;")
        with kernel.block(f"for (size_t g = 0; g < {op.groups}; g++) for (size_t s = 0; s < {rows}; s++)"):
            index, start = row_at("s")
            with kernel.block(f"for (size_t t = 0; t < {columns}; t++)"):
                kernel(f"const size_t at = column * {stride[1]} + t * {dilation[1]} - {before[1]};")
                outside = f"(const u8 *){padding(kernel, x, op.padding)}"
                kernel(f"const u8 *from = {index} < {height} && at < {width} ? {start} + at * {x.pitch} : {outside};")
                target = f"to + g * {len(y.offset) // op.groups * y.bits // 8} + (s * {columns} + t) * {size}"
                _copy(kernel, kernel.isa, target, f"from + g * {size}", size)
        kernel("i++;")


def _copy(code: Lines, isa: Isa, target: str, source: str, size: int) -> None:
    """A vector path may copy up to a piece more, so copies go in the order of their targets."""
    if isa.lanes == 1:
        return code(f"memcpy({target}, {source}, {size});")

    whole = isa.lanes * 4
    moves = {whole // 2: ("load_half", "store_half"), whole: ("load8_8", "store32_32")}
    moves[PIECE] = ("load_piece", "store_piece")

    def move(at: object, count: int) -> None:
        load, store = moves[count]
        code(isa(store, f"{target} + {at}", isa(load, f"{source} + {at}")) + ";")

    done = size // whole * whole if size > MOST_UNROLLED_COPIES * whole else 0
    if done:
        with code.block(f"for (size_t k = 0; k < {done}; k += {whole})"):
            move("k", whole)
    while done < size:
        count = next(each for each in (whole, whole // 2, PIECE) if each < size - done + PIECE or each == PIECE)
        move(done, count)
        done += count


def shuffle(kernel: Kernel, x: Buffer, channels: np.ndarray, y: Buffer, at: int) -> None:
    """To y's channels from `at`, which have the same form. Each piece is picked from as few of x's as will do."""
    isa, size = kernel.isa, x.bits // 8
    wanted = (channels[:, None] * size + np.arange(size)).ravel()
    pieces = [_covering(wanted[first : first + PIECE]) for first in range(0, len(wanted), PIECE)]
    most = max(map(len, pieces))
    starts, masks = np.zeros((len(pieces), most), int), np.full((len(pieces), most, PIECE), -128)
    for k, piece in enumerate(pieces):
        for j, (start, mask) in enumerate(piece):
            starts[k, j], masks[k, j, : len(mask)] = start, mask
    start_table, mask_table = kernel.table(starts, 32), kernel.table(masks, 8)
    with kernel.block(f"for (size_t k = 0; k < {len(pieces)}; k++)"):
        picks = []
        for j in range(most):
            source = kernel.let("const u8 *", f"(const u8 *){kernel.reads(x)} + {start_table}[k * {most} + {j}]")
            order = kernel.let(isa.piece, isa("load_piece", f"{mask_table} + (k * {most} + {j}) * {PIECE}"))
            picks.append(isa("pick", f"{source} + i * {x.pitch}", order))
        while len(picks) > 1:
            picks = [*picks[2:], isa("or_piece", *picks[:2])]
        with kernel.block("for (size_t i = 0; i < (size_t)count; i++)"):
            target = f"(u8 *){kernel.writes(y)} + i * {y.pitch} + {at * size} + k * {PIECE}"
            kernel(isa("store_piece", target, picks[0]) + ";")


def _covering(wanted: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Pieces that hold the wanted bytes: where each starts, and which of its bytes goes to each place."""
    pieces, left = [], np.ones(len(wanted), bool)
    while left.any():
        start = int(wanted[left].min())
        taken = left & (wanted < start + PIECE)
        pieces.append((start, np.where(taken, wanted - start, -128)))
        left &= ~taken
    return pieces
