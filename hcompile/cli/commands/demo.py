from pathlib import Path

from hcompile.cli.options import Parser


def add_options(parser: Parser) -> None:
    parser.option("--output", "DIR", "keep what it makes in this folder")


def run(output: str | None = None) -> int:
    from hcompile.demo import run_demo

    return run_demo(Path(output) if output else None)
