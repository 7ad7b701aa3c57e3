from pathlib import Path
from typing import TYPE_CHECKING, Any

import hcompile
from hcompile.cli.options import CLASSES_HELP, MODEL_HELP, Parser, model_or_default
from hcompile.runtime import shards
from hcompile.settings import describe_settings
from hcompile.targets import TARGETS
from hcompile.terminal import say

if TYPE_CHECKING:
    from hcompile.verify.report import Report


def add_options(parser: Parser) -> None:
    each = {"action": "append"}
    parser.epilog = "For several sets, repeat MODEL or any option that names a file, in the same order."
    parser.option("model", "MODEL", MODEL_HELP, nargs="*")
    parser.option("--output", "OUT", "the folder for the reports (default: parity)")
    parser.data(**each)
    parser.option("--heads", "LIST", f"which of float,integer,{','.join(TARGETS.values())} to run")
    parser.option("--target", "|".join(TARGETS), "short for --heads float,integer and this target's")
    parser.option(
        "--max-drop", "SHARE", "of the float head's mAP (default: 1%% for a head, 5%% for a whole detector or network)"
    )
    parser.option("--expect-map", "X", "fail unless the float head's mAP is about this, as 57.51 or 0.5751", **each)
    parser.option("--checkpoint", "MODEL", "a compiled folder's checkpoint, if it has moved", **each)
    parser.option("--baseline", "FILE", "an earlier report.json to compare with")
    parser.option("--strict", None, "exit 1 on unproven too", action="store_true")
    parser.option("--stock-models", None, "run every image on Lava's stock process models", action="store_true")
    parser.option("--classes", "FILE", CLASSES_HELP, **each)
    parser.head(**each)


def run(model: list[str] | str | None = None, output: str = "parity", **options: Any) -> int:
    models: Any = model or model_or_default(None)
    with shards.sharing():
        report = hcompile.verify_head(models, output, progress=True, **options)
        if shards.is_first():
            _show(report, output)
    return int(bool(report.problems(options.get("strict", False))))


def _show(report: "Report", output: str) -> None:
    from hcompile.verify.render import render_text

    say(*dict.fromkeys(line for each in report.sets for line in describe_settings(each.settings, each.provenance)))
    print(f"\n{render_text(report)}")
    say(f"reports: {Path(output, 'report.html')}, with report.json, junit.xml and summary.md beside it")
