"""Printing tables and users' text."""

import sys
from collections.abc import Collection, Iterator, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


def plain(text: object) -> str:
    """Control characters as escapes, so that a name cannot start a line or drive the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def format_table(rows: Sequence[Sequence[str]]) -> str:
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in cells
    )


def say(*lines: object) -> None:
    print(*map(plain, lines), sep="\n", flush=True)


def complain(*lines: object) -> None:
    for line in lines:
        print(f"hcompile: {plain(line)}", file=sys.stderr)


def progress_bar(label: str, total: int | None, wanted: bool, unit: str = "image") -> Any:
    """Only in a terminal, and gone when it closes, so that an error is the one message left."""
    from tqdm import tqdm

    return tqdm(desc=plain(label), total=total, unit=unit, leave=False, disable=None if wanted else True)


def counted(label: str, items: Collection[T], wanted: bool, unit: str = "image") -> Iterator[T]:
    with progress_bar(label, len(items), wanted, unit) as bar:
        for item in items:
            yield item
            bar.update()


def format_duration(seconds: float) -> str:
    return f"about {max(1, round(seconds))} s" if seconds < 100 else f"about {seconds / 60:,.0f} minutes"
