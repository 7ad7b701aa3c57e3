"""Every op of a network on every exact target: it equals the interpreter, or is refused by name."""

import itertools
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from marks import need
from random_graphs import NETWORK_OPS, random_inputs, random_network

from hcompile.compiler import ir
from hcompile.compiler.ir import interpreter
from hcompile.compiler.ir.dataflow import live_graph
from hcompile.compiler.passes.decompose import DECOMPOSABLE
from hcompile.errors import InputError
from hcompile.settings import Settings
from hcompile.targets import get_target, options_of
from hcompile.targets.base import RunOptions
from hcompile.targets.lava.building import build_network
from hcompile.targets.lava.playback import probe
from hcompile.targets.support import start, supported_graph

SPIKING_OPS = (*DECOMPOSABLE, ir.Constant, ir.Gather)
REFUSED = {"lava": {ir.MatMul}} | {key: {ir.MatMul, ir.Constant, ir.Gather} for key in ("nir", "qonnx", "verilog")}


def last_output_of(graph):
    """These targets want all outputs on one grid."""
    *_, name = graph.outputs
    kept, _ = live_graph(graph.ops, graph.labels, {name: graph.outputs[name]})
    return replace(kept, specs={each: graph.specs[each] for each in (graph.input.name, name)})


def assert_exact(target, graph, folder, stock_models=False):
    description = SimpleNamespace(sizes={}, bands=[])
    get_target(target).emit(supported_graph(target, graph), description, options_of(target, Settings()), folder)
    inputs = random_inputs(graph, 0)
    with closing(start(target, folder, graph, RunOptions(stock_models=stock_models))) as run:
        for found, wanted in zip(run(*inputs), interpreter.run(graph, *inputs), strict=True):
            np.testing.assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize("seed", range(8))
def test_spiking_neurons_hold_every_value_of_a_network_in_any_layout(seed):
    graph = supported_graph("lava", random_network(seed, SPIKING_OPS, ops=12))
    (images,), (rows, columns) = random_inputs(graph, seed), graph.input.grid
    spikes, steps = ("binary", 2) if seed == 7 else ("graded", (1, 2, rows, rows * min(columns, 2))[seed % 4])
    network = build_network(graph, spikes, steps)
    for image in images[1:3, None]:
        found, wanted = probe(network, image), interpreter.evaluate(graph, image)
        assert [value for value in found if not np.array_equal(found[value], wanted[value])] == []
        assert len(found) == len(graph.ops)


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "stock_models"), [(0, False), (1, False), (2, True)])
def test_lava_runs_a_network_on_its_own_input(seed, stock_models, tmp_path):
    assert_exact("lava", random_network(seed, SPIKING_OPS, ops=10), tmp_path, stock_models)


@pytest.mark.slow
@pytest.mark.parametrize("kind", DECOMPOSABLE)
@pytest.mark.parametrize("target", ["qonnx", "verilog"])
def test_hardware_targets_run_convolutions_and_maxima(target, kind, tmp_path):
    if target == "verilog":
        need("iverilog")
    graphs = (last_output_of(random_network(seed, (kind,), ops=4)) for seed in itertools.count())
    small = (graph for graph in graphs if graph.input.scale.size < 7)
    assert_exact(target, next(graph for graph in small if any(isinstance(op, kind) for op in graph.ops)), tmp_path)


@pytest.mark.parametrize("target", REFUSED)
def test_what_a_target_lacks_is_refused_by_name_and_the_advice_holds(target):
    for kind in NETWORK_OPS:
        graph = random_network(1, (kind,), ops=8)
        if kind not in REFUSED[target]:
            assert {type(op) for op in supported_graph(target, graph).ops} <= {*ir.BASIC_OPS, ir.Constant, ir.Gather}
            continue
        with pytest.raises(InputError, match=rf"{target} does not support .* \({kind.__name__}, at input\)") as refusal:
            supported_graph(target, graph)
        for other in str(refusal.value).partition("; choose ")[2].split(" or "):
            assert any(isinstance(op, kind) for op in supported_graph(other, graph).ops)
    with pytest.raises(InputError, match=r"several inputs \(input0, input1\); choose .*onnx-int8"):
        supported_graph(target, random_network(0, DECOMPOSABLE, inputs=2, ops=6))
