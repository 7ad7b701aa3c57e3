import contextlib
import io
import json
import os

import pytest

import hcompile
from hcompile import cli
from hcompile.demo import SETTINGS
from hcompile.targets.lava.bundle.lava_setup import find_lava

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """The folder that it leaves, and what it prints."""
    folder = tmp_path_factory.mktemp("demo")
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as output:
        patch.chdir(folder)
        patch.delenv("HCOMPILE_DATA", raising=False)
        patch.setenv("HF_HUB_OFFLINE", "1")
        if lava := find_lava():
            patch.setenv("HCOMPILE_LAVA", os.path.relpath(lava))
        assert cli.run(["demo", "-o", "demo"]) == 0
    assert list(folder.iterdir()) == [folder / "demo"]
    return folder / "demo", output.getvalue()


def test_the_demo_is_exact_and_passes_the_default_gate_with_room_to_spare(demo):
    folder, output = demo
    assert "makes up its own labelled scenes" in output and "verdict: pass" in output and "partial" not in output
    report = json.loads((folder / "parity/report.json").read_text())
    assert report["mismatches"] == {"onnx": 0, "spiking": 0} and report["verdict"] == "pass"
    assert report["max_drop"] == 0.01 and report["heads"]["spiking"]["interval"]["low"] > -0.006
    assert report["heads"]["float"]["mAP"] > 0.9
    assert abs(report["heads"]["spiking"]["mAP"] - report["heads"]["float"]["mAP"]) < 0.003


def test_it_leaves_a_project_that_works(demo, monkeypatch):
    monkeypatch.chdir(demo[0].parent)
    assert hcompile.verify_head("demo/model_onnx_int8", features="demo/scenes.npy", limit=2).verdict != "fail"


def verified(folder, output, **settings):
    settings |= SETTINGS | {"calib": folder / "calib.npy", "fine_tune": 0}
    hcompile.compile_head(folder / "model.pt", "onnx-int8", output, **settings)
    return hcompile.verify_head(output, annotations=folder / "scenes.json", features=folder / "scenes.npy")


def test_a_head_of_four_bit_weights_fails_on_the_same_scenes(demo, tmp_path):
    assert verified(demo[0], tmp_path / "head", weight_bits=4).verdict == "fail"


def test_with_no_wider_rows_it_fails_by_its_map_too(demo, tmp_path):
    report = verified(demo[0], tmp_path / "head", weight_bits=4, extra_bits=0)
    assert report.verdict == "fail" and report.sets[0].heads["integer"].interval.high < -0.01
