"""A trained head with its settings resolved: the user's first, then the checkpoint's, then the defaults."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch

from hcompile.compiler import ir
from hcompile.compiler.detector import Detector
from hcompile.compiler.frontend import tracing
from hcompile.compiler.frontend.checkpoint import read_checkpoint
from hcompile.compiler.frontend.cofiber import build_head
from hcompile.compiler.frontend.exported.convert import convert
from hcompile.compiler.frontend.roles import assign_roles
from hcompile.compiler.ir.floatgraph import FloatGraph
from hcompile.errors import InputError, prefixed
from hcompile.provenance import Provenance
from hcompile.settings import DEFAULT_GRID, Origin, Settings, parse_settings


class FloatHead(NamedTuple):
    graph: FloatGraph
    detector: Detector
    settings: Settings


@dataclass(frozen=True)
class TrainedHead:
    origin: Origin
    settings: Settings  # its grid may be None until `on_grid`
    build: Callable[[Settings], tuple[FloatGraph, Detector]]
    provenance: Provenance
    class_names: list[str] | None = None
    category_ids: list[int] | None = None

    def on_grid(self, data_grid: ir.Grid | None, data_channels: int | None = None) -> FloatHead:
        grid = data_grid or self.settings.grid or DEFAULT_GRID
        with prefixed(self.origin.path):
            settings = parse_settings(msgspec.structs.asdict(self.settings) | {"grid": grid})
            graph, detector = self.build(msgspec.structs.replace(settings, channels=settings.channels or data_channels))
        return FloatHead(graph, detector, msgspec.structs.replace(settings, channels=graph.input.channels))


def read_head(model: str | PathLike[str] | torch.nn.Module, given: Mapping[str, Any]) -> TrainedHead:
    settings, stated = parse_settings(given), {name: value for name, value in given.items() if value is not None}
    if isinstance(model, torch.nn.Module):
        return _from_module(model, settings, Provenance(given=list(stated)))
    if not isinstance(model, str | PathLike):
        raise InputError(f"a model is a path or an nn.Module, not a {type(model).__name__}; save a state dict first")
    path = Path(model)
    checkpoint = read_checkpoint(path)
    recorded, program = checkpoint.settings, checkpoint.program
    if program and all(program.listing.shape[2:]):
        recorded = {"grid": program.listing.shape[2:]} | recorded
    settings = parse_settings(recorded | stated, f"the settings in {path}")
    if (activation := recorded.get("activation")) and activation != settings.activation:
        raise InputError(f"{path} records the activation {activation}, not {settings.activation}")
    with prefixed(path):
        roles = None if program else assign_roles(checkpoint.tensors)

    def build(settings: Settings) -> tuple[FloatGraph, Detector]:
        assert settings.grid
        if program:
            return convert(program, settings.grid, settings)
        assert roles
        return build_head(roles, settings.grid, settings)

    origin = _origin(str(path), checkpoint.sha256, [torch.from_numpy(each) for each in checkpoint.tensors.values()])
    provenance = msgspec.structs.replace(checkpoint.provenance, given=list(stated), recorded=list(recorded))
    return TrainedHead(origin, settings, build, provenance, checkpoint.class_names, checkpoint.category_ids)


def _from_module(module: torch.nn.Module, settings: Settings, provenance: Provenance) -> TrainedHead:
    state = {name: x.detach().cpu() for name, x in module.state_dict().items() if isinstance(x, torch.Tensor)}
    digest = hashlib.sha256(b"".join(name.encode() + x.double().numpy().tobytes() for name, x in state.items()))

    def build(settings: Settings) -> tuple[FloatGraph, Detector]:
        assert settings.grid
        if not (channels := settings.channels or tracing.guess_channels(module)):
            raise InputError("give `channels`, the number of feature channels that it takes")
        return convert(tracing.trace(module, (channels, *settings.grid)), settings.grid, settings)

    return TrainedHead(
        _origin(type(module).__name__, digest.hexdigest(), list(state.values())), settings, build, provenance
    )


def _origin(name: str, sha256: str, tensors: list[torch.Tensor]) -> Origin:
    return Origin(name, sha256, sum(x.numel() for x in tensors), sum(int(x.count_nonzero()) for x in tensors))
