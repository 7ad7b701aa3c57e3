"""A backbone compiled to C, which makes features several times as fast as torch does."""

import shutil
import tempfile
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from msgspec import structs

from hcompile.compiler.detector import Detector
from hcompile.compiler.ir.host import evenly_spaced
from hcompile.data.features import Features, from_pixels
from hcompile.errors import InputError
from hcompile.job.backbone import prepare_backbone
from hcompile.pipeline import quantize_backbone
from hcompile.settings import Settings
from hcompile.targets import get_target, options_of
from hcompile.targets.base import Runner, RunOptions
from hcompile.targets.c.standalone import compiler
from hcompile.targets.support import start, supported_graph

CALIBRATION_IMAGES = 32


class CompiledBackbone(ExitStack):
    """The one that makes `features`, calibrated on some of their images. It is compiled when it is first needed."""

    def __init__(self, features: Features, progress: bool) -> None:
        super().__init__()
        self.features, self.progress = features, progress

    def __call__(self, features: Features) -> Features:
        """The same images, through this backbone."""
        assert features.pixels and features.record
        record, grid = structs.replace(features.record, compiled=True), features.grid
        made = from_pixels(features.pixels, lambda pixels: self._runner(pixels[None])[0][0].T.reshape(-1, *grid))
        return replace(
            features, read=made.read, read_view=made.read_view, describe=lambda: record, start=lambda: self._runner
        )

    @cached_property
    def _runner(self) -> Runner:
        if not shutil.which(compiler()[0]):
            raise InputError(f"--compiled needs a C compiler, and there is no {compiler()[0]}; install gcc or clang")
        backbone = prepare_backbone(self.features)
        backbone = backbone._replace(pixels=_sample(backbone.pixels))
        graph = quantize_backbone(backbone, None, self.progress).graph
        graph = replace(graph, specs={graph.input.name: backbone.spec})
        folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="hcompile-")))
        get_target("c").emit(supported_graph("c", graph), Detector(0, []), options_of("c", Settings()), folder)
        return self.enter_context(closing(start("c", folder, graph, RunOptions(torch.get_num_threads()))))


def _sample(pixels: Features) -> Features:
    """Spread over the set. An image that cannot be read is reported when its turn comes."""
    images = []
    for index in evenly_spaced(len(pixels), CALIBRATION_IMAGES):
        with suppress(InputError):
            images.append(pixels[index])
    images = images or [pixels[0]]
    return replace(pixels, count=len(images), read=images.__getitem__)
