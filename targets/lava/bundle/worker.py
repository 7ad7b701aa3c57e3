"""The process that a Simulator starts. It holds Lava's runtime, and ends its whole group on any fault."""

import contextlib
import gc
import itertools
import os
import resource
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import numpy as np

from .network import NETWORK, QUICK_NETWORK, load
from .simulator import CAUSE
from .streams import Streams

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

        self.streams = Streams(load(QUICK_NETWORK if QUICK_NETWORK.exists() and not stock_models else NETWORK))
        self.head = Head(self.streams)
        # Only a plain process can have a pipe to the outside: a relay before each in-port, and each out-port's source.
        self.inputs = {}
        for port in self.head.in_ports:
            relay = GradedVec(shape=port.shape, vth=0)
            relay.s_out.connect(port)
            self.inputs[port.name] = relay.a_in
        models = None if stock_models else dict(VECTORISED_MODELS)
        configuration = Loihi2SimCfg(select_tag="fixed_pt", exception_proc_model_map=models)
        executable = self.head.compile(configuration, dict(COMPILE_CONFIG))
        self.outputs = {port.name: port.get_src_ports()[0] for port in self.head.out_ports}
        for port in (*self.inputs.values(), *self.outputs.values()):
            port.flag_external_pipe(2)
        signal.signal(signal.SIGCHLD, self.report_death)
        os.register_at_fork(before=gc.freeze)  # or each child's collector copies every page that it shares
        self.head.create_runtime(executable=executable)
        self.head.run(RunContinuous())

    def run(self, features: np.ndarray, link: Connection) -> None:
        """Send each image's outputs as they come."""
        arrivals = itertools.islice(self.stream(features), self.streams.latency, None)
        for _ in features:
            rows = list(itertools.islice(arrivals, self.streams.steps))
            link.send(self.streams.decode({name: np.stack([row[name] for row in rows]) for name in self.outputs}))

    def stream(self, features: np.ndarray) -> Iterator[dict[str, np.ndarray]]:
        """Each step's messages from the out-ports. Empty messages push the last image through."""
        empty = {name: np.zeros((self.streams.latency, *port.shape), np.int8) for name, port in self.inputs.items()}
        for messages in itertools.chain((self.streams.encode(image[None]) for image in features), [empty]):
            for step in zip(*(messages[name] for name in self.inputs), strict=True):
                for port, message in zip(self.inputs.values(), step, strict=True):
                    port.external_pipe_csp_send_port.send(message)
                yield {name: port.external_pipe_csp_recv_port.recv() for name, port in self.outputs.items()}

    def report_death(self, *_signal: Any) -> None:
        """Lava would wait for ever on a process that has raised or died."""
        with contextlib.suppress(AttributeError):  # the runtime may not be built yet
            actors = self.head.runtime._messaging_infrastructure.actors
            for _ in range(20):  # Lava's service may end before the process that raised has said why
                if failed := [actor for actor in actors if actor.exception]:
                    _end(failed[0].exception[1])
                time.sleep(0.1)
        _end("one of its processes died or was stopped")


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    _end("its parent has gone")


def _end(cause: str) -> NoReturn:
    os.write(sys.stderr.fileno(), f"\n{CAUSE}{cause.strip().splitlines()[-1]}\n".encode())
    # Not SIGKILL: Python's resource tracker outlives this signal, and frees the shared memory.
    os.killpg(0, signal.SIGCONT)
    os.killpg(0, signal.SIGTERM)
    os._exit(1)
