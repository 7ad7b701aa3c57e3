import importlib.util
import sys

import numpy as np
import pytest
import torch
from faults import contents
from hardware_cases import (
    PROBES,
    around_thresholds,
    as_class_logits,
    assert_exact,
    assert_readme_is_exact,
    decision_circuit,
    run,
    small_head,
    trained_head,
    verified_mismatches,
)
from marks import missing, mostly_slow
from random_graphs import random_graph
from reference import emit, extreme_features, features_like_a_backbone, integer_input, make_state

from hcompile.compiler import ir
from hcompile.compiler.ir import interpreter
from hcompile.compiler.ir.builder import Builder
from hcompile.errors import InputError
from hcompile.targets.base import RunOptions
from hcompile.targets.nir import backend as target

nir = pytest.importorskip("nir", reason="the nir extra is not installed")
nirtorch = pytest.importorskip("nirtorch", reason="the nir extra is not installed")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_without_products_are_exact(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(Builder, "product", lambda self, a, b: a)
    graph = random_graph(seed, ops=14)
    features = extreme_features(graph, seed)
    assert_exact(run(target, graph, features, tmp_path), graph, features)


@pytest.mark.parametrize("calibrated", mostly_slow([True, False]))
@pytest.mark.parametrize(
    ("kind", "grid"),
    [("prototype", (5, 4)), *(pytest.param("cofiber_linear", x, marks=pytest.mark.slow) for x in [(8, 12), (9, 7)])],
)
def test_heads_without_a_norm_are_exact(kind, grid, calibrated, tmp_path):
    graph, features = small_head(kind, calibrated, grid, channels=11, bands=3)
    assert_exact(run(target, graph, features, tmp_path), graph, features)


@pytest.mark.slow
def test_a_trained_head_is_exact_on_a_real_image(command, shared):
    assert verified_mismatches(command, shared, "cofiber_linear", "nir") == {"nir": 0}


@pytest.mark.slow
@pytest.mark.parametrize("decisions", ["logit", "score"])
@pytest.mark.parametrize(("kind", "calibrated"), [("prototype", False), ("cofiber_linear", True)])
def test_decision_circuits_are_exact(kind, calibrated, decisions, tmp_path):
    graph, features = decision_circuit(kind, decisions, calibrated)
    assert_exact(run(target, graph, features, tmp_path), graph, features)


@pytest.mark.parametrize("probe", PROBES)
def test_probes(probe, tmp_path):
    graph, features, wanted = probe()
    assert np.array_equal(run(target, graph, features[None], tmp_path)[0][0], wanted)


def test_a_calibrated_prototype_is_one_convolution_that_needs_nothing_of_ours(tmp_path):
    graph, features = small_head("prototype", True)
    emit(target, graph, tmp_path)
    read = nir.read(tmp_path / "head.nir")
    assert [type(node) for node in read.nodes.values()] == [nir.Input, nir.Conv2d, nir.Output]
    values = interpreter.evaluate(graph, features)
    found, _ = nirtorch.nir_to_torch(read, {})(torch.tensor(values[0]).permute(0, 3, 1, 2).float())
    wanted = np.concatenate([values[value] for value in graph.output_values], axis=3)
    assert np.array_equal(found.detach().permute(0, 2, 3, 1), wanted)


@pytest.mark.parametrize("calibration", [[], ["--calib", "calib.npy"]])
def test_a_layer_norm_is_refused_by_layer(calibration, command, tmp_path):
    torch.save(make_state("linear"), "model.pt")
    np.save("calib.npy", features_like_a_backbone(4))
    status, _, error = command("--target", "nir", "--grid", "8x12", "-o", "out", *calibration)
    assert status == 2
    assert "NIR cannot express the layer band0" in error and "no product" in error
    assert sorted(path.name for path in tmp_path.iterdir()) == ["calib.npy", "model.pt"]


def test_a_graph_too_large_to_hold_is_refused_by_layer(tmp_path):
    graph = integer_input(-1000, 1000, 4, (512, 512))
    value = graph.add(ir.Threshold((0,), 0, np.arange(900), np.ones(900, np.int64)))
    with pytest.raises(InputError, match=r"the layer input.*2\^29"):
        emit(target, as_class_logits(graph, value), tmp_path)


def test_emitting_twice_gives_the_same_bytes(tmp_path):
    graph, _ = small_head("cofiber_linear", True)
    for name in "ab":
        (tmp_path / name).mkdir()
        emit(target, graph, tmp_path / name)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


@pytest.fixture
def snntorch():
    if not importlib.util.find_spec("snntorch"):
        missing("snnTorch")
    return importlib.import_module("snntorch.import_nir").import_from_nir


def assert_exact_in_snntorch(importer, graph, features, folder, kinds=(nir.Input, nir.LIF, nir.Output)):
    """The images follow one another with no reset, so a neuron that remembered one would show."""
    emit(target, graph, folder)
    read = nir.read(folder / "head.nir")
    assert {type(node) for node in read.nodes.values()} - {nir.Conv1d, nir.Conv2d} == set(kinds)
    head, (shape,), values = importer(read), read.input_type.values(), interpreter.evaluate(graph, features)
    outputs = [[values[part.value] for part in output] for output in graph.outputs.values()]
    wanted = np.dstack([np.hstack([x.reshape(len(x), -1, x.shape[3]) for x in parts]) for parts in outputs])
    assert set(wanted[..., : outputs[0][0].shape[3]].ravel()) == {0, 1}
    with torch.no_grad():
        found = [head(torch.tensor(x).permute(2, 0, 1).float().reshape(1, *shape))[0] for x in values[0]]
    assert np.array_equal(torch.cat(found).flatten(2).transpose(1, 2), wanted)


@pytest.mark.parametrize("decisions", ["logit", "score"])
@pytest.mark.parametrize("kind", mostly_slow(["prototype", "cofiber_linear"]))
def test_snntorch_runs_decision_circuits_exactly(kind, decisions, snntorch, tmp_path):
    assert_exact_in_snntorch(snntorch, *small_head(kind, True, decisions=decisions, decision_threshold=0.1), tmp_path)


def test_snntorch_runs_the_subgraphs_of_a_large_graph(snntorch, tmp_path, monkeypatch):
    monkeypatch.setattr("hcompile.targets.nir.network.MOST_FLAT", 10)
    case = small_head("prototype", True, decisions="logit", decision_threshold=0.1)
    assert_exact_in_snntorch(snntorch, *case, tmp_path, (nir.Input, nir.LIF, nir.NIRGraph, nir.Output))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "decisions"), [("prototype", "score"), ("cofiber_linear", "logit")])
def test_snntorch_runs_the_trained_heads_circuits_exactly(kind, decisions, shared, snntorch, tmp_path):
    assert_exact_in_snntorch(snntorch, *trained_head(shared, kind, decisions=decisions), tmp_path)


def test_a_graph_with_no_room_for_neurons_keeps_plain_gates(tmp_path, monkeypatch):
    graph = integer_input(-100, 100, 1, (64, 64))
    graph = as_class_logits(graph, graph.requantize(0, 1))
    features = extreme_features(graph)
    monkeypatch.setattr("hcompile.targets.nir.network.MOST_NUMBERS", 64 * 64 * 8)
    assert_exact(run(target, graph, features, tmp_path), graph, features)
    assert "`Threshold` nodes" in (tmp_path / "README.md").read_text()


def test_snntorch_refuses_a_graph_that_its_float32_would_round(snntorch, tmp_path):
    emit(target, around_thresholds()[0], tmp_path)
    with pytest.raises(ValueError, match="Threshold"):
        snntorch(nir.read(tmp_path / "head.nir"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        lambda: small_head("prototype", False),
        lambda: small_head("cofiber_linear", True),
        lambda: (around_thresholds()[0], around_thresholds()[1][None].astype(np.float32)),
    ],
)
def test_the_readme_runs_the_graph(case, snntorch, tmp_path):
    assert_readme_is_exact(target, *case(), tmp_path, ("python", 0))


def test_the_scale_nodes_of_older_folders_run(tmp_path):
    graph = integer_input(-9, 9, 1, (2, 3))
    graph, features = as_class_logits(graph, graph.sum([(3, 0)])), np.arange(6.0).reshape(1, 1, 2, 3)
    emit(target, graph, tmp_path)
    copies = nir.Conv2d((2, 3), np.ones((6, 1, 1, 1)), 1, 0, 1, 1, np.zeros(6))
    nir.write(tmp_path / "head.nir", nir.NIRGraph.from_list(nir.Scale(np.full((1, 2, 3), 3.0)), copies))
    assert_exact(target.start(tmp_path, graph, RunOptions())(features), graph, features)


def test_a_missing_library_is_named(tiny, command, monkeypatch):
    monkeypatch.setitem(sys.modules, "nir", None)
    status, _, error = command(tiny / "onnx", "--target", "nir")
    assert (status, "pip install nir" in error) == (2, True)


def test_a_damaged_file_is_named(tmp_path):
    graph, _ = small_head("prototype", True)
    emit(target, graph, tmp_path)
    (tmp_path / "head.nir").write_text("not HDF5")
    with pytest.raises(InputError, match=r"head\.nir"):
        target.start(tmp_path, graph, RunOptions())
