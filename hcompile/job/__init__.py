"""A model, its settings and its calibration data, opened and checked against each other.

Importing this imports no torch: a compiled folder needs none.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from hcompile.compiler import ir
from hcompile.compiler.detector import NotAHead, UnusualHead
from hcompile.data.backbone import BackboneLike
from hcompile.data.features import FeaturesLike, is_folder, is_image_folder, open_features
from hcompile.data.sources import FeatureReader, Requirements
from hcompile.errors import InputError
from hcompile.files import StrPath
from hcompile.job.base import CompileJob as CompileJob
from hcompile.job.base import ModelLike as ModelLike
from hcompile.settings import Given


def stored_grid(
    model: ModelLike, given: Given, calib: FeaturesLike | None, source: FeaturesLike | None
) -> ir.Grid | None:
    """The grid to compile a head for, if stored features decide it."""
    from hcompile.compiler.frontend.head import read_head
    from hcompile.job.network import is_network

    if source is None or is_image_folder(source) or given.settings.with_backbone or is_network(model, given, calib):
        return None
    head = read_head(model, given)
    needs = Requirements.of_head(head.settings, head.provenance)
    return open_features(source, needs.grid, needs.default_grid).grid


def prepare(
    model: ModelLike,
    given: Mapping[str, Any],
    *,
    calib: FeaturesLike | None = None,
    backbone: BackboneLike | None = None,
    classes: StrPath | Sequence[str] | None = None,
    grid: ir.Grid | None = None,
    reader: FeatureReader | None = None,
) -> CompileJob:
    """`grid` is that of stored features that the head is about to meet.

    A caller that goes on to open those gives its `reader` in place of a `backbone`.
    """
    from hcompile.job.backbone import with_backbone
    from hcompile.job.head import prepare_head
    from hcompile.job.network import is_network, may_take_tokens, prepare_network

    stated, own_reader = given if isinstance(given, Given) else Given(given), FeatureReader(backbone)
    if stated.settings.with_backbone and not is_image_folder(calib):
        found = "" if calib is None else f", and not {'a feature cache' if is_folder(calib) else 'a file or an array'}"
        raise InputError(f"--with-backbone needs --calib to name a folder of images{found}")
    sources = model, stated, calib, reader or own_reader, classes
    as_network = is_network(model, stated, calib)
    try:
        job = prepare_network(*sources) if as_network else prepare_head(*sources, grid)
    except InputError as reason:
        # Tokens may be a head's features, or a network's own input.
        if as_network or "outputs" in stated or not (isinstance(reason, NotAHead) or may_take_tokens(model, calib)):
            raise
        if calib is None and isinstance(reason, UnusualHead):
            raise InputError(f"{reason}. Or give --calib, to compile it as a network") from reason
        try:
            job = prepare_network(*sources)
        except InputError as error:
            raise InputError(f"{reason}. Nor does it compile as a network: {error}") from error
        note = f"it is compiled as a network, since as a head {str(reason).removeprefix(f'{job.origin.path}: ')}"
        job.provenance.notes.insert(0, note)
    own_reader.check_backbone(job.provenance.backbone)
    return with_backbone(job) if stated.settings.with_backbone else job
