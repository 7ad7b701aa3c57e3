"""Builds the C network of a folder as a shared library in the user's cache, and calls it. It needs only numpy.

outputs = Library("folder", threads=2)(x)
"""

import ctypes
import hashlib
import json
import math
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
from typing import TypedDict

import numpy as np

FORMAT_VERSION = 1
INTERFACE, WEIGHTS = "head.json", "head_weights.bin"
FLAGS: tuple[str, ...] = ("-std=c99", "-O2", "-shared", "-fPIC", "-pthread")
CACHE_BYTES = 2**27
ALIGNMENT = 64


class Tensor(TypedDict):
    shape: list[int]  # of one image; images are joined along the first axis
    dtype: str


class Interface(TypedDict):
    inputs: list[Tensor]
    outputs: list[Tensor]
    channels: int  # of all inputs together


class UnusableInput(ValueError):
    """The folder, the compiler or the arrays are not what is needed."""


class LibraryFailure(RuntimeError):
    pass


def compiler() -> list[str]:
    try:
        return shlex.split(os.environ.get("CC", "")) or ["cc"]
    except ValueError as error:
        raise UnusableInput(f"cannot read the variable CC: {error}") from error


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UnusableInput(f"cannot read {path}: {error.strerror}") from error


class Sources:
    """Read once, so that a build is of the bytes that name it even if the folder is replaced meanwhile."""

    def __init__(self, folder: Path, cache: Path | None = None) -> None:
        self.folder = folder
        self.cache = cache or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hcompile" / "c"
        paths = [folder / "head.c", folder / "head.h", *sorted(folder.glob("head_*.inc"))]
        self.files = {path.name: _read(path) for path in paths}
        if not (declared := re.search(rb"^int (\w+)_init\(", self.files["head.h"], re.MULTILINE)):
            raise UnusableInput(f"{folder / 'head.h'} does not declare a head's functions")
        self.prefix = declared[1].decode()

    def build(self, *macros: str) -> Path:
        defined = [f"-D{self.prefix.upper()}_{macro}" for macro in ("THREADS", "SIZES", *macros)]
        command = [*compiler(), *FLAGS, *defined]
        digests = {name: hashlib.sha256(text).hexdigest() for name, text in self.files.items()}
        key = hashlib.sha256(repr((command, platform.system(), platform.machine(), digests)).encode()).hexdigest()
        library = self.cache / f"{key[:32]}.so"
        with suppress(FileNotFoundError):
            os.utime(library)
            return library
        self.cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.cache, prefix=".") as copy:
            for name, text in self.files.items():
                (Path(copy) / name).write_bytes(text)
            self._compile(command, Path(copy))
            (Path(copy) / "head.so").replace(library)
        _evict(self.cache)
        return library

    def _compile(self, command: list[str], copy: Path) -> None:
        try:
            done = subprocess.run(
                [*command, copy / "head.c", "-o", copy / "head.so"], capture_output=True, text=True, errors="replace"
            )
        except OSError as error:
            raise UnusableInput(
                f"running a C head needs a C compiler, and {command[0]} cannot be run: {error.strerror}; "
                "install gcc or clang, or name one in CC"
            ) from error
        if done.returncode:
            complaint = next((line for line in done.stderr.splitlines() if "error" in line), done.stderr.strip())
            complaint = complaint.replace(str(copy), str(self.folder))
            raise LibraryFailure(f"{command[0]} cannot build {self.folder}: {complaint}")

    def load(self, *macros: str) -> ctypes.CDLL:
        try:
            built = self.build(*macros)
        except OSError as error:
            raise UnusableInput(f"cannot write {self.cache}: {error.strerror}; set XDG_CACHE_HOME") from error
        try:
            return ctypes.CDLL(str(built))
        except OSError as error:
            raise LibraryFailure(
                f"cannot load the build of {self.folder}: {error}; delete it to build again"
            ) from error

    def load_fastest(self) -> ctypes.CDLL:
        """With the one path that this processor will take, where the source can say which."""
        if "head_cpu.inc" not in self.files:
            return self.load()
        return self.load(f"ONLY_PATH={self.load('PROBE')[f'{self.prefix}_fastest_path']()}")


def _evict(cache: Path) -> None:
    """Keeps the builds that were used last, and at least one. A process that has one loaded does not lose it."""
    with suppress(FileNotFoundError):  # another process is at it too
        builds = sorted(cache.glob("*.so"), key=lambda path: -path.stat().st_mtime_ns)
        for path, total in zip(builds[1:], np.cumsum([each.stat().st_size for each in builds])[1:], strict=True):
            if total > CACHE_BYTES:
                path.unlink()


_pointer: Callable[..., object] = (ctypes.c_char * 0).from_buffer  # several times faster than an array's own `ctypes`


def _end_threads(close: Callable[[object], None], state: object, memory: object, process: int) -> None:
    """It takes the memory to keep that alive. A forked process has none of the threads."""
    if os.getpid() == process:
        close(state)


def _aligned(data: bytes) -> np.ndarray:
    room = np.empty(len(data) + ALIGNMENT, np.uint8)
    copy = room[-room.ctypes.data % ALIGNMENT :][: len(data)]
    copy[:] = np.frombuffer(data, np.uint8)
    return copy


class Library:
    def __init__(
        self,
        folder: str | os.PathLike[str],
        threads: int | None = None,
        *,
        interface: Interface | None = None,
        cache: Path | None = None,
        all_paths: bool = False,
    ) -> None:
        self.folder, sources = Path(folder), Sources(Path(folder), cache)
        self.interface: Interface = interface or json.loads(_read(self.folder / INTERFACE))
        self.library, self.prefix = sources.load() if all_paths else sources.load_fastest(), sources.prefix
        sizes = (ctypes.c_size_t * 8).in_dll(self.library, f"{self.prefix}_sizes")
        version, self.state_size, workspace, most_threads, *shape, locations = sizes
        if version > FORMAT_VERSION:
            raise UnusableInput(f"{self.folder / 'head.h'} has format {version}, which needs a newer hcompile")
        first_input, first_output = (math.prod(self.interface[side][0]["shape"]) for side in ("inputs", "outputs"))
        if math.prod(shape) != first_input or first_output % locations:
            raise UnusableInput(f"{self.folder / 'head.h'} does not describe the graph beside it")
        self.workspace = np.empty(workspace * min(threads or 1, most_threads), np.uint8)
        has_file = hasattr(self.library, f"{self.prefix}_use_weights")
        self.weights = _aligned(_read(self.folder / WEIGHTS)) if has_file else None
        pointer, size = ctypes.c_void_p, ctypes.c_size_t
        self.init, self.run, self.end = (self.library[f"{self.prefix}_{name}"] for name in ("init", "run", "close"))
        self.init.argtypes = (pointer, pointer, size)
        inputs, outputs = ([pointer] * len(self.interface[side]) for side in ("inputs", "outputs"))
        self.run.argtypes = (pointer, *inputs, size, *outputs, pointer)
        self._start_threads()

    def _start_threads(self) -> None:
        self.state, self.busy = ctypes.create_string_buffer(self.state_size), threading.Lock()
        if self.init(self.state, _pointer(self.workspace), self.workspace.size):
            raise LibraryFailure("the C head cannot start its threads")
        self.process, memory = os.getpid(), (self.workspace, self.weights)
        self.ending = weakref.finalize(self, _end_threads, self.end, self.state, memory, self.process)
        self.ending.atexit = False  # a daemon thread may still be in a call
        if self.weights is not None:
            use_weights = self.library[f"{self.prefix}_use_weights"]
            if use_weights(self.state, _pointer(self.weights), ctypes.c_size_t(self.weights.size)):
                self.ending()
                raise UnusableInput(f"{self.folder / WEIGHTS} is damaged, or is another network's; compile it again")

    def __call__(self, *inputs: np.ndarray) -> tuple[np.ndarray, ...]:
        outputs, _, status = self.outcome(*inputs)
        if status:
            raise UnusableInput("an input holds NaN or infinity, or lies far outside the range it was calibrated on")
        return outputs

    def outcome(self, *inputs: np.ndarray) -> tuple[tuple[np.ndarray, ...], np.ndarray, int]:
        """The outputs, the extremes and the status, as head.h describes them."""
        arrays, images = self._checked(inputs)
        shapes = (each["shape"] for each in self.interface["outputs"])
        outputs = [np.empty((images * first, *others), np.float32) for first, *others in shapes]
        extremes = np.empty((images, 2, self.interface["channels"]), np.float32)
        if os.getpid() != self.process:
            self._start_threads()
        with self.busy:
            if not self.ending.alive:
                raise LibraryFailure("the C head is closed")
            given = (x.ctypes.data for x in arrays)
            status = self.run(self.state, *given, images, *map(_pointer, outputs), _pointer(extremes)) if images else 0
        kinds = zip(outputs, self.interface["outputs"], strict=True)
        return tuple(y.astype(kind["dtype"], copy=False) for y, kind in kinds), extremes, status

    def _checked(self, inputs: tuple[np.ndarray, ...]) -> tuple[list[np.ndarray], int]:
        """C would read beyond arrays of any other shape. Gives the number of images too."""
        if len(inputs) != len(self.interface["inputs"]):
            raise UnusableInput(f"the C head takes {len(self.interface['inputs'])} inputs, not {len(inputs)}")
        arrays, counts = [], set()
        for x, wanted in zip(map(np.asarray, inputs), self.interface["inputs"], strict=True):
            first, *others = wanted["shape"]
            if not x.ndim or [*x.shape[1:]] != others or len(x) % first:
                raise UnusableInput(f"the C head takes features of {tuple(wanted['shape'])}, but these are {x.shape}")
            if wanted["dtype"] == "uint8" and x.dtype != np.uint8 and not np.isin(x, range(256)).all():
                raise UnusableInput("the C head takes pixels, which are whole numbers from 0 to 255")
            x = np.ascontiguousarray(x, wanted["dtype"])
            arrays.append(x if x.flags.aligned else x.copy())
            counts.add(len(x) // first)
        if len(counts) > 1:
            raise UnusableInput(f"the inputs hold different numbers of images: {sorted(counts)}")
        return arrays, counts.pop()

    def close(self) -> None:
        if os.getpid() == self.process:
            with self.busy:
                self.ending()
