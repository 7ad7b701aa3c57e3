"""Neurons of one kind with the connections into them, as a Process made of stock processes."""

from typing import Any

import numpy as np
from lava.magma.core.decorator import implements
from lava.magma.core.model.sub.model import AbstractSubProcessModel
from lava.magma.core.process.ports.ports import InPort, OutPort
from lava.magma.core.process.process import AbstractProcess
from lava.magma.core.sync.protocols.loihi_protocol import LoihiProtocol
from lava.proc.graded.process import GradedReluVec, GradedVec
from lava.proc.io.source import RingBuffer
from lava.proc.prodneuron.process import ProdNeuron
from lava.proc.sparse.process import Sparse
from lava.utils.weightutils import SignMode
from scipy import sparse

from .discovery import isolate
from .streams import Streams

NEURONS = {"linear": GradedVec, "relu": GradedReluVec, "gate": GradedReluVec, "product": ProdNeuron}
MOST_SOURCES = 12


class Population(AbstractProcess):
    """s_out[t] = f(bias + the sum over its connections of weights @ source[t - 1] * 2^exponent, rounded down)

    f is the identity, a ReLU, or the product of two such sums. A connection reads a gate's spikes as 0 or 1.
    Port `in<k>` is for the population `sources[k]`; the connections from its own neurons stay inside.
    """

    def __init__(self, streams: Streams, key: str) -> None:
        connections = [each for each in streams.layout["connections"] if each["target"] == key]
        self.sources = list(dict.fromkeys(each["source"] for each in connections if each["source"] != key))
        super().__init__(streams=streams, key=key, connections=connections, sources=self.sources)
        sizes = {name: population["size"] for name, population in streams.layout["populations"].items()}
        for number in range(MOST_SOURCES):
            setattr(self, f"in{number}", InPort(shape=(sizes[self.sources[number]] if self.sources[number:] else 1,)))
        self.s_out = OutPort(shape=(sizes[key],))


def biases(streams: Streams, key: str) -> np.ndarray:
    population = streams.layout["populations"][key]
    values = np.zeros(population["size"], np.int32)
    for each in population["inputs"]:
        tiled = np.tile(streams.arrays[each["values"]], each["cells"])
        values[each["start"] : each["start"] + len(tiled)] = tiled
    return values


@implements(proc=Population, protocol=LoihiProtocol)
class StockPopulation(AbstractSubProcessModel):
    def __init__(self, process: Population) -> None:
        streams, key = process.proc_params["streams"], process.proc_params["key"]
        populations = streams.layout["populations"]
        kind, size = populations[key]["kind"], populations[key]["size"]
        self.neurons = NEURONS[kind](shape=(size,), vth=0)
        self.neurons.s_out.connect(process.s_out)
        dendrites = (self.neurons.a_in1, self.neurons.a_in2) if kind == "product" else (self.neurons.a_in,)
        if populations[key]["inputs"]:
            self.bias = RingBuffer(data=biases(streams, key)[:, None])
            self.bias.s_out.connect(self.neurons.a_in)
        senders = {source: getattr(process, f"in{number}") for number, source in enumerate(process.sources)}
        for number, connection in enumerate(process.proc_params["connections"]):
            source = populations[connection["source"]]
            doubling = int(connection["sign"] == "MIXED")  # mixed-sign weights lose their low bit
            synapses = Sparse(
                weights=_weights(streams, connection["blocks"], (size, source["size"]), 1 + doubling),
                weight_exp=connection["exponent"] - doubling,
                sign_mode=SignMode[connection["sign"]],
                num_message_bits=0 if source["kind"] == "gate" else 24,
            )
            setattr(self, f"connection{number}", synapses)  # Lava finds sub-processes among the attributes
            senders.get(connection["source"], self.neurons.s_out).connect(synapses.s_in)
            synapses.a_out.connect(dendrites[connection["port"]])


def _weights(streams: Streams, blocks: list[dict[str, Any]], shape: tuple[int, int], gain: int) -> sparse.csr_matrix:
    """Each block is the Kronecker product of a matrix over cells and one over channels."""
    parts = []
    for block in blocks:
        cells, channels = (streams.arrays[block[factor]["entries"]] for factor in ("cells", "channels"))
        outputs, inputs = block["channels"]["shape"]
        rows = np.add.outer(block["row"] + cells[0] * outputs, channels[0])
        columns = np.add.outer(block["column"] + cells[1] * inputs, channels[1])
        parts.append([part.ravel() for part in (np.outer(cells[2] * gain, channels[2]), rows, columns)])
    values, rows, columns = map(np.concatenate, zip(*parts, strict=True))
    return sparse.csr_matrix((values, (rows, columns)), shape)


isolate(Population, StockPopulation)
