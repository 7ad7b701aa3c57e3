"""Makes lava-nc 0.10.0 importable on any Python from 3.10 on."""

import dataclasses
import importlib
import importlib.metadata
import multiprocessing
import operator
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

REQUIREMENT = "lava-nc==0.10.0 --hash=sha256:d646723e888a72868dac77d31beee3eef1f540366a8c1a8578a2dc3302470926"


def find_lava() -> Path | None:
    """The folder that holds Lava, fetched on first use; None if this Python has Lava installed."""
    if installed := next(iter(importlib.metadata.distributions(name="lava-nc")), None):
        if [int(number) for number in installed.version.split(".")[:2]] < [0, 10]:
            raise ImportError(f"this head needs lava-nc 0.10.0, and {installed.version} is installed; uninstall it")
        return None
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hcompile"
    folder = Path(os.environ.get("HCOMPILE_LAVA") or cache / "lava-nc-0.10.0")
    if not (folder / "lava" / "magma").is_dir():
        _fetch(folder)
    return folder


def _fetch(folder: Path) -> None:
    print(f"Fetching lava-nc 0.10.0 with pip, once, into {folder}", file=sys.stderr)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as draft:
        requirements = Path(draft, "requirements.txt")
        requirements.write_text(REQUIREMENT)
        # It declares Python 3.10 and numpy 1 only, and runs on later ones.
        options = ["--no-deps", "--ignore-requires-python", "--require-hashes", "--no-user", "--target", draft]
        done = subprocess.run(
            [sys.executable, "-m", "pip", "install", *options, "-r", str(requirements)], capture_output=True, text=True
        )
        if done.returncode:
            raise ImportError(
                f"pip could not fetch Lava ({done.stderr.strip().rpartition(chr(10))[2]}); without a network, unzip "
                "the lava-nc 0.10.0 wheel into a folder and set HCOMPILE_LAVA to that folder"
            )
        try:
            Path(draft, "lava").rename(folder / "lava")
        except OSError:
            if not (folder / "lava" / "magma").is_dir():  # else another process was first
                raise


def prepare_lava() -> None:
    """Call before anything else imports Lava."""
    if "lava.magma.runtime.runtime" not in sys.modules:
        _import_lava()
    # Its flatten and reshape ports call np.reshape(newshape=...), which numpy 2.4 refuses.
    port = importlib.import_module("lava.magma.core.process.ports.ports").ReshapePort
    port.get_transform_func_fwd = lambda self: operator.methodcaller("reshape", self.shape)
    port.get_transform_func_bwd = lambda self: operator.methodcaller("reshape", self.old_shape)


def _import_lava() -> None:
    if multiprocessing.get_start_method(allow_none=True) not in (None, "fork"):
        raise ImportError(
            "Lava needs the fork start method; run this head through its Simulator, which has its own process"
        )
    multiprocessing.set_start_method(None, force=True)  # Lava sets it on import, and fails if it is set already
    if folder := find_lava():
        sys.path.append(str(folder))
    plain = dataclasses.dataclass

    def with_hashable_encoder(cls: Any = None, **options: Any) -> Any:
        # From Python 3.11, a dataclass default must be hashable, and Lava's ByteEncoder is not.
        return plain(cls, **options, **({"unsafe_hash": True} if getattr(cls, "__name__", "") == "ByteEncoder" else {}))

    with mock.patch.object(dataclasses, "dataclass", with_hashable_encoder):
        importlib.import_module("lava.magma.compiler.var_model")
    importlib.import_module("lava.magma.runtime.runtime")
