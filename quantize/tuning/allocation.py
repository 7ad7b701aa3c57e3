"""Which rows get more bits than the user's width."""

from collections.abc import Sequence

import numpy as np

from hcompile.quantize.objective import TINY
from hcompile.quantize.tuning.curvature import Curvature

MOST_BITS = 7  # two weights of this width cannot overflow a sum of two products of bytes
ERROR_A_BIT = 0.27  # what one more bit leaves of a squared error


def row_costs(curvature: Curvature, weight: np.ndarray) -> np.ndarray:
    """Each row's loss from random errors as large as its weights."""
    squares = curvature.slopes.square().sum(1)
    shares = squares / (squares.sum() + TINY)
    variance = float((shares @ (curvature.inputs - shares @ curvature.inputs).square_()).mean())
    return curvature.harm().double().numpy() * variance * np.square(weight).sum(axis=1)


def allocate(costs: Sequence[np.ndarray], columns: Sequence[int], bits: int, room: float) -> list[np.ndarray]:
    """Each matrix's widths. Up to `room` bits are added in all, where they save the most loss for their storage."""
    counts = [len(each) for each in costs]
    sizes, widths = np.repeat(columns, counts), np.full(sum(counts), bits)
    worth = np.outer(np.concatenate(costs) / sizes, ERROR_A_BIT ** np.arange(MOST_BITS - bits))
    for row in np.argsort(-worth, axis=None, kind="stable")[: np.count_nonzero(worth)] // worth.shape[1]:
        if sizes[row] <= room:
            widths[row], room = widths[row] + 1, room - sizes[row]
    return np.split(widths, np.cumsum(counts)[:-1])
