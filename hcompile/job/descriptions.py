"""A network's settings, preprocessing and decoding: the user's first, then the preset's, then the defaults."""

from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from hcompile.compiler.frontend.exported.convert import Network
from hcompile.compiler.ir.floatgraph import FloatInput
from hcompile.compiler.ir.host import TensorSpec
from hcompile.compiler.ir.interpreter import Images, Outputs
from hcompile.errors import InputError, did_you_mean
from hcompile.provenance import Provenance
from hcompile.runtime.arrays import of_image
from hcompile.runtime.decode import DecodingFunction
from hcompile.runtime.descriptions import Decoding, Preprocessing
from hcompile.runtime.preset_fitting import Returned, fit_preset
from hcompile.runtime.presets import PRESETS, Preset
from hcompile.settings import DECODING, HEAD_ONLY, PREPROCESSING, Given, Settings, as_typed, parse_settings

NORMALISATION = ("pixel_scale", "mean", "deviation")
USUAL = {"resize": "stretch", "fill": 0, "channel_order": "rgb", "pixel_scale": 255, "mean": 0, "deviation": 1}
PYRAMID_STRIDE = 8  # of the finest level, where a network takes several
CHECKED_IMAGES = 8
LEAST_SPAN, MOST_EXCESS = 100, 12  # in a pixel's 255 steps


def find_preset(given: Given) -> Preset | None:
    name = given.get("decoder", ":")
    if not (given.function or name in PRESETS or ":" in name):
        raise InputError(
            f"there is no decoder {name}; choose from {', '.join(PRESETS)}, or give FILE.py:FUNCTION"
            + did_you_mean(name.lower(), PRESETS)
        )
    return None if given.function else PRESETS.get(name)


def resolve_settings(
    given: Given, preset: Preset | None, network: Network, takes_images: bool, takes_features: bool
) -> tuple[Settings, Provenance]:
    first, usual = network.graph.input, dict(preset.settings if preset else {})
    usual |= {"resize": "letterbox"} if given.keys() & {"letterbox", "fill"} else {}
    is_prepared = takes_images and bool((given | usual).keys() & {*PREPROCESSING} - {"image_size"})
    if takes_images and "decoder" in given and not is_prepared:
        raise InputError(
            f"the decoder {given['decoder']} has no usual preprocessing, so say how an image is fitted to the input: "
            "--resize stretch or --resize letterbox"
        )
    values = (USUAL if is_prepared else {}) | {"stride": PYRAMID_STRIDE if len(network.graph.inputs) > 1 else None}
    values |= usual | given
    unused = _unused(values, preset, network, takes_images, takes_features)
    for name, reason in unused.items():
        given.refuse([name] if name != "backbone" else [], reason)
    found: dict[str, Any] = (
        {"image_size": first.grid} if takes_images else {"grid": first.grid} if takes_features else {}
    )
    found["channels"] = first.channels
    for name, own in found.items():
        if name not in unused and given.get(name, own) != own:
            flag = name.replace("_", "-")
            raise InputError(f"--{flag} is {as_typed(given[name])}, but the model's input has {as_typed(own)}")
    values = {name: value for name, value in (values | found).items() if name not in unused}
    provenance = Provenance(
        given=[name for name in given if name in values],
        recorded=[name for name in found if name not in (*given, "channels")],
        from_preset=[name for name in (preset.settings if preset else ()) if name in values and name not in given],
        unused=list(unused),
        notes=[],
    )
    return parse_settings(values), provenance


def _unused(
    values: dict[str, Any], preset: Preset | None, network: Network, takes_images: bool, takes_features: bool
) -> dict[str, str]:
    """The settings that do not apply, each with the reason."""
    decoder, is_placed = values.get("decoder"), values.get("decoder") or takes_features
    reasons = [
        (HEAD_ONLY, True, "it is for a head, and this model is compiled as a network"),
        ((*DECODING, "box_form", "box_units", "anchors", "box_bins"), not decoder, "it needs a --decoder"),
        (("box_form", "box_units"), not preset or preset.box_coding, f"the decoder {decoder} knows its own boxes"),
        (["anchors"], not (preset and preset.anchors), f"the decoder {decoder} has no anchors"),
        (["box_bins"], not preset or preset.box_coding != "distribution", f"the decoder {decoder} has no bins"),
        (PREPROCESSING, not takes_images, "this model's input is not an image"),
        (("grid", "backbone"), not takes_features, "this model's input is not one grid of features"),
        (["stride"], takes_images or not decoder, "it is for decoding a model that takes features"),
        (["letterbox"], not (values.get("resize") if takes_images else is_placed), "no image is placed in a frame"),
        (("letterbox", "fill"), takes_images and values.get("resize") == "stretch", "the image is stretched"),
        (NORMALISATION, network.graph.input.is_pixels, "this model takes uint8 pixels as they are"),
        (["channel_order"], network.graph.input.channels == 1, "this model takes grey images"),
    ]
    return {name: reason for names, holds, reason in reversed(reasons) if holds for name in names}


def describe_preprocessing(settings: Settings, spec: TensorSpec, first: FloatInput) -> Preprocessing | None:
    if not settings.resize:
        return None
    for name in ("mean", "deviation"):
        if len(getattr(settings, name) or [0]) not in (1, first.channels):
            raise InputError(f"--{name} needs one number, or one for each of the input's {first.channels} channels")
    stated = {name: value for name, value in msgspec.structs.asdict(settings).items() if value is not None}
    layout = {"size": first.grid[::-1], "channels_first": spec.channels_first, "dtype": spec.dtype}
    return msgspec.convert({"channel_order": "grey"} | stated | layout, Preprocessing)


def check_preprocessing(steps: Preprocessing, images: Images) -> None:
    """Against calibration data that the user prepared, since images are later prepared as `steps` says."""
    maps = np.stack([images[k] for k in range(min(len(images), CHECKED_IMAGES))])
    pixels = steps.pixels_of(maps)
    is_wide = np.ptp(pixels) >= LEAST_SPAN or steps.could_give(maps)
    if pixels.min() < -MOST_EXCESS or pixels.max() > 255 + MOST_EXCESS or not is_wide:
        raise InputError(
            f"it spans {maps.min():.3g} to {maps.max():.3g}, as pixels of {pixels.min():.3g} to {pixels.max():.3g} "
            "would with this preprocessing; give the --pixel-scale, --mean and --deviation that it was made with"
        )


def describe_decoding(
    settings: Settings,
    decoder: Preset | DecodingFunction | None,
    network: Network,
    sample: Callable[[], Outputs],
    takes_images: bool,
) -> Decoding | None:
    """`sample` gives the float outputs for one image."""
    if decoder is None:
        return None
    graph, specs = network
    grids, outputs = [op.grid for op in graph.inputs.values()], of_image(sample(), 0, 1)
    rows, columns = (side * (1 if takes_images else settings.stride) for side in max(grids))
    if not isinstance(decoder, Preset):
        return Decoding(class_count=decoder(*outputs)[1].shape[1], frame=(columns, rows), box_coding="function")
    returned = [
        Returned(specs[name], [graph.shapes[value].grid for value in output.values], values)
        for (name, output), values in zip(graph.outputs.items(), outputs, strict=True)
    ]
    return fit_preset(decoder, settings, returned, (columns, rows), grids)
