"""From a checkpoint to an emitted folder."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from hcompile.api.programs import open_program
from hcompile.data.backbone import BackboneLike
from hcompile.data.features import FeaturesLike
from hcompile.files import StrPath
from hcompile.job import ModelLike
from hcompile.outputs import check_replaceable
from hcompile.runtime.artifact import KIND, Program
from hcompile.settings import Given
from hcompile.targets import get_target, options_of
from hcompile.targets.support import supported_graph


@dataclass(frozen=True)
class Artifact:
    folder: Path
    program: Program = field(repr=False)

    @cached_property
    def notes(self) -> list[str]:
        """What the target has to say about this head."""
        manifest = self.program.manifest
        notes = getattr(get_target(manifest.target), "notes", None)
        if not notes:
            return []
        graph = supported_graph(manifest.target, self.program.graph)
        return notes(graph, options_of(manifest.target, manifest.settings), self.folder)


def compile_head(
    model: ModelLike,
    target: str,
    output: StrPath | None = None,
    *,
    calib: FeaturesLike | None = None,
    backbone: BackboneLike | None = None,
    classes: StrPath | Sequence[str] | None = None,
    progress: bool = False,
    **settings: Any,
) -> Artifact:
    """Compile a checkpoint, a .pt2 or .onnx file or an nn.Module, or emit another target from a compiled folder.

    `settings` are the fields of `Settings`.
    """
    folder = output_folder(model, target, output, given := Given(settings))
    sources: dict[str, Any] = {"calib": calib, "backbone": backbone, "classes": classes}
    return Artifact(folder, open_program(model, given, (target, folder), progress=progress, **sources))


def output_folder(model: ModelLike, target: str, output: StrPath | None, given: Given) -> Path:
    """It and the target are checked now, before the work."""
    get_target(target)
    given.check_targets(target)
    name = Path(model).resolve().stem if isinstance(model, str | PathLike) else type(model).__name__
    folder = Path(output or re.sub(r"\W", "_", f"{name}_{target}"))
    check_replaceable(folder, KIND)
    return folder
