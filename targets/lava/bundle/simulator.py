"""Runs the head on Lava's simulator in a process group of its own, since a fault inside Lava otherwise hangs."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from .lava_setup import find_lava

CAUSE = "cause of the end: "  # marks the worker's own line among what Lava's processes print
PATIENCE = 600  # seconds for one image, or to start
WORKER_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",  # Lava's processes already fill the cores
    "OMP_NUM_THREADS": "1",
    "PYTHONWARNINGS": "ignore",
    # glibc otherwise hands each large message's memory back, and faults it in again at the next step.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**28),
}


class LavaError(RuntimeError):
    pass


class Simulator:
    """A callable from the input of N images to the outputs. Larger batches keep the pipeline fuller."""

    def __init__(
        self,
        folder: Path = Path(__file__).parent,
        stock_models: bool = False,
        patience: float = PATIENCE,
    ) -> None:
        find_lava()
        self.patience = patience
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._link, far_end = multiprocessing.Pipe()
        with far_end:
            self.process = subprocess.Popen(
                [sys.executable, "-B", str(folder / "run.py"), "--serve", str(far_end.fileno())],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[far_end.fileno()],
                start_new_session=True,
                env=os.environ | WORKER_ENVIRONMENT,
            )
        self.close = weakref.finalize(self, _shut_down, self.process, self._link, self._log)
        self._exchange(stock_models, 1)

    def __call__(self, features: np.ndarray) -> tuple[np.ndarray, ...]:
        if not self.close.alive:
            raise LavaError("this simulator is closed")
        return tuple(map(np.concatenate, zip(*self._exchange(features, len(features)), strict=True)))

    def __enter__(self) -> "Simulator":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _exchange(self, request: object, replies: int) -> list[Any]:
        try:
            self._link.send(request)
            return [self._receive() for _ in range(replies)]
        except (EOFError, OSError) as error:
            self._log.seek(0)
            said = self._log.read().decode(errors="replace").strip().splitlines()
            self.close()
            causes = [line.removeprefix(CAUSE) for line in said if line.startswith(CAUSE)] or said[-1:]
            cause = error if isinstance(error, TimeoutError) else next(iter(causes), "it ended without a word")
            raise LavaError(f"Lava failed: {cause}") from error
        except BaseException:
            self.close()  # replies to an interrupted request must not answer the next one
            raise

    def _receive(self) -> Any:
        deadline = time.monotonic() + self.patience
        while not self._link.poll(0.2):
            if self.process.poll() is not None:  # its children still hold the link open
                raise EOFError
            if time.monotonic() > deadline:
                raise TimeoutError(f"no answer in {self.patience:g} s")
        return self._link.recv()


def _shut_down(process: "subprocess.Popen[bytes]", *files: Any) -> None:
    for ending in (signal.SIGTERM, signal.SIGCONT):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, ending)
    process.wait()
    for file in (process.stdin, *files):
        if file:
            file.close()
