import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from faults import contents
from hardware_cases import (
    PROBES,
    assert_exact,
    assert_readme_is_exact,
    convolutional_head,
    decision_circuit,
    renamed,
    small_head,
)
from marks import mostly_slow, need
from random_graphs import random_graph
from reference import KINDS, emit, extreme_features

from hcompile.errors import TargetError
from hcompile.targets.verilog import backend as target
from hcompile.targets.verilog import lowering
from hcompile.targets.verilog.simulation import SOURCES, Simulation, call


def icarus(folder, work):
    """It builds at once, which suits small graphs, and unlike Verilator it shows unknown bits."""
    need("iverilog")
    assert call(["iverilog", "-g2012", "-Wall", "-o", work / "bench", *SOURCES], folder) == ""
    return ["vvp", "-n", work / "bench"]


def simulate(folder, graph, features, stall=0):
    with closing(Simulation(folder, graph, icarus, stall)) as simulation:
        return simulation(features)


def run(graph, features, folder, stall=0):
    emit(target, graph, folder)
    return simulate(folder, graph, features, stall)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_are_exact_with_no_word_of_slack(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(lowering, "SLACK", 1)  # the least that a queue can be built with
    graph = random_graph(seed, ops=10)
    features = extreme_features(graph, seed)[[0, 5]]
    assert_exact(run(graph, features, tmp_path, stall=seed % 2 * 30), graph, features)


@pytest.mark.parametrize("calibrated", [True, False])
@pytest.mark.parametrize("kind", mostly_slow(KINDS, quick=2))
def test_heads_are_exact(kind, calibrated, tmp_path):
    graph, features = small_head(kind, calibrated)
    assert_exact(run(graph, features[[0, 2]], tmp_path), graph, features[[0, 2]])


@pytest.mark.slow
@pytest.mark.parametrize("grid", [(16, 4), (13, 7)])
def test_line_buffers_wrap_round_while_the_ports_stall(grid, tmp_path):
    graph, features = small_head("cofiber_linear", False, grid, channels=3, bands=3)
    assert_exact(run(graph, features[:3], tmp_path, stall=50), graph, features[:3])


@pytest.mark.slow
@pytest.mark.parametrize("decisions", ["logit", "score"])
@pytest.mark.parametrize(("kind", "calibrated"), [("prototype", False), ("cofiber_linear", True), ("box32", True)])
def test_decision_circuits_are_exact(kind, calibrated, decisions, tmp_path):
    graph, features = decision_circuit(kind, decisions, calibrated)
    assert_exact(run(graph, features, tmp_path), graph, features)


@pytest.mark.slow
def test_a_convolutional_head_is_exact(tmp_path):
    graph, features = convolutional_head()
    assert_exact(run(graph, features, tmp_path), graph, features)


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


def test_names_stay_text(tmp_path):
    graph, features = small_head("prototype", True)
    named = replace(graph, labels=('a */ `define "b"\nendmodule {{ 1 }} é\\',) * len(graph.labels))
    named = renamed(named, "v1_dense0_y", "module", "wire", "v1_dense0_y_v")
    assert_exact(run(named, features[:1], tmp_path), graph, features[:1])


@pytest.mark.slow
def test_verify_runs_verilator_and_leaves_the_folder_alone(tiny, command, tmp_path):
    need("verilator")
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


@pytest.mark.slow
def test_what_yosys_makes_of_it_is_exact_and_has_no_latch_or_loop(tmp_path):
    need("yosys")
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


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("CI"), reason="any version will do outside CI")
def test_ci_has_an_icarus_that_refuses_use_before_declaration():
    assert int(re.search(r"version (\d+)", call(["iverilog", "-V"]))[1]) >= 13


@pytest.mark.slow
@pytest.mark.parametrize("case", [*range(3, 9), "box32"])
def test_verilator_finds_no_lint(case, tmp_path):
    need("verilator")
    emit(target, small_head(case, False)[0] if case == "box32" else random_graph(case), tmp_path)
    assert call(["verilator", "--lint-only", "-Wall", "--timing", "--top-module", "bench", *SOURCES], tmp_path) == ""
    text = "".join((tmp_path / name).read_text() for name in SOURCES)
    assert re.findall(r"lint_off (\w+)", text) == ["DECLFILENAME"]


@pytest.mark.slow
@pytest.mark.parametrize(("number", "simulator", "calibrated"), [(1, "iverilog", False), (2, "verilator", True)])
def test_the_readme_writes_a_stimulus_and_simulates_it(number, simulator, calibrated, tmp_path):
    need(simulator)
    steps = ("sh", 0), ("sh", number), ("python", 0)
    assert_readme_is_exact(target, *small_head("prototype", calibrated), tmp_path, *steps)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda x: x[0], "not float images of (8, 5, 4)"),
        (lambda x: x.astype(int), "int64"),
        (lambda x: x.astype(object), "cannot read"),
        (lambda x: np.concatenate([x, x * 1e3]), "image 1 span"),
        (lambda x: x * np.nan, "NaN"),
    ],
)
def test_the_stimulus_is_not_made_from_unsuitable_features(change, complaint, tmp_path):
    graph, features = small_head("prototype", True)
    emit(target, graph, tmp_path)
    np.save(tmp_path / "x.npy", change(features[:1]))
    command = [sys.executable, "stimulus.py", "x.npy", "data"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, complaint in done.stderr, (tmp_path / "data").exists()) == (2, True, False)
