"""The samples under formats/ were saved once, from made-up data. They must open as long as their version is read.

v1 is from release 0.1.0. v2 has version 2 of the saved graph, and the records of backbone and training images.
v3 has version 3 of the saved graph and of Lava's network, for a whole network, and version 2 of the other files.
"""

import json

import fuzz
import msgspec
import numpy as np
import pytest
import torch
from fuzz import SAMPLES
from fuzz_onnx import read_and_compare
from onnx_cases import write
from reference import forward, make_state, mismatches
from safetensors import safe_open

import hcompile
from hcompile.compiler.frontend.head import read_head
from hcompile.compiler.frontend.onnx.rules import RULES
from hcompile.compiler.ir import interpreter
from hcompile.data.cache import read_index
from hcompile.data.features import open_features
from hcompile.files import read_versioned
from hcompile.outputs import check_replaceable
from hcompile.runtime.artifact import read_artifact
from hcompile.targets.integer_io import Host
from hcompile.targets.lava.bundle import network
from hcompile.train.ranking import Ranking
from hcompile.verify.report import FORMAT_VERSION, Report
from hcompile.verify.tradeoff import Tradeoff

NEWER, NETWORK = SAMPLES.with_name("v2"), SAMPLES.with_name("v3")
each_sample = pytest.mark.parametrize("samples", [SAMPLES, NEWER], ids=["v1", "v2"])
FEATURES = np.linspace(-1, 1, 48, dtype=np.float32).reshape(1, 3, 4, 4)


def assert_holds(opened, stored):
    """All that was stored is there. Later versions may add fields."""
    if isinstance(stored, dict):
        for name in stored.keys() - {"format_version"}:
            assert_holds(opened[name], stored[name])
    elif isinstance(stored, list):
        for pair in zip(opened, stored, strict=True):
            assert_holds(*pair)
    else:
        assert opened == stored


@each_sample
def test_a_stored_folder_and_cache_give_the_results_that_they_gave(samples):
    found = hcompile.run_head(samples / "head", features=samples / "cache")
    for ours, saved in zip(found[:3], json.loads((samples / "results.json").read_text()), strict=True):
        assert ours == saved | {name: pytest.approx(saved[name], rel=1e-5) for name in ("bbox", "score")}
    check_replaceable(samples / "head", "artifact")


@each_sample
def test_a_stored_graph_means_what_its_model_does(samples):
    features = open_features(samples / "cache", None)[0][None]
    with hcompile.load(samples / "head") as head:
        assert mismatches(interpreter.run(head.program.graph, features), head(features)) == 0


def test_a_stored_network_gives_the_results_that_it_gave():
    x = np.linspace(0, 1, 3 * 32 * 32, dtype=np.float32).reshape(1, 3, 32, 32)
    found = hcompile.run_head(NETWORK / "head", features=x)
    for ours, saved in zip(found[:3], json.loads((NETWORK / "results.json").read_text()), strict=True):
        assert ours == saved | {name: pytest.approx(saved[name], rel=1e-5) for name in ("bbox", "score")}
    with hcompile.load(NETWORK / "head") as model:
        assert mismatches(interpreter.run(model.program.graph, x), model(x)) == 0
        wanted = model.program.input_format.quantize(x)
    np.testing.assert_equal(network.load(NETWORK / "network.npz").input_format.quantize(x), wanted)


def test_a_version_2_checkpoint_and_cache_open():
    cache, head = open_features(NETWORK / "cache", None), read_head(NETWORK / "model.pt", {})
    assert cache.record.compiled and cache.read_view(0, *cache.views(0)).shape == (4, 2, 2)
    state, x = torch.load(NETWORK / "model.pt")["state_dict"], cache[0].astype(np.float32)
    wanted = torch.conv2d(torch.tensor(x), state["out.weight"], state["out.bias"])[5:].flatten(1).T
    np.testing.assert_allclose(head.on_grid(None).graph(x[None])[0][0], wanted, atol=1e-5)


@pytest.mark.parametrize("samples", [SAMPLES, NEWER, NETWORK], ids=["v1", "v2", "v3"])
def test_stored_indexes_manifests_and_reports_open_whole(samples):
    for name, opened in {
        "cache/cache.json": read_index(samples / "cache"),
        "head/manifest.json": read_artifact(samples / "head").manifest,
        "report.json": read_versioned(samples / "report.json", Report, FORMAT_VERSION),
    }.items():
        assert_holds(json.loads(msgspec.json.encode(opened)), json.loads((samples / name).read_text()))


def test_a_stored_checkpoint_still_knows_its_backbone_and_its_images():
    with safe_open(NEWER / "head/graph.safetensors", "numpy") as file:
        assert json.loads(file.metadata()["hcompile"])["format_version"] == 2
    assert read_head(NEWER / "model.pt", {}).provenance.backbone == read_index(NEWER / "cache").recipe
    with pytest.raises(hcompile.InputError, match="trained or tuned on"):
        hcompile.verify_head(NEWER / "head", features=NEWER / "cache")


def test_a_version_1_checkpoint_keeps_its_record():
    head = read_head(SAMPLES / "model.pt", {})
    assert (head.class_names, head.category_ids, head.settings.activation) == (["cat", "dog"], [1, 5], "gelu")
    for ours, theirs in zip(
        head.on_grid(None)[0](FEATURES), forward(make_state("box32", 3, 2, 2), FEATURES), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, atol=1e-3)


def test_a_version_1_report_still_opens():
    report = read_versioned(SAMPLES / "report.json", Report, FORMAT_VERSION)
    assert (report.images, report.mismatches) == (1, {"onnx": 0})


@pytest.mark.parametrize(
    ("path", "kind"),
    [(SAMPLES / "budget.json", Tradeoff), (SAMPLES / "arena.json", Ranking), (NETWORK / "arena.json", Ranking)],
)
def test_stored_budgets_and_rankings_open_whole(path, kind):
    assert_holds(json.loads(msgspec.json.encode(read_versioned(path, kind, 2))), json.loads(path.read_text()))


def test_the_version_1_files_of_other_targets_quantize_as_their_graph_does():
    wanted = read_artifact(SAMPLES / "head").input_format.quantize(FEATURES)
    for saved in (Host(SAMPLES, read_artifact(SAMPLES / "head").graph), network.load(SAMPLES / "network.npz")):
        np.testing.assert_equal(saved.input_format.quantize(FEATURES), wanted)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "reader", [name if name == "onnx" else pytest.param(name, marks=pytest.mark.slow) for name in fuzz.READERS]
)
def test_mutated_files_are_read_or_refused(reader, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    accepted, faults = fuzz.fuzz(reader, range(150))
    assert faults == [] and 0 < accepted < 150


def test_the_fuzzer_notices_an_onnx_rule_that_is_wrong_only_below_zero(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(RULES, "Abs", lambda node: node.x)
    model = write(tmp_path / "abs.onnx", "a = Abs(image) y = Tanh(a)")
    with pytest.raises(AssertionError, match="Not equal"):
        read_and_compare(model.read_bytes())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": None}, "cannot compile aten.conv2d"),
        ({"stride": [1.5, 1]}, "stride is .1.5, 1., and must be whole numbers"),
        (None, "inputs"),
    ],
)
def test_a_damaged_program_is_refused(change, message, tmp_path):
    content = torch.load(NETWORK / "model.pt")
    listing, tensors = json.loads(content["hcompile"]["program"][0]), content["hcompile"]["program"][1]
    next(call for call in listing["calls"] if "conv2d" in call["op"])["arguments"].update(change or {})
    content["hcompile"]["program"] = json.dumps(listing if change else listing | {"inputs": []}), tensors
    torch.save(content, tmp_path / "model.pt")
    with pytest.raises(hcompile.InputError, match=message):
        read_head(tmp_path / "model.pt", {}).on_grid(None)


def test_a_setting_that_is_not_unicode_is_refused():
    with pytest.raises(hcompile.InputError, match="--stride cannot be"):
        read_head(SAMPLES / "model.pt", {"stride": "\ud800"})


@pytest.mark.slow
def test_the_fuzzer_notices_a_reader_that_checks_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("hcompile.compiler.ir.storage.prove", lambda graph: None)
    monkeypatch.setattr(fuzz, "format_graph", lambda graph: None)
    assert fuzz.fuzz("graph", range(150))[1]
