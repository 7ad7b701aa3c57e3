"""What a head compiles to."""

from typing import Any

from hcompile.api.programs import open_program
from hcompile.compiler.ir.printer import format_graph, summarise
from hcompile.data.backbone import BackboneLike
from hcompile.data.features import FeaturesLike
from hcompile.job import ModelLike
from hcompile.runtime.artifact import describe_errors
from hcompile.settings import TARGET_OPTIONS, Given, describe_settings
from hcompile.targets import target_facts
from hcompile.terminal import plain


def inspect_head(
    model: ModelLike, *, calib: FeaturesLike | None = None, backbone: BackboneLike | None = None, **settings: Any
) -> str:
    """The plan, ops, widths, proven ranges and sizes of a checkpoint's integer head, or of a compiled folder's."""
    given = Given(settings)
    given.refuse(TARGET_OPTIONS, "it changes a target's files, and not the integer head")
    program = open_program(model, given, calib=calib, backbone=backbone)
    manifest = program.manifest
    facts = {
        "checkpoint": f"{manifest.checkpoint.parameters:,} parameters ({manifest.checkpoint.nonzero:,} nonzero)",
        **summarise(program.graph),
        **target_facts(program.graph),
    }
    lines = [f"{name}: {fact}" for name, fact in facts.items()]
    lines += describe_errors(manifest) + describe_settings(manifest.settings, manifest.provenance)
    plan = [plain(f"{layer}: {choice}") for layer, choice in manifest.plan]
    return "\n".join([*(["plan", *plan, ""] if plan else []), format_graph(program.graph), "", *map(plain, lines)])
