from typing import Any

import hcompile
from hcompile.cli.options import MODEL_HELP, Parser, model_or_default


def add_options(parser: Parser) -> None:
    parser.option("model", "MODEL", MODEL_HELP, nargs="?")
    parser.head()


def run(model: str | None = None, **options: Any) -> int:
    print(hcompile.inspect_head(model_or_default(model), **options))
    return 0
