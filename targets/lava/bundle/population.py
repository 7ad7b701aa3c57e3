"""All the neurons of one kind with the connections into them, as a Process made of stock processes."""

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

from .discovery import isolate
from .network import Layer
from .wiring import Group, biases, blocks_into, connections_into, expand, sources

NEURONS = {
    "linear": GradedVec,
    "relu": GradedReluVec,
    "gate": GradedReluVec,
    "product": ProdNeuron,
    "square": ProdNeuron,
}
MOST_SYNAPSES = 200_000_000  # the stock models take about 50 bytes for each


class Population(AbstractProcess):
    """spikes[t] = f(bias + the sum over its connections of weights @ source[t - 1] * 2^exponent, rounded down)

    f is the identity, a ReLU, a gate that fires above 0, a square, or the product of two such sums. There is a port
    `in_<group>` for each group of another kind that it hears, and `out_<group>` for each of its own that is heard.
    """

    def __init__(self, kind: str, homes: dict[Layer, Group]) -> None:
        own = [layer for layer in homes if layer.kind == kind]
        heard_outside = {source for layer in homes if layer.kind != kind for source in sources(layer)}
        self.heard = list(dict.fromkeys(homes[x] for layer in own for x in sources(layer) if x.kind != kind))
        self.sent = list(dict.fromkeys(homes[layer] for layer in own if layer.name or layer in heard_outside))
        super().__init__(own=own, homes=homes, heard=self.heard, sent=self.sent)
        for group in self.heard:
            setattr(self, f"in_{group.name}", InPort(shape=(group.size,)))
        for group in self.sent:
            setattr(self, f"out_{group.name}", OutPort(shape=(group.size,)))


@implements(proc=Population, protocol=LoihiProtocol)
class StockPopulation(AbstractSubProcessModel):
    def __init__(self, process: Population) -> None:
        own, homes = process.proc_params["own"], process.proc_params["homes"]
        if (count := sum(block.synapses for layer in own for block in blocks_into(layer))) > MOST_SYNAPSES:
            raise MemoryError(
                f"{count:,} synapses are too many for Lava's stock models; use the vectorised ones, or more time steps"
            )
        neurons = {
            group: self.keep(NEURONS[group.kind](shape=(group.size,), vth=0))
            for group in dict.fromkeys(homes[layer] for layer in own)
        }
        senders = {group: getattr(process, f"in_{group.name}") for group in process.heard}
        senders |= {group: each.s_out for group, each in neurons.items()}
        for group in process.sent:
            senders[group].connect(getattr(process, f"out_{group.name}"))
        for group, each in neurons.items():
            ports = each.in_ports.members
            dendrites = [ports] if group.kind == "square" else [[port] for port in ports]
            for number, dendrite in enumerate(dendrites):
                if (bias := biases(group, number)).any():
                    self.keep(RingBuffer(data=bias[:, None])).s_out.connect(dendrite)
            for route, blocks in connections_into(group, homes).items():
                doubling = int(route.sign == "MIXED")  # mixed-sign weights lose their low bit
                weights = expand(route, blocks)
                weights.data <<= doubling
                synapses = Sparse(
                    weights=weights,
                    weight_exp=route.exponent - doubling,
                    sign_mode=SignMode[route.sign],
                    num_message_bits=0 if blocks[0].source.one_bit else 24,  # 0 reads any spike as 1
                )
                senders[route.source].connect(self.keep(synapses).s_in)
                synapses.a_out.connect(dendrites[route.dendrite])

    def keep(self, part: AbstractProcess) -> AbstractProcess:
        """Lava finds sub-processes among a model's attributes."""
        setattr(self, f"part{len(vars(self))}", part)
        return part


isolate(Population, StockPopulation)
