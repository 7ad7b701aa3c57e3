"""One time step of some layers in numpy. Synapses are applied factor by factor, without expanding them."""

from collections.abc import Callable, Iterable, Mapping
from functools import reduce

import numpy as np
from scipy import sparse

from .network import Drive, Layer, Network, Synapses, largest_gain

Spikes = Mapping[Layer, np.ndarray]
Stage = Callable[[np.ndarray], np.ndarray]

DENSE_ENOUGH = 0.02  # the share of weights from which BLAS beats a sparse product


class Neurons:
    """The layers that have drives. No array that they return is changed afterwards.

    No output depends on what a layer sends between images, so it is silent then. That spares a deep network most of its
    work while an image makes its way through.
    """

    def __init__(self, network: Network) -> None:
        driven = [layer for layer in network.layers if layer.drives]
        self.relays = relays_of(network)
        self.dendrites = {layer: list(map(Dendrite, layer.drives)) for layer in driven if layer not in self.relays}
        self.silence = silence(self.dendrites)
        self.flags, self.steps = [port.flag for port in network.inputs if port.flag], network.strips.steps
        self.ages: list[int] = []  # of the images under way, in steps
        self.last_age = max(layer.latency for layer in driven) + self.steps

    def fire(self, last: Spikes) -> dict[Layer, np.ndarray]:
        """What each layer sends, given what their sources sent a step before."""
        begun = [0] * any(last[flag].any() for flag in self.flags)
        self.ages = [age + 1 for age in self.ages + begun if age < self.last_age]
        busy = {0}.union(*(range(age - self.steps + 1, age + 1) for age in self.ages))  # the constant's latency is 0
        spikes = self.silence | {layer: last[source] for layer, source in self.relays.items()}
        for layer, dendrites in self.dendrites.items():
            if self.flags and layer.latency not in busy:
                continue
            sent = dendrites[0](last)
            if layer.kind == "relu":
                sent = np.maximum(sent, np.zeros(layer.shape[2], np.int32))  # numpy is slower against a scalar
            elif layer.kind == "gate" and sent.dtype != bool:
                sent = sent > 0
            elif layer.kind == "product":
                sent = sent * dendrites[1](last)
            elif layer.kind == "square":
                sent = sent * sent
            spikes[layer] = sent if layer.kind == "gate" else sent.astype(np.int32, copy=False)
        return spikes


def relays_of(network: Network) -> dict[Layer, Layer]:
    """The layers that only repeat another, a step later."""
    return {each: each.drives[0].synapses[0].source for each in network.layers if each.drives and _is_relay(each)}


def _is_relay(layer: Layer) -> bool:
    if len(synapses := layer.drives[0].synapses) != 1 or layer.is_biased or synapses[0].shift:
        return False
    same = layer.kind == ("gate" if synapses[0].source.one_bit else "linear")
    return same and all(map(_is_identity, synapses[0].factors))


def silence(layers: Iterable[Layer]) -> dict[Layer, np.ndarray]:
    return {layer: np.zeros(layer.shape, bool if layer.one_bit else np.int32) for layer in layers}


class Dendrite:
    """A drive's sum, which wraps in 32 bits as Lava's does."""

    def __init__(self, drive: Drive) -> None:
        self.shape = drive.shape
        self.bias = [drive.bias[:, None].astype(np.int32)] if drive.bias.any() or not drive.synapses else []
        # Wires that get the same current, but for its sign, have it worked out once.
        self.branches: dict[tuple[int, ...], list[tuple[list[Layer], list[Stage]]]] = {}
        for bundle in _bundles(drive.synapses):
            signs, wires = _shared_row(_side_by_side([each.wires for each in bundle]))
            self.branches.setdefault(signs, []).append(([each.source for each in bundle], _stages(bundle[0], wires)))

    def __call__(self, last: Spikes) -> np.ndarray:
        terms = []
        for signs, branch in self.branches.items():
            total = reduce(_add, (_through([last[each] for each in sources], stages) for sources, stages in branch))
            terms.append(total * np.array(signs, np.int32)[:, None, None] if -1 in signs else total)
        total = reduce(_add, terms + self.bias)
        return total if total.shape == self.shape else np.broadcast_to(total, self.shape)


def _bundles(synapses: Iterable[Synapses]) -> Iterable[list[Synapses]]:
    """One-bit sources that differ only in their wires' weights are read as one, such as the digits of a number."""
    bundles: dict[object, list[Synapses]] = {}
    for each in synapses:
        parts = ((x.shape, x.indptr.tobytes(), x.indices.tobytes(), x.data.tobytes()) for x in each.factors[1:])
        bundles.setdefault(tuple(parts) if each.source.one_bit else each, []).append(each)
    return bundles.values()


def _side_by_side(matrices: list[sparse.csr_array]) -> sparse.csr_array:
    return sparse.csr_array(sparse.hstack(matrices)) if matrices[1:] else matrices[0]


def _through(sources: list[np.ndarray], stages: list[Stage]) -> np.ndarray:
    x = np.concatenate(sources) if sources[1:] else sources[0]
    for stage in stages:
        x = stage(x)
    return x


def _add(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.add(first, second, dtype=np.int32)


def _shared_row(wires: sparse.csr_array) -> tuple[tuple[int, ...], sparse.csr_array]:
    """The signs by which each row is the first, and that row; or no signs and the whole matrix."""
    if (np.diff(wires.indptr) == wires.indptr[1]).all() and not _is_identity(wires):
        rows = wires.toarray()
        same = (rows == rows[0]).all(axis=1)
        if (same | (rows == -rows[0]).all(axis=1)).all():
            signs = np.where(same, 1, -1)
            return tuple(signs.tolist()) if not same.all() else (), sparse.csr_array(rows[:1])
    return (), wires


def _stages(synapses: Synapses, wires: sparse.csr_array) -> list[Stage]:
    """From [wires, cells, channels] of the source to those of the target, where 1 may stand for all."""
    stages: list[Stage] = []
    bound = float(synapses.source.magnitude)
    factors = {0: wires, 1: synapses.cells, 2: synapses.channels}
    for axis, matrix in sorted(factors.items(), key=lambda each: each[1].shape[0] / each[1].shape[1]):
        bound *= largest_gain(matrix)
        if not _is_identity(matrix):
            stages.append(_along(axis, matrix, bound))
    return [*stages, lambda x: x >> synapses.shift] if synapses.shift else stages


def _is_identity(matrix: sparse.csr_array) -> bool:
    size = matrix.shape[0]
    return matrix.shape[1] == size == matrix.nnz and bool((matrix.diagonal() == 1).all())


def _along(axis: int, matrix: sparse.csr_array, bound: float) -> Stage:
    """The matrix applied to one axis. No sum that is ever read exceeds `bound`."""
    rows, columns = matrix.shape
    weights = matrix.astype(np.int32)
    if (np.diff(matrix.indptr) == 1).all():
        return _picking(axis, matrix.indices, weights.data)
    if matrix.nnz and 2 * len(used := np.unique(matrix.indices)) <= columns:
        pick, rest = _picking(axis, used, np.ones(1)), _along(axis, matrix[:, used], bound)
        return lambda x: rest(pick(x))
    if axis != 1 and matrix.nnz >= DENSE_ENOUGH * rows * columns and bound <= 2**53:
        floats = matrix.toarray().astype(np.float32 if bound <= 2**24 else np.float64)

        def by_blas(x: np.ndarray) -> np.ndarray:
            x = x.astype(floats.dtype)
            if axis:
                sums = (x.reshape(-1, columns) @ floats.T).reshape(*x.shape[:2], rows)
            else:
                sums = (floats @ x.reshape(columns, -1)).reshape(rows, *x.shape[1:])
            return (sums if bound < 2**31 else sums.astype(np.int64)).astype(np.int32)

        return _ignoring_overflow(by_blas)

    def by_entries(x: np.ndarray) -> np.ndarray:
        x = x.swapaxes(0, axis)
        return (weights @ x.reshape(columns, -1)).reshape(rows, *x.shape[1:]).swapaxes(0, axis)

    return by_entries


def _ignoring_overflow(stage: Stage) -> Stage:
    """Cells that carry no location hold any number at all."""
    return np.errstate(invalid="ignore")(stage)


def _picking(axis: int, index: np.ndarray, gains: np.ndarray) -> Stage:
    """For a matrix with one weight in each row."""
    run = slice(int(index[0]), int(index[-1]) + 1)
    is_run = (np.diff(index) == 1).all() or (index == index[0]).all()
    gains = (gains[:1] if (gains == gains[0]).all() else gains).reshape(-1, *[1] * (2 - axis))
    plain = bool((gains == 1).all())

    def pick(x: np.ndarray) -> np.ndarray:
        picked = x[(*[slice(None)] * axis, run)] if is_run else x.take(index, axis)
        return picked if plain else picked * gains

    return pick
