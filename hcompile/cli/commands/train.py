from typing import Any

import hcompile
from hcompile.cli.commands.features import add_blocks_and_views
from hcompile.cli.options import DATA_HELP, DEFAULT_MODEL, LABELS_HELP, Parser
from hcompile.errors import InputError
from hcompile.terminal import say
from hcompile.train.recipe import OPTIONS, RECIPES, Recipe
from hcompile.verify.tables import percentage

HEADS_HELP = "dilated, prototype, linear, box32, dim20 (or any dimN), slim_fcos or another built-in head"


def add_examples(parser: Parser, **each: Any) -> None:
    parser.option("--annotations", "FILE", LABELS_HELP, **each)
    parser.option("--features", "DATA", DATA_HELP, **each)
    parser.option("--limit", "N", "use only the first N images", type=int)


def add_recipe(parser: Parser) -> None:
    parser.option(
        "--recipe", "|".join(RECIPES), "how to train (default: aligned, or sampled given --locations or --memory)"
    )
    parser.fields(Recipe, *OPTIONS)
    parser.option("--weight-bits", "N", "train for weights of 2 (ternary) to 8 bits, with Brevitas")
    parser.settings("grid", "activation", "stride", "letterbox", "box_units")


def need_examples(command: str, options: dict[str, Any]) -> None:
    if not {"annotations", "features"} <= options.keys():
        raise InputError(f"give --annotations and --features (see hcompile {command} --help)")


def add_options(parser: Parser) -> None:
    parser.epilog = "The grid is 32 unless it is given. After an interruption, the same command resumes."
    parser.option("--head", "NAME", f"{HEADS_HELP} (default: dilated, or box32 for the sampled recipe)")
    parser.option("--output", "MODEL", f"the checkpoint to write (default: {DEFAULT_MODEL})")
    add_examples(parser)
    parser.option("--backbone", "NAME", "makes and caches the features, if none are given: a model's name or folder")
    parser.option("--images", "FOLDER", "the images (default: where the labels say)")
    add_blocks_and_views(parser, "the head's own, or the middle and last", "from 8 for few images to 1 for many")
    parser.option("--cache", "DIR", "where to keep the features that are made (default: hcompile_cache)")
    parser.option("--val-annotations", "FILE", "the labels that choose the best weights (default: a tenth held out)")
    parser.option("--val-features", "DATA", "their features (default: made from their images)")
    parser.option("--val-images", "FOLDER", "their images (default: where the labels say)")
    parser.option("--start", "MODEL", "a head whose singular vectors start a bottleneck (default: train a box32)")
    add_recipe(parser)


def run(output: str = DEFAULT_MODEL, **options: Any) -> int:
    if "annotations" not in options:
        raise InputError("give --annotations, and a --backbone or --features (see hcompile train --help)")
    trained = hcompile.train_head(output=output, progress=True, **options)
    say(f"Wrote {trained.path}: {trained.head}, {trained.parameters:,} parameters, {len(trained.class_names)} classes")
    say(f"{len(trained.losses):,} steps; {trained.plot} shows the loss" + " and the mAP" * bool(trained.maps))
    if trained.maps:
        best = trained.best_step
        say(f"Kept the weights of step {best:,}, with a validation mAP of {percentage(trained.maps[best])}%")
    return 0
