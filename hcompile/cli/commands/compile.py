import shlex
from typing import Any

import hcompile
from hcompile.cli.options import CLASSES_HELP, MODEL_HELP, Parser, model_or_default
from hcompile.errors import InputError
from hcompile.settings import describe_settings
from hcompile.targets import TARGETS
from hcompile.terminal import say


def add_options(parser: Parser) -> None:
    parser.add_argument("--version", action="version", version=f"hcompile {hcompile.__version__}")
    parser.option("model", "MODEL", MODEL_HELP, nargs="?")
    parser.option("--target", "|".join(TARGETS), "what to emit")
    parser.option("--output", "DIR", "the folder to write (default: MODEL_TARGET)")
    parser.option("--classes", "FILE", CLASSES_HELP)
    parser.head()


def run(target: str | None = None, model: str | None = None, **options: Any) -> int:
    if target is None:
        raise InputError(f"choose a --target ({', '.join(TARGETS)}) or a command (see hcompile --help)")
    artifact = hcompile.compile_head(model_or_default(model), target, progress=True, **options)

    from hcompile.compiler.ir.printer import describe_input
    from hcompile.runtime.artifact import describe_errors

    program, manifest = artifact.program, artifact.program.manifest
    classes = f", {program.class_count} classes" * bool(program.class_count)
    say(f"Compiled {manifest.checkpoint.path} into {artifact.folder} ({target}{classes})")
    say(f"input: {describe_input(program.graph)}")
    if manifest.outputs:
        say(f"outputs: {'; '.join(f'{spec.name} {list(spec.shape)}' for spec in manifest.outputs)}")
    say(*describe_settings(manifest.settings, manifest.provenance), *describe_errors(manifest), *artifact.notes)
    if not manifest.calibration:
        say("Without --calib the head takes any features in the range above; with it, it runs faster.")
    if "detect.py" in manifest.files:
        say(f"To detect: python {shlex.quote(str(artifact.folder / 'detect.py'))} IMAGE...")
    return 0
