from pathlib import Path
from typing import Any

import hcompile
from hcompile.cli.options import BACKBONE_HELP, Parser
from hcompile.errors import InputError
from hcompile.terminal import say


def add_options(parser: Parser) -> None:
    parser.option("folder", "DIR", "a compiled folder", nargs="?")
    parser.option("--output", "OUT", "the folder for results.json and pictures (default: detections)")
    parser.data()
    parser.option("--backbone", "NAME", BACKBONE_HELP)
    parser.option("--decoder", "FILE.py:FUNCTION", "for a model that was compiled with your own, which this runs")
    parser.option("--draw-threshold", "X", "draw boxes that score this much (default: 0.2)", type=float)


def run(folder: str | None = None, output: str = "detections", **options: Any) -> int:
    if folder is None:
        raise InputError("name a compiled folder (see hcompile run --help)")
    results = hcompile.run_head(folder, output, progress=True, **options)
    pictures = len(list(Path(output).glob("*.jpg")))
    say(f"Wrote {len(results)} detections to {Path(output, 'results.json')}, and {pictures or 'no'} pictures beside it")
    return 0
