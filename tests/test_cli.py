import json
import os
import shutil
import signal

import numpy as np
import pytest
import torch
from faults import contents, full_disk, python, refusal
from reference import make_state
from scenery import write_images

import hcompile
from hcompile.cli.commands import SUMMARIES

MAIN = "from hcompile.cli import main; main()"
COMPILE = ("--target", "onnx-int8", "--activation", "gelu", "--calib", "calib.npy")


@pytest.fixture
def project(tiny, tmp_path):
    """The `command` fixture's folder, with a head, its data and an earlier result."""
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    return tmp_path


def test_the_headline_command_finds_model_pt_and_says_what_it_assumed(project, command):
    status, output, complaint = command(*COMPILE)
    assert (status, complaint) == (0, "")
    assert all(each in output for each in ("model_onnx_int8", "grid 8x12", "stride 16", "letterbox top-left"))
    assert (project / "model_onnx_int8/model.onnx").read_bytes() == (project / "onnx/model.onnx").read_bytes()


@pytest.mark.slow
def test_two_processes_compile_to_identical_bytes(project):
    for seed in "12":
        environment = os.environ | {"PYTHONHASHSEED": seed}
        with python(MAIN, *COMPILE, "-o", f"out{seed}", cwd=project, env=environment) as process:
            assert process.communicate()[1] == "" and process.returncode == 0
    assert contents(project / "out1") == contents(project / "out2")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "choose a --target"),
        ("verfy model.pt", "did you mean verify?"),
        ("--target tpu", "no target 'tpu'"),
        ("--target onnx-int8 --colour red", "--colour"),
        ("--target onnx-int8 -o onnx", "--activation"),
        ("missing.pt {}", "missing.pt"),
        ("cut.pt {}", "truncated"),
        ("resnet.pt {}", "conv1.weight [8, 3, 7, 7] has no place in a known head; save another architecture with"),
        ("{} --grid 9", "8x12 grid, not 9x9"),
        ("{} --grid 100000", "grid"),
        ("{} --grid 3,3", "32x48"),
        ("{} --weight-bits 99", "--weight-bits cannot be '99'; expected int <= 8"),
        ("{} --nms-iou nan", "--nms-iou"),
        ("{} --letterbox centre", "choose top-left or center"),
        ("{} --decision-threshold 0.5", "needs --decisions"),
        ("--target onnx-int8 --activation gelu --rounding qronos", "needs --calib"),
        ("verify onnx/model.onnx --features features.npy", "the whole folder"),
        ("run onnx --features features.npy --images mine", "needs --annotations"),
        ("{} --calib narrow.npy", "48 channels"),
        ("{} --calib empty.npy", "no images"),
        ("{} --calib nan.npy", "NaN"),
        ("{} --calib missing.npy", "missing.npy"),
        ("{} --calib pictures", "--backbone"),
        ("{} --classes mine/notes.txt", "6 classes"),
        ("{} -o mine", "notes.txt"),
        ("{} -o model.pt", "is a file"),
        ("{} -o .", "did not write"),
        ("onnx --target onnx-int8 --stride 8", "already compiled"),
        ("run", "name a compiled folder"),
        ("run onnx", "--features"),
        ("run model.pt --features features.npy", "compile it first"),
        ("run mine --features features.npy", "no manifest.json"),
        ("run onnx --features narrow.npy", "48 x 8 x 12"),
        ("run onnx --features nan.npy", "image 0 hold NaN"),
        ("run onnx --features features.npy --limit 0", "--limit"),
        ("run onnx --features features.npy --draw-threshold 30", "--draw-threshold"),
        ("run onnx --features features.npy --images missing", "missing"),
        ("run onnx --features features.npy -o onnx", "did not write"),
        ("features pictures", "--backbone"),
        ("features mine --backbone mine", "holds no images"),
        ("demo -o mine", "notes.txt"),
    ],
)
def test_bad_input_gives_status_2_and_one_message_and_touches_nothing(project, command, line, cause):
    features = np.load("calib.npy")
    np.save("narrow.npy", features[:, :5])
    np.save("empty.npy", features[:0])
    features[:, 0, 0, 0] = np.nan
    np.save("nan.npy", features)
    torch.save({"conv1.weight": torch.ones(8, 3, 7, 7), "fc.weight": torch.ones(9, 8)}, "resnet.pt")
    (project / "cut.pt").write_bytes((project / "model.pt").read_bytes()[:3000])
    (project / "mine").mkdir()
    write_images(project / "pictures", ["a.png"])
    (project / "mine/notes.txt").write_text("mine")
    before = contents(project)
    assert cause in refusal(command(*line.format(" ".join([*COMPILE, "-o", "onnx"])).split()))
    assert contents(project) == before


def test_the_api_takes_a_list_of_names_and_names_other_mistakes(project, monkeypatch):
    monkeypatch.chdir(project)
    made = hcompile.compile_head("model.pt", "onnx-int8", "listed", activation="gelu", grid=4, classes=list("abcdef"))
    assert made.program.manifest.settings.rounding == "nearest" and len(repr(made)) < 100
    with hcompile.load("listed") as head:
        assert head.class_names == list("abcdef")
    for mistake, cause in [
        (lambda: head(np.zeros((1, 48, 4, 4))), "closed"),
        (lambda: hcompile.compile_head(make_state("box32"), "c"), "not a dict"),
        (lambda: hcompile.compile_head("model.pt", "c", weight_bit=4), "did you mean weight_bits"),
    ]:
        with pytest.raises(hcompile.InputError, match=cause):
            mistake()


def test_a_targets_notes_are_printed_and_returned(project, command, monkeypatch):
    def notes(graph, options, folder):
        return [f"{folder} has {len(graph.outputs)} outputs"]

    monkeypatch.setattr("hcompile.targets.onnx_int8.backend.notes", notes, raising=False)
    assert "\nout has 3 outputs\n" in command("onnx", "--target", "onnx-int8", "-o", "out")[1]
    assert hcompile.compile_head("onnx", "onnx-int8", "out").notes == ["out has 3 outputs"]


def test_a_full_disk_leaves_the_earlier_head(project, command):
    before = contents(project)
    with full_disk():
        outcome = command("onnx", "--target", "onnx-int8", "-o", "onnx")
    assert "cannot write onnx" in refusal(outcome) and contents(project) == before


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interruption_leaves_the_earlier_head(project, stop):
    stall = """
import signal, sys, hcompile.targets.onnx_int8.backend as target
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
def emit(graph, description, options, folder):
    (folder / "half").touch()
    print("ready", flush=True)
    sys.stdin.read()
target.emit = emit
"""
    before = contents(project)
    with python(stall + MAIN, "onnx", "--target", "onnx-int8", "-o", "onnx", cwd=project) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(stop)
        assert (process.wait(), process.stderr.read()) == (130, "hcompile: interrupted\n")
    assert contents(project) == before


@pytest.mark.slow
def test_names_stay_text(project, command):
    names = ['"quoted"', "<b>", "two\nlines", "=1+1", "\x1b[2J", "猫"]
    (project / "names.json").write_text(json.dumps(names))
    torch.save(make_state("box32"), "it's\n\x1b[2J.pt")
    status, output, _ = command("it's\n\x1b[2J.pt", *COMPILE, "--classes", "names.json", "-o", "猫 $(x)")
    assert status == 0 and "it's\\n\\x1b[2J.pt" in output
    with hcompile.load("猫 $(x)") as head:
        assert head.class_names == names == json.loads((project / "猫 $(x)/classes.json").read_bytes())
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    with python(MAIN, "run", "onnx", "--features", "calib.npy", "-o", "猫", env=environment) as process:
        assert "\\u732b" in process.communicate()[0] and process.returncode == 0


def test_every_help_works_without_the_heavy_libraries():
    script = """
import contextlib, sys
from hcompile import cli
for command in sys.argv[1:]:
    with contextlib.suppress(SystemExit):
        cli.run([command, "--help"])
print(*sys.modules, file=sys.stderr)
"""
    with python(script, *SUMMARIES) as process:
        output, modules = process.communicate()
    assert output.count("usage: hcompile") == len(SUMMARIES) and process.returncode == 0
    assert not {"numpy", "torch", "PIL", "filelock"} & set(modules.split())
