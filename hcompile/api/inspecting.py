"""What a head compiles to."""

from pathlib import Path
from typing import Any

from hcompile.api.compiling import StrPath, build_program, describe_settings, reopen
from hcompile.compiler.printer import format_graph, summarise
from hcompile.runtime.backbone import BackboneLike
from hcompile.runtime.sources import FeaturesLike
from hcompile.terminal import plain


def inspect_head(
    model: StrPath, *, calib: FeaturesLike | None = None, backbone: BackboneLike | None = None, **settings: Any
) -> str:
    """The ops, widths, proven ranges and sizes of a checkpoint's integer head, or of a compiled folder's."""
    source = Path(model)
    if source.is_dir():
        program = reopen(source, settings, calib=calib)
    else:
        program, _ = build_program(source, settings, calib=calib, backbone=backbone)
    manifest = program.manifest
    facts = {
        "checkpoint": f"{manifest.checkpoint.parameters:,} parameters ({manifest.checkpoint.nonzero:,} nonzero)",
        **summarise(program.graph),
        "settings": describe_settings(manifest.settings),
    }
    return "\n".join([format_graph(program.graph), "", *(plain(f"{name}: {fact}") for name, fact in facts.items())])
