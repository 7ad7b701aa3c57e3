"""Checks of Lava networks, and the stock processes that Lava compiles a folder to. Lava stays in a subprocess."""

import itertools
import pickle
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
from reference import emit, mismatches

from hcompile.compiler.ir import interpreter
from hcompile.compiler.ir.ranges import signed_bits
from hcompile.targets.base import RunOptions
from hcompile.targets.lava import backend as lava
from hcompile.targets.lava.bundle.dynamics import Dendrite
from hcompile.targets.lava.playback import play, probe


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


def assert_every_value_is_exact(graph, network, features):
    for image in features[:, None]:
        found, wanted = probe(network, image), interpreter.evaluate(graph, image)
        assert set(graph.output_values) <= set(found)
        assert [value for value in found if not np.array_equal(found[value], wanted[value])] == []


def widest_sum(network, features):
    """The bits that the neurons' sums and spikes need on these images, in a layout of one step. None passes its own."""
    dendrites = {layer: [Dendrite(drive) for drive in layer.drives] for layer in network.layers if layer.bits}
    steps, widest = list(itertools.islice(play(network, features), len(features) + network.latency)), 0
    for layer, each in dendrites.items():
        for step in range(layer.latency, layer.latency + len(features)):
            for x in (steps[step][layer], *(dendrite(steps[step - 1]) for dendrite in each)):
                bits = signed_bits(int(x.min()), int(x.max()))
                assert bits <= layer.bits or layer.kind == "product"  # a factor's own neurons answer for it
                widest = max(widest, bits)
    return widest


def assert_simulated_exactly(graph, features, folder, stock_models, **settings):
    emit(lava, graph, folder, **settings)
    with closing(lava.start(folder, graph, RunOptions(stock_models=stock_models))) as head:
        # Two requests, as the pipeline has to be in step again after the first.
        for batch in (features[:3], features[3:]):
            assert mismatches(head(batch), interpreter.run(graph, batch)) == 0
