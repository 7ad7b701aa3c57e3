"""Streams features through every head, a batch at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tqdm import tqdm

from hcompile.errors import InputError, RangeError
from hcompile.runtime import shards
from hcompile.runtime.loader import checked_features
from hcompile.runtime.sources import Features, fingerprint
from hcompile.verify.columns import Columns
from hcompile.verify.comparison import INTEGER, Observation, observe
from hcompile.verify.dataset import Sample
from hcompile.verify.journal import Batch, Journal

BATCH = 16


@dataclass(frozen=True)
class Measured:
    by_head: dict[str, list[Observation]]  # the integer head, if not asked for, has only the first batch
    fingerprints: list[str]
    out_of_range: list[str]


def measure(
    columns: Columns,
    names: Sequence[str],
    features: Features,
    rows: Sequence[tuple[Sample, int]],
    journal: Journal,
    progress: bool,
) -> Measured:
    starts = shards.mine(range(0, len(rows), BATCH))
    batches = {}
    count = sum(len(rows[start : start + BATCH]) for start in starts)
    with tqdm(total=count, desc="verify", unit="image", disable=not (progress and shards.is_first())) as bar:
        for start in starts:
            samples = [sample for sample, _ in rows[start : start + BATCH]]
            images = [features[row] for _, row in rows[start : start + BATCH]]
            fingerprints = [fingerprint(image) for image in images]
            _refuse_calibration_images(columns, samples, fingerprints)
            if (batch := journal.read(start, fingerprints)) is None:
                with_reference = names if start else list(dict.fromkeys([names[0], INTEGER, *names]))
                batch = _measure_batch(columns, with_reference, samples, images, fingerprints)
                journal.write(start, batch)
            batches[start] = batch
            bar.update(len(samples))
    merged = {start: batch for share in shards.gather(batches) for start, batch in share.items()}
    ordered = [merged[start] for start in sorted(merged)]
    by_head: dict[str, list[Observation]] = {}
    for observations in (each for batch in ordered for each in batch.observations):
        for name, observation in observations.items():
            by_head.setdefault(name, []).append(observation)
    return Measured(
        by_head,
        [each for batch in ordered for each in batch.fingerprints],
        [each for batch in ordered for each in batch.out_of_range],
    )


def _refuse_calibration_images(columns: Columns, samples: list[Sample], fingerprints: list[str]) -> None:
    seen = set(columns.subject.program.manifest.calibration) - {""}
    for sample, mark in zip(samples, fingerprints, strict=True):
        if mark in seen:
            raise InputError(f"image {sample.name} is in the calibration data too; score only images that are not")


def _measure_batch(
    columns: Columns, names: Sequence[str], samples: list[Sample], images: list[np.ndarray], fingerprints: list[str]
) -> Batch:
    program = columns.subject.program
    features, out_of_range = np.stack(images, dtype=np.float32), []
    for sample, image in zip(samples, features, strict=True):
        try:
            checked_features(program, image[None], [sample.name])
        except RangeError as error:
            out_of_range.append(str(error))
    outputs = {name: columns.head(name)(features) for name in names}
    decoder = program.decoder()
    band_starts = np.cumsum([0, *(rows * cells for _, rows, cells in program.manifest.bands[:-1])])
    observations = [
        observe({name: (a[k], b[k], c[k]) for name, (a, b, c) in outputs.items()}, sample.size, decoder, band_starts)
        for k, sample in enumerate(samples)
    ]
    return Batch(fingerprints, observations, out_of_range)
