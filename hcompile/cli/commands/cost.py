from typing import Any

import hcompile
from hcompile.cli.options import DATA_HELP, MODEL_HELP, Parser, model_or_default


def add_options(parser: Parser) -> None:
    parser.option("model", "MODEL", MODEL_HELP, nargs="?")
    parser.option("--features", "DATA", f"count spikes and operations on these: {DATA_HELP}")
    parser.option("--limit", "N", "use only the first N images (default: 16)", type=int)
    parser.option("--chips", "N", "the Loihi 2 chips that it has to fit (default: 1)", type=int)
    parser.head()


def run(model: str | None = None, **options: Any) -> int:
    print(hcompile.cost_head(model_or_default(model), progress=True, **options))
    return 0
