"""The loss as a quadratic in the error of a row's weights, given that its bias makes up for the mean."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from hcompile.quantize.objective import TINY
from hcompile.quantize.tuning.curvature import Curvature

DAMPING = 0.2  # of the mean diagonal. New images differ from these, and coarse weights cannot follow fine detail
PLAIN_SHARE = 0.3  # of the shared Hessian is from all locations alike, where an error may make a false detection
FLATTENING = 0.75
OWN_LOCATIONS = 1000
PRIOR_LOCATIONS = 10  # a row with as few as these has half of its Hessian from the other rows
MOST_FLOATS = 2**28  # of all rows' Hessians


def affords_by_row(shapes: Iterable[Sequence[int]]) -> bool:
    """Whether a model with these matrices is small enough for each row to have a Hessian."""
    return sum(rows * columns**2 for rows, columns in shapes) <= MOST_FLOATS


class Hessians:
    """Each is up to a factor. A row that matters at few locations, as a class does, has one of its own."""

    def __init__(self, curvature: Curvature) -> None:
        self.inputs, slopes, counts = curvature
        # A few locations hold most of it. Flatter weights take in those like them, as new images will.
        squares = (slopes.square() / counts[:, None]).pow_(FLATTENING).mul_(counts[:, None]).add_(TINY)
        by_location = squares.sum(1)
        weights = torch.lerp(by_location / by_location.sum(), counts / counts.sum(), PLAIN_SHARE)
        self.mean, self.covariance = _moments(self.inputs, weights)
        self.damping = torch.eye(len(self.mean)) * (DAMPING * float(self.covariance.diagonal().mean()) or 1)
        self.shared = self.covariance + self.damping
        shares = (squares / squares.sum(0)).T.contiguous()
        self.weights, self.locations = shares.topk(min(OWN_LOCATIONS, shares.shape[1]), sorted=False)
        self.own_share = self.weights.sum(1) / (1 + PRIOR_LOCATIONS * shares.square().sum(1))

    def of_row(self, row: int) -> tuple[Tensor, Tensor]:
        """The mean input where the row matters, and its Hessian."""
        mean, covariance = _moments(self.inputs[self.locations[row]], self.weights[row])
        share, apart = float(self.own_share[row]), mean - self.mean
        mixed = torch.lerp(self.covariance, covariance, share).addr_(apart, apart, alpha=share * (1 - share))
        return self.mean + share * apart, mixed.add_(self.damping)


def _moments(inputs: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    weights = weights / weights.sum()
    mean = weights @ inputs
    centred = (inputs - mean).mul_(weights.sqrt()[:, None]).numpy()
    return mean, torch.from_numpy(centred.T @ centred)  # numpy sees the symmetry, and does half the work
