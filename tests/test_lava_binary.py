"""--spikes binary, on Lava's own processes."""

import json

import numpy as np
import pytest
from lava_parts import assert_simulated_exactly, built_parts, connections, neurons
from reference import extreme_features, features_like_a_backbone, integer_head, make_state

from hcompile.compiler import ir

pytestmark = pytest.mark.slow
GRID, CHANNELS = (3, 4), 6


def emit_and_run(kind, folder, stock_models=True, calibrated=True):
    features = features_like_a_backbone(8, CHANNELS, GRID)
    graph = integer_head(make_state(kind, CHANNELS, 3, bands=2), features if calibrated else None, GRID)
    folder.mkdir()
    probes = np.concatenate([features[:1], extreme_features(graph)[[0, 1, 4, 5, 7]]])
    assert_simulated_exactly(graph, probes, folder, stock_models, spikes="binary", time_steps=2)
    return graph, json.loads((folder / "graded_links.json").read_text())["links"]


def assert_only_connections_join_neurons(parts):
    assert all(part["model"].startswith("lava.proc.") for part in parts.values())
    for name in (name for part in neurons(parts) for port in part["inputs"] for name in port):
        assert parts[name]["class"] == "Sparse"
    assert all(parts[name]["class"] != "Sparse" for part in connections(parts) for name in part["inputs"][0])


@pytest.mark.parametrize("kind", ["prototype", "cofiber_linear"])
def test_heads_without_a_norm_send_one_bit_spikes_alone(kind, tmp_path):
    _, listed = emit_and_run(kind, tmp_path / "head")
    parts = built_parts(tmp_path / "head")
    assert_only_connections_join_neurons(parts)
    assert {part["num_message_bits"] for part in connections(parts)} == {0}
    assert listed == []


def test_the_graded_links_of_layernorm_are_those_listed(tmp_path):
    graph, listed = emit_and_run("box32", tmp_path / "head")
    parts = built_parts(tmp_path / "head")
    assert_only_connections_join_neurons(parts)
    graded = sum(part["weights"].nnz for part in connections(parts) if part["num_message_bits"])
    assert 0 < graded == sum(link["synapses"] for link in listed)
    # The cofiber, the squares and the matrix all come before the first graded neuron.
    first_matrix = next(value for value, op in enumerate(graph.ops) if isinstance(op, ir.Dense))
    assert min(link["source"] for link in listed) >= first_matrix


@pytest.mark.parametrize(("kind", "calibrated"), [("dim20", True), ("linear", False), ("prototype", False)])
def test_vectorised_models_are_exact(kind, calibrated, tmp_path):
    emit_and_run(kind, tmp_path / "head", stock_models=False, calibrated=calibrated)
