"""What the benchmarks share: where the data is, which heads there are, and how a table gets into the docs."""

import argparse
import os
import platform
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np

import hcompile

DOCS = Path(__file__).resolve().parents[1] / "docs"
KINDS = ("prototype", "cofiber_linear", "linear", "box32", "box32_pruned", "dim20")
COCO_HEADS = tuple(f"{size}/{kind}" for size in ("small", "base") for kind in KINDS)
HEADS = (*COCO_HEADS, "small/aquarium_box32")
# Linux starts a child's peak memory at its parent's, so a measured command is the child of this small program.
LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
sys.exit(status)
"""


def make_parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True, help="the folder of trained heads and images")
    parser.add_argument("--features", type=Path, required=True, help="the folder that features.py filled")
    parser.add_argument("--write", action="store_true", help="rewrite the tables in docs/")
    return parser


def checkpoint(arguments, head):
    return arguments.data / "heads" / f"{head}.pt"


def features_path(arguments, head, split):
    """`split` is calib, val or train. The aquarium head calibrates on the first of its training images."""
    if "aquarium" in head:
        return arguments.features / f"aq_{'val' if split == 'val' else 'train'}.npy"
    return arguments.features / f"{head.partition('/')[0]}_{split}.npy"


def features(arguments, head, split):
    return np.load(features_path(arguments, head, split), mmap_mode="r")[: 48 if split == "calib" else None]


def annotations(arguments, head, split):
    if "aquarium" in head:
        return arguments.data / "data/aquarium" / ("valid" if split == "val" else "train") / "_annotations.coco.json"
    return arguments.data / f"data/coco/instances_{split}.json"


def compile_head(arguments, head, target, folder, calibrated=True, **settings):
    """A sample head, on the grid that it was trained on."""
    calibration = features(arguments, head, "calib")
    usual = {"calib": calibration if calibrated else None, "grid": calibration.shape[2:], "activation": "gelu"}
    return hcompile.compile_head(checkpoint(arguments, head), target, folder, **usual | settings)


def label(head, calibrated=True):
    return f"`{head}`{'' if calibrated else ', uncalibrated'}"


class Usage(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mb: float


def run_python(*words):
    """In a process of its own, and what that used."""
    command = [sys.executable, "-S", "-c", LAUNCHER, sys.executable, *map(str, words)]
    run = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if run.returncode:
        raise SystemExit(f"failed: python {' '.join(map(str, words))}")
    return Usage(*map(float, run.stdout.split()))


def run_hcompile(*words):
    return run_python("-m", "hcompile", *words)


def peak_mb():
    """Of this process. getrusage would count its parent's too."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def hardware():
    details = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    name = re.search(r"model name\s*: (.*)", details)
    vnni = "with" if "vnni" in details else "without"
    return f"{name[1] if name else platform.machine()} {vnni} VNNI, {os.cpu_count()} cores"


def measured_with(*packages):
    return f"{hardware()}; {', '.join(f'{name} {version(name)}' for name in packages)}."


def on_one_thread():
    return f"One thread of an {hardware()}."


def publish(arguments, page, name, rows, note=""):
    """Print a table. With --write, put it between `<!-- name -->` and `<!-- /name -->` in docs/`page`."""
    lines = [f"| {' | '.join(map(str, row))} |" for row in (rows[0], ["---"] * len(rows[0]), *rows[1:])]
    text = "\n".join([*lines, "", note]).strip()
    print(f"{text}\n", flush=True)
    if arguments.write:
        before, rest = (DOCS / page).read_text().split(f"<!-- {name} -->")
        after = rest.partition(f"<!-- /{name} -->")[2]
        (DOCS / page).write_text(f"{before}<!-- {name} -->\n{text}\n<!-- /{name} -->{after}")
