"""The integers and the step of each row that leave the least loss, under a Hessian for each row or one for all."""

import numpy as np
import torch
from torch import Tensor

from hcompile.quantize.weights import row_peaks

CLIPPED = torch.logspace(0, -1, 24)  # where a row's range may end, as a share of its largest weight
HEADROOM = 1.1  # for the errors that are passed on
REFINED_SHARE = 0.25  # of a row's weights may move after the first pass


class Search:
    def __init__(self, hessians: Tensor) -> None:
        """[rows or 1, columns, columns]"""
        self.order = hessians.diagonal(dim1=1, dim2=2).mean(0).argsort()
        self.hessians = hessians[:, self.order][:, :, self.order]
        lower = torch.linalg.cholesky(self.hessians)
        self.feedback = (lower / lower.diagonal(dim1=1, dim2=2)[:, None]).mT.contiguous().numpy()

    def __call__(self, weight: Tensor, bits: Tensor, free: Tensor) -> tuple[Tensor, Tensor]:
        """Integers and steps. `bits` runs over the rows. A weight that is not `free` becomes zero."""
        weight, free, limit = weight[:, self.order], free[:, self.order], 2.0 ** (bits - 1) - 1
        steps = self._steps(weight, limit)
        wanted, bounds = weight / steps[:, None], free * limit[:, None]
        integers = self._refined(wanted, self._first_pass(wanted, bounds), bounds)
        # The row keeps its spread. Least squares would shrink it, and with it the highest scores.
        gain = ((self._times(wanted) * wanted).sum(1) / (self._times(integers) * integers).sum(1)).sqrt()
        return integers[:, self.order.argsort()], steps * torch.where(integers.any(1), gain, 1)

    def _steps(self, weight: Tensor, limit: Tensor) -> Tensor:
        """Those that suit rounding to the nearest."""
        diagonal, limit = self.hessians.diagonal(dim1=1, dim2=2), limit[:, None]
        tried = torch.from_numpy(row_peaks(weight.numpy())) * CLIPPED[:, None] / limit.T
        errors = ((weight / x[:, None]).round().clamp(-limit, limit) * x[:, None] - weight for x in tried)
        best = torch.stack([(error.square() * diagonal).sum(1) for error in errors]).argmin(0)
        return tried[best, torch.arange(len(weight))] * HEADROOM

    def _first_pass(self, wanted: Tensor, bounds: Tensor) -> Tensor:
        """GPTQ, as Babai's nearest plane: from the steepest column down, each makes up for the errors so far."""
        exact, limits = wanted.numpy(), bounds.numpy()
        errors = np.zeros_like(exact)
        for column in reversed(range(exact.shape[1])):
            aim = exact[:, column] + (errors[:, None, column:] @ self.feedback[:, column, column:, None])[:, 0, 0]
            errors[:, column] = exact[:, column] - np.rint(aim).clip(-limits[:, column], limits[:, column])
        return (wanted - torch.from_numpy(errors)).round()

    def _refined(self, wanted: Tensor, integers: Tensor, bounds: Tensor) -> Tensor:
        """Coordinate descent: each row makes its best single change, again and again."""
        hessians, rows = self.hessians.expand(len(wanted), -1, -1), torch.arange(len(wanted))
        diagonal, pull = hessians.diagonal(dim1=1, dim2=2).contiguous(), self._times(wanted - integers)
        for _ in range(int(REFINED_SHARE * wanted.shape[1]) + 1):
            moves = (integers + pull / diagonal).round().clamp(-bounds, bounds) - integers
            gains, columns = (moves * (2 * pull - moves * diagonal)).max(1)
            if gains.max() <= 0:
                break
            move = moves[rows, columns] * (gains > 0)
            integers[rows, columns] += move
            pull -= move[:, None] * hessians[rows, columns]
        return integers

    def _times(self, rows: Tensor) -> Tensor:
        return rows @ self.hessians[0] if len(self.hessians) == 1 else (rows[:, None] @ self.hessians)[:, 0]
