"""The process that a Simulator starts. It holds Lava's runtime, and ends its whole group on any fault."""

import contextlib
import gc
import itertools
import os
import resource
import signal
import sys
import threading
import traceback
from collections import deque
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import numpy as np

from .simulator import CAUSE

DESCRIPTORS = 10_240


def serve(descriptor: int) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, DESCRIPTORS)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    try:
        link = Connection(descriptor)
        session = Session(link.recv())
        link.send(None)
        while True:
            session.run(link.recv(), link)
    except BaseException:
        _end(traceback.format_exc())


class Session:
    def __init__(self, stock_models: bool) -> None:
        from .process import COMPILE_CONFIG, VECTORISED_MODELS, Head  # isort: skip
        from lava.magma.core.run_conditions import RunContinuous
        from lava.magma.core.run_configs import Loihi2SimCfg
        from lava.proc.graded.process import GradedVec

        self.head = Head()
        self.streams = self.head.streams
        # Only a plain process can have a pipe to the outside, so one stands at each port.
        self.inputs, self.outputs = {}, {}
        for port in self.head.in_ports:
            relay = GradedVec(shape=port.shape, vth=0)
            relay.s_out.connect(port)
            self.inputs[port.name] = relay.a_in
        for port in self.head.out_ports:
            relay = GradedVec(shape=port.shape, vth=0)
            port.connect(relay.a_in)
            self.outputs[port.name] = relay.s_out
        for port in (*self.inputs.values(), *self.outputs.values()):
            port.flag_external_pipe(2)
        signal.signal(signal.SIGCHLD, self.report_death)
        models = None if stock_models else dict(VECTORISED_MODELS)
        configuration = Loihi2SimCfg(select_tag="fixed_pt", exception_proc_model_map=models)
        os.register_at_fork(before=gc.freeze)  # or each child's collector copies every page that it shares
        self.head.run(RunContinuous(), configuration, compile_config=dict(COMPILE_CONFIG))

    def run(self, features: np.ndarray, link: Connection) -> None:
        """Send each image's outputs as they come."""
        steps, latency = self.streams.steps, self.streams.latency
        arrivals = self.stream(features)
        window = deque(itertools.islice(arrivals, latency), maxlen=steps + latency)
        for _ in features:
            window.extend(itertools.islice(arrivals, steps))
            link.send(self.streams.decode({name: np.stack([each[name] for each in window]) for name in self.outputs}))
        for _ in arrivals:  # the next request must start at an image's first step
            pass

    def stream(self, features: np.ndarray) -> Iterator[dict[str, np.ndarray]]:
        """Each step's messages from the out-ports. Blank images push the last real ones through."""
        steps = self.streams.steps
        blanks = [self.streams.encode(np.zeros_like(features[:1]))] * -(-self.streams.latency // steps)
        for messages in itertools.chain((self.streams.encode(image[None]) for image in features), blanks):
            for strip in range(steps):
                for name, port in self.inputs.items():
                    port.external_pipe_csp_send_port.send(messages[name][strip])
                yield {name: port.external_pipe_csp_recv_port.recv() for name, port in self.outputs.items()}

    def report_death(self, *_: Any) -> None:
        """Lava would wait for ever on a process that has raised or died."""
        causes = ["one of its processes died or was stopped"]
        with contextlib.suppress(AttributeError):  # the runtime may not be built yet
            causes += [
                actor.exception[1] for actor in self.head.runtime._messaging_infrastructure.actors if actor.exception
            ]
        _end(causes[-1])


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    _end("its parent has gone")


def _end(cause: str) -> NoReturn:
    os.write(sys.stderr.fileno(), f"\n{CAUSE}{cause.strip().splitlines()[-1]}\n".encode())
    # Not SIGKILL: Python's resource tracker outlives this signal, and frees the shared memory.
    os.killpg(0, signal.SIGCONT)
    os.killpg(0, signal.SIGTERM)
    os._exit(1)
