"""What a head costs on a neuromorphic chip."""

from dataclasses import replace
from typing import Any

import numpy as np

from hcompile.api.compiling import ModelLike, build_program, compiled_folder, open_data, reopen
from hcompile.errors import InputError
from hcompile.runtime.backbone import BackboneLike
from hcompile.runtime.loader import checked_features
from hcompile.runtime.sources import FeaturesLike, is_image_folder, open_features
from hcompile.settings import parse_settings
from hcompile.targets.lava.cost import Cost, count_cost
from hcompile.terminal import progress_bar


def cost_head(
    model: ModelLike,
    *,
    features: FeaturesLike | None = None,
    limit: int = 16,
    chips: int = 1,
    calib: FeaturesLike | None = None,
    backbone: BackboneLike | None = None,
    progress: bool = False,
    **settings: Any,
) -> Cost:
    """Neurons, synapses and cores on Loihi 2 chips; with `features`, the spikes of their first `limit` images."""
    for name, given in (("limit", limit), ("chips", chips)):
        if given < 1:
            raise InputError(f"--{name} must be at least 1, not {given}")
    if source := compiled_folder(model):
        program = reopen(source, settings, calib=calib)
    else:
        grid = parse_settings(settings).grid
        if features is not None and not is_image_folder(features):
            grid = open_features(features, grid).grid
        program, _ = build_program(model, settings, calib=calib, backbone=backbone, grid=grid, progress=progress)
    graph, chosen = program.graph, program.manifest.settings
    if features is None:
        return count_cost(graph, chosen, chips=chips)
    images = open_data(features, backbone, chosen, graph.features.grid)
    count = min(limit, len(images))
    with progress_bar("simulating", count, progress) as bar:

        def checked(index: int) -> np.ndarray:
            bar.update()
            return checked_features(program, images[index][None], [images.names[index] if images.names else index])[0]

        return count_cost(graph, chosen, replace(images, count=count, read=checked), chips)
