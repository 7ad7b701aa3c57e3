from pathlib import Path
from typing import Any

import hcompile
from hcompile.cli.options import CHECKPOINT_HELP, CLASSES_HELP, Parser, model_or_default
from hcompile.errors import InputError
from hcompile.settings import describe_settings
from hcompile.targets import TARGETS, target_facts
from hcompile.terminal import format_table, say


def add_options(parser: Parser) -> None:
    parser.option("model", "MODEL", CHECKPOINT_HELP, nargs="?")
    parser.option("--target", "|".join(TARGETS), "what to emit (default: onnx-int8)")
    parser.option("--output", "DIR", "the folder to write (default: MODEL_TARGET)")
    parser.option("--max-drop", "SHARE", "the smallest head that loses no more than this share of mAP, as 2%%")
    parser.option("--max-bytes", "N", "the most accurate head whose packed weights fit", type=int)
    parser.option("--report", "OUT", "the folder for budget.json and budget.png (default: budget)")
    parser.option("--classes", "FILE", CLASSES_HELP)
    parser.data()
    parser.head()


def run(model: str | None = None, target: str = "onnx-int8", report: str = "budget", **options: Any) -> int:
    if "calib" not in options:
        raise InputError("give --calib, the features to round the weights on")
    result = hcompile.compile_within(model_or_default(model), target, report=report, progress=True, **options)

    from hcompile.compiler.ir.printer import summarise
    from hcompile.runtime.artifact import describe_errors
    from hcompile.verify.tables import set_tables
    from hcompile.verify.tradeoff import tradeoff_table

    tradeoff, held_out = result.tradeoff, result.tradeoff.held_out
    say(*describe_settings(result.program.manifest.settings, result.program.manifest.provenance))
    say(f"matrices: {', '.join(tradeoff.points[0].bits) or 'all keep their trained integers'}")
    print(f"\n{format_table(tradeoff_table(tradeoff))}\n")
    say(f"On {held_out.images} images that the search did not use:")
    print(*map(format_table, set_tables(held_out)), sep="\n\n", end="\n\n")
    for check in held_out.checks:
        say(f"{check.verdict.upper():9}{check.detail}")
    for name, fact in (summarise(result.program.graph) | target_facts(result.program.graph)).items():
        say(f"{name}: {fact}")
    say(*describe_errors(result.program.manifest), *result.notes)
    say(f"Compiled into {result.folder}; the trade is plotted in {Path(report, 'budget.png')}")
    return 0
