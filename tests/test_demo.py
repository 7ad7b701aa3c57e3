import json
import os

import pytest

import hcompile
from hcompile.targets.lava.bundle.lava_setup import find_lava


@pytest.mark.slow
def test_the_demo_is_exact_on_both_targets_and_leaves_a_project_that_works(command, tmp_path, monkeypatch):
    monkeypatch.delenv("HCOMPILE_DATA", raising=False)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    if lava := find_lava():
        monkeypatch.setenv("HCOMPILE_LAVA", os.path.relpath(lava))
    status, output, _ = command("demo", "-o", "demo")
    assert status == 0 and "makes up its own labelled scenes" in output and "partial" not in output
    report = json.loads((tmp_path / "demo/parity/report.json").read_text())
    assert report["mismatches"] == {"onnx": 0, "spiking": 0} and report["verdict"] != "fail"
    assert (
        report["heads"]["float"]["mAP"] > 0.5
        and abs(report["heads"]["spiking"]["mAP"] - report["heads"]["float"]["mAP"]) < 0.03
    )
    assert list(tmp_path.iterdir()) == [tmp_path / "demo"]
    assert hcompile.verify_head("demo/model_onnx_int8", features="demo/scenes.npy", limit=2).verdict != "fail"
