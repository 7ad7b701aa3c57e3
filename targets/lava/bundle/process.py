"""The head as a Lava Process. Import this module before any of Lava's."""

import importlib
import warnings
from typing import Any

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
from lava.magma.core.run_configs import AbstractLoihiHWRunCfg
from lava.magma.core.sync.protocols.loihi_protocol import LoihiProtocol

from .population import SPIKE_BITS, Population, keep
from .vectorised import VectorisedPopulation

COMPILE_CONFIG = {"pypy_channel_size": 2}  # Lava's default keeps 64 messages for each link
VECTORISED_MODELS = {Population: VectorisedPopulation}  # for a run configuration's exception_proc_model_map


class Head(AbstractProcess):
    """README.md lists the ports. `streams` encodes and decodes their messages, and `scales` has each out-port's scale.

    `adapters` puts Lava's adapters between the ports and the chip. By default, a run that the head starts has them
    if its configuration is for hardware.
    """

    def __init__(
        self, streams: Streams | None = None, delay: int = 0, adapters: bool | None = None, **options: Any
    ) -> None:
        super().__init__(**options)
        if delay:
            warnings.warn("delay has no effect: the head finds the start of each image itself", stacklevel=2)
        self.streams, self.adapters, self.on_hardware = streams or Streams(), adapters, False
        self.scales = {each.layer.name: each.scale for each in self.streams.network.readouts}
        for group in dict.fromkeys(home for layer, home in group_layers(self.streams.network).items() if layer.name):
            setattr(self, group.name, (InPort if group.kind == "port" else OutPort)(shape=(group.size,)))

    def compile(self, run_cfg: Any, compile_config: Any = None) -> Any:
        self.on_hardware = isinstance(run_cfg, AbstractLoihiHWRunCfg)
        if self.on_hardware:
            _adapter(inward=True)  # without the extension, Lava itself fails with a NameError
        elif getattr(run_cfg, "select_tag", "fixed_pt") != "fixed_pt":  # Lava would hang
            raise ValueError('the head needs fixed-point models: use Loihi2SimCfg(select_tag="fixed_pt")')
        return super().compile(run_cfg, compile_config)


@implements(proc=Head, protocol=LoihiProtocol)
class HeadModel(AbstractSubProcessModel):
    def __init__(self, head: Head) -> None:
        self.population = population = Population(head.streams.network)
        links = [(getattr(head, x.name), getattr(population, f"in_{x.name}"), x) for x in population.heard]
        links += [(getattr(population, f"out_{x.name}"), getattr(head, x.name), x) for x in population.sent]
        for sender, receiver, group in links:
            if head.on_hardware if head.adapters is None else head.adapters:
                bits = 0 if next(iter(group.starts)).one_bit else SPIKE_BITS
                adapter = keep(self, _adapter(group.kind == "port")(shape=sender.shape, num_message_bits=bits))
                sender.connect(adapter.inp)
                adapter.out.connect(receiver)
            else:
                sender.connect(receiver)


def _adapter(inward: bool) -> Any:
    try:
        spike = importlib.import_module("lava.proc.embedded_io.spike")
    except ImportError as error:
        raise ImportError(
            f"running on a chip needs Intel's Loihi extension for Lava ({error}); "
            'to simulate, use Loihi2SimCfg(select_tag="fixed_pt"), without adapters'
        ) from error
    return spike.PyToNxAdapter if inward else spike.NxToPyAdapter


isolate(Head, HeadModel)
