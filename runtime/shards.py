"""Sharing work among the processes that torchrun starts. Without torchrun there is one."""

import atexit
import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, TypeVar

T = TypeVar("T")


def _rank_and_count() -> tuple[int, int]:
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return 0, 1
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def is_first() -> bool:
    return _rank_and_count()[0] == 0


def mine(work: Sequence[T]) -> Sequence[T]:
    rank, count = _rank_and_count()
    return work[rank::count]


def gather(result: T) -> list[T]:
    """Every process's result, in every process."""
    count = _rank_and_count()[1]
    if count == 1:
        return [result]
    import torch.distributed as distributed

    if not distributed.is_initialized():
        distributed.init_process_group("gloo", timeout=timedelta(days=1))
        atexit.register(distributed.destroy_process_group)
    results: list[Any] = [None] * count
    distributed.all_gather_object(results, result)
    return results
