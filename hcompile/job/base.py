"""What the pipeline is given."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Union

import numpy as np
from msgspec import structs

from hcompile.compiler import ir
from hcompile.compiler.detector import Detector
from hcompile.compiler.ir.host import TensorSpec
from hcompile.compiler.ir.interpreter import Outputs
from hcompile.data.features import Features, fingerprint
from hcompile.errors import InputError, refuse_unused
from hcompile.files import StrPath
from hcompile.provenance import Provenance
from hcompile.runtime.artifact import Manifest, Program
from hcompile.runtime.decode import DecodingFunction
from hcompile.runtime.descriptions import Decoding, Preprocessing
from hcompile.settings import Given, Origin, Settings

if TYPE_CHECKING:
    from torch.nn import Module

    from hcompile.compiler.ir.floatgraph import FloatGraph

ModelLike = Union[StrPath, "Module"]
FloatModel = Callable[..., Outputs]  # from the compiled model's inputs to what its outputs should be


@dataclass(frozen=True)
class Maps:
    """A network's data as the quantizer takes it: float32 [C, H, W], in a tuple for several inputs."""

    images: Features
    graph: "FloatGraph"
    specs: Mapping[str, TensorSpec]

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Any:
        image = self.images[index]
        pairs = zip(self.graph.inputs.values(), image if isinstance(image, tuple) else [image], strict=True)
        maps = tuple(np.array(self.specs[op.name].to_maps(x, op.grid)[0], np.float32, order="C") for op, x in pairs)
        return maps if len(maps) > 1 else maps[0]


class BackboneJob(NamedTuple):
    """A float backbone, from pixels to one output of features."""

    name: str
    graph: "FloatGraph"
    spec: TensorSpec
    pixels: Features

    @property
    def images(self) -> Maps:
        return Maps(self.pixels, self.graph, {self.graph.input.name: self.spec})


@dataclass(frozen=True)
class CompileJob:
    """A float head or network that is ready to quantize."""

    graph: "FloatGraph"
    detector: Detector
    origin: Origin
    provenance: Provenance
    settings: Settings
    images: Features | None
    class_names: list[str] | None
    category_ids: list[int] | None
    # A head has none of the rest, unless it is compiled with its backbone.
    specs: dict[str, TensorSpec] = field(default_factory=dict)
    network: FloatModel | None = None
    decoding: Decoding | None = None
    function: tuple[DecodingFunction, Path | None] | None = None
    preprocessing: Preprocessing | None = None
    backbone: BackboneJob | None = None

    @property
    def label(self) -> str:
        return f"{self.origin.path} on {self.images.label}" if self.images else self.origin.path

    @property
    def float_model(self) -> FloatModel:
        from hcompile.compiler.passes.decisions import with_decisions

        head = self.network or with_decisions(self.graph, self.settings)
        return after_backbone(self.images.backbone, head) if self.backbone and self.images else head

    def require_head(self, purpose: str) -> None:
        if self.network or self.backbone:
            advice = "choose its width with compile's --weight-bits" if self.network else "leave out --with-backbone"
            raise InputError(f"{purpose} is for a head alone, not for a whole detector or a network; {advice}")

    def program(self, graph: ir.Graph, fake_quantized: "FloatGraph | None" = None) -> Program:
        """`graph` is the integer form of this job's. A backbone has yet to be joined to it."""
        from hcompile.compiler.passes.decisions import with_gates

        images, specs = self.images, self.specs
        if self.backbone:
            images, specs = self.backbone.pixels, {name: specs[name] for name in self.graph.outputs if name in specs}
            specs = {self.backbone.graph.input.name: self.backbone.spec, **specs}
        manifest = Manifest(
            checkpoint=self.origin,
            provenance=self.provenance.without_hashes(),
            settings=self.settings,
            bands=self.detector.bands,
            outputs=self._output_specs() if specs else [],
            preprocessing=self.preprocessing,
            decoding=self.decoding,
            class_names=self.class_names,
            category_ids=self.category_ids,
            calibration=[fingerprint(images[k]) for k in range(len(images))] if images is not None else [],
        )
        graph = replace(with_gates(graph, self.settings), specs=specs)
        return Program(graph, manifest, fake_quantized and replace(fake_quantized, specs=specs), *self.function or ())

    def _output_specs(self) -> list[TensorSpec]:
        specs = []
        for name, (values, squeezed) in self.graph.outputs.items():
            locations = sum(math.prod(self.graph.shapes[value].grid) for value in values)
            shape = (1, locations) if squeezed else (1, locations, self.graph.shapes[values[0]].channels)
            specs.append(self.specs.get(name) or TensorSpec(name, shape, False))
        return specs


def after_backbone(backbone: Any, head: FloatModel) -> FloatModel:
    return lambda pixels: head(np.stack([backbone(image) for image in pixels]))


def without_calibration(settings: Settings, given: Given) -> Settings:
    if given.get("rounding") not in (None, "nearest"):
        refuse_unused("rounding", f"{settings.rounding} needs --calib, the features to correct the error on")
    return structs.replace(settings, rounding="nearest")


def choose_classes(
    classes: StrPath | Sequence[str] | None,
    count: int,
    origin: Origin,
    names: list[str] | None = None,
    ids: list[int] | None = None,
) -> tuple[list[str] | None, list[int] | None]:
    """The user's names and category ids, or else the checkpoint's."""
    from hcompile.data.labels import read_class_names

    if isinstance(classes, str | PathLike):
        names, ids = read_class_names(Path(classes), count)
    elif classes is not None:
        names, ids = list(map(str, classes)), None
    if listed := next((each for each in (names, ids) if each and len(each) != count), None):
        raise InputError(f"{origin.path} has {count} classes, but names {len(listed)}")
    return names, ids
