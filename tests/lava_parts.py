"""The stock processes that Lava's compiler makes of an emitted folder, as plain records. Lava stays in a subprocess."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np


def built_parts(folder):
    """For each leaf process: its class, its model's module, its constants, and what feeds each of its in-ports."""
    done = subprocess.run([sys.executable, __file__, folder], capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr.decode()
    return pickle.loads(done.stdout)


def connections(parts):
    return [part for part in parts.values() if part["class"] == "Sparse"]


def neurons(parts):
    return [part for part in parts.values() if part["class"] in ("GradedVec", "GradedReluVec", "ProdNeuron", "LIF")]


def _describe(folder):
    import importlib

    sys.path.insert(0, str(folder.parent))
    head = importlib.import_module(f"{folder.name}.process").Head()
    from lava.magma.compiler.compiler_graphs import ProcGroupDiGraphs
    from lava.magma.core.run_configs import Loihi2SimCfg
    from lava.proc.io.source import RingBuffer

    for port in head.in_ports:
        RingBuffer(
            data=np.zeros((*port.shape, 1)),
        ).s_out.connect(port)
        port.in_connections[0].process.name = port.name
    groups = ProcGroupDiGraphs(head, Loihi2SimCfg(select_tag="fixed_pt")).get_proc_groups()
    return {
        process.name: {
            "class": type(process).__name__,
            "model": process.model_class.__module__,
            "size": process.out_ports.members[0].size,
            "inputs": [[source.process.name for source in port.get_src_ports()] for port in process.in_ports],
            "exponent": process.proc_params.get("weight_exp"),
            **{each.name: each.init for each in process.vars},
        }
        for group in groups
        for process in group
    }


if __name__ == "__main__":
    sys.stdout.buffer.write(pickle.dumps(_describe(Path(sys.argv[1]))))
