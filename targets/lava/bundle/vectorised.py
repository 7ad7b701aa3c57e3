"""A faster model of Population: one process, in place of one for each group, bias and connection."""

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
    """Lava looks a port's type up on the model's class, and populations differ in their ports."""

    def __getattr__(cls, name: str) -> LavaPyType:
        if not name.startswith(("in_", "out_")):
            raise AttributeError(name)
        direction, _, group = name.partition("_")
        port = PyInPort.VEC_DENSE if direction == "in" else PyOutPort.VEC_DENSE
        return LavaPyType(port, bool if group.startswith("gate") else np.int32)


@implements(proc=Population, protocol=LoihiProtocol)
@requires(CPU)
@tag("fixed_pt")
class VectorisedPopulation(PyLoihiProcessModel, metaclass=_AnyPorts):
    def __init__(self, proc_params: Any) -> None:
        super().__init__(proc_params)
        own, self.heard, self.sent = (proc_params[name] for name in ("own", "heard", "sent"))
        self.neurons = Neurons(own)
        self.spikes = silence([*own, *(layer for group in self.heard for layer in group.starts)])

    def run_spk(self) -> None:
        self.spikes = self.neurons.fire(self.spikes)
        for group in self.sent:
            getattr(self, f"out_{group.name}").send(np.concatenate([self.spikes[x].ravel() for x in group.starts]))
        for group in self.heard:
            port = getattr(self, f"in_{group.name}")
            # A port adds up its senders and applies their transforms. Inside the head, that would be a needless copy.
            message = port.recv() if group.kind == "port" else port.csp_ports[0].recv()
            self.spikes |= {
                layer: x.astype(bool, copy=False) if layer.one_bit else x for layer, x in group.split(message).items()
            }
