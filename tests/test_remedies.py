"""The advice in a message works when it is followed. test_provenance.py and test_unused_options.py follow more."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from faults import refusal
from reference import GRID
from scenery import patch_backbone, write_images
from synthetic import write_labelled

import hcompile

pytestmark = pytest.mark.slow
COMPILE = "model.pt --activation gelu --target onnx-int8"
DATA, UNSEEN = (f"--annotations {name}/labels.json --features {name}/features.npy" for name in ("set", "unseen"))


@pytest.fixture
def run(tiny, command, tmp_path):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    write_labelled(tmp_path / "set", 100)
    write_labelled(tmp_path / "unseen", 12, seed=1)
    np.save("large.npy", np.load("features.npy") * 100)
    np.save("small.npy", np.load("features.npy")[..., :4, :4])
    return lambda line: command(*line.split())


@pytest.mark.parametrize(
    ("before", "mistake", "advice", "remedy"),
    [
        (
            "",
            "run model.pt --features features.npy",
            "compile it first",
            f"{COMPILE} --grid 8x12 -o a; run a --features features.npy",
        ),
        (
            "",
            "run onnx --features large.npy",
            "calibrate on features like these",
            f"{COMPILE} --calib large.npy -o a; run a --features large.npy",
        ),
        (
            "",
            "run onnx --features large.npy",
            "compile without --calib",
            f"{COMPILE} --grid 8x12 -o a; run a --features large.npy",
        ),
        (
            "",
            "run onnx --features small.npy",
            "make the head for 4x4",
            f"{COMPILE} --grid 4x4 -o a; run a --features small.npy",
        ),
        ("", "onnx --target c --stride 8", "name the checkpoint", f"{COMPILE} --grid 4 --stride 8"),
        ("", f"{COMPILE} --rounding gpfq", "needs --calib", f"{COMPILE} --rounding gpfq --calib calib.npy"),
        ("", f"{COMPILE} -o set", "another folder with -o", f"{COMPILE} --grid 4 -o other"),
        ("", f"fit {DATA}", "use another -o", f"fit {DATA} -o other.pt"),
        (
            "",
            f"train {DATA} -o a.pt --steps 1 --memory 1",
            "raise --steps",
            f"train {DATA} -o a.pt --steps 9 --memory 1",
        ),
        ("", f"train {DATA} -o a.pt --steps 1 --memory 1", "or --memory", f"train {DATA} -o a.pt --steps 1 --memory 9"),
        (
            f"train {DATA} -o a.pt --head prototype --weight-bits 4 --steps 150 --learning-rate 0.03",
            f"prune a.pt {UNSEEN}",
            "use --method joint",
            f"prune a.pt {UNSEEN} --method joint; a_pruned.pt --target onnx-int8",
        ),
    ],
)
def test_the_advice_leads_to_a_result(run, before, mistake, advice, remedy):
    assert not before or run(before)[0] == 0
    status, output, error = run(mistake)
    assert advice in refusal((status, re.sub(r"^Training on .*\n", "", output), error))
    assert {run(line)[0] for line in remedy.split("; ")} == {0}


def test_a_checkpoint_that_has_moved_can_be_named(run):
    assert run(f"{COMPILE} --calib calib.npy -o a")[0] == 0
    Path("model.pt").rename("set/moved.pt")
    assert "name it with --checkpoint" in refusal(run("verify a --features features.npy"))
    assert run("verify a --features features.npy --checkpoint set/moved.pt")[0] == 0


def test_a_cache_with_a_damaged_file_or_another_letterbox_can_be_made_again(run):
    def extract(name, **options):
        return hcompile.extract_features("images", patch_backbone(), name, grid=GRID, **options)

    write_images(Path("images"), ["a.png", "b.png"])
    assert run(f"{COMPILE} --grid 8x12 -o a")[0] == 0 and extract("centred", letterbox="center") == 2
    assert "new cache with --letterbox top-left" in refusal(run("run a --features centred"))
    extract("cache", letterbox="top-left")
    np.save(damaged := next(Path("cache").glob("*.npy")), np.zeros(3))
    assert f"{damaged} does not fit its cache; delete it" in refusal(run("run a --features cache"))
    damaged.unlink()
    assert extract("cache") == 1 and run("run a --features cache")[0] == 0
