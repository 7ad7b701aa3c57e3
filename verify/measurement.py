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
    from_backbone: bool = False  # so that reading features is the slow part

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
            stored = [] if images.from_backbone else [images[k] for k in own]
            marks = [*map(fingerprint, stored)] or [*map(images.file_mark, own)]
            if (batch := journal.read(own.start, marks)) is None:
                heads = names if own.start else list(dict.fromkeys([FLOAT, INTEGER, *names]))
                samples, features = [images.rows[k][0] for k in own], _stacked(stored or [images[k] for k in own])
                out_of_range = _check_features(columns, samples, features)
                batch = Batch(marks, _observe_batch(columns, heads, samples, features, workers), out_of_range)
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


def _stacked(images: list[np.ndarray]) -> np.ndarray:
    if images[0].dtype != np.float16:
        return np.stack(images, dtype=np.float32)
    batch = np.empty((len(images), *images[0].shape), np.float32)
    for row, image in zip(batch, images, strict=True):
        torch.from_numpy(row).copy_(torch.from_numpy(image))  # many times as fast as numpy's conversion
    return batch


def _check_features(columns: Columns, samples: list[Sample], features: np.ndarray) -> list[str]:
    """Refuses what cannot be scored, and returns what is wrong with each image that is out of range."""
    program, out_of_range = columns.subject.program, []
    calibration = set(program.manifest.calibration) - {""}
    for sample, image in zip(samples, features, strict=True):
        if fingerprint(image) in calibration:
            raise InputError(f"image {sample.name} is in the calibration data too; score only images that are not")
        try:
            checked_features(program, image[None], [sample.name])
        except RangeError as error:
            out_of_range.append(str(error))
    return out_of_range


def _observe_batch(
    columns: Columns, names: Sequence[str], samples: list[Sample], features: np.ndarray, workers: Executor
) -> list[dict[str, Observation]]:
    program = columns.subject.program
    decoder, band_sizes = program.decoder(), columns.subject.band_sizes
    emitted = {name: columns.head(name)(features) for name in names if name in TARGET_OF}

    def observe_image(k: int) -> dict[str, Observation]:
        outputs = {}
        for name in names:
            (a, b, c), row = (emitted[name], k) if name in emitted else (columns.head(name)(features[k, None]), 0)
            outputs[name] = a[row], b[row], c[row]
        with np.errstate(all="ignore"):  # a damaged head may give anything, and the report says so
            return observe(outputs, samples[k].size, decoder, band_sizes)

    return list(workers.map(observe_image, range(len(samples))))
