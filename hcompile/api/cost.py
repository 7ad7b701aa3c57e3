"""What a head costs on a neuromorphic chip."""

from dataclasses import replace
from typing import Any

import numpy as np

from hcompile.api.programs import compiled_folder, open_program
from hcompile.data.backbone import BackboneLike
from hcompile.data.features import FeaturesLike
from hcompile.data.sources import open_data, stored_grid
from hcompile.errors import InputError
from hcompile.job import ModelLike
from hcompile.runtime.loader import checked_features
from hcompile.targets import options_of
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
    grid = None if compiled_folder(model) else stored_grid(features, settings)
    program = open_program(model, settings, calib=calib, backbone=backbone, grid=grid, progress=progress)
    graph, chosen = program.graph, program.manifest.settings
    if features is None:
        return count_cost(graph, options_of("lava", chosen), chips=chips)
    images = open_data(features, backbone, chosen, graph.input.grid)
    count = min(limit, len(images))
    with progress_bar("simulating", count, progress) as bar:

        def checked(index: int) -> np.ndarray:
            bar.update()
            return checked_features(program, images[index][None], [images.names[index] if images.names else index])[0]

        return count_cost(graph, options_of("lava", chosen), replace(images, count=count, read=checked), chips)
