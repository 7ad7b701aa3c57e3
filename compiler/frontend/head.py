"""A trained head with its settings resolved: the user's first, then the checkpoint's, then the defaults."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec.structs import replace

from hcompile.compiler import ir
from hcompile.compiler.detector import Detector
from hcompile.compiler.frontend import tracing
from hcompile.compiler.frontend.checkpoint import read_checkpoint
from hcompile.compiler.frontend.cofiber import build_head, count_bands, resolve_settings
from hcompile.compiler.frontend.exported.calls import Exported
from hcompile.compiler.frontend.exported.convert import convert
from hcompile.compiler.frontend.exported.outputs import IN_ORDER
from hcompile.compiler.frontend.output_activation import reason_for_distances, refuse_scores
from hcompile.compiler.frontend.roles import assign_roles
from hcompile.compiler.ir.floatgraph import FloatGraph, Normalize
from hcompile.errors import InputError, prefixed
from hcompile.heads.cofiber import Layers
from hcompile.provenance import Provenance
from hcompile.settings import DEFAULT_GRID, FRAME_LOGITS, NETWORK_ONLY, Given, Origin, Settings, parse_settings


class FloatHead(NamedTuple):
    graph: FloatGraph
    detector: Detector
    settings: Settings


@dataclass(frozen=True)
class TrainedHead:
    origin: Origin
    settings: Settings  # its grid, its channels and its box form may be None until `on_grid`
    build: Callable[[Settings, list[str]], FloatHead]  # which may add to the notes
    provenance: Provenance
    class_names: list[str] | None = None
    category_ids: list[int] | None = None

    def on_grid(
        self, data_grid: ir.Grid | None, data_channels: int | None = None, sample: np.ndarray | None = None
    ) -> FloatHead:
        """`sample` is one image's features. The choices made here join the provenance's notes."""
        grid, stated, notes = data_grid or self.settings.grid or DEFAULT_GRID, self.settings, self.provenance.notes
        data_channels = data_channels if sample is None else len(sample)
        with prefixed(self.origin.path):
            settings = replace(stated, grid=grid, channels=stated.channels or data_channels)
            graph, detector, settings = self.build(settings, notes)
            for name, found in (("channels", graph.input.channels), ("bands", len(detector.bands))):
                if getattr(stated, name) not in (None, found):
                    raise InputError(f"its number of {name} is {found}, not {getattr(stated, name)} as --{name} says")
            refuse_scores(graph, settings.box_form)
            fitting = sample if data_channels == graph.input.channels else None
            box_form = settings.box_form or self._box_form(graph, fitting)
        if "norm_eps" in self.provenance.given and not any(isinstance(op, Normalize) for op in graph.ops):
            notes.append("--norm-eps is unused: the head has no norm")
        if "box_units" in self.provenance.given and box_form == FRAME_LOGITS:
            notes.append("--box-units is unused: the boxes are shares of the frame")
        notes[:] = dict.fromkeys(notes)
        return FloatHead(graph, detector, replace(settings, channels=graph.input.channels, box_form=box_form))

    def _box_form(self, graph: FloatGraph, sample: np.ndarray | None) -> str:
        if not (reason := reason_for_distances(graph, sample)):
            return "logs"
        is_stated = "box_units" in self.provenance.given + self.provenance.recorded
        units = "" if is_stated else " in pixels; if they count strides, pass --box-units strides"
        self.provenance.notes.append(f"its boxes {reason}, so they are read as distances{units}")
        return "distances"


def read_head(model: str | PathLike[str] | torch.nn.Module, given: Mapping[str, Any]) -> TrainedHead:
    stated = given if isinstance(given, Given) else Given(given)
    stated.refuse(NETWORK_ONLY, "it is for a network, and this is a head with its own decoding")
    if isinstance(model, torch.nn.Module):
        return _from_module(model, stated.settings, list(stated))
    if not isinstance(model, str | PathLike):
        raise InputError(f"a model is a path or an nn.Module, not a {type(model).__name__}; save a state dict first")
    path = Path(model)
    checkpoint = read_checkpoint(path)
    recorded, program, notes = checkpoint.settings, checkpoint.program, list(checkpoint.provenance.notes)
    if foreign := recorded.keys() & {*NETWORK_ONLY, "with_backbone"}:
        raise InputError(f"{path} records the setting {min(foreign)}, which a checkpoint may not choose")
    if program and len(program.listing.shape) == 4 and all(program.listing.shape[2:]):
        recorded = {"grid": program.listing.shape[2:]} | recorded
    if is_ours := bool(checkpoint.training):  # training makes logarithms, and returns them second
        recorded = recorded | {"box_form": recorded.get("box_form", "logs")}
    settings = replace(parse_settings(recorded, f"the settings in {path}"), **stated)
    if (activation := recorded.get("activation")) and activation != settings.activation:
        raise InputError(f"{path} records the activation {activation}, not {settings.activation}")
    if program:
        build = partial(_from_program, lambda _: program, list(stated), IN_ORDER if is_ours else None)
    else:
        with prefixed(path):
            layers = assign_roles(checkpoint.tensors)
            if is_ours:  # training leaves out scale_params only for one band, so there is no doubt to note
                settings = replace(settings, bands=count_bands(layers, settings))
            settings, choices = resolve_settings(layers, settings)
        build, notes = partial(_from_layers, layers), notes + choices
    origin = origin_of(str(path), checkpoint.sha256, [torch.from_numpy(each) for each in checkpoint.tensors.values()])
    unchanged = [name for name in recorded if name not in stated]
    provenance = replace(checkpoint.provenance, given=list(stated), recorded=unchanged, from_data=[], notes=notes)
    return TrainedHead(origin, settings, build, provenance, checkpoint.class_names, checkpoint.category_ids)


def _from_layers(layers: Layers, settings: Settings, _: list[str]) -> FloatHead:
    assert settings.grid
    return FloatHead(*build_head(layers, settings.grid, settings), settings)


def _from_program(
    program: Callable[[Settings], Exported], given: list[str], outputs: str | None, settings: Settings, notes: list[str]
) -> FloatHead:
    assert settings.grid
    graph, detector, _, keys = convert(program(settings), settings.grid, settings.outputs or outputs, settings.box_form)
    if not settings.outputs and sorted(keys) == IN_ORDER.split(",") != list(keys):
        notes.append(f"its classes, boxes and centerness are its outputs {', '.join(keys)}")
    if "activation" in given:
        notes.append(f"--activation {settings.activation} is unused: the program has its own activations")
    own = {op.eps for op in graph.ops if isinstance(op, Normalize)}
    if "norm_eps" in given and own and not np.allclose(list(own), settings.norm_eps, rtol=1e-3, atol=0):
        notes.append(f"--norm-eps {settings.norm_eps} is unused: the program's norms have their own")
    eps = float(f"{min(own):.3g}") if len(own) == 1 and 0 < min(own) <= 1 else settings.norm_eps
    return FloatHead(graph, detector, replace(settings, activation=None, norm_eps=eps))


def _from_module(module: torch.nn.Module, settings: Settings, given: list[str]) -> TrainedHead:
    def trace(settings: Settings) -> Exported:
        assert settings.grid
        if not (channels := settings.channels or tracing.guess_channels(module)):
            raise InputError("give `channels`, the number of feature channels that it takes")
        return tracing.trace(module, (channels, *settings.grid))

    build = partial(_from_program, trace, given, None)
    return TrainedHead(module_origin(module), settings, build, Provenance(given=given, notes=[]))


def module_origin(module: torch.nn.Module) -> Origin:
    state = {name: x.detach().cpu() for name, x in module.state_dict().items() if isinstance(x, torch.Tensor)}
    digest = hashlib.sha256(b"".join(name.encode() + x.double().numpy().tobytes() for name, x in state.items()))
    return origin_of(type(module).__name__, digest.hexdigest(), list(state.values()))


def origin_of(name: str, sha256: str, tensors: list[torch.Tensor]) -> Origin:
    return Origin(name, sha256, sum(x.numel() for x in tensors), sum(int(x.count_nonzero()) for x in tensors))
