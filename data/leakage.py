"""Which images a head has learned from, so that it is never scored on them."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hcompile.data.features import Features, fingerprint
from hcompile.data.rows import Rows
from hcompile.errors import InputError
from hcompile.provenance import TrainingImages

DIGITS = 16


class Hashes(NamedTuple):
    """Of one image. The first finds a copy of its features, and the second the same file. Either may be empty."""

    features: str
    file: str


def hashes_of(features: Features, row: int) -> Hashes:
    return Hashes(_fingerprint(features[row]), features.file_hash(row)[:DIGITS])


def record_images(images: Sequence[Hashes], earlier: TrainingImages | None) -> TrainingImages | None:
    if not images:
        return earlier
    fingerprints = {each.features for each in images} | set(earlier.fingerprints.split() if earlier else ())
    files = {each.file for each in images} | set(earlier.files.split() if earlier else ())
    listed, hashed = (" ".join(sorted(each - {""})) for each in (fingerprints, files))
    digest = hashlib.sha256(listed.encode()).hexdigest()[:DIGITS]
    return TrainingImages(count=len(fingerprints), digest=digest, fingerprints=listed, files=hashed)


def refuse_training_images(features: Features, rows: Rows, trained: TrainingImages | None) -> Features:
    """Features that are yet to be computed are checked when they are read from the result."""
    if trained is None:
        return features
    known, names = {*trained.fingerprints.split(), *trained.files.split()}, {row: x.name for x, row in rows}

    def refuse(seen: Collection[int]) -> None:
        if seen:
            raise InputError(
                f"{features.label}: the head was trained or tuned on image {names[min(seen)]}"
                + f" and {len(seen) - 1} more of these {len(rows)}" * (len(seen) > 1)
                + ", which would flatter its score; use only images that it has not seen"
            )

    def read(row: int) -> np.ndarray:
        refuse([row] if _fingerprint(image := features[row]) in known else [])
        return image

    if not features.is_stored:
        refuse([row for row in names if features.file_hash(row)[:DIGITS] in known])
        return replace(features, read=read)
    refuse([row for row in names if known.intersection(hashes_of(features, row))])
    return features


def _fingerprint(image: np.ndarray) -> str:
    """In float16, so that a copy in any float type has the same one."""
    return fingerprint(image, np.float16)
