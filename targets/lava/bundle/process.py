"""The head as a Lava Process. Import this module before any of Lava's."""

from typing import Any

import numpy as np

from .discovery import isolate
from .lava_setup import prepare_lava
from .streams import Streams
from .wiring import group_layers

prepare_lava()

# ruff: noqa: E402
from lava.magma.core.decorator import implements
from lava.magma.core.model.sub.model import AbstractSubProcessModel
from lava.magma.core.process.ports.ports import InPort, OutPort
from lava.magma.core.process.process import AbstractProcess
from lava.magma.core.sync.protocols.loihi_protocol import LoihiProtocol
from lava.proc.io.source import RingBuffer

from .population import Population
from .vectorised import VectorisedPopulation

COMPILE_CONFIG = {"pypy_channel_size": 2}  # Lava's default keeps 64 messages for each link
VECTORISED_MODELS = {Population: VectorisedPopulation}  # for a run configuration's exception_proc_model_map


class Head(AbstractProcess):
    """Run with `Loihi2SimCfg(select_tag="fixed_pt")`. Images follow each other with no gap.

    `delay` is the number of time steps that pass before the first image comes.

    In-ports: `features`, and `exponent` if the head was compiled without calibration.
    Out-ports: `class_logits`, `box_logs`, `centerness_logits`.
    `streams` encodes and decodes their messages.
    """

    def __init__(self, streams: Streams | None = None, delay: int = 0, **options: Any) -> None:
        super().__init__(**options)
        self.streams, self.delay = streams or Streams(), delay
        self.homes = group_layers(self.streams.network)
        for group in dict.fromkeys(home for layer, home in self.homes.items() if layer.name):
            setattr(self, group.name, (InPort if group.kind == "port" else OutPort)(shape=(group.size,)))

    def run(self, condition: Any, run_cfg: Any = None, compile_config: Any = None) -> None:
        if getattr(run_cfg, "select_tag", "fixed_pt") != "fixed_pt":  # Lava would hang
            raise ValueError('the head needs fixed-point models: use Loihi2SimCfg(select_tag="fixed_pt")')
        super().run(condition, run_cfg, compile_config)


@implements(proc=Head, protocol=LoihiProtocol)
class HeadModel(AbstractSubProcessModel):
    def __init__(self, head: Head) -> None:
        kinds = dict.fromkeys(layer.kind for layer in head.homes if layer.drives)
        populations: dict[str, Population] = {kind: Population(kind, head.homes) for kind in kinds}
        self.__dict__.update(populations)  # Lava finds sub-processes among the attributes
        senders = {group: getattr(each, f"out_{group.name}") for each in populations.values() for group in each.sent}
        for group in dict.fromkeys(group for each in populations.values() for group in each.heard):
            if group.kind == "port":
                senders[group] = getattr(head, group.name)
            elif group.kind == "clock":
                patterns = [
                    np.roll(np.asarray(layer.pattern), layer.latency + head.delay, axis=0) for layer in group.starts
                ]
                setattr(self, group.name, RingBuffer(data=np.concatenate(patterns, axis=1).T))
                senders[group] = getattr(self, group.name).s_out
        for population in populations.values():
            for group in population.heard:
                senders[group].connect(getattr(population, f"in_{group.name}"))
        for port in head.out_ports:
            getattr(populations["linear"], f"out_{port.name}").connect(port)


isolate(Head, HeadModel)
