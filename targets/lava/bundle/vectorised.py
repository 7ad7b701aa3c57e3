"""A faster model of Population: one process, in place of one for each group and each connection."""

from abc import ABCMeta
from typing import Any

import numpy as np
from lava.magma.core.decorator import implements, requires, tag
from lava.magma.core.model.py.model import PyLoihiProcessModel
from lava.magma.core.model.py.ports import PyInPort, PyOutPort
from lava.magma.core.model.py.type import LavaPyType
from lava.magma.core.resources import CPU
from lava.magma.core.sync.protocols.loihi_protocol import LoihiProtocol

from .dynamics import Neurons, silence
from .population import Population


class _AnyPorts(ABCMeta):
    """Lava looks a port's type up on the model's class, and heads differ in their ports."""

    def __getattr__(cls, name: str) -> LavaPyType:
        if not name.startswith(("in_", "out_")):
            raise AttributeError(name)
        return LavaPyType(PyInPort.VEC_DENSE if name.startswith("in_") else PyOutPort.VEC_DENSE, np.int32)


@implements(proc=Population, protocol=LoihiProtocol)
@requires(CPU)
@tag("fixed_pt")
class VectorisedPopulation(PyLoihiProcessModel, metaclass=_AnyPorts):
    def __init__(self, proc_params: Any) -> None:
        super().__init__(proc_params)
        network, self.heard, self.sent = (proc_params[name] for name in ("network", "heard", "sent"))
        self.neurons, self.spikes = Neurons(network), silence(network.layers)

    def run_spk(self) -> None:
        self.spikes = self.neurons.fire(self.spikes)
        for group in self.sent:
            (layer,) = group.starts
            getattr(self, f"out_{group.name}").send(self.spikes[layer].ravel())
        for group in self.heard:
            message = group.split(getattr(self, f"in_{group.name}").recv())
            self.spikes |= {layer: x != 0 if layer.one_bit else x for layer, x in message.items()}
