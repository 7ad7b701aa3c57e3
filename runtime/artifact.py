"""An emitted folder: a target's files, the saved graph, a decoder, class names and a manifest."""

import math
import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from hcompile.compiler import ir
from hcompile.compiler.detector import Band, Detector
from hcompile.compiler.ir import storage
from hcompile.compiler.ir.host import InputFormat, TensorSpec
from hcompile.compiler.ir.ranges import output_shapes
from hcompile.errors import InputError, SetupError, prefixed
from hcompile.files import read_versioned, sha256
from hcompile.outputs import files_in
from hcompile.provenance import Provenance
from hcompile.runtime import decode
from hcompile.runtime.descriptions import Decoding, Preprocessing
from hcompile.settings import Origin, RoundingCost, Settings

if TYPE_CHECKING:
    from hcompile.compiler.ir.floatgraph import FloatGraph

FORMAT_VERSION = 2
MANIFEST, GRAPH, CLASSES = "manifest.json", "graph.safetensors", "classes.json"
OWN_DECODER = "custom_decoder.py"
KIND = "artifact"


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    hcompile_version: str = ""
    target: str = ""
    checkpoint: Origin
    provenance: Provenance = Provenance()
    settings: Settings
    bands: list[Band]  # none for a network
    outputs: list[TensorSpec] = []  # unless it is a head alone
    preprocessing: Preprocessing | None = None  # if it takes images
    decoding: Decoding | None = None  # of a network, if it is known
    class_names: list[str] | None
    category_ids: list[int] | None
    calibration: list[str]  # a fingerprint of each image's features
    plan: list[tuple[str, str]] = []  # each layer, and how it was quantized
    errors: dict[str, float] = {}  # root mean square, of each output against the float head's, while compiling
    rounding_costs: list[RoundingCost] = []
    files: dict[str, str] = {}  # and their SHA-256


@dataclass(frozen=True)
class Program:
    """An integer head or network, with all that its targets and its decoder need."""

    graph: ir.Graph
    manifest: Manifest
    fake_quantized: "FloatGraph | None" = None  # for a target that is not exact; a folder does not store it
    function: decode.DecodingFunction | None = None  # the user's own decoder, if they gave it
    function_file: Path | None = None

    @property
    def is_head(self) -> bool:
        """Whether it goes from features to the three outputs of a head."""
        return not self.graph.specs

    @cached_property
    def inputs(self) -> list[TensorSpec]:
        return [
            self.graph.specs.get(op.name) or TensorSpec(op.name, (1, len(op.scale), *op.grid), True)
            for op in self.graph.inputs.values()
        ]

    @property
    def feature_shape(self) -> tuple[int, int, int]:
        return len(self.graph.input.scale), *self.graph.input.grid

    @cached_property
    def input_formats(self) -> list[InputFormat]:
        return [self.graph.format_of(value) for value in self.graph.inputs]

    @property
    def input_format(self) -> InputFormat:
        return self.input_formats[0]

    @property
    def class_count(self) -> int:
        if self.manifest.bands:
            return next(iter(self.graph.outputs.values()))[0].scale.size
        return self.manifest.decoding.class_count if self.manifest.decoding else 0

    @property
    def detector(self) -> Detector:
        return Detector(self.class_count, self.manifest.bands)

    @property
    def class_names(self) -> list[str]:
        return self.manifest.class_names or [f"class {index}" for index in range(self.class_count)]

    def with_manifest(self, **changes: object) -> "Program":
        return replace(self, manifest=msgspec.structs.replace(self.manifest, **changes))

    def decoder(self) -> Any:
        manifest, settings = self.manifest, msgspec.structs.asdict(self.manifest.settings)
        if manifest.bands:
            return decode.Decoder(settings, manifest.bands)
        if not manifest.decoding:
            raise SetupError(
                f"{manifest.checkpoint.path} was compiled without a decoder, so its outputs cannot become boxes; "
                "compile it with --decoder"
            )
        if manifest.decoding.box_coding == "function" and not self.function:
            advice = f"give --decoder {self.function_file}:{settings['decoder'].rpartition(':')[2]}"
            raise SetupError(
                f"its decoder is the function {settings['decoder']}, and hcompile runs no such code unasked; "
                + (f"if you trust it, {advice}" if self.function_file else "pass it as `decoder`")
            )
        return decode.make_decoder(settings, msgspec.to_builtins(manifest.decoding), self.function)


def describe_errors(manifest: Manifest) -> list[str]:
    errors = ", ".join(f"{name} {error:.2g}" for name, error in manifest.errors.items())
    data = "calibration images" if manifest.calibration else "noise"
    kind = "head" if manifest.bands and not manifest.preprocessing else "model"
    return [f"error against the float {kind} (root mean square, on {data}): {errors}"] if errors else []


def read_artifact(folder: Path) -> Program:
    if not (folder / MANIFEST).is_file():
        cause = f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
        raise InputError(f"{folder} is not a compiled head: {cause}")
    manifest = read_versioned(folder / MANIFEST, Manifest, FORMAT_VERSION)
    box_form = manifest.settings.box_form or ("logs" if manifest.bands else None)  # as in 0.1.0
    own = folder / OWN_DECODER if OWN_DECODER in manifest.files else None
    program = Program(storage.load_graph(folder / GRAPH), manifest, function_file=own)
    program = program.with_manifest(settings=msgspec.structs.replace(manifest.settings, box_form=box_form))
    with prefixed(f"{folder / MANIFEST} does not describe the graph beside it"):
        _check_description(program)
    return program


def _check_description(program: Program) -> None:
    manifest, graph, steps = program.manifest, program.graph, program.manifest.preprocessing
    if manifest.bands or program.is_head:
        program.detector.check(graph)
    counts = {len(each) for each in (manifest.class_names, manifest.category_ids) if each is not None}
    grid = manifest.settings.grid
    has_its_grid = grid == graph.input.grid if program.is_head else grid or not manifest.bands
    if counts - {program.class_count} or not has_its_grid:
        raise InputError("the grid or the number of classes differs")
    if not program.is_head:
        shapes = [math.prod(shape) for shape in output_shapes(graph).values()]
        if shapes != [math.prod(spec.shape) for spec in manifest.outputs]:
            raise InputError("the outputs differ")
    if steps and [(spec.shape[1:], spec.dtype) for spec in program.inputs] != [(steps.shape, steps.dtype)]:
        raise InputError("its preprocessing does not give the input")
    if steps and not {len(steps.mean), len(steps.deviation)} <= {1, len(graph.input.scale)}:
        raise InputError("its mean or deviation is for other channels")
    if manifest.decoding and not manifest.decoding.fits([math.prod(spec.shape) for spec in manifest.outputs]):
        raise InputError("its decoding is for other outputs")


def altered_files(folder: Path, manifest: Manifest) -> list[str]:
    present = set(files_in(folder))
    return [name for name, digest in manifest.files.items() if name not in present or sha256(folder / name) != digest]


def check_unaltered(folder: Path, manifest: Manifest) -> None:
    """Pages for people may be edited. A file that is gone is missed by whatever needs it."""
    for name in altered_files(folder, manifest):
        if not name.endswith(".md") and os.path.lexists(folder / name):
            raise InputError(f"{folder / name} has changed since it was compiled; compile the checkpoint again")
