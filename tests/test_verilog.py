import json
import re
import shutil
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from faults import contents
from hardware_cases import PROBES, assert_exact, convolutional_head, decision_circuit, small_head
from parity_cases import needs
from random_graphs import random_graph
from reference import KINDS, emit, extreme_features

from hcompile.errors import TargetError
from hcompile.targets.verilog import backend as target
from hcompile.targets.verilog import lowering
from hcompile.targets.verilog.simulation import SOURCES, Simulation, call


def icarus(folder, work):
    """It builds at once, which suits small graphs, and unlike Verilator it shows unknown bits."""
    call(["iverilog", "-g2012", "-o", work / "bench", *SOURCES], folder)
    return ["vvp", "-n", work / "bench"]


def simulate(folder, graph, features, stall=0):
    with closing(Simulation(folder, graph, icarus, stall)) as simulation:
        return simulation(features)


def run(graph, features, folder, stall=0):
    emit(target, graph, folder)
    return simulate(folder, graph, features, stall)


@needs("iverilog")
@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_are_exact_with_no_word_of_slack(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(lowering, "SLACK", 1)  # the least that a queue can be built with
    graph = random_graph(seed, ops=10)
    features = extreme_features(graph, seed)[[0, 5]]
    assert_exact(run(graph, features, tmp_path, stall=seed % 2 * 30), graph, features)


@needs("iverilog")
@pytest.mark.parametrize("calibrated", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_heads_are_exact(kind, calibrated, tmp_path):
    graph, features = small_head(kind, calibrated)
    assert_exact(run(graph, features[[0, 2]], tmp_path), graph, features[[0, 2]])


@needs("iverilog")
@pytest.mark.parametrize("grid", [(16, 4), (13, 7)])
def test_line_buffers_wrap_round_while_the_ports_stall(grid, tmp_path):
    graph, features = small_head("cofiber_linear", False, grid, channels=3, bands=3)
    assert_exact(run(graph, features[:3], tmp_path, stall=50), graph, features[:3])


@needs("iverilog")
@pytest.mark.parametrize("decisions", ["logit", "score"])
@pytest.mark.parametrize(("kind", "calibrated"), [("prototype", False), ("cofiber_linear", True), ("box32", True)])
def test_decision_circuits_are_exact(kind, calibrated, decisions, tmp_path):
    graph, features = decision_circuit(kind, decisions, calibrated)
    assert_exact(run(graph, features, tmp_path), graph, features)


@needs("iverilog")
def test_a_convolutional_head_is_exact(tmp_path):
    graph, features = convolutional_head()
    assert_exact(run(graph, features, tmp_path), graph, features)


@needs("iverilog")
@pytest.mark.parametrize("probe", PROBES)
def test_probes(probe, tmp_path):
    graph, features, wanted = probe()
    assert np.array_equal(run(graph, features[None], tmp_path)[0][0], wanted)


def test_buffers_do_not_grow_with_the_rows():
    def words(rows):
        units = lowering.build_netlist(small_head("box32", False, (rows, 8), bands=3)[0]).units
        return sum(
            u.parameters.get("WORDS", 0) + u.parameters.get("SLOTS", 0) * u.parameters.get("BLOCK", 0) for u in units
        )

    assert words(16) == words(64) > 0


@needs("iverilog")
def test_a_stuck_head_or_a_missing_table_is_an_error(tmp_path):
    graph, features = small_head("cofiber_linear", True, channels=3)
    emit(target, graph, tmp_path)
    head = (tmp_path / "head.v").read_text()
    (tmp_path / "head.v").write_text(re.sub(r"\.WORDS\(\d+\)", ".WORDS(2)", head))
    with pytest.raises(TargetError, match="stuck"):
        simulate(tmp_path, graph, features[:1])
    (tmp_path / "head.v").write_text(head)
    (lost := max((tmp_path / "rom").iterdir())).unlink()
    with pytest.raises(TargetError, match=lost.name):
        simulate(tmp_path, graph, features[:1])


@needs("iverilog")
def test_names_stay_text(tmp_path):
    graph, features = small_head("prototype", True)
    named = replace(graph, labels=('a */ `define "b"\nendmodule {{ 1 }} é\\',) * len(graph.labels))
    assert_exact(run(named, features[:1], tmp_path), graph, features[:1])


@needs("verilator")
def test_verify_runs_verilator_and_leaves_the_folder_alone(tiny, command, tmp_path):
    for name in ("my head", "again"):
        assert command(tiny / "onnx", "--target", "verilog", "-o", name)[0] == 0
    status, output, _ = command("verify", "my head", "--features", tiny / "features.npy", "-o", "report")
    assert (status, "simulated" in output) == (0, True)
    assert json.loads((tmp_path / "report/report.json").read_text())["mismatches"]["verilog"] == 0
    assert contents(tmp_path / "my head") == contents(tmp_path / "again")


def test_a_missing_simulator_is_named(tiny, command, monkeypatch):
    monkeypatch.setenv("PATH", "")
    status, _, error = command("verify", tiny / "onnx", "--features", tiny / "features.npy", "--heads", "verilog")
    assert (status, "apt-get install verilator" in error) == (2, True)


@needs("yosys")
@needs("iverilog")
def test_what_yosys_makes_of_it_is_exact_and_has_no_latch_or_loop(tmp_path):
    graph, features = small_head("box32", False, (4, 4), channels=3)
    emit(target, graph, tmp_path)
    script = (
        "read_verilog -defer units.v head.v; prep -flatten -top head; check -assert; select -assert-none t:*latch*; "
        "write_verilog -noattr head.v"
    )
    call(["yosys", "-q", "-p", script], tmp_path)
    shutil.rmtree(tmp_path / "rom")
    (tmp_path / "units.v").write_text("")
    assert_exact(simulate(tmp_path, graph, features[:1]), graph, features[:1])
