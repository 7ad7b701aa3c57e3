"""A faster model of Population: one process, which applies each block by its two factors without expanding them."""

from collections.abc import Callable
from typing import Any

import numpy as np
from lava.magma.core.decorator import implements, requires, tag
from lava.magma.core.model.py.model import PyLoihiProcessModel
from lava.magma.core.model.py.ports import PyInPort, PyOutPort
from lava.magma.core.model.py.type import LavaPyType
from lava.magma.core.resources import CPU
from lava.magma.core.sync.protocols.loihi_protocol import LoihiProtocol
from scipy import sparse

from .population import MOST_SOURCES, Population, biases
from .streams import Streams

Factor = Callable[[np.ndarray], np.ndarray]


@implements(proc=Population, protocol=LoihiProtocol)
@requires(CPU)
@tag("fixed_pt")
class VectorisedPopulation(PyLoihiProcessModel):
    s_out = LavaPyType(PyOutPort.VEC_DENSE, np.int32)

    def __init__(self, proc_params: Any) -> None:
        super().__init__(proc_params)
        streams, self.key, self.sources = (proc_params[name] for name in ("streams", "key", "sources"))
        populations = streams.layout["populations"]
        self.kind, size = populations[self.key]["kind"], populations[self.key]["size"]
        self.gates = {name for name in self.sources if populations[name]["kind"] == "gate"}
        self.arrived, self.arriving = np.zeros((2, 1 + (self.kind == "product"), size), np.int32)
        bias, started = biases(streams, self.key), set()
        self.blocks = []
        for connection in proc_params["connections"]:
            for block in connection["blocks"]:
                place = (connection["port"], block["row"])
                self.blocks.append(_Block(streams, connection, block, None if place in started else bias))
                started.add(place)

    def run_spk(self) -> None:
        spikes = self.arrived[0]
        if self.kind == "product":
            np.multiply(spikes, self.arrived[1], out=spikes)
        elif self.kind != "linear":
            np.maximum(spikes, 0, out=spikes)
        self.s_out.send(spikes)
        messages = {self.key: spikes}
        for number, name in enumerate(self.sources):
            message = getattr(self, f"in{number}").csp_ports[0].recv()  # the port itself would copy it once more
            messages[name] = message != 0 if name in self.gates else message
        for block in self.blocks:
            block.deliver(messages[block.source], self.arriving[block.port])
        self.arrived, self.arriving = self.arriving, self.arrived


for _number in range(MOST_SOURCES):
    setattr(VectorisedPopulation, f"in{_number}", LavaPyType(PyInPort.VEC_DENSE, np.int32))


class _Block:
    """The first block into a layer brings its `bias`, and overwrites the last step's sum."""

    def __init__(
        self, streams: Streams, connection: dict[str, Any], block: dict[str, Any], bias: np.ndarray | None
    ) -> None:
        self.source, self.port, exponent = connection["source"], connection["port"], connection["exponent"]
        cells, channels = (streams.matrix(block[factor]) for factor in ("cells", "channels"))
        self.reads = slice(block["column"], block["column"] + cells.shape[1] * channels.shape[1])
        self.writes = slice(block["row"], block["row"] + cells.shape[0] * channels.shape[0])
        self.width, self.shift = channels.shape[1], max(-exponent, 0)
        self.over_channels, self.over_cells = _over_channels(channels * 2 ** max(exponent, 0)), _over_cells(cells)
        self.shape, self.first = (cells.shape[0], channels.shape[0]), bias is not None
        self.bias = None if bias is None or not bias[self.writes].any() else bias[self.writes][: channels.shape[0]]

    def deliver(self, message: np.ndarray, sums: np.ndarray) -> None:
        current = self.over_cells(self.over_channels(message[self.reads].reshape(-1, self.width)))
        if self.shift:  # a connection that shifts has one synapse a neuron, so its blocks can shift apart
            current = current >> self.shift
        layer = sums[self.writes].reshape(self.shape)
        if not self.first:
            layer += current
        elif self.bias is None:
            layer[...] = current
        else:
            np.add(current, self.bias, out=layer)


def _over_cells(matrix: sparse.csr_matrix) -> Factor:
    if matrix.shape[0] == matrix.shape[1] and not (matrix - sparse.identity(matrix.shape[0])).count_nonzero():
        return lambda x: x
    return matrix.dot


def _over_channels(matrix: sparse.csr_matrix) -> Factor:
    counts = np.diff(matrix.indptr)
    if counts.max() > 2 or counts.min() < counts.max() or not counts.max():
        dense = matrix.toarray().T
        reach = int(np.abs(dense).sum(axis=0).max())
        as_single, as_double = dense.astype(np.float32), dense.astype(np.float64)

        def product(x: np.ndarray) -> np.ndarray:
            # BLAS, in the narrowest float that is exact for this message.
            peak = 1 if x.dtype == bool else max(int(x.max()), -int(x.min()))
            weights = as_single if peak * reach <= 2**24 else as_double
            return (x.astype(weights.dtype) @ weights).astype(np.int64).astype(np.int32)

        return product
    columns, gains = (each.reshape(len(counts), -1).T for each in (matrix.indices, matrix.data))
    terms = [
        (_gather(index), None if (gain == 1).all() else gain.copy()) for index, gain in zip(columns, gains, strict=True)
    ]

    def few_terms(x: np.ndarray) -> np.ndarray:
        first, *rest = (gather(x) if gain is None else gather(x) * gain for gather, gain in terms)
        return sum(rest, first.astype(np.int32, copy=False))

    return few_terms


def _gather(index: np.ndarray) -> Factor:
    """x[:, index], as a view or as block copies where it can be."""
    start, stop = int(index.min()), int(index.max()) + 1
    copies, run = len(index) // (stop - start), np.arange(start, stop)
    if len(run) == 1 or np.array_equal(index, run):
        return lambda x: x[:, start:stop]
    if np.array_equal(index, np.tile(run, copies)):
        return lambda x: np.concatenate([x[:, start:stop]] * copies, axis=1)
    if np.array_equal(index, np.repeat(run, copies)):
        return lambda x: x[:, start:stop].repeat(copies, axis=1)
    return lambda x: x.take(index, axis=1)
