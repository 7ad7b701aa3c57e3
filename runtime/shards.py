"""Sharing work among the processes that torchrun starts. Outside `sharing`, or without torchrun, there is one."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, TypeVar

T = TypeVar("T")

_rank_and_count = ContextVar("rank_and_count", default=(0, 1))


@contextmanager
def sharing() -> Iterator[None]:
    """Every process must enter this. It is never implied: a training script may well verify on one rank alone."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        yield
        return
    import torch.distributed as distributed

    # Imported later, this would keep the group in its default arguments. The group's threads could then abort the exit.
    import torch.distributed.nn  # noqa: F401

    distributed.init_process_group("gloo", timeout=timedelta(days=1))
    before = _rank_and_count.set((distributed.get_rank(), distributed.get_world_size()))
    try:
        yield
        distributed.barrier()  # torchrun ends every process when one exits with a failure, so wait for the writer
    finally:
        _rank_and_count.reset(before)
        distributed.destroy_process_group()


def is_first() -> bool:
    return _rank_and_count.get()[0] == 0


def mine(work: Sequence[T]) -> Sequence[T]:
    rank, count = _rank_and_count.get()
    return work[rank::count]


def gather(result: T) -> list[T]:
    """Every process's result, in every process."""
    count = _rank_and_count.get()[1]
    if count == 1:
        return [result]
    import torch.distributed as distributed

    results: list[Any] = [None] * count
    distributed.all_gather_object(results, result)
    return results
