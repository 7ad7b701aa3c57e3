"""How deep the buffers must be.

Streams fall out of step only at a source: the input, or taps, which give each location once enough of their input has
come. One order in which an image can pass is to let the last source that is able give one location, and all else
follow. Buffers that are deep enough for that order are deep enough for any: no unit's progress ever takes a word or a
place from another, so the hardware cannot reach a state where all wait.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hcompile.compiler import ir


@dataclass(frozen=True, eq=False)
class Source:
    """Its location k needs `needs[k]` locations from each of the `upstream` sources."""

    upstream: frozenset[int]
    needs: np.ndarray


@dataclass(frozen=True, eq=False)
class Ring:
    """For each output position of one axis of taps: the inputs that it needs, and those that fit beside them."""

    needed: np.ndarray
    allowed: np.ndarray
    weights: np.ndarray  # by output position and buffer


def ring_of(matrix: np.ndarray) -> Ring:
    """The ring of buffers for a tap matrix. One is spare, to be filled while the others are read."""
    size, used = matrix.shape[1], matrix != 0
    positions = np.arange(size)
    needed = np.maximum.accumulate(np.where(used, positions + 1, 1).max(axis=1))
    oldest = np.minimum.accumulate(np.where(used, positions, size).min(axis=1)[::-1])[::-1]
    slots = min(size, max((needed - oldest).max(), 0) + 1)
    weights = ir.tap_matrix(np.broadcast_to(positions % slots, matrix.shape), matrix, slots)
    return Ring(needed, np.minimum(oldest + slots, size), weights)


class Schedule:
    def __init__(self, sources: Sequence[Source]) -> None:
        needs, given, order = [source.needs.tolist() for source in sources], [0] * len(sources), []
        for _ in range(sum(map(len, needs))):
            chosen = next(
                k
                for k in reversed(range(len(sources)))
                if given[k] < len(needs[k]) and all(given[up] >= needs[k][given[k]] for up in sources[k].upstream)
            )
            given[chosen] += 1
            order.append(chosen)
        turns = np.array([-1, *order])
        self.given = np.array([np.cumsum(turns == k) for k in range(len(sources))])

    def backlog(self, stream: frozenset[int], reader: frozenset[int]) -> int:
        """The most locations that a stream gives before its reader, which waits on more sources, takes them."""
        if not stream:
            return 1
        given, taken = (self.given[list(sources)].min(axis=0) for sources in (stream, reader))
        return int((given[1:] - taken[:-1]).max())
