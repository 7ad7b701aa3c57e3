from typing import Any

import hcompile
from hcompile.cli.options import DATA_HELP, DEFAULT_MODEL, LABELS_HELP, Parser
from hcompile.errors import InputError
from hcompile.terminal import say
from hcompile.train.recipe import Recipe

HEADS_HELP = "prototype, cofiber_linear, linear, box32, dim20 (or any dimN), scale5, adaptive or centernet"


def add_examples(parser: Parser, **each: Any) -> None:
    parser.option("--annotations", "FILE", LABELS_HELP, **each)
    parser.option("--features", "DATA", DATA_HELP, **each)
    parser.option("--limit", "N", "use only the first N images", type=int)


def add_recipe(parser: Parser) -> None:
    parser.option("--recipe", "sampled|published", "sampled locations (the default), or 8 epochs of 64 whole images")
    parser.fields(Recipe)
    parser.option("--weight-bits", "N", "train for weights of 2 (ternary) to 8 bits, with Brevitas")
    parser.settings("grid", "activation", "stride", "letterbox", "box_units")


def need_examples(command: str, options: dict[str, Any]) -> None:
    if not {"annotations", "features"} <= options.keys():
        raise InputError(f"give --annotations and --features (see hcompile {command} --help)")


def add_options(parser: Parser) -> None:
    parser.epilog = "After an interruption, the same command resumes."
    parser.option("--head", "NAME", f"{HEADS_HELP} (default: box32)")
    parser.option("--output", "MODEL", f"the checkpoint to write (default: {DEFAULT_MODEL})")
    add_examples(parser)
    parser.option("--start", "MODEL", "a head whose singular vectors start a bottleneck (default: train a box32)")
    add_recipe(parser)


def run(head: str = "box32", output: str = DEFAULT_MODEL, **options: Any) -> int:
    need_examples("train", options)
    trained = hcompile.train_head(head, output, progress=True, **options)
    say(f"Wrote {trained.path}: {head}, {trained.parameters:,} parameters, {len(trained.class_names)} classes")
    say(f"{len(trained.losses):,} steps; {trained.plot} shows the loss")
    return 0
