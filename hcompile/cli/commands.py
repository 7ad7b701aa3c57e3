"""Each command: a call to the Python API, and what it prints. Each returns the exit status."""

from pathlib import Path
from typing import Any

import hcompile
from hcompile.errors import InputError
from hcompile.targets import TARGETS, get_target
from hcompile.terminal import say

DEFAULT_MODEL = "model.pt"


def compile(target: str | None = None, model: str | None = None, **options: Any) -> int:
    if target is None:
        raise InputError(f"choose a --target ({', '.join(TARGETS)}) or a command (see hcompile --help)")
    artifact = hcompile.compile_head(_model(model), target, **options)

    from hcompile.api.compiling import describe_settings
    from hcompile.compiler.printer import describe_input

    manifest = artifact.program.manifest
    say(
        f"Compiled {manifest.checkpoint.path} into {artifact.folder} ({target}, {artifact.program.class_count} classes)"
    )
    say(f"input: {describe_input(artifact.program.graph)}")
    say(f"assumed: {describe_settings(manifest.settings)}")
    if not manifest.calibration:
        say("Without --calib the head takes any backbone's features; with it, it runs faster.")
    return 0


def verify(
    model: list[str] | str | None = None, output: str = "parity", target: str | None = None, **options: Any
) -> int:
    if target:
        get_target(target)
        options.setdefault("heads", ["integer", TARGETS[target]])
    report = hcompile.verify_head(model or _model(None), output, progress=True, **options)  # type: ignore[arg-type]

    from hcompile.api.compiling import describe_settings
    from hcompile.runtime import shards
    from hcompile.verify.render import render_text

    if shards.is_first():
        for assumed in dict.fromkeys(describe_settings(each.settings) for each in report.sets):
            say(f"assumed: {assumed}")
        print(f"\n{render_text(report)}")
        say(f"reports: {Path(output, 'report.html')}, with report.json, junit.xml and summary.md beside it")
    return int(bool(report.problems(options.get("strict", False))))


def inspect(model: str | None = None, **options: Any) -> int:
    print(hcompile.inspect_head(_model(model), **options))
    return 0


def features(folder: str | None = None, images: str | None = None, output: str = "features", **options: Any) -> int:
    if not (folder or images or options.get("annotations")) or "backbone" not in options:
        raise InputError("give a folder of images and a --backbone (see hcompile features --help)")
    computed = hcompile.extract_features(folder or images, output=output, progress=True, **options)
    say(f"The cache {output} is complete; {computed} images were new.")
    return 0


def run(folder: str | None = None, output: str = "detections", **options: Any) -> int:
    if folder is None:
        raise InputError("name a compiled folder (see hcompile run --help)")
    results = hcompile.run_head(folder, output, progress=True, **options)
    say(f"Wrote {len(results)} detections to {Path(output, 'results.json')}")
    return 0


def demo(output: str | None = None) -> int:
    from hcompile.demo import run_demo

    return run_demo(Path(output) if output else None)


def _model(named: str | None) -> str:
    if named is None and not Path(DEFAULT_MODEL).exists():
        raise InputError(f"there is no {DEFAULT_MODEL} here; name a checkpoint, or set `model` in hcompile.toml")
    return named or DEFAULT_MODEL
