from typing import Any

import hcompile
from hcompile.cli.commands.train import add_examples, need_examples
from hcompile.cli.options import CHECKPOINT_HELP, DATA_HELP, Parser, model_or_default
from hcompile.terminal import format_table, say
from hcompile.train.recipe import Recipe


def add_options(parser: Parser) -> None:
    parser.epilog = "Give images that the head was not trained on. Half guide the search, and half confirm it."
    parser.option("model", "MODEL", CHECKPOINT_HELP, nargs="?")
    parser.option("--output", "MODEL", "the checkpoint to write (default: MODEL_pruned.pt)")
    add_examples(parser)
    parser.fields(Recipe, "seed")
    parser.option("--keep", "SHARE", "of the head's mAP (default: 95%%)")
    parser.option("--method", "tuned|joint|per-tensor", "refit the weights that stay (the default), or go by magnitude")
    parser.option("--tune-features", "DATA", f"to refit on, with no labels: {DATA_HELP} (default: the search's)")
    parser.settings("grid", "activation", "bands", "norm_eps", "stride", "letterbox", "box_form", "box_units")


def run(model: str | None = None, **options: Any) -> int:
    need_examples("prune", options)
    pruned = hcompile.prune_head(model_or_default(model), progress=True, **options)
    print(format_table(pruned.table()))
    if pruned.nonzero == pruned.trials[0].nonzero:
        say("Nothing was pruned: no sparser head kept the mAP on both halves. Give more images, or lower --keep.")
    say(f"Wrote {pruned.path}; {pruned.plot} shows mAP against nonzero parameters")
    return 0
