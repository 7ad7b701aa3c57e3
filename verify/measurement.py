"""Streams features through every head, a batch at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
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
from hcompile.runtime.arrays import as_batch, as_input, of_image
from hcompile.runtime.artifact import Program
from hcompile.runtime.loader import checked_inputs
from hcompile.terminal import progress_bar
from hcompile.verify.backends import BACKENDS, TARGET_OF, Backends
from hcompile.verify.comparison import FLOAT, Observation, observe
from hcompile.verify.resume import Batch, BatchCheckpoint
from hcompile.verify.schedule import Schedule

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

    def batch(self, program: Program, positions: Iterable[int]) -> list[np.ndarray]:
        return _as_inputs(program, [self[k] for k in positions])

    def file_hash(self, position: int) -> str:
        assert self.features.folder and self.features.names
        return sha256(self.features.folder / self.features.names[self.rows[position][1]])


@dataclass(frozen=True)
class Measured:
    by_head: dict[str, list[Observation]]  # those that the schedule samples have only the first batch
    out_of_range: list[str]


def measure(
    backends: Backends, schedule: Schedule, images: ImageSet, resume: BatchCheckpoint, progress: bool
) -> Measured:
    positions, size = range(len(images.rows)), schedule.batch
    mine = shards.mine([positions[start : start + size] for start in positions[::size]])
    batches: dict[int, Batch] = {}

    def finish(start: int, hashes: list[str], observations: Iterator[Observations], out_of_range: list[str]) -> None:
        batches[start] = Batch(hashes, [*observations], out_of_range)
        resume.write(start, batches[start])

    with progress_bar("verify", sum(map(len, mine)), progress and shards.is_first()) as bar, _workers() as workers:
        under_way: list[Future[None]] = []
        for own in mine:
            # Features that are yet to be computed go by their images' files, so that resuming spares that.
            stored = [images[k] for k in own] if images.features.is_stored else []
            hashes = [*map(fingerprint, stored)] or [*map(images.file_hash, own)]
            if done := resume.read(own.start, hashes):
                batches[own.start] = done
            else:
                heads = [x for x in BACKENDS if x in schedule.names or (x in schedule.sampled and not own.start)]
                samples = [images.rows[k][0] for k in own]
                features, out_of_range = _checked_inputs(
                    backends.model.program, samples, stored or [images[k] for k in own]
                )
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


def _as_inputs(program: Program, images: list[np.ndarray]) -> list[np.ndarray]:
    """An array for each input, as the runtimes take them."""
    return list(map(as_input, as_batch(images), program.inputs))


def _checked_inputs(
    program: Program, samples: list[Sample], images: list[np.ndarray]
) -> tuple[list[np.ndarray], list[str]]:
    """The batch of each input, and what is wrong with each image that is out of range."""
    batch, out_of_range = _as_inputs(program, images), []
    calibration = set(program.manifest.calibration) - {""}
    for k, sample in enumerate(samples):
        if fingerprint(batch[0][k]) in calibration:
            raise InputError(f"image {sample.name} is in the calibration data too; score only images that are not")
        try:
            checked_inputs(program, [x[k, None] for x in batch], [sample.name])
        except RangeError as error:
            out_of_range.append(str(error))
    return batch, out_of_range


def _run_targets(
    backends: Backends, names: Sequence[str], samples: list[Sample], batch: list[np.ndarray]
) -> Callable[[int], Observations]:
    """Returns the rest of the work on an image, which any thread may do."""
    model, decoder = backends.model, backends.model.decoder()
    # A backbone need not be safe in threads, and ONNX Runtime has its own.
    eager = [*TARGET_OF, *[FLOAT] * (not model.program.is_head)]
    emitted = {name: backends.head(name)(*batch) for name in names if name in eager}

    def compare(k: int) -> Observations:
        outputs = {
            name: of_image(emitted[name], k, len(samples))
            if name in emitted
            else of_image(backends.head(name)(*(x[k, None] for x in batch)), 0, 1)
            for name in names
        }
        with np.errstate(all="ignore"):  # a damaged head may give anything, and the report says so
            return observe(outputs, samples[k].size, decoder, model.band_sizes, model.program.manifest.outputs)

    return compare
