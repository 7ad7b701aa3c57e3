"""The head's neurons and connections, as a Process made of stock processes."""

from functools import partial

from lava.magma.core.decorator import implements
from lava.magma.core.model.sub.model import AbstractSubProcessModel
from lava.magma.core.process.ports.ports import InPort, OutPort
from lava.magma.core.process.process import AbstractProcess
from lava.magma.core.sync.protocols.loihi_protocol import LoihiProtocol
from lava.proc.graded.process import GradedReluVec, GradedVec
from lava.proc.lif.process import LIF
from lava.proc.prodneuron.process import ProdNeuron
from lava.proc.sparse.process import Sparse
from lava.utils.weightutils import SignMode

from .discovery import isolate
from .network import Network
from .wiring import blocks_into, connections_into, expand, group_layers

NEURONS = {
    "constant": partial(LIF, bias_mant=1),  # with a threshold of 0, it fires at every step
    "linear": GradedVec,
    "relu": GradedReluVec,
    "gate": GradedReluVec,
    "product": ProdNeuron,
    "square": ProdNeuron,
}
SPIKE_BITS = 24
MOST_SYNAPSES = 200_000_000  # the stock models take about 50 bytes for each


class Population(AbstractProcess):
    """spikes[t] = f(the sum over a group's connections of weights @ source[t - 1] * 2^exponent, rounded down)

    f is the identity, a ReLU, a gate that fires above 0, a square, or the product of two such sums. Each of the head's
    ports has one here, named `in_<port>` or `out_<port>`.
    """

    def __init__(self, network: Network) -> None:
        homes = group_layers(network)
        named = dict.fromkeys(group for layer, group in homes.items() if layer.name)
        self.heard, self.sent = [x for x in named if x.kind == "port"], [x for x in named if x.kind != "port"]
        super().__init__(network=network, homes=homes, heard=self.heard, sent=self.sent)
        for group in self.heard:
            setattr(self, f"in_{group.name}", InPort(shape=(group.size,)))
        for group in self.sent:
            setattr(self, f"out_{group.name}", OutPort(shape=(group.size,)))


@implements(proc=Population, protocol=LoihiProtocol)
class StockPopulation(AbstractSubProcessModel):
    def __init__(self, process: Population) -> None:
        homes = process.proc_params["homes"]
        if (count := sum(block.synapses for layer in homes for block in blocks_into(layer))) > MOST_SYNAPSES:
            raise MemoryError(
                f"{count:,} synapses are too many for Lava's stock models; use the vectorised ones, or more time steps"
            )
        neurons = {
            group: keep(self, NEURONS[group.kind](shape=(group.size,), vth=0))
            for group in dict.fromkeys(homes.values())
            if group.kind != "port"
        }
        senders = {group: getattr(process, f"in_{group.name}") for group in process.heard}
        senders |= {group: each.s_out for group, each in neurons.items()}
        for group in process.sent:
            senders[group].connect(getattr(process, f"out_{group.name}"))
        for group, each in neurons.items():
            ports = each.in_ports.members
            dendrites = [ports] if group.kind == "square" else [[port] for port in ports]
            for route, blocks in connections_into(group, homes).items():
                doubling = int(route.sign == "MIXED")  # mixed-sign weights lose their low bit
                weights = expand(route, blocks)
                weights.data <<= doubling
                synapses = Sparse(
                    weights=weights,
                    weight_exp=route.exponent - doubling,
                    sign_mode=SignMode[route.sign],
                    num_message_bits=0 if blocks[0].source.one_bit else SPIKE_BITS,  # 0 reads any spike as 1
                )
                senders[route.source].connect(keep(self, synapses).s_in)
                synapses.a_out.connect(dendrites[route.dendrite])


def keep(model: AbstractSubProcessModel, part: AbstractProcess) -> AbstractProcess:
    """Lava finds sub-processes among a model's attributes."""
    setattr(model, f"part{len(vars(model))}", part)
    return part


isolate(Population, StockPopulation)
