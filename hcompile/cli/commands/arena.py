from pathlib import Path
from typing import Any

import hcompile
from hcompile.cli.commands.train import HEADS_HELP, add_examples, add_recipe, need_examples
from hcompile.cli.options import Parser
from hcompile.terminal import format_table, say


def add_options(parser: Parser) -> None:
    each = {"action": "append"}
    parser.epilog = "For several sets, repeat each option that names data, in the same order."
    parser.option("--head", "LIST", f"{HEADS_HELP}; all; or your FILE.py:CLASS (default: the small heads)", **each)
    parser.option("--output", "DIR", "the folder for the table and the heads (default: arena)")
    add_examples(parser, **each)
    parser.option("--val-annotations", "FILE", "the labels to rank by (default: a fifth of the images)", **each)
    parser.option("--val-features", "DATA", "the features to rank by", **each)
    add_recipe(parser)


def run(head: list[str] | str = "", output: str = "arena", **options: Any) -> int:
    need_examples("arena", options)
    listed = ",".join(map(str, head)) if isinstance(head, list) else head
    ranking = hcompile.run_arena(listed.split(",") if listed else None, output, progress=True, **options)
    print(format_table(ranking.table()))
    say(f"Wrote {Path(output, 'arena.md')}, with arena.json, the checkpoints and the compiled heads beside it")
    return 0
