"""An emitted folder: a target's files, the saved graph, a decoder, class names and a manifest."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from hcompile.compiler import ir
from hcompile.compiler.detector import Band, Detector
from hcompile.compiler.ir import storage
from hcompile.compiler.ir.host import InputFormat
from hcompile.errors import InputError, prefixed
from hcompile.files import read_versioned, sha256
from hcompile.outputs import files_in
from hcompile.provenance import Provenance
from hcompile.runtime import decode
from hcompile.settings import Origin, RoundingCost, Settings

if TYPE_CHECKING:
    from hcompile.compiler.ir.floatgraph import FloatGraph

FORMAT_VERSION = 1
MANIFEST, GRAPH, CLASSES = "manifest.json", "graph.safetensors", "classes.json"
KIND = "artifact"


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    hcompile_version: str = ""
    target: str = ""
    checkpoint: Origin
    provenance: Provenance = Provenance()
    settings: Settings
    bands: list[Band]
    class_names: list[str] | None
    category_ids: list[int] | None
    calibration: list[str]  # a fingerprint of each image's features
    plan: list[tuple[str, str]] = []  # each layer, and how it was quantized
    errors: dict[str, float] = {}  # root mean square, of each output against the float head's, while compiling
    rounding_costs: list[RoundingCost] = []
    files: dict[str, str] = {}  # and their SHA-256


@dataclass(frozen=True)
class Program:
    """An integer head, with all that its targets and its decoder need."""

    graph: ir.Graph
    manifest: Manifest
    fake_quantized: "FloatGraph | None" = None  # for a target that is not exact; a folder does not store it

    @property
    def feature_shape(self) -> tuple[int, int, int]:
        return len(self.graph.input.scale), *self.graph.input.grid

    @cached_property
    def input_format(self) -> InputFormat:
        return self.graph.input_format

    @property
    def class_count(self) -> int:
        return next(iter(self.graph.outputs.values()))[0].scale.size

    @property
    def detector(self) -> Detector:
        return Detector(self.class_count, self.manifest.bands)

    @property
    def class_names(self) -> list[str]:
        return self.manifest.class_names or [f"class {index}" for index in range(self.class_count)]

    def with_manifest(self, **changes: object) -> "Program":
        return replace(self, manifest=msgspec.structs.replace(self.manifest, **changes))

    def decoder(self) -> decode.Decoder:
        return decode.Decoder(msgspec.structs.asdict(self.manifest.settings), self.manifest.bands)


def describe_errors(manifest: Manifest) -> list[str]:
    errors = ", ".join(f"{name} {error:.2g}" for name, error in manifest.errors.items())
    data = "calibration images" if manifest.calibration else "noise"
    return [f"error against the float head (root mean square, on {data}): {errors}"] if errors else []


def read_artifact(folder: Path) -> Program:
    if not (folder / MANIFEST).is_file():
        cause = f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
        raise InputError(f"{folder} is not a compiled head: {cause}")
    manifest = read_versioned(folder / MANIFEST, Manifest, FORMAT_VERSION)
    settings = msgspec.structs.replace(manifest.settings, box_form=manifest.settings.box_form or "logs")  # as in 0.1.0
    program = Program(storage.load_graph(folder / GRAPH), manifest).with_manifest(settings=settings)
    counts = {len(each) for each in (manifest.class_names, manifest.category_ids) if each is not None}
    with prefixed(f"{folder / MANIFEST} does not describe the graph beside it"):
        program.detector.check(program.graph)
        if manifest.settings.grid != program.graph.input.grid or counts - {program.class_count}:
            raise InputError("the grid or the number of classes differs")
    return program


def altered_files(folder: Path, manifest: Manifest) -> list[str]:
    present = set(files_in(folder))
    return [name for name, digest in manifest.files.items() if name not in present or sha256(folder / name) != digest]


def check_unaltered(folder: Path, manifest: Manifest) -> None:
    """Pages for people may be edited. A file that is gone is missed by whatever needs it."""
    for name in altered_files(folder, manifest):
        if not name.endswith(".md") and os.path.lexists(folder / name):
            raise InputError(f"{folder / name} has changed since it was compiled; compile the checkpoint again")
