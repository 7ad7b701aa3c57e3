"""The plan, the check of the result, and graphs that are no detector."""

import pickle
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from reference import GRID, as_job, errors, features_like_a_backbone, forward, make_state, mismatches

import hcompile
from hcompile.compiler import ir
from hcompile.compiler.frontend.head import read_head
from hcompile.compiler.ir import interpreter, storage
from hcompile.compiler.ir.builder import Builder
from hcompile.compiler.ir.circuit import measure_circuit
from hcompile.compiler.ir.floatgraph import FloatBuilder, FloatInput, FloatOutput, Normalize
from hcompile.compiler.ir.ranges import prove
from hcompile.compiler.passes import tiling
from hcompile.pipeline import make_planner
from hcompile.quantize.lowering import lower
from hcompile.quantize.planner import Planner
from hcompile.settings import Settings
from hcompile.targets import get_target, options_of
from hcompile.targets.base import RunOptions
from hcompile.targets.support import supported_graph

CALIBRATION, FEATURES = features_like_a_backbone(8, seed=1), features_like_a_backbone(2, seed=2)
PLAIN = {"activation": "gelu", "grid": GRID}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    torch.save(make_state("box32"), path := tmp_path_factory.mktemp("pipeline") / "model.pt")
    return path


def compiled(model, folder, **options):
    return hcompile.compile_head(model, "onnx-int8", folder / "head", **PLAIN | options).program


@pytest.mark.parametrize("calibration", [CALIBRATION, None], ids=["calibrated", "uncalibrated"])
def test_lowering_needs_only_the_float_graph_and_the_plan(model, calibration):
    planner = make_planner(as_job(read_head(model, PLAIN).on_grid(None), calibration))
    plan = planner.plan()
    saved = pickle.dumps(plan)
    assert b"torch" not in saved and b"brevitas" not in saved
    first, second = (storage.to_bytes(lower(planner.graph, each)) for each in (plan, pickle.loads(saved)))
    assert first == second and pickle.dumps(plan) == saved
    value, weights = next(iter(plan.weights.items()))
    edited = replace(plan, weights={**plan.weights, value: weights._replace(integers=-weights.integers)})
    assert storage.to_bytes(lower(planner.graph, edited)) != first


def test_inspect_prints_the_plan_of_a_checkpoint_and_of_its_folder(model, tmp_path):
    compiled(model, tmp_path, calib=CALIBRATION, weight_bits=5)
    plan = hcompile.inspect_head(tmp_path / "head").partition("\n\n")[0]
    assert plan == hcompile.inspect_head(model, calib=CALIBRATION, weight_bits=5, **PLAIN).partition("\n\n")[0]
    assert "band2/reg_out: 4 x 32 weights, 5 bits" in plan and "band0/gelu: steps of" in plan


OPTIONS = [{}, {"weight_bits": 3, "fine_tune": 0}, {"activation_bits": 5}, {"accumulator_bits": 20}]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_the_recorded_error_is_the_one_that_users_get(model, tmp_path, options):
    program = compiled(model, tmp_path, calib=CALIBRATION, **options)
    found = errors(interpreter.run(program.graph, CALIBRATION), forward(make_state("box32"), CALIBRATION))
    assert list(program.manifest.errors.values()) == pytest.approx(found, rel=0.35)


@pytest.mark.parametrize("options", [*OPTIONS, {"decisions": "logit"}], ids=str)
def test_no_option_skips_the_check(model, tmp_path, options, monkeypatch):
    def damaged(*given):
        graph = lower(*given)
        doubled = tuple(part._replace(scale=2 * part.scale) for part in graph.outputs["box_logs"])
        return replace(graph, outputs=graph.outputs | {"box_logs": doubled})

    monkeypatch.setattr("hcompile.quantize.heads.lower", damaged)
    with pytest.raises(hcompile.InputError, match="its box_logs would be off by"):
        compiled(model, tmp_path, calib=CALIBRATION, **options)


@pytest.mark.parametrize("calibration", [CALIBRATION, None], ids=["calibrated", "uncalibrated"])
def test_a_head_planned_in_tiles_is_as_accurate(model, tmp_path, calibration, monkeypatch):
    wanted = forward(make_state("box32"), FEATURES)
    whole = errors(interpreter.run(compiled(model, tmp_path, calib=calibration).graph, FEATURES), wanted)
    monkeypatch.setattr(tiling, "MOST_VALUES", FEATURES[0].size // 3)
    graph = compiled(model, tmp_path, calib=calibration).graph
    assert max(errors(interpreter.run(graph, FEATURES), wanted)) < 1.5 * max(whole)


def test_tiles_cover_every_location(model, monkeypatch):
    monkeypatch.setattr(tiling, "MOST_VALUES", FEATURES[0].size // 5)
    tiles = tiling.Tiling(read_head(model, PLAIN).on_grid(None).graph).of_images(FEATURES)
    assert len(tiles) > 5 * len(FEATURES)
    assert np.array_equal(np.unique([tiles[k] for k in range(len(tiles))]), np.unique(FEATURES))


@pytest.mark.slow
@pytest.mark.parametrize(("channels", "grid"), [(384, 512), (1536, 128)])
def test_a_large_head_compiles_within_two_gigabytes(channels, grid, tmp_path):
    torch.save(make_state("box32", channels, 80), tmp_path / "model.pt")
    script = (
        f"import hcompile; hcompile.compile_head('model.pt', 'onnx-int8', activation='gelu', grid={grid})\n"
        "print(*[line.split()[1] for line in open('/proc/self/status') if 'VmHWM' in line])"
    )
    assert int(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)) < 2e6


@pytest.mark.parametrize(
    "target",
    ["onnx-int8", "qonnx", "nir", *(pytest.param(name, marks=pytest.mark.slow) for name in ("c", "lava", "verilog"))],
)
def test_a_graph_that_is_no_detector_is_quantized_and_emitted(target, tmp_path):
    random, builder = np.random.default_rng(0), FloatBuilder(FloatInput((), "samples", GRID, FEATURES.shape[1]))
    x = 0 if target == "nir" else builder.add(Normalize((0,), 1e-5), "norm")  # NIR has no product
    depth, colour = (
        builder.add(ir.Dense((x,), random.normal(0, 0.2, (rows, FEATURES.shape[1])), random.normal(size=rows)), "out")
        for rows in (1, 3)
    )
    source = builder.finish({"depth": FloatOutput((depth,), squeezed=True), "colour": FloatOutput((colour,))})
    graph = lower(source, Planner(source, CALIBRATION, Settings(), None).plan())
    wanted = interpreter.run(graph, FEATURES)
    assert [each.shape[2:] for each in wanted] == [(), (3,)] and max(errors(wanted, source(FEATURES))) < 0.05
    backend = get_target(target)
    backend.emit(graph, SimpleNamespace(sizes={}, bands=[(1, *GRID)]), options_of(target, Settings()), tmp_path)
    with closing(backend.start(tmp_path, graph, RunOptions())) as run:
        assert mismatches(run(FEATURES), wanted) == 0


def test_a_graph_may_have_several_inputs(tmp_path):
    graph, ones, limits = Builder(), np.ones(1, np.float32), np.array([99])
    a, b = (graph.add(ir.Input((), name, (1, 2), ones, -limits, limits, -99 * ones, 99 * ones)) for name in "ab")
    difference = graph.finish({"difference": [ir.Part(graph.sum([(1, a), (-1, b)]), ones)]})
    (tmp_path / "graph").write_bytes(storage.to_bytes(difference))
    found = interpreter.run(storage.load_graph(tmp_path / "graph"), *np.float32([[5, 7], [1, 9]])[:, None, None, None])
    assert found[0].tolist() == [[[4], [-2]]]
    with pytest.raises(hcompile.InputError, match=r"verilog does not support several inputs \(a, b\)"):
        supported_graph("verilog", difference)


def test_the_options_that_compiled_a_folder_can_be_repeated_for_it(tmp_path):
    torch.save(make_state("prototype"), tmp_path / "model.pt")
    compiled(tmp_path / "model.pt", tmp_path)
    assert "--activation gelu is unused" in hcompile.inspect_head(tmp_path / "head", **PLAIN)


@pytest.mark.parametrize("decisions", ["logit", "score"])
def test_decisions_keep_a_head_within_24_bits(model, tmp_path, decisions):
    graph = compiled(model, tmp_path, calib=CALIBRATION, decisions=decisions).graph
    assert max(proven.reach for proven in prove(graph)) < 2**23


@pytest.mark.parametrize("bits", [8, 11])
def test_the_circuit_of_a_head_with_no_norm_is_pool_subtract_gate(tmp_path, bits):
    torch.save(make_state("cofiber_linear"), tmp_path / "model.pt")
    program = compiled(tmp_path / "model.pt", tmp_path, calib=CALIBRATION, decisions="logit", activation_bits=bits)
    assert measure_circuit(program.graph).depth == 3


def test_an_error_in_distances_counts_as_a_share_of_a_usual_one(tmp_path):
    state = make_state("prototype")
    torch.save(state | {"reg_bias": state["reg_bias"] * 0 + 60}, tmp_path / "model.pt")
    job = as_job(read_head(tmp_path / "model.pt", {"grid": GRID}).on_grid(None), CALIBRATION)
    assert make_planner(job).objective.box_size == pytest.approx(60, rel=0.05)
