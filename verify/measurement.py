"""Streams features through every head, a batch at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from hcompile.data.dataset import Sample
from hcompile.data.features import Features, fingerprint
from hcompile.errors import InputError, RangeError
from hcompile.files import sha256
from hcompile.runtime import shards
from hcompile.runtime.arrays import as_float32
from hcompile.runtime.artifact import Program
from hcompile.runtime.loader import checked_features
from hcompile.terminal import progress_bar
from hcompile.verify.backends import TARGET_OF, Backends
from hcompile.verify.comparison import FLOAT, INTEGER, Observation, observe
from hcompile.verify.resume import Batch, BatchCheckpoint

BATCH = 16
BATCH_VALUES = 20_000_000
MOST_WORKERS = 8

Observations = dict[str, Observation]  # of one image, by head


@dataclass(frozen=True)
class ImageSet:
    features: Features
    rows: Sequence[tuple[Sample, int]]

    @property
    def samples(self) -> list[Sample]:
        return [sample for sample, _ in self.rows]

    def __getitem__(self, position: int) -> np.ndarray:
        return self.features[self.rows[position][1]]

    def file_hash(self, position: int) -> str:
        assert self.features.folder and self.features.names
        return sha256(self.features.folder / self.features.names[self.rows[position][1]])


@dataclass(frozen=True)
class Measured:
    by_head: dict[str, list[Observation]]  # the integer head, if not asked for, has only the first batch
    out_of_range: list[str]


def measure(
    backends: Backends, names: Sequence[str], images: ImageSet, resume: BatchCheckpoint, progress: bool
) -> Measured:
    size = max(1, min(BATCH, BATCH_VALUES // math.prod(backends.model.program.feature_shape)))
    positions = range(len(images.rows))
    mine = shards.mine([positions[start : start + size] for start in positions[::size]])
    batches: dict[int, Batch] = {}

    def finish(start: int, hashes: list[str], observations: Iterator[Observations], out_of_range: list[str]) -> None:
        batches[start] = Batch(hashes, [*observations], out_of_range)
        resume.write(start, batches[start])

    with progress_bar("verify", sum(map(len, mine)), progress and shards.is_first()) as bar, _workers() as workers:
        under_way: list[Future[None]] = []
        for own in mine:
            # Features that a backbone has yet to compute go by their images' files, so that resuming spares it.
            stored = [] if images.features.backbone else [images[k] for k in own]
            hashes = [*map(fingerprint, stored)] or [*map(images.file_hash, own)]
            if done := resume.read(own.start, hashes):
                batches[own.start] = done
            else:
                heads = names if own.start else list(dict.fromkeys([FLOAT, INTEGER, *names]))
                samples = [images.rows[k][0] for k in own]
                features, out_of_range = _admit(backends.model.program, samples, stored or [images[k] for k in own])
                observations = workers.map(_run_targets(backends, heads, samples, features), range(len(own)))
                under_way.append(workers.submit(finish, own.start, hashes, observations, out_of_range))
            if len(under_way) > 1:  # the targets run one batch ahead of the workers
                under_way.pop(0).result()
            bar.update(len(own))
        for each in under_way:
            each.result()
    merged = {start: batch for share in shards.gather(batches) for start, batch in share.items()}
    ordered = [merged[start] for start in sorted(merged)]
    by_head: dict[str, list[Observation]] = {}
    for image in (each for batch in ordered for each in batch.observations):
        for name, observation in image.items():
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


def _admit(program: Program, samples: list[Sample], images: list[np.ndarray]) -> tuple[np.ndarray, list[str]]:
    """The batch in float32, and what is wrong with each image that is out of range."""
    features, out_of_range = np.empty((len(images), *program.feature_shape), np.float32), []
    calibration = set(program.manifest.calibration) - {""}
    for sample, image, row in zip(samples, images, features, strict=True):
        row[...] = as_float32(image)
        if fingerprint(row) in calibration:
            raise InputError(f"image {sample.name} is in the calibration data too; score only images that are not")
        try:
            checked_features(program, row[None], [sample.name])
        except RangeError as error:
            out_of_range.append(str(error))
    return features, out_of_range


def _run_targets(
    backends: Backends, names: Sequence[str], samples: list[Sample], features: np.ndarray
) -> Callable[[int], Observations]:
    """Returns the rest of the work on an image, which any thread may do."""
    decoder, band_sizes = backends.model.program.decoder(), backends.model.band_sizes
    emitted = {name: backends.head(name)(features) for name in names if name in TARGET_OF}

    def compare(k: int) -> Observations:
        outputs = {}
        for name in names:
            (a, b, c), row = (emitted[name], k) if name in emitted else (backends.head(name)(features[k, None]), 0)
            outputs[name] = a[row], b[row], c[row]
        with np.errstate(all="ignore"):  # a damaged head may give anything, and the report says so
            return observe(outputs, samples[k].size, decoder, band_sizes)

    return compare
