"""Writes the folder, and runs it."""

from pathlib import Path

from hcompile.compiler import ir
from hcompile.compiler.passes.patterns import joined
from hcompile.targets.base import Description, RunOptions
from hcompile.targets.c import Options
from hcompile.targets.c.library import Library, compiler


def emit(graph: ir.Graph, description: Description, options: Options, folder: Path) -> None:
    from hcompile.targets.c.emitter import sources

    for name, text in sources(joined(graph)[0], description, options.prefix).items():
        (folder / name).write_bytes(text.encode())


start = Library


def runtime(options: RunOptions) -> str:
    return f"generated C, built by {Path(compiler()[0]).name}"
