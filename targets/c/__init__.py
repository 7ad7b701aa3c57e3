"""--target c: C99 with no dependencies and no heap, built by the system's compiler."""

from pathlib import Path

from hcompile.compiler import ir
from hcompile.settings import Settings
from hcompile.targets.base import RunOptions
from hcompile.targets.c.library import Library, compiler


def emit(graph: ir.Graph, settings: Settings, folder: Path) -> None:
    from hcompile.targets.c.emitter import sources

    for name, text in sources(graph).items():
        (folder / name).write_bytes(text.encode())


start = Library


def runtime(options: RunOptions) -> str:
    return f"generated C, built by {Path(compiler()[0]).name}"
