"""Whether each target equals the integer head, and if not, where it first does not."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from hcompile.targets import get_target
from hcompile.verify.columns import TARGET_OF, Columns
from hcompile.verify.comparison import INTEGER, Observation, count_mismatches
from hcompile.verify.divergence import first_divergence
from hcompile.verify.report import Check

STOCK_SAMPLE = 2


def check_exactness(
    columns: Columns, name: str, observations: Sequence[Observation], image: Callable[[int], tuple[str, np.ndarray]]
) -> tuple[int, Check]:
    """`image` gives an image's name and its features [1, C, H, W]."""
    counts = [each.mismatches for each in observations if each.mismatches is not None]
    extent = f"{len(counts)} images" + (
        "" if len(counts) == len(observations) else f" (add {INTEGER} to --heads for all)"
    )
    mismatches, where = sum(counts), ""
    if mismatches:
        label, features = image(next(k for k, count in enumerate(counts) if count))
        outputs = columns.head(name)(features)
        place = first_divergence(
            columns.subject.program.graph, TARGET_OF[name], columns.folder(name), features, outputs
        )
        where = f"; first in image {label}, at {place}"
    if TARGET_OF[name] == "lava" and not columns.options.stock_models:
        sample = np.concatenate([image(k)[1] for k in range(min(STOCK_SAMPLE, len(counts)))])
        with closing(
            get_target("lava").start(columns.folder(name), replace(columns.options, stock_models=True))
        ) as stock:
            on_stock = count_mismatches(stock(sample), columns.head(INTEGER)(sample))
        mismatches += on_stock
        extent += f" on vectorised models, and {on_stock or 'none'} in {len(sample)} on Lava's stock models"
    detail = f"{name} head: {sum(counts)} outputs differ from the integer head's in {extent}{where}"
    return mismatches, Check(f"{name} equals integer", "fail" if mismatches else "pass", detail)
