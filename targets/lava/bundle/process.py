"""The head as a Lava Process. Import this module before any of Lava's."""

from typing import Any

import numpy as np

from .discovery import isolate
from .lava_setup import prepare_lava
from .streams import OUTPUT_PORTS, Streams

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
    """Run with `Loihi2SimCfg(select_tag="fixed_pt")`. Images follow each other from the first time step on.

    In-ports: `features`, and `exponent` if the head was compiled without calibration.
    Out-ports: `class_logits`, `box_logs`, `centerness_logits`; with `probes`, one for every population too.
    `streams` encodes and decodes their messages.
    """

    def __init__(self, streams: Streams | None = None, probes: bool = False, **options: Any) -> None:
        super().__init__(**options)
        self.streams = streams or Streams()
        for name, population in self.streams.layout["populations"].items():
            if population["kind"] == "port":
                setattr(self, name, InPort(shape=(population["size"],)))
            elif probes or name in OUTPUT_PORTS:
                setattr(self, name, OutPort(shape=(population["size"],)))


@implements(proc=Head, protocol=LoihiProtocol)
class HeadModel(AbstractSubProcessModel):
    def __init__(self, head: Head) -> None:
        streams, parts = head.streams, {}
        for name, population in streams.layout["populations"].items():
            if population["kind"] == "source":
                patterns = [streams.arrays[each["values"]] for each in population["inputs"]]
                parts[name] = RingBuffer(data=np.concatenate(patterns, axis=1).T)
            elif population["kind"] != "port":
                parts[name] = Population(streams, name)
        for name, part in parts.items():
            setattr(self, name, part)  # Lava finds sub-processes among the attributes
            for number, source in enumerate(getattr(part, "sources", ())):
                (parts[source].s_out if source in parts else getattr(head, source)).connect(
                    getattr(part, f"in{number}")
                )
        for port in head.out_ports:
            parts[port.name].s_out.connect(port)


isolate(Head, HeadModel)
