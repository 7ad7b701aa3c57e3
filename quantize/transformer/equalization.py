"""Changes of basis that leave a transformer's function as it is, and its values easier to round.

Rounding adds the same noise to each channel of a token. That costs least where each channel is as large as it is
sensitive, which is equalization, and where none is an outlier, which a rotation sees to.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.fft
import scipy.linalg
import torch
from torch import Tensor

from hcompile.compiler import ir
from hcompile.compiler.ir.floatgraph import FloatBuilder
from hcompile.quantize.lowering.attention import SCORE_STEP
from hcompile.quantize.transformer.statistics import TINY, Moments, Site
from hcompile.quantize.transformer.structure import PlainAttention
from hcompile.quantize.transformer.values import power_above

HADAMARD, SMALLEST_HADAMARD = 64, 4  # channels
USUAL_GAIN, MOST_GAIN = 24, 63  # gains that run are whole numbers, and so exact
DAMPING = 1e-3
HEAD_GAIN_RANGE, MOST_HEAD_GAIN = 4, 32


@dataclass(frozen=True, eq=False)
class Basis:
    """y = blocks @ (gains * (x - centre)), with one square block for each run of channels."""

    centre: np.ndarray
    gains: np.ndarray
    blocks: np.ndarray  # [runs, size, size], or one for all runs

    def times(self, x: Tensor) -> Tensor:
        """Of each row, without the centre."""
        return _by_blocks(x * x.new_tensor(self.gains), self.blocks)

    def undone_by(self, weight: Tensor) -> Tensor:
        """The matrix that gives of y what `weight` gives of x - centre."""
        return _by_blocks(weight / weight.new_tensor(self.gains), self._inverses.swapaxes(1, 2))

    @cached_property
    def _inverses(self) -> np.ndarray:
        return np.linalg.inv(self.blocks)

    def after(self, op: ir.Dense) -> ir.Dense:
        """Folded into the matrix that makes x."""
        weight, bias = (self.times(torch.tensor(x)).numpy() for x in (op.weight.T, op.bias - self.centre))
        return ir.Dense(op.inputs, weight.T, bias)

    def run(self, new: FloatBuilder, x: ir.Value) -> ir.Value:
        x, (_, size, _) = new.sum([(self.gains, x)], -self.gains * self.centre), self.blocks.shape
        if size == 1:
            return x
        runs = len(self.gains) // size
        weight = np.tile(self.blocks[0], (runs, 1))
        return new.add(ir.Conv((x,), weight, np.zeros(runs * size), ir.POINTWISE, runs))


def _by_blocks(x: Tensor, blocks: np.ndarray) -> Tensor:
    runs = x.unflatten(-1, (-1, blocks.shape[1]))
    return torch.einsum("...rj,rij->...ri", runs, x.new_tensor(blocks).expand(runs.shape[-2], -1, -1)).flatten(-2)


def hadamard(channels: int) -> np.ndarray:
    """The largest that divides them, as one block. It takes only additions."""
    size = np.gcd(channels, HADAMARD)
    return scipy.linalg.hadamard(size if size >= SMALLEST_HADAMARD else 1, float)[None]


def matrix_basis(mean: np.ndarray, variance: np.ndarray, sensitivity: np.ndarray, is_rotated: bool) -> Basis:
    """For the input of matrices. Random signs keep what all channels share from gathering in one."""
    gains = (_damped(sensitivity) / _damped(variance)) ** 0.25
    gains = np.rint(gains / np.median(gains) * USUAL_GAIN).clip(1, MOST_GAIN)
    if is_rotated:
        return Basis(mean, gains, np.ones((1, 1, 1)))
    return Basis(mean, gains * np.random.default_rng(0).choice([-1, 1], len(gains)), hadamard(len(gains)))


def score_bases(
    attention: PlainAttention, value: ir.Value, moments: Mapping[Site, Moments], is_folded: bool
) -> tuple[Basis, Basis, np.ndarray]:
    """For queries and keys, and the gains that then give the same softmax. Only what is folded can be any matrix."""
    heads, (queries, keys) = len(attention.gains), (moments[Site(x, value)] for x in attention.operands[:2])
    of_queries, of_keys = (_head_blocks(x.covariance, heads) for x in (queries, keys))
    size = of_keys.shape[1]
    if is_folded:
        blocks, gains = _balancing(of_queries, of_keys), np.ones((heads, size))
        other_blocks = np.linalg.inv(blocks).swapaxes(1, 2)
    else:
        gains = _powers_of_two((of_keys.diagonal(0, 1, 2) / of_queries.diagonal(0, 1, 2)) ** 0.25)
        blocks = other_blocks = hadamard(size)
    first = Basis(np.zeros(heads * size), gains.ravel(), blocks)
    spreads = _head_traces(first.times(first.times(queries.covariance).T), heads)
    sensitivities = _head_traces(first.undone_by(first.undone_by(queries.sensitivity).T), heads)
    # All heads share a token's scale, so they are equalized too.
    by_head = (_damped(sensitivities) / _damped(spreads)) ** 0.25
    by_head = (by_head / np.median(by_head)).clip(1 / HEAD_GAIN_RANGE, HEAD_GAIN_RANGE)
    by_head = (by_head if is_folded else _powers_of_two(by_head))[:, None]
    wanted = attention.gains / by_head[:, 0] ** 2 / (1 if is_folded else blocks.shape[1])
    unit = SCORE_STEP * power_above(wanted.max() / SCORE_STEP / MOST_HEAD_GAIN)
    score_gains = np.ceil(wanted / unit) * unit if is_folded else wanted  # the queries make up the difference
    return (
        replace(first, gains=(gains * by_head * (wanted / score_gains)[:, None]).ravel()),
        Basis(keys.mean, (by_head / gains).ravel(), other_blocks),  # what all keys share changes no softmax
        score_gains,
    )


def value_basis(attention: PlainAttention, value: ir.Value, moments: Mapping[Site, Moments]) -> Basis:
    """An average commutes with it, so the matrices that read the attention can undo it."""
    heads, values, results = len(attention.gains), moments[Site(attention.values, value)], moments[Site(value)]
    blocks = _balancing(_head_blocks(values.covariance, heads), _head_blocks(results.sensitivity, heads))
    basis = Basis(values.mean, np.ones(len(values.mean)), blocks)
    spreads = _head_traces(basis.times(basis.times(values.covariance).T), heads)
    sensitivities = _head_traces(basis.undone_by(basis.undone_by(values.sensitivity).T), heads)
    by_head = (_damped(sensitivities) / _damped(spreads)) ** 0.25
    by_head /= np.sqrt(np.mean(_damped(spreads) * by_head**2))
    return replace(basis, blocks=blocks * by_head[:, None, None])


def _balancing(spread: np.ndarray, sensitivity: np.ndarray) -> np.ndarray:
    """For each head, an A with A spread A' = A^-T sensitivity A^-1, and whose rows are all alike in that."""
    root, inverse_root = _power(spread, 0.5), _power(spread, -0.5)
    mean = inverse_root @ _power(root @ sensitivity @ root, 0.5) @ inverse_root
    return scipy.fft.dct(_power(mean, 0.5), norm="ortho", axis=1)


def _power(matrices: np.ndarray, exponent: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrices)
    return vectors * values.clip(values[:, -1:] * 1e-12)[:, None] ** exponent @ vectors.swapaxes(1, 2)


def _head_blocks(moments: Tensor, heads: int) -> np.ndarray:
    """Damped, for the directions that calibration did not show."""
    blocks = moments.double().unflatten(0, (heads, -1)).unflatten(2, (heads, -1)).diagonal(0, 0, 2).permute(2, 0, 1)
    sizes = _damped(blocks.diagonal(0, 1, 2).mean(1).numpy())
    return blocks.numpy() + DAMPING * sizes[:, None, None] * np.eye(blocks.shape[1])


def _head_traces(moments: Tensor, heads: int) -> np.ndarray:
    return moments.diagonal().double().numpy().reshape(heads, -1).mean(axis=1)


def _damped(x: np.ndarray) -> np.ndarray:
    x = x.clip(0)
    return x + DAMPING * (np.median(x) or x.mean()) if x.max() > TINY else np.ones_like(x)


def _powers_of_two(x: np.ndarray) -> np.ndarray:
    return 2 ** np.rint(np.log2(x))
