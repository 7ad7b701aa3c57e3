"""Optimal Brain Surgeon: drop the weights that the rest of their row can best make up for, and make up for them."""

import torch
from torch import Tensor

from hcompile.quantize.tuning.curvature import Curvature
from hcompile.quantize.tuning.hessians import Hessians


class PrunedMatrix:
    """`weight` is changed in place. Biases are left alone, so the weights make up for the mean error too."""

    def __init__(self, weight: Tensor, curvature: Curvature, by_row: bool) -> None:
        self.weight, self.original, hessians = weight, weight.clone(), Hessians(curvature)
        self.harm, self.coupling = curvature.harm(), curvature.coupling().float()
        shared = torch.addr(hessians.shared, hessians.mean, hessians.mean)
        own = (hessians.of_row(row) if by_row else None for row in range(len(weight)))
        self.hessians = [each[1].addr_(each[0], each[0]) if each else shared for each in own]

    def refit(self) -> Tensor:
        """Moves the nonzero weights to where they leave the least loss. Gives what dropping each would then add."""
        costs = torch.zeros_like(self.weight)
        for row, hessian in enumerate(self.hessians):
            kept = self.weight[row].nonzero()[:, 0]
            aim = self.weight[row] + self.coupling[row] @ (self.original - self.weight) / self.coupling[row, row]
            rows = hessian[kept]
            inverse = torch.cholesky_inverse(torch.linalg.cholesky(rows[:, kept]))
            self.weight[row, kept] += inverse @ (rows @ (aim - self.weight[row]))
            costs[row, kept] = self.harm[row] * self.weight[row, kept].square() / inverse.diagonal()
        return costs
