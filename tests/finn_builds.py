"""Builds emitted folders with FINN, by the example in their README."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
from pages import examples
from reference import emit

from hcompile.targets.integer_io import Host
from hcompile.targets.qonnx import backend as target

PYTHON = Path(__file__).parents[1] / ".venv/finn/bin/python"


def build_with_finn(cases, work):
    """`cases` are graphs and their features. For each: its outputs, its layers, and the folder of its reports."""
    folders = [work / str(number) / "head" for number in range(len(cases))]
    for folder, (graph, features) in zip(folders, cases, strict=True):
        folder.mkdir(parents=True)
        emit(target, graph, folder)
        (folder.parent / "build.py").write_text(examples(folder / "README.md", "python")[1])
        np.savez(folder.parent / "inputs.npz", *Host(folder, graph).quantize(features).values())
    command = [PYTHON, Path(__file__).with_name("finn_driver.py"), *folders]
    environment = os.environ | {"HOME": str(work), "PYTHONDONTWRITEBYTECODE": ""}  # FINN makes a folder in the first
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    for folder, (graph, _) in zip(folders, cases, strict=True):
        host, found = Host(folder, graph), np.load(folder.parent / "found.npz").values()
        layers = json.loads((folder.parent / "layers.json").read_text())
        yield host.dequantize(dict(zip(host.shapes, found, strict=True))), layers, folder.parent / "finn/report"
