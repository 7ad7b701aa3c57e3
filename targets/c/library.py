"""Builds an emitted folder as a shared library in the user's cache, and calls it."""

import ctypes
import hashlib
import os
import platform
import re
import shlex
import subprocess
import tempfile
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from hcompile.compiler import ir
from hcompile.compiler.ir.interpreter import Outputs
from hcompile.compiler.ir.ranges import output_shapes
from hcompile.errors import InputError, TargetError, check_version, reading
from hcompile.outputs import lock, replacing_file
from hcompile.targets.base import RunOptions

FORMAT_VERSION = 1
FLAGS = ("-std=c99", "-O2", "-shared", "-fPIC", "-pthread")
CACHE_BYTES = 2**27


def compiler() -> list[str]:
    with reading("the variable CC"):
        return shlex.split(os.environ.get("CC", "")) or ["cc"]


def build(folder: Path) -> tuple[Path, str]:
    """The library, and the prefix of its names."""
    with reading(folder / "head.c"):
        paths = [folder / "head.c", folder / "head.h", *sorted(folder.glob("head_*.inc"))]
        sources = {path.name: path.read_bytes() for path in paths}
    if not (declared := re.search(rb"^int (\w+)_init\(", sources["head.h"], re.MULTILINE)):
        raise InputError(f"{folder / 'head.h'} does not declare a head's functions")
    prefix = declared[1].decode()
    command = [*compiler(), *FLAGS, f"-D{prefix.upper()}_THREADS", f"-D{prefix.upper()}_SIZES"]
    digests = {name: hashlib.sha256(text).hexdigest() for name, text in sources.items()}
    key = hashlib.sha256(repr((command, platform.system(), platform.machine(), digests)).encode()).hexdigest()
    library = user_cache_path("hcompile") / "c" / f"{key[:32]}.so"
    with lock(library.with_name(key[0])):  # one of sixteen, since a lock leaves a file behind
        with suppress(FileNotFoundError):
            os.utime(library)
            return library, prefix
        library.parent.mkdir(exist_ok=True)
        # From a copy of the bytes that made the key, in case the folder is replaced meanwhile.
        with tempfile.TemporaryDirectory() as copy, replacing_file(library) as draft:
            for name, text in sources.items():
                (Path(copy) / name).write_bytes(text)
            try:
                done = subprocess.run(
                    [*command, Path(copy) / "head.c", "-o", draft], capture_output=True, text=True, errors="replace"
                )
            except OSError as error:
                raise InputError(
                    f"running a C head needs a C compiler, and {command[0]} cannot be run: {error.strerror}; "
                    "install gcc or clang, or name one in CC"
                ) from error
            if done.returncode:
                complaint = next((line for line in done.stderr.splitlines() if "error" in line), done.stderr.strip())
                raise TargetError(f"{command[0]} cannot build {folder}: {complaint.replace(copy, str(folder))}")
    _evict(library.parent)
    return library, prefix


def _evict(cache: Path) -> None:
    """Keeps the builds that were used last, and at least one. A process that has one loaded does not lose it."""
    with suppress(FileNotFoundError):  # another process is at it too
        builds = sorted(cache.glob("*.so"), key=lambda path: -path.stat().st_mtime_ns)
        for path, total in zip(builds[1:], np.cumsum([each.stat().st_size for each in builds])[1:], strict=True):
            if total > CACHE_BYTES:
                path.unlink()


_pointer: Callable[..., object] = (ctypes.c_char * 0).from_buffer  # several times faster than an array's own `ctypes`


def _end_threads(close: Callable[[object], None], state: object, workspace: object, process: int) -> None:
    """It takes the workspace to keep that alive. A forked process has none of the threads."""
    if os.getpid() == process:
        close(state)


class Library:
    def __init__(self, folder: Path, graph: ir.Graph, options: RunOptions) -> None:
        built, prefix = build(folder)
        try:
            self.library = ctypes.CDLL(str(built))
        except OSError as error:
            raise TargetError(f"cannot load the build of {folder}: {error}; delete it to build again") from error
        sizes = (ctypes.c_size_t * 8).in_dll(self.library, f"{prefix}_sizes")
        version, self.state_size, workspace, most_threads, *shape, locations = sizes
        check_version(folder / "head.h", version, FORMAT_VERSION)
        self.shape, self.output_shapes = tuple(shape), list(output_shapes(graph).values())
        if locations != self.output_shapes[0][0]:
            raise InputError(f"{folder / 'head.h'} does not describe the graph beside it")
        self.workspace = np.empty(workspace * min(options.threads or 1, most_threads), np.uint8)
        pointer, size = ctypes.c_void_p, ctypes.c_size_t
        self.init, self.run, self.end = (self.library[f"{prefix}_{name}"] for name in ("init", "run", "close"))
        self.init.argtypes = (pointer, pointer, size)
        self.run.argtypes = (pointer, pointer, size, *[pointer] * len(graph.outputs), pointer)
        self._start_threads()

    def _start_threads(self) -> None:
        self.state, self.busy = ctypes.create_string_buffer(self.state_size), threading.Lock()
        if self.init(self.state, _pointer(self.workspace), self.workspace.size):
            raise TargetError("the C head cannot start its threads")
        self.process = os.getpid()
        self.ending = weakref.finalize(self, _end_threads, self.end, self.state, self.workspace, self.process)
        self.ending.atexit = False  # a daemon thread may still be in a call

    def __call__(self, features: np.ndarray) -> Outputs:
        return self._run(features, None)

    def with_extremes(self, features: np.ndarray) -> tuple[Outputs, np.ndarray]:
        """The outputs, and [N, 2, C]: each channel's least and greatest feature, widened to hold 0, or NaN."""
        extremes = np.empty((len(features), 2, self.shape[0]), np.float32)
        return self._run(features, _pointer(extremes)), extremes

    def _run(self, features: np.ndarray, extremes: object) -> Outputs:
        if features.shape[1:] != self.shape:  # C would read beyond them
            raise InputError(f"the C head takes features of {self.shape}, but these are {features.shape[1:]}")
        features = np.ascontiguousarray(features, np.float32)
        if not features.flags.aligned:
            features = features.copy()
        outputs = tuple(np.empty((len(features), *shape), np.float32) for shape in self.output_shapes)
        if os.getpid() != self.process:
            self._start_threads()
        with self.busy:
            if not self.ending.alive:
                raise TargetError("the C head is closed")
            self.run(self.state, features.ctypes.data, len(features), *map(_pointer, outputs), extremes)
        return outputs

    def close(self) -> None:
        if os.getpid() == self.process:
            with self.busy:
                self.ending()
