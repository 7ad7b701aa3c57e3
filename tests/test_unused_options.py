"""An option that would change nothing is refused, unless it comes from a file that serves other commands too."""

import shutil
from pathlib import Path

import pytest
from faults import contents, refusal
from synthetic import write_labelled

import hcompile

HEAD, DATA = "model.pt --activation gelu", "--annotations set/labels.json --features set/features.npy"
CASES = [
    (f"compile {HEAD} --target onnx-int8 --calib calib.npy", "backbone", "name"),
    (f"compile {HEAD} --target onnx-int8 --grid 4", "backbone", "name"),
    ("compile onnx --target c", "backbone", "name"),
    ("compile onnx --target c", "spikes", "binary"),
    (f"compile {HEAD} --target onnx-int8 --grid 4", "time-steps", "4"),
    (f"compile {HEAD} --target onnx-int8 --grid 4", "decision-threshold", "0.5"),
    ("inspect onnx", "backbone", "name"),
    ("inspect onnx", "spikes", "binary"),
    ("run onnx --features features.npy", "backbone", "name"),
    ("run onnx --features features.npy", "draw-threshold", "0.5"),
    ("run onnx --features features.npy", "images", "set"),
    ("verify onnx --features features.npy", "backbone", "name"),
    ("verify onnx --features features.npy", "images", "set"),
    ("verify onnx --features features.npy", "spikes", "binary"),
    ("verify onnx --features features.npy", "stock-models", ""),
    ("cost onnx", "limit", "3"),
    ("cost onnx", "backbone", "name"),
    ("cost onnx", "nms-iou", "0.5"),
    (f"budget {HEAD} --max-bytes 99999 --calib calib.npy --features features.npy", "spikes", "binary"),
    (f"budget {HEAD} --max-bytes 99999 --calib calib.npy --features features.npy", "backbone", "name"),
    (f"train {DATA} -o new.pt --steps 1", "epochs", "3"),
    (f"train {DATA} -o new.pt --steps 1 --batch 2", "memory", "3"),
    (f"train {DATA} -o new.pt --steps 1 --head linear", "activation", "relu"),
    (f"arena {DATA} --steps 1 --head linear", "activation", "relu"),
]


@pytest.fixture(autouse=True)
def project(tiny, tmp_path):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    write_labelled(tmp_path / "set", 4)


@pytest.mark.parametrize(("line", "option", "value"), CASES)
def test_a_typed_option_that_would_not_be_used_is_refused(command, tmp_path, line, option, value):
    before = contents(tmp_path)
    assert f"--{option} would not be used" in refusal(command(*f"{line} --{option} {value}".split()))
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("line", "option", "value"),
    [case if case[0].startswith(("run", "inspect")) else pytest.param(*case, marks=pytest.mark.slow) for case in CASES],
)
def test_the_command_runs_without_it_and_a_configured_one_gets_a_note(command, line, option, value):
    Path("hcompile.toml").write_text(f"{option} = {repr(value) if value else 'true'}")
    status, _, complaint = command(*line.split())
    assert status == 0 and f"the configuration file's {option} is not used here" in complaint


def test_the_api_refuses_what_only_it_can_be_given(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = {"annotations": "set/labels.json", "features": "set/features.npy"}
    for call, message in [
        (lambda: hcompile.load("onnx", stock_models=True), "not a Lava network"),
        (lambda: hcompile.fit_head("new.pt", **data, box_units="pixels"), "count strides"),
        (lambda: hcompile.fit_head("new.pt", **data, activation="relu"), "no hidden layer"),
        (lambda: hcompile.train_head(output="new.pt", **data, box_form="distances"), "logs"),
        (lambda: hcompile.train_head(output="new.pt", **data, outputs="0,1,2"), "would not be used"),
    ]:
        with pytest.raises(hcompile.InputError, match=message):
            call()


def test_two_folders_of_images_are_refused_and_two_choices_of_heads_add_up(command):
    assert "--images would not be used" in refusal(command("features", "a", "--images", "b"))
    report = hcompile.verify_head("onnx", features="features.npy", heads="integer", target="onnx-int8", limit=1)
    assert list(report.heads) == ["float", "integer", "onnx"]
