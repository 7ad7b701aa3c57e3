"""A Resample or a Gather across strips: each cell takes its taps from nearby strips, in lanes."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from hcompile.compiler import ir
from hcompile.targets.lava.bundle.network import Drive, Strips, axis_places
from hcompile.targets.lava.netlist import mixed, total


@dataclass(frozen=True)
class Lanes:
    """In lane k, cell to[k] takes cell origin[k] of the strip ahead[k] steps later, with weights[k, strip]."""

    ahead: np.ndarray
    origin: np.ndarray
    to: np.ndarray
    weights: np.ndarray
    in_use: np.ndarray  # [cell, strip]: whether it carries a location

    def only(self, chosen: np.ndarray) -> "Lanes":
        return Lanes(self.ahead[chosen], self.origin[chosen], self.to[chosen], self.weights[chosen], self.in_use)

    def gains(self) -> np.ndarray:
        """What each lane's weights have in common: their greatest divisor, with the sign of the first."""
        first = self.weights[np.arange(len(self.weights)), (self.weights != 0).argmax(axis=1)]
        return np.gcd.reduce(np.abs(self.weights), axis=1) * np.sign(first)

    def is_steady(self, even_when_idle: bool) -> np.ndarray:
        return ((self.weights == self.gains()[:, None]) | ~(self.in_use[self.to] | even_when_idle)).all(axis=1)

    def by_weight(self) -> "Lanes":
        """A lane for each weight that a lane takes."""
        lanes, strips = np.nonzero(self.weights)
        lanes, weights = np.unique([lanes, self.weights[lanes, strips]], axis=1)
        split = self.only(lanes)
        return replace(split, weights=split.weights * (split.weights == weights[:, None]))

    def steady(self, x: Drive) -> Drive:
        """The sum of these lanes, if they are steady."""
        return _read(x, self.ahead, self.origin, self.to, self.gains(), len(self.in_use))

    def gated(self, x: Drive) -> tuple[Drive, np.ndarray, sparse.csr_array]:
        """Copies of cells, a clock [strip, copy] to multiply them by, and the matrix that then makes the lanes' sum."""
        gains = self.gains()
        numbers: dict[object, int] = {}
        patterns = self.weights // gains[:, None]
        keys = zip(self.ahead, self.origin, map(np.ndarray.tobytes, patterns), strict=True)
        copy = np.array([numbers.setdefault(key, len(numbers)) for key in keys])
        first, count = np.unique(copy, return_index=True)[1], len(numbers)
        copies = _read(x, self.ahead[first], self.origin[first], np.arange(count), np.ones(count), count)
        return copies, patterns[first].T, sparse.csr_array((gains, (self.to, copy)), (len(self.in_use), count))


def find_lanes(op: ir.Resample, source: ir.Grid, strips: Strips) -> Lanes:
    rows = _along_axis(ir.tap_matrix(op.row_index, op.row_weight, source[0]), strips.down)
    columns = _along_axis(ir.tap_matrix(op.column_index, op.column_weight, source[1]), strips.across)
    source_width = axis_places(source[1], strips.across)[1].max() + 1
    return Lanes(
        np.add.outer(rows.ahead * strips.across, columns.ahead).ravel(),
        np.add.outer(rows.origin * source_width, columns.origin).ravel(),
        np.add.outer(rows.to * len(columns.in_use), columns.to).ravel(),
        np.einsum("as,bt->abst", rows.weights, columns.weights).reshape(-1, strips.steps),
        np.kron(rows.in_use, columns.in_use),
    )


def gather_lanes(op: ir.Gather, source: ir.Grid, strips: Strips) -> Lanes:
    (to,) = np.nonzero(op.index.ravel() >= 0)
    outputs, inputs = (np.reshape(strips.places(grid), (2, -1)) for grid in (op.index.shape, source))
    return _lanes(outputs, inputs, to, op.index.ravel()[to], 1, strips.steps)


def _along_axis(taps: np.ndarray, steps: int) -> Lanes:
    outputs, inputs = (np.array(axis_places(side, steps)) for side in taps.shape)
    to, origin = np.nonzero(taps)
    return _lanes(outputs, inputs, to, origin, taps[to, origin], steps)


def _lanes(
    outputs: np.ndarray, inputs: np.ndarray, to: np.ndarray, origin: np.ndarray, taps: np.ndarray | int, steps: int
) -> Lanes:
    """`outputs` and `inputs` hold each place's strip and slot. Place `to[k]` takes `taps[k]` times `origin[k]`."""
    (out_strip, out_slot), (in_strip, in_slot) = outputs, inputs
    keys = np.array([in_strip[origin] - out_strip[to], in_slot[origin], out_slot[to]])
    (ahead, slot, to_slot), lane = np.unique(keys, axis=1, return_inverse=True)
    weights, in_use = np.zeros((len(ahead), steps), np.int64), np.zeros((out_slot.max() + 1, steps), bool)
    weights[lane.ravel(), out_strip[to]], in_use[out_slot, out_strip] = taps, True
    return Lanes(ahead, slot, to_slot, weights, in_use)


def _read(x: Drive, ahead: np.ndarray, origin: np.ndarray, to: np.ndarray, gains: np.ndarray, cells: int) -> Drive:
    """`x` has no bias."""
    terms = [Drive((), cells, x.bias)]
    for later in np.unique(ahead).tolist():
        taps = ahead == later
        term = mixed(x, "cells", sparse.csr_array((gains[taps], (to[taps], origin[taps])), (cells, x.cells)))
        terms.append(replace(term, synapses=tuple(replace(each, ahead=each.ahead + later) for each in term.synapses)))
    return total(terms)
