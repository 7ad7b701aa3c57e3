"""Which rows get more bits than the user's width."""

from collections.abc import Sequence

import numpy as np

MOST_BITS = 7  # two weights of this width cannot overflow a sum of two products of bytes
TERNARY_ERROR = 0.2  # squared, as a share of the weights' squares
ERROR_A_BIT = 0.27  # what is left of it after one more bit
TOLERATED_LOSS = {2: 0.03, 3: 0.012}  # by width; a detector loses about this share of its mAP
LEAST_LOSS = 0.004


def allocate(costs: Sequence[np.ndarray], columns: Sequence[int], bits: int, room: float) -> list[np.ndarray]:
    """Each row's width. `costs` holds, for each matrix, each row's loss from an error as large as its weights.

    Bits go where they save the most loss for their storage, until little loss is left or `room` bits are added.
    """
    counts = [len(each) for each in costs]
    sizes, widths = np.repeat(columns, counts), np.full(sum(counts), bits)
    losses = np.concatenate(costs) * TERNARY_ERROR * ERROR_A_BIT ** (bits - 2)
    while losses.sum() > TOLERATED_LOSS.get(bits, LEAST_LOSS):
        worth = losses / sizes * ((widths < MOST_BITS) & (sizes <= room))
        if not worth[row := worth.argmax()]:
            break
        widths[row], losses[row], room = widths[row] + 1, losses[row] * ERROR_A_BIT, room - sizes[row]
    return np.split(widths, np.cumsum(counts)[:-1])
