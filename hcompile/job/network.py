"""The job for a network, which keeps its own inputs and outputs."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec import structs

from hcompile.compiler.detector import Detector
from hcompile.compiler.frontend.exported.convert import Network
from hcompile.compiler.frontend.network import TrainedNetwork, is_onnx, is_program, read_network, run_float
from hcompile.compiler.frontend.tracing import guess_channels
from hcompile.compiler.ir.host import TensorSpec
from hcompile.data.features import Features, FeaturesLike, is_folder, is_image_folder
from hcompile.data.inputs import open_arrays, open_inputs
from hcompile.data.sources import FeatureReader, Requirements
from hcompile.errors import InputError, prefixed, refuse_unused
from hcompile.files import StrPath
from hcompile.job.base import CompileJob, Maps, ModelLike, choose_classes, without_calibration
from hcompile.job.descriptions import (
    check_preprocessing,
    describe_decoding,
    describe_preprocessing,
    find_preset,
    resolve_settings,
)
from hcompile.outputs import LISTING
from hcompile.runtime.arrays import as_batch
from hcompile.runtime.user_decoder import load_function
from hcompile.settings import DEFAULT_GRID, MAX_GRID_SIDE, NETWORK_ONLY, Given

IMAGE_CHANNELS = (1, 3)
LEAST_IMAGE = 32  # a side; a module's smaller input of so few channels is taken for features


def is_network(model: ModelLike, given: Given, calib: FeaturesLike | None) -> bool:
    """Whether it is plain, before any tracing, that this is no head."""
    is_module = isinstance(model, torch.nn.Module)
    if not (is_module or is_program(model)):
        return is_onnx(model)
    if given.keys() & NETWORK_ONLY or given.get("outputs", ",,").count(",") != 2:
        return True
    if not isinstance(model, torch.nn.Module):
        shapes: list[Any] = list(read_network(model, None).inputs.values())
        return len(shapes) != 1 or len(shapes[0]) != 4 or _is_image(shapes[0], LEAST_IMAGE)
    if calib is None or is_folder(calib):
        return False
    arrays = open_arrays(calib).shapes
    if len(arrays) > 1:
        return "features" not in arrays
    (shape,) = arrays.values()
    return len(shape) not in (3, 4) or _is_image(shape, LEAST_IMAGE)


def may_take_tokens(model: ModelLike, calib: FeaturesLike | None) -> bool:
    if not isinstance(model, torch.nn.Module) or calib is None or is_folder(calib):
        return False
    return any(len(shape) == 3 for shape in open_arrays(calib).shapes.values())


def _is_image(shape: Sequence[int | None], least: int = 1) -> bool:
    orders = [(shape[1], shape[2:]), (shape[3], shape[1:3])] if len(shape) == 4 else []
    return any(channels in IMAGE_CHANNELS and min(x or least for x in sides) >= least for channels, sides in orders)


def prepare_network(
    model: ModelLike,
    given: Given,
    calib: FeaturesLike | None,
    reader: FeatureReader,
    classes: StrPath | Sequence[str] | None,
) -> CompileJob:
    if is_onnx(model) and Path(str(model)).with_name(LISTING).exists():
        raise InputError(f"{model} is compiled already; name the whole folder that hcompile wrote, or the float model")
    preset, trained = find_preset(given), read_network(model, given.get("outputs"))
    network, images = _convert(model, trained, given, calib, reader)
    graph, specs = network
    inputs, first = [specs[op.name] for op in graph.inputs.values()], graph.input
    is_map = len(inputs) == 1 and len(inputs[0].shape) == 4
    takes_images = is_map and first.channels in IMAGE_CHANNELS and not (images and images.record)
    takes_features = is_map and not takes_images and inputs[0].channels_first and max(first.grid) <= MAX_GRID_SIDE
    settings, provenance = resolve_settings(given, preset, network, takes_images, takes_features)
    preprocessing = describe_preprocessing(settings, inputs[0], first)
    if calib is None:
        settings = without_calibration(settings, given)
    elif images is None:
        if not preprocessing:
            raise InputError(
                f"to calibrate {trained.origin.path} on images, say how they are prepared: with a --decoder, or with "
                "--resize, --channel-order, --pixel-scale, --mean and --deviation; or give a .npy file of its input"
            )
        images = reader.open_data(Requirements(inputs=inputs, preprocessing=preprocessing), calib)
    elif preprocessing:
        with prefixed(images.label):
            check_preprocessing(preprocessing, Maps(images, graph, specs))
    run = trained.own_runtime or partial(run_float, network)
    function = load_function(given.function or given["decoder"]) if "decoder" in given and not preset else None
    with prefixed(f"{trained.origin.path} does not fit the decoder {settings.decoder}"):
        sample = partial(run, *(as_batch([images[0]]) if images else map(_noise, inputs)))
        decoding = describe_decoding(settings, preset or (function and function[0]), network, sample, takes_images)
    if not decoding and classes is not None:
        refuse_unused("classes", "it needs a --decoder")
    if not decoding:
        provenance.notes.append("it has no decoder, so it gives its outputs but no boxes; name one with --decoder")
    count = decoding.class_count if decoding else 0
    names, ids = choose_classes(classes if decoding else None, count, trained.origin)
    provenance = structs.replace(provenance, backbone=images.record if images else None)
    job = CompileJob(graph, Detector(count, []), trained.origin, provenance, settings, images, names, ids, specs, run)
    return replace(job, decoding=decoding, function=function, preprocessing=preprocessing)


def _noise(spec: TensorSpec) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(spec.shape).astype(spec.dtype)


def _own_shapes(model: ModelLike, trained: TrainedNetwork, given: Given) -> list[list[int]]:
    """Without data. Only a model that takes features can do without: one that takes images is too deep."""
    shapes: list[Any] = [list(shape) for shape in trained.inputs.values()]
    if isinstance(model, torch.nn.Module):
        shapes = [[1, given.get("channels") or guess_channels(model), None, None]]
    if len(shapes) == 1 and shapes[0][2:] == [None, None] and not _is_image(shapes[0]):
        shapes[0][2:] = given.get("grid", DEFAULT_GRID)
    if not all(shape[1:] and all(shape[1:]) and not _is_image(shape) for shape in shapes):
        raise InputError(f"{trained.origin.path} needs --calib: a .npy file of its input (.npz for several), or images")
    return [[1, *shape[1:]] for shape in shapes]


def _convert(
    model: ModelLike, trained: TrainedNetwork, given: Given, calib: FeaturesLike | None, reader: FeatureReader
) -> tuple[Network, Features | None]:
    """For the shapes that the data has. Images cannot be opened until the network says how it takes them."""
    name, stated = trained.origin.path, list(trained.inputs.values())
    if calib is None:
        return trained.convert(_own_shapes(model, trained, given)), None
    if not is_folder(calib):
        arrays, names = open_arrays(calib), list(trained.inputs)
        if isinstance(model, torch.nn.Module):
            names = [name for name in inspect.signature(model.forward).parameters if name in arrays.by_name]
        arrays = arrays.ordered(names) if names else arrays
        graph, specs = network = trained.convert(list(arrays.shapes.values()))
        if unbatched := [op.name for op in graph.inputs.values() if specs[op.name].shape[0] != 1]:
            raise InputError(f"{name}: its input {specs[unbatched[0]].name} needs a first axis that counts images")
        by_position = arrays._replace(by_name=dict(enumerate(arrays.by_name.values())))
        return network, open_inputs(by_position, [specs[op.name] for op in graph.inputs.values()])
    if len(stated) > 1 or (stated and len(stated[0]) != 4):
        raise InputError(f"{name} takes {stated}, which neither an image nor a backbone gives; calibrate it on arrays")
    has_backbone = reader.backbone is not None or given.settings.with_backbone
    shape = list(stated[0]) if stated else [1, given.get("channels") or guess_channels(model) or 3, None, None]  # type: ignore[arg-type]
    if _is_image(shape) and (stated or not has_backbone):
        if given.settings.with_backbone or not is_image_folder(calib):
            raise InputError(f"{name} takes images already, so it needs no backbone and no features")
        sides = slice(2, 4) if shape[1] in IMAGE_CHANNELS else slice(1, 3)
        shape[sides] = [own or side for own, side in zip(shape[sides], given.get("image_size") or (0, 0), strict=True)]
        if not all(shape[1:]):
            raise InputError(f"{name} takes images of any size; choose one with --image-size")
        return trained.convert([[1, *(size or 0 for size in shape[1:])]]), None
    grid: Any = given.get("grid") or (tuple(shape[2:]) if all(shape[2:]) else None)
    features = reader.open_data(Requirements(given.settings.letterbox, grid), calib)
    return trained.convert([(1, *features[0].shape)]), features
