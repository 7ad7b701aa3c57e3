"""A Resample across strips. Columns are synapses; rows come from nearby strips, in lanes."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from hcompile.compiler import ir
from hcompile.targets.lava.bundle.network import Drive, Strips
from hcompile.targets.lava.netlist import matrix, mixed, total


class Lane(NamedTuple):
    """Slot `to` takes slot `origin` of the strip `ahead` steps later, with a weight for each strip."""

    ahead: int
    origin: int
    to: int
    weights: np.ndarray


class Lanes:
    def __init__(self, op: ir.Resample, source: ir.Grid, result: ir.Grid, strips: Strips) -> None:
        rows = matrix(ir.tap_matrix(op.row_index, op.row_weight, source[0]))
        self.columns = matrix(ir.tap_matrix(op.column_index, op.column_weight, source[1]))
        if not strips.whole_rows:
            rows, self.columns = matrix(sparse.kron(rows, self.columns, "csr")), matrix(np.ones((1, 1)))
        (in_strip, in_slot), (self.out_strip, self.out_slot) = strips.places(source), strips.places(result)
        self.in_slots, self.out_slots = int(in_slot.max()) + 1, int(self.out_slot.max()) + 1
        weights: dict[tuple[int, int, int], np.ndarray] = {}
        taps = rows.tocoo()
        for to, origin, weight in zip(taps.row, taps.col, taps.data, strict=True):
            key = (int(in_strip[origin] - self.out_strip[to]), int(in_slot[origin]), int(self.out_slot[to]))
            if key not in weights:
                weights[key] = np.zeros(strips.steps, np.int64)
            weights[key][self.out_strip[to]] = weight
        self.all = [Lane(*key, each) for key, each in weights.items()]

    def used_weights(self, lane: Lane) -> np.ndarray:
        """Those of the strips in which its slot carries a row."""
        return lane.weights[self.out_strip[self.out_slot == lane.to]]

    def steady(self, x: Drive, lanes: Iterable[Lane]) -> Drive:
        """The sum of lanes whose weight does not change."""
        taps = [(lane.ahead, lane.to, lane.origin, lane.weights[lane.weights != 0][0]) for lane in lanes]
        return self._read(x, taps, self.out_slots, self.columns)

    def copies(self, x: Drive, lanes: list[Lane]) -> Drive:
        """The row that each lane reads, one after another."""
        taps = [(lane.ahead, place, lane.origin, 1) for place, lane in enumerate(lanes)]
        return self._read(x, taps, len(lanes), sparse.identity(self.columns.shape[1]))

    def patterns(self, weights: list[np.ndarray]) -> np.ndarray:
        """A weight for each strip and each cell of `copies`."""
        return np.stack(weights, axis=1).repeat(self.columns.shape[1], axis=1)

    def gathered(self, copies: Drive, taps: Iterable[tuple[int, int, int]]) -> Drive:
        """Each tap adds a copy to a slot: (slot, copy, weight)."""
        rows = _from_taps(taps, (self.out_slots, copies.cells // self.columns.shape[1]))
        return mixed(copies, "cells", sparse.kron(rows, self.columns, "csr"))

    def _read(self, x: Drive, taps: list[tuple[int, int, int, int]], slots: int, columns: sparse.sparray) -> Drive:
        terms = [Drive((), slots * columns.shape[0], x.bias)]
        for ahead in dict.fromkeys(tap[0] for tap in taps):
            rows = _from_taps((tap[1:] for tap in taps if tap[0] == ahead), (slots, self.in_slots))
            term = mixed(x, "cells", sparse.kron(rows, columns, "csr"))
            terms.append(replace(term, synapses=tuple(replace(s, ahead=s.ahead + ahead) for s in term.synapses)))
        return total(terms)


def _from_taps(taps: Iterable[tuple[int, int, int]], shape: tuple[int, int]) -> sparse.csr_array:
    rows, columns, weights = zip(*taps, strict=True)
    return sparse.csr_array((weights, (rows, columns)), shape)
