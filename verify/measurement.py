"""Streams features through every head, a batch at a time."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from hcompile.errors import InputError, RangeError
from hcompile.files import sha256
from hcompile.runtime import shards
from hcompile.runtime.arrays import as_float32
from hcompile.runtime.loader import checked_features
from hcompile.runtime.sources import Features, fingerprint
from hcompile.terminal import progress_bar
from hcompile.verify.columns import TARGET_OF, Columns
from hcompile.verify.comparison import FLOAT, INTEGER, Observation, observe
from hcompile.verify.dataset import Sample
from hcompile.verify.journal import Batch, Journal

BATCH = 16
BATCH_VALUES = 20_000_000
MOST_WORKERS = 8


@dataclass(frozen=True)
class ImageSet:
    features: Features
    rows: Sequence[tuple[Sample, int]]

    @property
    def samples(self) -> list[Sample]:
        return [sample for sample, _ in self.rows]

    def __getitem__(self, position: int) -> np.ndarray:
        return self.features[self.rows[position][1]]

    def file_mark(self, position: int) -> str:
        assert self.features.folder and self.features.names
        return sha256(self.features.folder / self.features.names[self.rows[position][1]])


@dataclass(frozen=True)
class Measured:
    by_head: dict[str, list[Observation]]  # the integer head, if not asked for, has only the first batch
    out_of_range: list[str]


def measure(columns: Columns, names: Sequence[str], images: ImageSet, journal: Journal, progress: bool) -> Measured:
    size = max(1, min(BATCH, BATCH_VALUES // math.prod(columns.subject.program.feature_shape)))
    positions = range(len(images.rows))
    mine = shards.mine([positions[start : start + size] for start in positions[::size]])
    batches = {}
    with progress_bar("verify", sum(map(len, mine)), progress and shards.is_first()) as bar, _workers() as workers:
        for own in mine:
            # Features that a backbone has yet to compute go by their images' files, so that resuming spares it.
            stored = [] if images.features.backbone else [images[k] for k in own]
            marks = [*map(fingerprint, stored)] or [*map(images.file_mark, own)]
            if (batch := journal.read(own.start, marks)) is None:
                heads = names if own.start else list(dict.fromkeys([FLOAT, INTEGER, *names]))
                samples, features = [images.rows[k][0] for k in own], stored or [images[k] for k in own]
                batch = Batch(marks, *_measure_batch(columns, heads, samples, features, workers))
                journal.write(own.start, batch)
            batches[own.start] = batch
            bar.update(len(own))
    merged = {start: batch for share in shards.gather(batches) for start, batch in share.items()}
    ordered = [merged[start] for start in sorted(merged)]
    by_head: dict[str, list[Observation]] = {}
    for observations in (each for batch in ordered for each in batch.observations):
        for name, observation in observations.items():
            by_head.setdefault(name, []).append(observation)
    return Measured(by_head, [each for batch in ordered for each in batch.out_of_range])


@contextmanager
def _workers() -> Iterator[Executor]:
    """One thread an image: faster than many threads an op, and float sums then do not depend on the thread count."""
    # Once it has freed a block this large, glibc reuses smaller ones instead of asking the kernel for every tensor.
    np.empty(31 << 20, np.uint8)
    threads = torch.get_num_threads()
    try:
        with (
            threadpool_limits(1, "blas"),
            ThreadPoolExecutor(min(threads, MOST_WORKERS), initializer=torch.set_num_threads, initargs=(1,)) as pool,
        ):
            yield pool
    finally:
        torch.set_num_threads(threads)


def _measure_batch(
    columns: Columns, names: Sequence[str], samples: list[Sample], images: list[np.ndarray], workers: Executor
) -> tuple[list[dict[str, Observation]], list[str]]:
    """Each image's observations, and what is wrong with those that are out of range."""
    program, band_sizes = columns.subject.program, columns.subject.band_sizes
    decoder, calibration = program.decoder(), set(program.manifest.calibration) - {""}
    features = np.empty((len(images), *program.feature_shape), np.float32)

    def admit(k: int) -> str | None:
        features[k], name = as_float32(images[k]), samples[k].name
        if fingerprint(features[k]) in calibration:
            raise InputError(f"image {name} is in the calibration data too; score only images that are not")
        try:
            checked_features(program, features[k, None], [name])
        except RangeError as error:
            return str(error)
        return None

    out_of_range = [*filter(None, workers.map(admit, range(len(images))))]
    emitted = {name: columns.head(name)(features) for name in names if name in TARGET_OF}

    def compare(k: int) -> dict[str, Observation]:
        outputs = {}
        for name in names:
            (a, b, c), row = (emitted[name], k) if name in emitted else (columns.head(name)(features[k, None]), 0)
            outputs[name] = a[row], b[row], c[row]
        with np.errstate(all="ignore"):  # a damaged head may give anything, and the report says so
            return observe(outputs, samples[k].size, decoder, band_sizes)

    return [*workers.map(compare, range(len(images)))], out_of_range
