"""What a head costs on a neuromorphic chip."""

from dataclasses import replace
from typing import Any

import numpy as np

from hcompile.api.programs import compiled_folder, open_program
from hcompile.data.backbone import BackboneLike
from hcompile.data.features import FeaturesLike
from hcompile.data.sources import FeatureReader, Requirements
from hcompile.errors import InputError, refuse_unused
from hcompile.job import ModelLike, stored_grid
from hcompile.runtime.artifact import read_artifact
from hcompile.runtime.loader import checked_inputs
from hcompile.settings import DECODING, Given
from hcompile.targets import options_of
from hcompile.targets.lava.cost import Cost, count_cost
from hcompile.targets.support import supported_graph
from hcompile.terminal import complain, progress_bar

IMAGES = 16


def cost_head(
    model: ModelLike,
    *,
    features: FeaturesLike | None = None,
    limit: int | None = None,
    chips: int = 1,
    calib: FeaturesLike | None = None,
    backbone: BackboneLike | None = None,
    progress: bool = False,
    **settings: Any,
) -> Cost:
    """Neurons, synapses and cores on Loihi 2 chips; with `features`, the spikes of their first `limit` (16) images."""
    given, reader, grid = Given(settings), FeatureReader(backbone), None
    given.check_targets("lava")
    given.refuse(DECODING, "decoding is no part of the network")
    if chips < 1:
        raise InputError(f"--chips must be at least 1, not {chips}")
    if features is None and limit is not None:
        refuse_unused("limit", "it needs --features")
    if features is not None and not compiled_folder(model):
        grid = stored_grid(model, given, calib, features)
    sources: dict[str, Any] = {"calib": calib, "reader": reader, "grid": grid}
    program = open_program(model, given, progress=progress, targets=["lava"], **sources)
    graph = supported_graph("lava", program.graph)
    chosen, provenance = program.manifest.settings, program.manifest.provenance
    needs, limit = Requirements.of_program(program), IMAGES if limit is None else limit
    images = None if features is None else reader.open_data(needs, features, limit)
    reader.check_backbone(provenance.backbone)
    complain(*provenance.notes)
    options, folder = options_of("lava", chosen), compiled_folder(model)
    if folder and (program.manifest.target, read_artifact(folder).manifest.settings) != ("lava", chosen):
        folder = None  # it does not hold the network that is asked about
    if images is None:
        return count_cost(graph, options, None, chips, folder)
    count = min(limit, len(images))
    with progress_bar("simulating", count, progress) as bar:

        def checked(index: int) -> np.ndarray:
            bar.update()
            name = images.names[index] if images.names else index
            return checked_inputs(program, [images[index][None]], [name])[0][0]

        return count_cost(graph, options, replace(images, count=count, read=checked), chips, folder)
